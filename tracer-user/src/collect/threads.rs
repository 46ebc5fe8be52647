//! Numbers the processes and threads, and announces each.

use super::servers::Servers;
use crate::capture::{self, ProcessId, ThreadId};
use crate::observation::Observation;
use crate::process::{Process, Serial, procfs};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

/// Past these, newcomers are merged under the id 0: processes by name, and threads by process.
const MOST_PROCESSES: usize = 10_000;
const MOST_THREADS: usize = 30_000;

pub struct ThreadTable {
    host: String,
    by_serial: FxHashMap<Serial, ProcessId>,
    by_name: FxHashMap<String, ProcessId>,
    /// A thread is listed once for each name under which it has done anything.
    by_tid: FxHashMap<(ProcessId, u32), Vec<(String, ThreadId)>>,
    threads: usize,
    /// Otherwise a thread is listed once, under its latest name. A tree of calls needs that.
    pub splits_by_name: bool,
    /// For each process, the name of its allocator.
    allocators: Vec<Option<String>>,
    /// The jobs by which some of a server's processes go.
    roles: FxHashMap<ProcessId, &'static str>,
    settings: FxHashMap<ProcessId, BTreeMap<String, String>>,
    pub merged_some: bool,
}

impl ThreadTable {
    pub fn new() -> ThreadTable {
        let host = procfs::read("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned();
        let (by_serial, by_name, by_tid, allocators, roles) = Default::default();
        ThreadTable {
            host,
            by_serial,
            by_name,
            by_tid,
            threads: 0,
            splits_by_name: true,
            allocators,
            roles,
            settings: FxHashMap::default(),
            merged_some: false,
        }
    }

    /// The names of the allocators in use.
    pub fn allocators(&self) -> impl Iterator<Item = &str> {
        self.allocators.iter().flatten().map(String::as_str).collect::<BTreeSet<_>>().into_iter()
    }

    /// A process's number. A new one is announced here, since the profile goes by their order.
    pub fn process(
        &mut self,
        process: &Process,
        servers: &mut Servers,
        out: &mut Vec<Observation>,
    ) -> ProcessId {
        let next = ProcessId(self.allocators.len() as u32);
        let id = match self.by_serial.get(&process.serial) {
            Some(id) => *id,
            None if self.by_serial.len() < MOST_PROCESSES => {
                *self.by_serial.entry(process.serial).or_insert(next)
            }
            None => {
                self.merged_some = true;
                *self.by_name.entry(process.name.clone()).or_insert(next)
            }
        };
        if id == next {
            self.allocators.push(None);
            self.announce(id, process, servers, out);
        }
        id
    }

    fn is_merged(&self, process: &Process) -> bool {
        !self.by_serial.contains_key(&process.serial)
    }

    fn name(&self, process: ProcessId, own: &str) -> String {
        self.roles.get(&process).copied().unwrap_or(own).to_owned()
    }

    pub fn set_role(
        &mut self,
        process: &Process,
        role: &'static str,
        servers: &mut Servers,
        out: &mut Vec<Observation>,
    ) {
        let id = self.process(process, servers, out);
        if !self.is_merged(process) && self.roles.insert(id, role).is_none() {
            self.refresh(&[process], servers, out);
            for (_, thread) in self.by_tid.get(&(id, process.pid)).into_iter().flatten() {
                let listed = capture::Thread { process: id, tid: process.pid, name: role.into() };
                out.push(Observation::Thread(*thread, listed));
            }
        }
    }

    /// Those of a process that has just ended read as none, and the earlier ones stay.
    pub fn set_settings(
        &mut self,
        process: &Process,
        settings: BTreeMap<String, String>,
        servers: &mut Servers,
        out: &mut Vec<Observation>,
    ) {
        if settings.is_empty() {
            return;
        }
        let id = self.process(process, servers, out);
        if self.settings.get(&id) != Some(&settings) {
            self.settings.insert(id, settings);
            self.refresh(&[process], servers, out);
        }
    }

    fn announce(
        &mut self,
        id: ProcessId,
        process: &Process,
        servers: &mut Servers,
        out: &mut Vec<Observation>,
    ) {
        let allocator = process.allocator().map(|allocator| allocator.name.clone());
        self.allocators[id.0 as usize].clone_from(&allocator);
        let family = self.by_serial.get(&process.family).copied().unwrap_or(id);
        let pid = if self.is_merged(process) { 0 } else { process.pid };
        let server = servers.of_process(process).map(|(server, _)| server.name.to_owned());
        let process = capture::Process {
            server,
            pid,
            name: self.name(id, &process.name),
            host: self.host.clone(),
            allocator_settings: allocator.is_some().then(|| process.allocator_settings()),
            allocator,
            settings: self.settings.get(&id).cloned().unwrap_or_default(),
            is_top: process.is_top,
        };
        out.push(Observation::Process { id, family, process });
    }

    /// A thread under the name that it had at some time.
    pub fn thread(
        &mut self,
        process: &Process,
        (mut tid, at_ns): (u32, u64),
        servers: &mut Servers,
        out: &mut Vec<Observation>,
    ) -> ThreadId {
        let owner = self.process(process, servers, out);
        let is_full = self.threads >= MOST_THREADS;
        if self.is_merged(process) || (is_full && !self.by_tid.contains_key(&(owner, tid))) {
            (tid, self.merged_some) = (0, true);
        }
        let own = process.thread_name(tid, if self.splits_by_name { at_ns } else { u64::MAX });
        let listed = self.by_tid.entry((owner, tid)).or_default();
        if let Some((_, id)) = listed.iter().rfind(|(name, _)| name == own) {
            return *id;
        }
        let id = match listed.pop_if(|_| !self.splits_by_name || is_full) {
            Some((_, id)) => id,
            None => {
                self.threads += 1;
                ThreadId(self.threads as u32 - 1)
            }
        };
        listed.push((own.to_owned(), id));
        let name = self.name(owner, own);
        out.push(Observation::Thread(id, capture::Thread { process: owner, tid, name }));
        id
    }

    /// Takes up the new names or allocators of processes.
    pub fn refresh(
        &mut self,
        changed: &[&Process],
        servers: &mut Servers,
        out: &mut Vec<Observation>,
    ) {
        // A child may have a lower pid than the eldest of its family, which needs a number first.
        let ids: Vec<_> = changed.iter().map(|p| self.process(p, servers, out)).collect();
        for (process, owner) in changed.iter().zip(ids) {
            if !self.is_merged(process) {
                self.announce(owner, process, servers, out);
            }
        }
    }
}
