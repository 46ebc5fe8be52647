//! Which of the modules are servers that we know, found out once for each.

use super::options::Options;
use crate::binary::ElfAddress;
use crate::process::{Module, ModuleIndex, Process, Tracker};
use crate::programs::{self, Server, Sessions};
use crate::sys;
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::records::WaitEvents;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const MOST_STUDYING_THREADS: usize = 4;

/// Names for functions that were recognised by their code, by module and start.
pub type Recognised = FxHashMap<(ModuleIndex, ElfAddress), &'static str>;

#[derive(Default)]
pub struct Servers {
    known: RefCell<FxHashMap<ModuleIndex, Option<Rc<Server>>>>,
    without_tables: bool,
    pub reads_sessions: bool,
}

impl Servers {
    /// Begins to read all that a recording needs of the modules, and gives the way to the result.
    ///
    /// A server maps dozens of libraries that it never runs. So a library's unwind table waits until a
    /// stack reaches it, unless stacks will come too fast for that: by the options, or as `new`'s do.
    pub fn study(tracker: &Tracker, options: &Options) -> impl FnOnce() -> Servers + use<> {
        let programs = tracker.live().filter_map(|process| Some(process.program.as_ref()?.index));
        let programs: FxHashSet<ModuleIndex> = programs.collect();
        let reads_all = options.is_dense() || tracker.awaited().is_some();
        let (without_tables, reads_sessions) = (options.without_tables, options.statements);
        let study = move |module: &Module| {
            let binary = module.binary()?;
            let _ = (binary.allocator().map(|own| own.size_gates(binary)), binary.system_calls());
            if reads_all || programs.contains(&module.index) || binary.linkage().has_new {
                binary.unwind_rows();
            }
            (!without_tables).then(|| (module.index, programs::recognise(binary)))
        };
        let modules = tracker.modules.all().to_vec();
        let studied = sys::beside(move || in_parallel(&modules, study));
        move || {
            let known = studied().into_iter().map(|(at, server)| (at, server.map(Rc::new)));
            Servers { known: RefCell::new(known.collect()), without_tables, reads_sessions }
        }
    }

    pub fn of_module(&self, module: &Module) -> Option<Rc<Server>> {
        let binary = module.binary().filter(|_| !self.without_tables)?;
        let recognise = || programs::recognise(binary).map(Rc::new);
        self.known.borrow_mut().entry(module.index).or_insert_with(recognise).clone()
    }

    pub fn recognised(&self) -> Recognised {
        let mut all = Recognised::default();
        for (module, server) in self.known.borrow().iter() {
            let functions = server.iter().flat_map(|server| &server.functions);
            all.extend(functions.map(|&(start, name)| ((*module, start), name)));
        }
        all
    }

    /// The server that a process runs, and where that is loaded.
    pub fn of_process(&self, process: &Process) -> Option<(Rc<Server>, u64)> {
        let mut regions = process.space.regions().iter();
        regions.find_map(|region| Some((self.of_module(&region.module)?, region.bias)))
    }

    pub fn wait_events(&self, process: &Process) -> Option<WaitEvents> {
        let (server, bias) = self.of_process(process)?;
        let &programs::WaitEvents { pointer, offset, lock_classes, .. } =
            server.wait_events.as_ref()?;
        Some(WaitEvents { pointer: pointer.0.wrapping_add(bias), offset, lock_classes })
    }

    /// The sessions of the server that a process runs, and where that is loaded.
    pub fn sessions(&self, process: &Process) -> Option<(Arc<dyn Sessions>, u64)> {
        let (server, bias) = self.of_process(process).filter(|_| self.reads_sessions)?;
        Some((server.sessions.clone()?, bias))
    }
}

/// It leaves a CPU to the verifier, which works meanwhile.
fn in_parallel<T: Send>(
    modules: &[Arc<Module>],
    study: impl Fn(&Module) -> Option<T> + Sync,
) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let work = || {
        let claimed = std::iter::from_fn(|| modules.get(next.fetch_add(1, Relaxed)));
        claimed.filter_map(|module| study(module)).collect::<Vec<_>>()
    };
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        let others: Vec<_> =
            (1..(cpus - 1).min(MOST_STUDYING_THREADS)).map(|_| scope.spawn(work)).collect();
        let theirs = others.into_iter().flat_map(|other| other.join().unwrap_or_default());
        work().into_iter().chain(theirs).collect()
    })
}
