//! Which of the modules are servers that we know, found out once for each.

use crate::binary::ElfAddress;
use crate::process::{Module, ModuleIndex, Process};
use crate::programs::{self, Server, Sessions, WaitEvent};
use rustc_hash::FxHashMap;
use stalltrace_common::records::WaitEvents;
use std::sync::Arc;

pub struct Servers {
    known: FxHashMap<ModuleIndex, Option<Server>>,
    without_tables: bool,
    pub reads_sessions: bool,
}

impl Servers {
    pub fn new(known: FxHashMap<ModuleIndex, Option<Server>>, without_tables: bool) -> Servers {
        Servers { known, without_tables, reads_sessions: false }
    }

    pub fn of_module(&mut self, module: &Module) -> Option<&Server> {
        let recognise = || programs::recognise(module.binary().filter(|_| !self.without_tables)?);
        self.known.entry(module.index).or_insert_with(recognise).as_ref()
    }

    /// The functions that were recognised by their code, by module and start.
    pub fn functions(&self) -> impl Iterator<Item = ((ModuleIndex, ElfAddress), &'static str)> {
        let servers =
            self.known.iter().filter_map(|(module, server)| Some((*module, server.as_ref()?)));
        servers.flat_map(|(module, server)| {
            server.functions.iter().map(move |&(start, name)| ((module, start), name))
        })
    }

    /// The server that a process runs, and where that is loaded.
    pub fn of_process(&mut self, process: &Process) -> Option<(&Server, u64)> {
        let region =
            process.space.regions().iter().find(|r| self.of_module(&r.module).is_some())?;
        Some((self.of_module(&region.module)?, region.bias))
    }

    pub fn wait_events(&mut self, process: &Process) -> Option<WaitEvents> {
        let (server, bias) = self.of_process(process)?;
        let programs::WaitEvents { pointer, offset, lock_classes, .. } =
            *server.wait_events.as_ref()?;
        Some(WaitEvents { pointer: pointer.0.wrapping_add(bias), offset, lock_classes })
    }

    /// The sessions of the server that a process runs, and where that is loaded.
    pub fn sessions(&mut self, process: &Process) -> Option<(Arc<dyn Sessions>, u64)> {
        let is_wanted = self.reads_sessions;
        let (server, bias) = self.of_process(process).filter(|_| is_wanted)?;
        Some((server.sessions.clone()?, bias))
    }

    /// What to tell the user of a server whose sessions were asked for, and cannot be read.
    pub fn note_on_sessions(&mut self, process: &Process) -> Option<String> {
        let is_wanted = self.reads_sessions;
        let (Server { name, sessions, .. }, _) = self.of_process(process)?;
        (is_wanted && sessions.is_none()).then(|| {
            format!("this build of {name} hides its statements and sessions, so none is named")
        })
    }

    pub fn note_on_locks(&mut self, process: &Process) -> Option<String> {
        let (Server { name, hidden_locks, .. }, _) = self.of_process(process)?;
        Some(format!(
            "this build of {name} hides {}, so waits for locks may pass for others",
            (*hidden_locks)?
        ))
    }

    pub fn describe(&mut self, process: &Process, event: u32) -> Option<WaitEvent> {
        (self.of_process(process)?.0.wait_events.as_ref()?.describe)(event)
    }
}
