//! Loads and attaches what the options ask for. A kind of probe that fails costs only itself.

use crate::budget::{Budget, TrapCosts};
use crate::capture::Aspect;
use crate::collect::options::Options;
use crate::observation::Source;
use crate::probes::watchdog::Watchdog;
use crate::probes::{
    Capacity, DescriptorReader, Driver, Events, Hook, Hooks, Programs, Samplers, Uprobes,
};
use crate::process::{Selector, Tracker};
use crate::sys;
use anyhow::Result;

/// One kind of probe, and why it does not work if it does not.
pub struct Ability {
    pub name: &'static str,
    /// What a recording lacks without it.
    pub serves: &'static str,
    pub failure: Option<String>,
}

impl Ability {
    /// What cannot be seen for lack of it.
    pub fn blind_spot(&self) -> Option<(Aspect, String)> {
        let aspect = match self.name {
            UPROBES => Aspect::Allocations,
            CPU_CLOCK => Aspect::Cpu,
            PAGE_FAULTS => Aspect::PageFaults,
            _ => Aspect::Waits,
        };
        Some((aspect, format!("{} are not recorded: {}", self.serves, self.failure.as_ref()?)))
    }
}

/// In the order in which they are taken down: removing uprobes is slow, so they go last.
pub struct Probes {
    pub driver: Driver,
    pub hooks: Option<Hooks>,
    pub descriptors: Option<DescriptorReader>,
    /// What a trap cost at the start.
    pub traps: TrapCosts,
    pub programs: Programs,
    pub uprobes: Option<Uprobes>,
    pub abilities: Vec<Ability>,
}

pub const UPROBES: &str = "uprobes";
pub const SCHEDULER: &str = "scheduler tracepoints";
const TASK_ITERATOR: &str = "task iterator";
const SOCKETS: &str = "socket census";
pub const CPU_CLOCK: &str = "cpu-clock events";
pub const PAGE_FAULTS: &str = "page-fault events";

impl Probes {
    pub fn load(options: &Options, capacity: Capacity) -> Result<(Probes, Events)> {
        let (mut programs, events, control) = Programs::load(capacity, options.verbose)?;
        let (kinds, cpu_period_ns) = (options.kinds, options.cpu_period().period_ns());
        let report_calls = options.lifetimes || options.calls.is_some();
        programs.maps.control.configure(options.follow_children, kinds.wait, report_calls);
        programs.follow_lifecycles()?;
        let watchdog = Watchdog::start(options.budget.is_some())?;
        let (mut samplers, mut uprobes, mut abilities) = (Samplers::new(control), None, Vec::new());
        let mut traps = TrapCosts { emulated_ns: 1000.0, stepped_ns: 3000.0 };
        let mut attempt =
            |wanted: bool, name, serves, work: &mut dyn FnMut(&mut Programs) -> Result<()>| {
                if wanted {
                    let failure = work(&mut programs).err().map(|error| format!("{error:#}"));
                    abilities.push(Ability { name, serves, failure });
                }
            };

        attempt(kinds.alloc, UPROBES, "allocations and slow paths", &mut |programs| {
            // A link leaves its breakpoints in a forked child, so that must be traced too. And it
            // reaches one process alone, where `--exact` must see a child's first call.
            let may_link = options.budget.is_some() && options.follow_children;
            let working;
            (working, traps) = Uprobes::new(programs, may_link)?;
            uprobes = Some(working);
            Ok(())
        });
        let (mut hooks, mut window_hook) = (None, None);
        // Slow paths are timed net of their time off the CPU.
        attempt(kinds.wait || kinds.alloc, SCHEDULER, "waits and locks", &mut |programs| {
            hooks = Some(Hooks::attach(programs, kinds.wait)?);
            let has_windows = kinds.alloc && options.budget.is_some();
            window_hook = has_windows
                .then(|| Hook::load(programs, "window_switch", "sched_switch"))
                .transpose()?;
            Ok(())
        });
        if let Some(hooks) = &mut hooks {
            let serves = "waits that began before the attach";
            attempt(true, TASK_ITERATOR, serves, &mut |programs| hooks.load_census(programs));
        }
        let mut descriptors = None;
        let counts_requests = kinds.wait && hooks.is_some() && options.calls.is_none();
        attempt(counts_requests, SOCKETS, "clients and peers", &mut |programs| {
            descriptors = Some(DescriptorReader::load(programs)?);
            Ok(())
        });
        // Samples also time the slow paths that are too frequent to probe.
        let samples = kinds.cpu || (kinds.alloc && options.budget.is_some());
        attempt(samples, CPU_CLOCK, "CPU samples", &mut |programs| {
            samplers.sample_cpu(programs, cpu_period_ns)
        });
        attempt(kinds.alloc, PAGE_FAULTS, "page faults", &mut |programs| {
            samplers.sample_faults(programs)
        });
        let budget =
            Budget::new(options.budget, options.lifetimes, cpu_period_ns, fastrand::u64(..));
        let maps = programs.maps.clone();
        let driver = Driver::start(maps, watchdog, samplers, window_hook, budget, traps)?;
        Ok((Probes { driver, hooks, descriptors, traps, programs, uprobes, abilities }, events))
    }

    pub fn source(&self, asked: bool, name: &str) -> Source {
        let ability = self.abilities.iter().find(|ability| ability.name == name);
        match ability.and_then(|ability| ability.failure.clone()) {
            _ if !asked => Source::NotAsked,
            Some(why) => Source::Failed(why),
            None => Source::Recorded,
        }
    }
}

/// Room for what the targets have now, and for growth.
pub fn capacity(options: &Options, tracker: &Tracker) -> Capacity {
    let (processes, threads) = (tracker.live().count(), tracker.live_thread_count());
    let mappings: usize = tracker.live().map(|process| process.space.regions().len()).sum();
    let cpus = sys::online_cpu_count();
    let growing = options.selector.is_open() || matches!(options.selector, Selector::Command(_));
    let generous = options.is_dense();
    let binaries = tracker.modules.all().iter().filter_map(|module| module.binary());
    let rows: usize = binaries.map(|binary| binary.likely_unwind_rows()).sum();
    // Most of a server's files are never reached, so their room serves later ones too.
    let spare_rows =
        if growing { 3 << 20 } else { (1usize << 19).saturating_sub(rows / 2).max(1 << 17) };
    Capacity {
        processes: (4 * processes).max(8192) as u32,
        threads: (4 * threads).max(8192) as u32,
        rows: (rows + spare_rows).min(1 << 26) as u32,
        mappings: (2 * mappings + (1 << 15)) as u32,
        sums: (cpus * if generous { 32_768 } else { 4096 } + 16 * threads).clamp(8192, 1 << 19)
            as u32,
        ring_bytes: if generous {
            64 << 20
        } else {
            // A stack in code that is new to us is sent whole.
            (cpus as u32).next_power_of_two().clamp(if growing { 8 } else { 4 }, 32) << 20
        },
    }
}
