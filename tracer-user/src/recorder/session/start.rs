//! From the options to a recording that runs.

use super::{Cadence, Drained, Session};
use crate::probes::{Knob, Order, Tables, kernel};
use crate::recorder::Options;
use crate::recorder::calls::{CallOptions, Calls, Functions};
use crate::recorder::collector::Collector;
use crate::recorder::follower::Follower;
use crate::recorder::scope::Scoper;
use crate::recorder::setup::{self, Probes};
use crate::sys;
use crate::target::{Selector, Tracker};
use anyhow::{Result, ensure};
use stalltrace_common::records;

/// High enough to start at once, and to keep up, beside a target that has all the CPUs.
const NICE: i32 = -15;

impl Session {
    pub fn start(mut options: Options, command_pid: Option<u32>) -> Result<Session> {
        kernel::check(options.allow_risky_kernel)?;
        kernel::check_proc()?;
        sys::process::raise_limits();
        sys::process::set_thread_nice(NICE);
        let symbols = setup::read_kernel_symbols();
        let mut tracker = Tracker::new(options.follow_children)?;
        tracker.adopt(&options.selector.resolve()?);
        if let (Selector::Command(words), Some(pid)) = (&options.selector, command_pid) {
            tracker.await_command(pid, words);
        }
        let scoper = Scoper::new(&options, &tracker);
        let modules = tracker.modules.all().to_vec();
        setup::study(&modules);
        let find = |calls: &CallOptions| {
            Functions::find(&calls.patterns, &tracker.modules, options.budget)
        };
        let functions = options.calls.as_ref().map(find).transpose()?;
        let rows = modules
            .iter()
            .filter_map(|module| module.binary())
            .map(|b| b.unwind_rows().len())
            .sum();
        let mut probes = Probes::load(&options, setup::capacity(&options, &tracker, rows))?;
        let failures = probes.abilities.iter().filter_map(|ability| {
            Some(format!("{} are not recorded: {}", ability.serves, ability.failure.as_ref()?))
        });
        let failures: Vec<String> = failures.collect();
        ensure!(
            failures.len() < probes.abilities.len(),
            "{}. See `stalltrace check`",
            failures.join("; ")
        );
        let (maps, cpu_period_ns) = (probes.programs.maps.clone(), setup::cpu_period_ns(&options));
        let mut collector =
            Collector::new(&options, maps.clone(), symbols.join().unwrap_or_default());
        collector.warn_all(failures);
        collector.warn_all(kernel::hides_addresses().then(|| kernel::HIDDEN_ADDRESSES.to_owned()));
        let mut follower = Follower::new(&options, Tables::new(maps.clone()), scoper);
        for module in &modules {
            follower.prepare(module, &mut probes);
        }
        if let (Some(call_options), Some((functions, refused))) = (options.calls.take(), functions)
        {
            functions.arm(&mut probes, &tracker.modules)?;
            collector.warn_all(
                refused
                    .iter()
                    .map(|name| format!("{name} is not traced: it has no safe place for a probe")),
            );
            collector.calls = Some(Calls::new(call_options, functions));
        }
        command_pid.into_iter().try_for_each(|pid| maps.trace(pid, records::Process::default()))?;
        let mut session = Session {
            cadence: Cadence::new(options.budget.is_none()),
            options,
            tracker,
            follower,
            collector,
            probes,
            idle_sums_ns: (0, 0),
            drained: Drained::default(),
            housekeeping_ns: 0,
            cpu_period_ns: [cpu_period_ns; 2],
            end_ns: None,
        };
        sys::trim_heap();
        // The second turn finds children that were forked before the first had told the kernel.
        session.follow();
        session.follow();
        session.begin()?;
        Ok(session)
    }

    fn begin(&mut self) -> Result<()> {
        self.probes.driver.order(Order::Arm);
        self.probes.driver.settle();
        let start_ns = sys::now_ns();
        (self.collector.start_ns, self.idle_sums_ns, self.housekeeping_ns) =
            (start_ns, (start_ns, start_ns), start_ns);
        self.collector.maps.knobs.set(Knob::RECORDING, true);
        self.find_sleepers()
    }
}
