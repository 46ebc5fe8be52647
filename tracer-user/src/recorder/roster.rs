//! The capture's lists of processes and threads.

use crate::capture::{self, ProcessId, ThreadId};
use crate::target::{Process, Serial, procfs};
use rustc_hash::FxHashMap;

/// Past these, newcomers are merged: processes by name, and threads by process.
const MOST_PROCESSES: usize = 10_000;
const MOST_THREADS: usize = 30_000;

pub struct Roster {
    pub processes: Vec<capture::Process>,
    pub threads: Vec<capture::Thread>,
    host: String,
    by_serial: FxHashMap<Serial, ProcessId>,
    by_name: FxHashMap<String, ProcessId>,
    by_tid: FxHashMap<(ProcessId, u32), ThreadId>,
    pub merged_some: bool,
}

impl Roster {
    pub fn new() -> Roster {
        Roster {
            processes: Vec::new(),
            threads: Vec::new(),
            host: procfs::read("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned(),
            by_serial: FxHashMap::default(),
            by_name: FxHashMap::default(),
            by_tid: FxHashMap::default(),
            merged_some: false,
        }
    }

    pub fn process(&mut self, process: &Process) -> ProcessId {
        if let Some(id) = self.by_serial.get(&process.serial) {
            return *id;
        }
        let (next, full) =
            (ProcessId(self.processes.len() as u32), self.by_serial.len() >= MOST_PROCESSES);
        self.merged_some |= full;
        let id = match full {
            true => *self.by_name.entry(process.name.clone()).or_insert(next),
            false => *self.by_serial.entry(process.serial).or_insert(next),
        };
        if id == next {
            self.processes.push(capture::Process {
                pid: if full { 0 } else { process.pid },
                name: process.name.clone(),
                host: self.host.clone(),
                allocator: process.allocator().map(|allocator| allocator.name.clone()),
            });
        }
        id
    }

    /// The eldest of a process's family, if that is listed.
    pub fn family(&mut self, process: &Process) -> ProcessId {
        self.by_serial.get(&process.family).copied().unwrap_or_else(|| self.process(process))
    }

    pub fn thread(&mut self, process: &Process, mut tid: u32) -> ThreadId {
        let owner = self.process(process);
        if let Some(id) = self.by_tid.get(&(owner, tid)) {
            return *id;
        }
        if self.threads.len() >= MOST_THREADS || self.processes[owner.0 as usize].pid == 0 {
            (tid, self.merged_some) = (0, true);
        }
        *self.by_tid.entry((owner, tid)).or_insert_with(|| {
            let name = process.thread_names.get(&tid).unwrap_or(&process.name).clone();
            self.threads.push(capture::Thread { process: owner, tid, name });
            ThreadId(self.threads.len() as u32 - 1)
        })
    }

    pub fn process_of(&self, thread: ThreadId) -> ProcessId {
        self.threads[thread.0 as usize].process
    }

    /// Takes up a process's new name or allocator, and a thread's new name.
    pub fn refresh(&mut self, process: &Process, tid: u32) {
        let id = self.process(process);
        let listed = &mut self.processes[id.0 as usize];
        listed.name.clone_from(&process.name);
        listed.allocator = process.allocator().map(|allocator| allocator.name.clone());
        if let (Some(thread), Some(name)) =
            (self.by_tid.get(&(id, tid)), process.thread_names.get(&tid))
        {
            self.threads[thread.0 as usize].name.clone_from(name);
        }
    }
}
