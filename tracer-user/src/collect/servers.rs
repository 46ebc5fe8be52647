//! Which of the modules are servers that we know, found out once for each.

use crate::programs::{self, Server, WaitEvent};
use crate::target::{Module, ModuleIndex, Process};
use rustc_hash::FxHashMap;
use stalltrace_common::records::WaitEvents;

#[derive(Default)]
pub struct Servers(FxHashMap<ModuleIndex, Option<Server>>);

impl FromIterator<(ModuleIndex, Option<Server>)> for Servers {
    fn from_iter<T: IntoIterator<Item = (ModuleIndex, Option<Server>)>>(found: T) -> Servers {
        Servers(found.into_iter().collect())
    }
}

impl Servers {
    pub fn of_module(&mut self, module: &Module) -> Option<&Server> {
        self.0.entry(module.index).or_insert_with(|| programs::recognise(module.binary()?)).as_ref()
    }

    /// The server that a process runs, and where that is loaded.
    pub fn of_process(&mut self, process: &Process) -> Option<(&Server, u64)> {
        let region =
            process.space.regions().iter().find(|r| self.of_module(&r.module).is_some())?;
        Some((self.of_module(&region.module)?, region.bias))
    }

    pub fn wait_events(&mut self, process: &Process) -> Option<WaitEvents> {
        let (server, bias) = self.of_process(process)?;
        let programs::WaitEvents { pointer, usual, lock_classes, .. } =
            *server.wait_events.as_ref()?;
        Some(WaitEvents { pointer: pointer.0.wrapping_add(bias), usual, lock_classes })
    }

    pub fn describe(&mut self, process: &Process, event: u32) -> Option<WaitEvent> {
        (self.of_process(process)?.0.wait_events.as_ref()?.describe)(event)
    }
}
