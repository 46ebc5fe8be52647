//! The processes and threads that have been announced.

use crate::capture::{Process, ProcessId, Thread, ThreadId};
use crate::programs::Tables;

#[derive(Default)]
pub struct Threads {
    pub processes: Vec<Process>,
    pub threads: Vec<Thread>,
    families: Vec<ProcessId>,
    pub without_tables: bool,
}

/// Ids are announced in order, so a new one is the next.
pub fn set<T>(list: &mut Vec<T>, id: u32, value: T) {
    match list.get_mut(id as usize) {
        Some(old) => *old = value,
        None => list.push(value),
    }
}

impl Threads {
    pub fn set_process(&mut self, id: ProcessId, family: ProcessId, process: Process) {
        set(&mut self.processes, id.0, process);
        set(&mut self.families, id.0, family);
    }

    pub fn set_thread(&mut self, id: ThreadId, thread: Thread) {
        set(&mut self.threads, id.0, thread);
    }

    pub fn process_of(&self, thread: ThreadId) -> ProcessId {
        self.threads[thread.0 as usize].process
    }

    pub fn tables(&self, process: ProcessId) -> Tables {
        Tables::new(self.processes[process.0 as usize].server.as_deref(), self.without_tables)
    }

    pub fn family_of(&self, thread: ThreadId) -> ProcessId {
        self.families[self.process_of(thread).0 as usize]
    }
}
