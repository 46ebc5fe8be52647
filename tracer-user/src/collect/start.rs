//! From the options to a recording that runs.

use super::byte_counts::ByteCounts;
use super::census::Census;
use super::follower::Follower;
use super::functions::Functions;
use super::growth::Search;
use super::memory::MemoryReader;
use super::queues::Looks;
use super::scope::Scoper;
use super::setup::{self, CPU_CLOCK, PAGE_FAULTS, Probes, SCHEDULER, UPROBES};
use super::sleepers::Sleepers;
use super::stacks::StackReader;
use super::sums::Sums;
use super::surroundings::Surroundings;
use super::translate::Translator;
use super::{CallOptions, Collector, Options, Sink, resources, sight};
use crate::budget::{Cadence, Costs, DEFAULT_BUDGET, Settings};
use crate::observation::{Observation, Start, TracedCalls};
use crate::probes::{Order, Tables, kernel};
use crate::process::{Selector, Tracker};
use crate::sys;
use anyhow::{Result, ensure};
use stalltrace_common::records;

impl Collector {
    pub fn start(
        options: Options,
        command_pid: Option<u32>,
        sink: &mut dyn Sink,
    ) -> Result<Collector> {
        kernel::check(options.allow_risky_kernel)?;
        kernel::check_proc()?;
        resources::be_fair();
        let symbols = setup::read_kernel_symbols();
        let mut tracker = Tracker::new(options.follow_children)?;
        // A rolling window outlives the restarts of its targets.
        if options.keep.is_some() && matches!(options.selector, Selector::Name(_)) {
            tracker.expect_namesakes();
        }
        tracker.adopt(&options.selector.resolve()?);
        if let (Selector::Command(words), Some(pid)) = (&options.selector, command_pid) {
            tracker.await_command(pid, words);
        }
        resources::check_descriptors()?;
        resources::check_memory(resources::memory_bytes(&setup::capacity(&options, &tracker, 0)))?;
        let mut scoper = Scoper::new(&options, &tracker);
        let modules = tracker.modules.all().to_vec();
        let mut servers = setup::study(&modules, options.without_tables);
        servers.reads_sessions = options.statements;
        let find = |calls: &CallOptions| Functions::find(&calls.patterns, &tracker);
        let functions = options.calls.as_ref().map(find).transpose()?;
        let rows = modules
            .iter()
            .filter_map(|module| module.binary())
            .map(|b| b.unwind_rows().len())
            .sum();
        let capacity = setup::capacity(&options, &tracker, rows);
        resources::check_memory(capacity.kernel_bytes(aya::util::nr_cpus().unwrap_or(1)))?;
        let mut probes = Probes::load(&options, capacity)?;
        let failures = probes.abilities.iter().filter_map(|ability| {
            Some((
                ability.aspect(),
                format!("{} are not recorded: {}", ability.serves, ability.failure.as_ref()?),
            ))
        });
        let failures: Vec<_> = failures.collect();
        ensure!(
            failures.len() < probes.abilities.len(),
            "{}. See `stalltrace check`",
            failures.into_iter().map(|(_, why)| why).collect::<Vec<_>>().join("; ")
        );
        scoper.by_process = probes.uprobes.as_ref().is_some_and(|uprobes| uprobes.are_links());
        let maps = probes.programs.maps.clone();
        let stacks = StackReader::new(symbols(), functions.is_some());
        let mut translator = Translator::new(stacks, servers);
        translator.threads.splits_by_name = functions.is_none();
        for (aspect, why) in failures.into_iter().chain(sight::of_host()) {
            translator.miss(aspect, why);
        }
        let mut follower = Follower::new(&options, Tables::new(maps.clone()), scoper);
        for module in &modules {
            follower.prepare(module, &mut probes);
        }
        if let Some((functions, refused)) = &functions {
            functions.arm(&mut probes, &tracker.modules)?;
            for name in refused {
                translator.warn(format!(
                    "{name} is not traced: it has no safe place for a probe, or its code was \
                     moved to other pages"
                ));
            }
        }
        command_pid.into_iter().try_for_each(|pid| maps.trace(pid, records::Process::default()))?;
        let mut collector = Collector {
            cadence: Cadence::new(options.budget.is_none()),
            sleepers: Sleepers::new(maps.clone(), options.budget),
            settings: Settings::initial(options.cpu_period().period_ns()),
            surroundings: Surroundings::new(&tracker),
            memory: options
                .kinds
                .alloc
                .then(|| MemoryReader::new(options.budget.unwrap_or(DEFAULT_BUDGET))),
            search: Search::default(),
            functions: functions.map(|(functions, _)| functions),
            options,
            maps,
            tracker,
            follower,
            translator,
            probes,
            census: Census::new(None, 0),
            stops: Default::default(),
            byte_counts: ByteCounts::default(),
            looks: Looks::default(),
            settings_due_ns: 0,
            sums: Sums::default(),
            costs: Costs::default(),
            overhead_ns: 0.0,
            start_ns: 0,
            end_ns: None,
            housekeeping_ns: 0,
        };
        sys::trim_heap();
        // The second turn finds children that were forked before the first had told the kernel.
        collector.follow();
        collector.follow();

        collector.choose_priority(false);
        collector.begin(sink)?;
        Ok(collector)
    }

    fn begin(&mut self, sink: &mut dyn Sink) -> Result<()> {
        self.probes.driver.order(Order::Arm);
        self.probes.driver.settle();
        self.read_notices();
        let start_ns = sys::now_ns();
        self.tracker.catch_up(start_ns);
        self.tracker.forget_earlier_names();
        self.maps.control.set_recording(true);
        (self.start_ns, self.sums, self.housekeeping_ns) =
            (start_ns, Sums::new(start_ns), start_ns);
        // A tree of calls shows each wait inside it.
        let may_leave = self.options.calls.is_none()
            && self.probes.hooks.as_ref().is_some_and(|hooks| hooks.can_leave());
        self.census = Census::new(self.options.budget.filter(|_| may_leave), start_ns);
        self.probes.hooks.iter_mut().for_each(|hooks| _ = hooks.take_cost_ns(self.probes.traps));
        sink.take(Observation::Start(Box::new(self.describe())));
        self.find_sleepers(sink)?;
        self.begin_stops();
        self.begin_byte_counts();
        self.read_memory(false);
        self.search_if_growing(sink);
        self.surroundings.read(start_ns, &mut self.translator.out);
        self.flush(sink);
        Ok(())
    }

    fn describe(&self) -> Start {
        let Options { kinds, budget, lifetimes, timeline, .. } = self.options;
        let calls = self.options.calls.as_ref().zip(self.functions.as_ref());
        Start {
            at_ns: self.start_ns,
            unix_ns: sys::unix_ns(),
            tool_version: env!("CARGO_PKG_VERSION").to_owned(),
            cpus: self.surroundings.cpus(),
            without_tables: self.options.without_tables,
            budget,
            keep_ns: self.options.keep.map(|keep| keep.as_nanos() as u64),
            allocations: self.probes.source(kinds.alloc, UPROBES),
            page_faults: self.probes.source(kinds.alloc, PAGE_FAULTS),
            waits: self.probes.source(kinds.wait, SCHEDULER),
            cpu: self.probes.source(kinds.cpu, CPU_CLOCK),
            lifetimes,
            timeline,
            calls: calls.map(|(options, functions)| TracedCalls {
                slower_than_ns: options.slower_than_ns,
                report_steps: options.report_steps,
                functions: functions.describe(),
            }),
        }
    }
}
