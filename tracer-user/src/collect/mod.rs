//! All I/O with the kernel and with `/proc` during a recording. What is read leaves here as
//! [`Observation`]s.

mod byte_counts;
mod cache;
mod census;
mod files;
mod follower;
mod functions;
mod growth;
mod hazards;
mod marks;
mod memory;
mod options;
mod outlook;
mod pattern;
mod pause;
mod queues;
mod refusal;
mod requests;
mod resources;
mod scope;
mod servers;
mod settings;
mod setup;
mod shapes;
mod sight;
mod sleepers;
mod snapshot;
mod stacks;
mod start;
mod stops;
mod sums;
mod surroundings;
mod symbolize;
mod system_calls;
mod threads;
mod translate;
mod unexplained;
mod waiters;

pub use options::{CallOptions, Kinds, Options};
pub use outlook::{abilities, host_spots, process_spots};
pub use resources::check_descriptors;
pub use symbolize::{Detail, Namer, NewCode};

use crate::budget::{Cadence, Costs, Settings};
use crate::capture::{Aspect, LockKind};
use crate::observation::{Block, Code, Observation, Place, ProbeSet, Waiter};
use crate::probes::{Maps, Notice, Order};
use crate::process::Tracker;
use crate::sys;
use anyhow::Result;
use byte_counts::ByteCounts;
use census::Census;
use follower::Follower;
use functions::Functions;
use growth::Search;
use memory::MemoryReader;
use queues::Looks;
use setup::Probes;
use sleepers::{CROWD_AGE_NS, Sleepers};
use stalltrace_common::records::Thread;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use stops::Stops;
use sums::Sums;
use surroundings::Surroundings;
use translate::Translator;

const HOUSEKEEPING_NS: u64 = 2_000_000_000;
/// With this many threads, every turn is a long piece of work.
const MANY_THREADS: usize = 1000;
/// Between so many events we look for new code, whose table the kernel is waiting for.
const EVENTS_PER_TURN: usize = 2000;

pub trait Sink {
    fn take(&mut self, observation: Observation);

    /// For a wait whose stack has been taken in: the kind of its lock, if a thread holds that.
    fn awaited_lock(&self, waiter: &Waiter) -> Option<LockKind>;

    fn is_memory_growing(&self) -> bool;

    /// The blocks that are to be looked at by some time, each with the size that was asked for.
    fn blocks_due(&self, at_ns: u64) -> Vec<(Block, u64)>;
}

pub struct Collector {
    pub cadence: Cadence,
    options: Options,
    maps: Arc<Maps>,
    tracker: Tracker,
    follower: Follower,
    translator: Translator,
    sleepers: Sleepers,
    census: Census,
    stops: Stops,
    byte_counts: ByteCounts,
    /// `None` unless the allocator is recorded.
    memory: Option<MemoryReader>,
    search: Search,
    looks: Looks,
    settings_due_ns: u64,
    sums: Sums,
    surroundings: Surroundings,
    functions: Option<Functions>,
    settings: Settings,
    /// Those that have yet to be observed.
    costs: Costs,
    overhead_ns: f64,
    start_ns: u64,
    end_ns: Option<u64>,
    housekeeping_ns: u64,
    // Last, since taking the probes down is slow.
    probes: Probes,
}

impl Collector {
    pub fn start_ns(&self) -> u64 {
        self.start_ns
    }

    pub fn since_start(&self, time_ns: u64) -> u64 {
        time_ns.saturating_sub(self.start_ns)
    }

    /// The time taken from the target so far.
    pub fn overhead_ns(&self) -> u64 {
        self.overhead_ns as u64
    }

    /// The pids and names of the targets, first those that were asked for.
    pub fn processes(&self) -> Vec<(u32, String)> {
        let mut all: Vec<_> = self.tracker.known().collect();
        all.sort_by_key(|process| (!process.is_top, process.pid));
        all.into_iter().map(|process| (process.pid, process.name.clone())).collect()
    }

    /// Sets this thread's priority, for a long piece of work or for the usual turns.
    pub fn choose_priority(&self, is_long: bool) {
        let threads: usize = self.tracker.live().map(|process| process.live_threads.len()).sum();
        if is_long || threads >= MANY_THREADS {
            resources::be_fair()
        } else {
            resources::be_prompt()
        }
    }

    /// No target is left, and none is to come.
    pub fn is_deserted(&self) -> bool {
        self.tracker.is_deserted()
    }

    /// These become readable when the ring is filling up, or holds what cannot wait.
    pub fn events_fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.probes.events.fd(), self.probes.driver.closed_windows.as_fd()]
    }

    /// These become readable when any process forks, exits or maps code.
    pub fn news_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.tracker.fds()
    }

    pub fn take_log(&mut self) -> Vec<String> {
        self.probes.events.take_log()
    }

    pub fn next_tick_ns(&self, now_ns: u64) -> u64 {
        self.next_drain_ns().min(self.census.due_ns().unwrap_or(now_ns + self.cadence.tick_ns()))
    }

    pub fn set_cpu_period(&self, period_ns: u64) {
        self.probes.driver.order(Order::CpuPeriodNs(period_ns));
    }

    pub fn sample_densely(&self) {
        self.probes.driver.order(Order::Lift);
    }

    /// The locations from the `known`th on, and the modules that they lie in.
    pub fn new_code(&self, known: usize) -> NewCode {
        self.with_modules(self.translator.stacks.locations()[known..].to_vec())
    }

    pub fn with_modules(&self, locations: Vec<Code>) -> NewCode {
        let recognised = self.translator.servers.functions().collect();
        NewCode { locations, recognised, modules: self.tracker.modules.all().to_vec() }
    }

    fn flush(&mut self, sink: &mut dyn Sink) {
        self.translator.out.drain(..).for_each(|observation| sink.take(observation));
    }

    fn steady(&self) -> ProbeSet {
        ProbeSet::of(|probe| self.maps.control.is_steady(probe))
    }

    fn follow(&mut self) {
        let now_ns = sys::now_ns();
        self.tracker.catch_up(now_ns);
        if self.tracker.has_new_code() {
            self.cadence.note_new_code();
            self.check_real_time();
        }
        self.tracker.bind_allocators();
        self.follower.follow(&mut self.tracker, now_ns, &mut self.probes, &mut self.translator);
    }

    /// Reads the ring, up to what it held at the start if the kernel fills it faster.
    pub fn read_events(&mut self, sink: &mut dyn Sink) {
        for _ in 0..=self.maps.capacity.ring_bytes as usize / 64 / EVENTS_PER_TURN {
            if self.end_ns.is_none() {
                self.check_debugger();
                self.follow();
            }
            self.translator.steady = self.steady();
            let Collector { probes, translator, tracker, follower, sleepers, .. } = self;
            let is_empty = probes.events.read(EVENTS_PER_TURN, |event| {
                translator.event(event, tracker, &follower.tables, sleepers);
                translator.out.drain(..).for_each(|observation| sink.take(observation));
            });
            if is_empty {
                break;
            }
            self.drain_sums_if_due();
        }
        self.look_at_blocks(sink);
        self.read_notices();
        self.observe_drained_sums(sink);
        self.flush(sink);
    }

    fn read_notices(&mut self) {
        for notice in self.probes.driver.notices.try_iter() {
            let out = &mut self.translator.out;
            match notice {
                Notice::Window(window) => out.push(Observation::Window(window)),
                Notice::Windowed(probe) => out.push(Observation::Windowed(probe)),
                Notice::Warning(warning) => out.push(Observation::Warning(warning)),
                Notice::NotArmed(why) => self.translator.miss(Aspect::Allocations, why),
                Notice::Debugged(pid) => {
                    self.follower.withdraw(
                        Some(hazards::debugged(pid)),
                        &self.probes,
                        &mut self.translator,
                    );
                }
                Notice::Interrupted => {
                    out.push(Observation::MissedCalls);
                    self.translator.warn(
                        "the tracer was stopped or starved for a while, and missed the allocator's \
                         calls meanwhile",
                    );
                }
                Notice::Accounted(accounted) => {
                    let costs;
                    (costs, self.settings, self.translator.traps_ns) = *accounted;
                    self.cadence.thinning = self.settings.thinning;
                    self.overhead_ns += costs.total_ns();
                    self.costs.add(&costs);
                }
            }
        }
    }

    fn observe_costs(&mut self) {
        self.translator.out.push(Observation::Costs(Box::new(std::mem::take(&mut self.costs))));
    }

    /// Does the work that is not done at every tick. True if the sums were drained.
    pub fn tend(&mut self, now_ns: u64, sink: &mut dyn Sink) -> Result<bool> {
        self.release_doomed_files();
        self.look_for_stops_if_due(now_ns);
        let drained = self.drain_sums_if_due();
        if drained {
            self.read_memory(false);
            self.search_if_growing(sink);
            self.follower.review_scope(&self.tracker, &self.probes, self.sums.last_gap_ns());
            if self.tracker.adopt_newcomers(&self.options.selector) {
                self.follow();
                self.find_sleepers(sink)?;
            }
        }
        if now_ns - self.housekeeping_ns >= HOUSEKEEPING_NS {
            self.housekeeping_ns = now_ns;
            self.surroundings.check_cpus(&mut self.translator);
            if self.surroundings.review_limits(&self.tracker)
                && self.probes.programs.can_see_throttling
            {
                self.maps.control.watch_throttling();
            }
            self.read_settings_if_due(now_ns);
            self.check_real_time();
            self.choose_priority(false);
            self.tracker.forget_old(now_ns);
            self.follower.tables.retire_unused()?;
        }
        Ok(drained)
    }

    pub fn disarm_functions(
        &mut self,
        functions: Vec<Place>,
        at_ns: u64,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let Some(traced) = &mut self.functions else { return Ok(()) };
        traced.remove(&functions);
        traced.arm(&mut self.probes, &self.tracker.modules)?;
        self.probes.driver.settle();
        self.read_events(sink);
        sink.take(Observation::Disarmed { at_ns, functions });
        Ok(())
    }

    /// Begins a wait for each thread that was asleep before it was traced.
    fn find_sleepers(&mut self, sink: &mut dyn Sink) -> Result<()> {
        if self.tracker.live().next().is_some() {
            self.take_census(sink)?;
            self.catch_sleepers(CROWD_AGE_NS, sink)?;
        }
        Ok(())
    }

    /// The threads that are off the CPU.
    fn waiting_threads(&self) -> Result<Vec<Thread>> {
        let mut threads = self.maps.threads()?;
        threads.retain(|thread| self.options.kinds.wait && thread.since_ns != 0);
        Ok(threads)
    }

    fn catch_sleepers(&mut self, crowd_age_ns: u64, sink: &mut dyn Sink) -> Result<()> {
        let threads = self.waiting_threads()?;
        // A thread's earlier wait must have found its stack before that is replaced.
        self.read_events(sink);
        self.sleepers.catch_all(threads, crowd_age_ns, &self.tracker, &mut self.translator);
        Ok(())
    }
}
