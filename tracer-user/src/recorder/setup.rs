//! Loads and attaches what the options ask for. A kind of probe that fails costs only itself.

use super::Options;
use crate::binary::KernelSymbols;
use crate::governor::TrapCosts;
use crate::probes::warden::Warden;
use crate::probes::{
    Capacity, Driver, Events, Knob, Programs, Samplers, Settings, Uprobes, kernel,
};
use crate::sys;
use crate::target::{Module, Selector, Tracker};
use anyhow::Result;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;

/// Odd periods, so as not to fall into step with the target's timers.
pub const CPU_PERIOD_NS: u64 = 5_030_000;
pub const FINE_CPU_PERIOD_NS: u64 = 1_130_000;
const MOST_HELPER_THREADS: usize = 4;

/// One kind of probe, and why it does not work if it does not.
pub struct Ability {
    pub name: &'static str,
    /// What a recording lacks without it.
    pub serves: &'static str,
    pub failure: Option<String>,
}

/// In the order in which they are taken down: removing uprobes is slow, so they go last.
pub struct Probes {
    pub driver: Driver,
    pub programs: Programs,
    pub events: Events,
    pub uprobes: Option<Uprobes>,
    pub abilities: Vec<Ability>,
}

pub const UPROBES: &str = "uprobes";
pub const SCHEDULER: &str = "scheduler tracepoints";
pub const TASK_ITERATOR: &str = "task iterator";
pub const CPU_CLOCK: &str = "cpu-clock events";
pub const PAGE_FAULTS: &str = "page-fault events";

impl Probes {
    pub fn load(options: &Options, capacity: Capacity) -> Result<Probes> {
        let (mut programs, events) = Programs::load(capacity)?;
        programs.maps.knobs.set(Knob::FOLLOW_CHILDREN, options.follow_children);
        programs.maps.knobs.set(Knob::REPORT_CALLS, options.lifetimes || options.calls.is_some());
        programs.attach(&["sched_process_fork", "sched_process_exec", "sched_process_exit"])?;
        let warden = Warden::start(options.budget.is_some())?;
        let (mut samplers, mut uprobes, mut abilities) = (Samplers::default(), None, Vec::new());
        let mut traps = TrapCosts { emulated_ns: 1000.0, stepped_ns: 3000.0 };
        let mut attempt =
            |wanted: bool, name, serves, work: &mut dyn FnMut(&mut Programs) -> Result<()>| {
                if wanted {
                    let failure = work(&mut programs).err().map(|error| format!("{error:#}"));
                    abilities.push(Ability { name, serves, failure });
                }
            };
        let kinds = options.kinds;
        attempt(kinds.alloc, UPROBES, "allocations and slow paths", &mut |programs| {
            let mut working = Uprobes::new()?;
            traps = working.measure_traps(programs)?;
            uprobes = Some(working);
            Ok(())
        });
        // Slow paths are timed net of their time off the CPU.
        attempt(kinds.wait || kinds.alloc, SCHEDULER, "waits and locks", &mut |programs| {
            kinds.wait.then(|| programs.attach_typed("sched_waking")).transpose()?;
            programs.attach_typed("sched_switch")
        });
        attempt(
            kinds.wait,
            TASK_ITERATOR,
            "waits that began before the attach",
            &mut Programs::load_sleeper_search,
        );
        // Samples also time the slow paths that are too frequent to probe.
        attempt(
            kinds.cpu || (kinds.alloc && options.budget.is_some()),
            CPU_CLOCK,
            "CPU samples",
            &mut |programs| samplers.sample_cpu(programs, cpu_period_ns(options)),
        );
        attempt(kinds.alloc, PAGE_FAULTS, "page faults", &mut |programs| {
            samplers.sample_faults(programs)
        });
        programs.forget_types();
        programs.maps.knobs.set(Knob::REPORT_WAITS, kinds.wait);
        let settings = Settings { budget: options.budget, pair_calls: options.lifetimes, traps };
        let driver = Driver::start(programs.maps.clone(), warden, samplers, settings);
        Ok(Probes { driver, programs, events, uprobes, abilities })
    }

    pub fn can(&self, name: &str) -> bool {
        self.abilities.iter().any(|ability| ability.name == name && ability.failure.is_none())
    }
}

/// Samples take a tenth of the budget or so, and most of it when they are all that is recorded.
pub fn cpu_period_ns(options: &Options) -> u64 {
    // A call that ends unseen is dated by the last sample in it.
    let alone = (!options.kinds.alloc && !options.kinds.wait) || options.calls.is_some();
    let budget = options.budget.unwrap_or(1.0) * if alone { 5.0 } else { 1.0 };
    ((CPU_PERIOD_NS as f64 * super::DEFAULT_BUDGET / budget) as u64)
        .clamp(FINE_CPU_PERIOD_NS, 101_000_000)
}

/// Tries every kind of probe, on no process.
pub fn abilities() -> Result<Vec<Ability>> {
    sys::process::raise_limits();
    kernel::check_proc()?;
    let options = Options::new(Selector::Pids(Vec::new()));
    let capacity = capacity(&options, &Tracker::new(false)?, 0);
    Ok(std::mem::take(&mut Probes::load(&options, capacity)?.abilities))
}

/// Reads all that we need of the modules, several at a time.
pub fn study(modules: &[Arc<Module>]) {
    let next = AtomicUsize::new(0);
    let work = || {
        while let Some(module) = modules.get(next.fetch_add(1, Relaxed)) {
            if let Some(binary) = module.binary() {
                let _ = (
                    binary.unwind_rows(),
                    binary.allocator(),
                    binary.system_calls(),
                    binary.postgres(),
                    binary.row_lock_waits(),
                );
            }
        }
    };
    let threads =
        std::thread::available_parallelism().map_or(1, usize::from).min(MOST_HELPER_THREADS);
    std::thread::scope(|scope| {
        (1..threads).for_each(|_| drop(scope.spawn(work)));
        work();
    });
}

/// The kernel takes a while to list its symbols, so that goes on beside the rest.
pub fn read_kernel_symbols() -> JoinHandle<KernelSymbols> {
    std::thread::spawn(|| {
        KernelSymbols::parse(&std::fs::read_to_string("/proc/kallsyms").unwrap_or_default())
    })
}

/// Room for what the targets have now, and for growth. `rows` is what their modules need.
pub fn capacity(options: &Options, tracker: &Tracker, rows: usize) -> Capacity {
    let threads: usize = tracker.live().map(|process| process.live_threads.len()).sum();
    let processes = tracker.live().count();
    let cpus = aya::util::online_cpus().map_or(1, |cpus| cpus.len());
    let growing = options.selector.is_open() || matches!(options.selector, Selector::Command(_));
    let exact = options.budget.is_none();
    let generous = exact
        || options.lifetimes
        || options.calls.is_some()
        || options.budget.is_some_and(|budget| budget > 0.1);
    Capacity {
        processes: (4 * processes).max(8192) as u32,
        threads: (4 * threads).max(8192) as u32,
        rows: (rows + if growing { 3 << 20 } else { 1 << 19 }).min(1 << 26) as u32,
        mappings: (100 * processes + (1 << 15)) as u32,
        sums: (cpus * if generous { 32_768 } else { 4096 } + 16 * threads).clamp(16_384, 1 << 19)
            as u32,
        ring_bytes: if generous {
            64 << 20
        } else {
            (cpus as u32).next_power_of_two().clamp(8, 32) << 20
        },
    }
}
