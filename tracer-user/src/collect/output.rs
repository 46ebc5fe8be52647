//! Observations on their way to the sink. Processes and threads are numbered here, and each is
//! announced before its first use.

use super::servers::Servers;
use crate::capture::{self, Aspect, LockKind, ProcessId, Standing, ThreadId};
use crate::observation::{Block, Observation, Waiter};
use crate::process::{Process, Serial, procfs};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::rc::Rc;

/// Past these, newcomers are merged under the id 0: processes by name, and threads by process.
const MOST_PROCESSES: usize = 10_000;
const MOST_THREADS: usize = 30_000;
const MOST_OUTSIDERS: usize = 500;

pub trait Sink {
    fn take(&mut self, observation: Observation);

    /// For a wait whose stack has been taken in: the kind of its lock, if a thread holds that.
    fn awaited_lock(&self, waiter: &Waiter) -> Option<LockKind>;

    fn is_memory_growing(&self) -> bool;

    /// The blocks that are to be read by some time, each with the size that was asked for.
    fn blocks_due(&self, at_ns: u64) -> Vec<(Block, u64)>;
}

/// What is announced of a process besides what the tracker knows.
#[derive(Default)]
struct Listed {
    allocator: Option<String>,
    /// Its job in a server, which serves as its name.
    role: Option<&'static str>,
    settings: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct Output {
    pub pending: Vec<Observation>,
    servers: Rc<Servers>,
    host: String,
    /// By id.
    processes: Vec<Listed>,
    by_serial: FxHashMap<Serial, ProcessId>,
    by_name: FxHashMap<String, ProcessId>,
    /// A thread is listed once for each name under which it has done anything.
    by_tid: FxHashMap<(ProcessId, u32), Vec<(String, ThreadId)>>,
    threads: usize,
    /// By pid. A thread of the kernel is none.
    outsiders: FxHashMap<u32, Option<ThreadId>>,
    /// Otherwise a thread is listed once, under its latest name. A tree of calls needs that.
    splits_by_name: bool,
    pub merged_some: bool,
}

impl Output {
    pub fn new(servers: Rc<Servers>, splits_by_name: bool) -> Output {
        let host = procfs::read("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned();
        Output { servers, host, splits_by_name, ..Output::default() }
    }

    pub fn flush(&mut self, sink: &mut dyn Sink) {
        self.pending.drain(..).for_each(|observation| sink.take(observation));
    }

    pub fn push(&mut self, observation: Observation) {
        self.pending.push(observation);
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        self.push(Observation::Warning(warning.into()));
    }

    /// Reports what cannot be seen of any process.
    pub fn blind(&mut self, aspect: Aspect, why: impl Into<String>) {
        self.push(Observation::Blind { process: None, aspect, why: why.into() });
    }

    pub fn gauge(&mut self, name: &str, subject: &str, at_ns: u64, value: u64) {
        self.push(Observation::Gauge { name: name.into(), subject: subject.into(), at_ns, value });
    }

    /// The name of each process's allocator.
    pub fn allocators(&self) -> impl Iterator<Item = &str> {
        self.processes.iter().filter_map(|listed| listed.allocator.as_deref())
    }

    /// A process's id. A new one is announced here, since the profile goes by their order.
    pub fn process(&mut self, process: &Process) -> ProcessId {
        let next = ProcessId(self.processes.len() as u32);
        let id = if self.by_serial.len() < MOST_PROCESSES || !self.is_merged(process) {
            *self.by_serial.entry(process.serial).or_insert(next)
        } else {
            self.merged_some = true;
            *self.by_name.entry(process.name.clone()).or_insert(next)
        };
        if id == next {
            self.processes.push(Listed::default());
            self.announce(id, process);
        }
        id
    }

    fn is_merged(&self, process: &Process) -> bool {
        !self.by_serial.contains_key(&process.serial)
    }

    fn announce(&mut self, id: ProcessId, process: &Process) {
        let pid = if self.is_merged(process) { 0 } else { process.pid };
        let family = self.by_serial.get(&process.family).copied().unwrap_or(id);
        let listed = &mut self.processes[id.0 as usize];
        listed.allocator =
            process.allocator().filter(|_| process.is_target()).map(|own| own.name.clone());
        let process = capture::Process {
            server: self.servers.of_process(process).map(|(server, _)| server.name.to_owned()),
            pid,
            name: listed.role.unwrap_or(&process.name).to_owned(),
            host: self.host.clone(),
            allocator_settings: listed.allocator.is_some().then(|| process.allocator_settings()),
            allocator: listed.allocator.clone(),
            settings: listed.settings.clone(),
            is_top: process.is_top,
            standing: process.standing,
        };
        self.push(Observation::Process { id, family, process });
    }

    /// Announces processes again, whose names or allocators may have changed.
    pub fn refresh(&mut self, changed: &[&Process]) {
        // A child may have a lower pid than the eldest of its family, which needs an id first.
        let ids: Vec<_> = changed.iter().map(|process| self.process(process)).collect();
        for (process, id) in changed.iter().zip(ids) {
            if !self.is_merged(process) {
                self.announce(id, process);
            }
        }
    }

    pub fn set_role(&mut self, process: &Process, role: &'static str) {
        let id = self.process(process);
        if !self.is_merged(process) && self.processes[id.0 as usize].role.replace(role).is_none() {
            self.announce(id, process);
            for (_, thread) in self.by_tid.get(&(id, process.pid)).into_iter().flatten() {
                let listed = capture::Thread { process: id, tid: process.pid, name: role.into() };
                self.pending.push(Observation::Thread(*thread, listed));
            }
        }
    }

    pub fn set_settings(&mut self, process: &Process, settings: BTreeMap<String, String>) {
        let id = self.process(process);
        if self.processes[id.0 as usize].settings != settings {
            self.processes[id.0 as usize].settings = settings;
            self.refresh(&[process]);
        }
    }

    /// One thread that stands for all of a process which is not recorded with the one that it wakes.
    pub fn outsider(&mut self, pid: u32) -> Option<ThreadId> {
        if !self.outsiders.contains_key(&pid) && self.outsiders.len() < MOST_OUTSIDERS {
            let is_other = pid != std::process::id()
                && procfs::stat(pid).is_some_and(|own| !own.is_kernel_thread);
            let name = procfs::thread_name(pid, pid).filter(|_| is_other);
            let thread = name.map(|name| self.announce_outsider(pid, name));
            self.outsiders.insert(pid, thread);
        }
        *self.outsiders.get(&pid)?
    }

    fn announce_outsider(&mut self, pid: u32, name: String) -> ThreadId {
        let (id, thread) = (ProcessId(self.processes.len() as u32), ThreadId(self.threads as u32));
        self.processes.push(Listed::default());
        self.threads += 1;
        let (host, standing) = (self.host.clone(), Standing::Outsider);
        let process =
            capture::Process { pid, name: name.clone(), host, standing, ..Default::default() };
        self.push(Observation::Process { id, family: id, process });
        self.push(Observation::Thread(thread, capture::Thread { process: id, tid: pid, name }));
        thread
    }

    /// A thread under the name that it had at `at_ns`. `u64::MAX` gives its latest.
    pub fn thread(&mut self, process: &Process, mut tid: u32, at_ns: u64) -> ThreadId {
        let (owner, is_full) = (self.process(process), self.threads >= MOST_THREADS);
        if self.is_merged(process) || (is_full && !self.by_tid.contains_key(&(owner, tid))) {
            (tid, self.merged_some) = (0, true);
        }
        let own = process.thread_name(tid, if self.splits_by_name { at_ns } else { u64::MAX });
        let listed = self.by_tid.entry((owner, tid)).or_default();
        if let Some((_, id)) = listed.iter().rfind(|(name, _)| name == own) {
            return *id;
        }
        let renamed = listed.pop_if(|_| !self.splits_by_name || is_full).map(|(_, id)| id);
        let id = renamed.unwrap_or(ThreadId(self.threads as u32));
        self.threads += usize::from(renamed.is_none());
        listed.push((own.to_owned(), id));
        let name = self.processes[owner.0 as usize].role.unwrap_or(own).to_owned();
        self.push(Observation::Thread(id, capture::Thread { process: owner, tid, name }));
        id
    }
}
