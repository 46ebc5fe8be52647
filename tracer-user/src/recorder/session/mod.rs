//! One recording's state, from the start to the stop, and the work that it does each turn.

mod start;

use super::Options;
use super::cadence::Cadence;
use super::calls::Calls;
use super::collector::Collector;
use super::follower::Follower;
use super::setup::{FINE_CPU_PERIOD_NS, Probes, SCHEDULER, TASK_ITERATOR};
use super::sleepers::{PATIENCE_NS, Workshop};
use crate::probes::{Knob, Order};
use crate::sys;
use crate::target::Tracker;
use anyhow::Result;
use stalltrace_common::records::{Sum, SumKey, Thread, sum_kind};

const HOUSEKEEPING_NS: u64 = 2_000_000_000;
/// Between so many events we look for new code, whose table the kernel is waiting for.
const EVENTS_PER_TURN: usize = 2000;
/// Sums that wait until the ring has been read, which holds their stacks.
#[derive(Default)]
struct Drained {
    /// Each with its time from the start.
    sums: Vec<(SumKey, Sum, u64)>,
    until_ns: Option<u64>,
}

pub struct Session {
    pub options: Options,
    pub tracker: Tracker,
    pub follower: Follower,
    pub collector: Collector,
    pub probes: Probes,
    pub cadence: Cadence,
    /// The span over which the idle set of sums was filled.
    idle_sums_ns: (u64, u64),
    drained: Drained,
    housekeeping_ns: u64,
    /// The usual period of CPU samples, and the present one.
    cpu_period_ns: [u64; 2],
    pub end_ns: Option<u64>,
}

impl Session {
    fn find_sleepers(&mut self) -> Result<()> {
        if self.probes.can(SCHEDULER)
            && self.probes.can(TASK_ITERATOR)
            && self.tracker.live().next().is_some()
        {
            self.probes.programs.find_sleepers()?;
            self.catch_sleepers(PATIENCE_NS)?;
        }
        Ok(())
    }

    /// The threads that are off the CPU.
    pub fn waiting_threads(&self) -> Result<Vec<Thread>> {
        let mut threads = self.collector.maps.threads()?;
        threads.retain(|thread| self.options.kinds.wait && thread.since_ns != 0);
        Ok(threads)
    }

    /// Takes the stacks of the open waits, but for a crowd of those that are a small part of the time.
    pub fn catch_for_draft(&mut self) -> Result<()> {
        self.catch_sleepers(PATIENCE_NS.min(self.collector.since_start(sys::now_ns()) / 10))
    }

    fn catch_sleepers(&mut self, patience_ns: u64) -> Result<()> {
        let threads = self.waiting_threads()?;
        // A thread's earlier wait must have found its stack before that is replaced.
        self.read_events();
        let Collector { maps, sleepers, intake, stacks, .. } = &mut self.collector;
        let mut workshop = Workshop { tracker: &self.tracker, intake, stacks };
        sleepers.catch_all(threads, patience_ns, maps, &mut workshop);
        Ok(())
    }

    fn follow(&mut self) {
        let now_ns = sys::now_ns();
        self.tracker.catch_up(now_ns);
        if self.tracker.has_new_code() {
            self.cadence.note_new_code();
        }
        self.follower.follow(&mut self.tracker, now_ns, &mut self.probes, &mut self.collector);
    }

    /// Reads the ring, up to what it held at the start if the kernel fills it faster.
    pub fn read_events(&mut self) {
        let most_turns = self.collector.maps.capacity.ring_bytes as usize / 64 / EVENTS_PER_TURN;
        for _ in 0..=most_turns {
            if self.end_ns.is_none() {
                self.follow();
            }
            let Session { probes, collector, tracker, follower, .. } = self;
            if probes.events.read(EVENTS_PER_TURN, |event| {
                _ = collector.event(event, tracker, &follower.tables)
            }) {
                break;
            }
            self.drain_sums_if_due();
        }
        self.probes.driver.notices.try_iter().for_each(|notice| self.collector.notice(notice));
        if let Some(drained_ns) = self.drained.until_ns.take() {
            for (key, sum, at_ns) in std::mem::take(&mut self.drained.sums) {
                self.collector.sum(&key, &sum, at_ns, &mut self.tracker);
            }
            self.collector.settle_windows(drained_ns, None);
        }
    }

    /// Does what is due, and gives the time of the next tick.
    pub fn tick(&mut self, now_ns: u64) -> Result<u64> {
        let Collector { maps, sleepers, intake, stacks, costs, .. } = &mut self.collector;
        self.cadence.thinning = costs.thinning.max(1);
        if self.options.kinds.wait {
            let mut workshop = Workshop { tracker: &self.tracker, intake, stacks };
            sleepers.look(maps, &self.cadence, &mut workshop);
        }
        self.disarm_costly_functions(now_ns)?;
        if self.drain_sums_if_due() {
            self.adapt_cpu_period();
            let (from_ns, to_ns) = self.idle_sums_ns;
            self.follower.review_scope(&self.tracker, &self.probes, to_ns - from_ns);
            self.adopt_newcomers()?;
        }
        if now_ns - self.housekeeping_ns >= HOUSEKEEPING_NS {
            self.housekeeping_ns = now_ns;
            self.tracker.forget_old(now_ns);
            self.follower.tables.retire_unused()?;
        }
        Ok(self.next_drain_ns().min(now_ns + self.cadence.tick_ns()))
    }

    fn disarm_costly_functions(&mut self, now_ns: u64) -> Result<()> {
        let at_ns = self.collector.since_start(now_ns);
        let Some(calls) = &mut self.collector.calls else { return Ok(()) };
        let dropped = calls.functions.drop_costly(at_ns);
        if !dropped.is_empty() {
            calls.functions.arm(&mut self.probes, &self.tracker.modules)?;
            self.probes.driver.settle();
            self.read_events();
            self.collector.with_calls(&self.tracker, |calls, scene| {
                calls.gap_everywhere(at_ns, scene);
                calls.note(format!(
                    "{} broke the budget, and was disarmed. Raise --budget to see it",
                    dropped.join(", ")
                ));
            });
        }
        Ok(())
    }

    fn adopt_newcomers(&mut self) -> Result<()> {
        if self.options.selector.is_open() && self.tracker.adopt_newcomers(&self.options.selector) {
            self.follow();
            self.find_sleepers()?;
        }
        Ok(())
    }

    fn next_drain_ns(&self) -> u64 {
        let (gap_ns, last_ns) = (self.cadence.drain_ns(), self.idle_sums_ns.1);
        last_ns + gap_ns - (last_ns - self.collector.start_ns) % gap_ns
    }

    fn drain_sums_if_due(&mut self) -> bool {
        let now_ns = sys::now_ns();
        let is_due = self.end_ns.is_none() && now_ns >= self.next_drain_ns();
        if is_due {
            self.drain_sums(now_ns);
        }
        is_due
    }

    fn drain_sums(&mut self, now_ns: u64) {
        let (from_ns, to_ns) = self.idle_sums_ns;
        let at_ns = self.collector.since_start(from_ns.midpoint(to_ns));
        if let Err(error) =
            self.collector.maps.drain_sums(|key, sum| self.drained.sums.push((*key, *sum, at_ns)))
        {
            self.collector.warn(format!("some sums could not be read: {error}"));
        }
        let sums = &self.drained.sums;
        let wait_sums = sums.iter().filter(|(key, ..)| key.kind == sum_kind::WAIT).count();
        let capacity = f64::from(self.collector.maps.capacity.sums);
        if self.end_ns.is_none() {
            self.cadence.note_drain(
                self.collector.since_start(now_ns),
                wait_sums,
                sums.len() as f64 / capacity,
            );
        }
        (self.drained.until_ns, self.idle_sums_ns) = (Some(to_ns), (to_ns, now_ns));
    }

    /// Where short calls of a slow path take much of the CPU, only finer samples tell a long one.
    fn adapt_cpu_period(&mut self) {
        const ENOUGH_SAMPLES: u32 = 40;
        let [all, slow] = self.collector.recent_samples;
        if all >= ENOUGH_SAMPLES {
            let usual_ns = self.cpu_period_ns[0];
            let period_ns =
                if slow * 5 > all { (usual_ns / 3).max(FINE_CPU_PERIOD_NS) } else { usual_ns };
            if std::mem::replace(&mut self.cpu_period_ns[1], period_ns) != period_ns {
                self.probes.driver.order(Order::CpuPeriodNs(period_ns));
            }
            self.collector.recent_samples = [0; 2];
        }
    }

    /// Stops the programs, disarms the probes, and reads all that is left.
    pub fn stop(&mut self) {
        if let Err(error) = self.try_stop() {
            self.collector.warn(format!("the last events could not be read: {error:#}"));
        }
        self.collector.with_calls(&self.tracker, Calls::finish);
        self.collector.calls = None;
    }

    fn try_stop(&mut self) -> Result<()> {
        // Once the programs have stopped, nothing tells whether a thread is still asleep.
        let caught = self.catch_for_draft();
        self.collector.maps.knobs.set(Knob::RECORDING, false);
        let end_ns = sys::now_ns();
        self.probes.driver.stop();
        self.follow();
        self.end_ns = Some(end_ns);
        self.drain_sums(end_ns);
        self.drain_sums(end_ns);
        self.read_events();
        for thread in self.collector.maps.threads()? {
            for run in thread.unsummed.iter().filter(|run| run.count > 0) {
                let (mut sum, at_ns) =
                    (Sum::default(), self.collector.since_start(thread.last_switch_ns));
                run.add_to(&mut sum);
                self.collector.sum(&run.key(thread.who), &sum, at_ns, &mut self.tracker);
            }
        }
        self.collector.settle_windows(end_ns, Some(end_ns));
        if self.collector.calls.is_some() {
            for thread in self.waiting_threads()? {
                self.collector.show_open_wait(&thread, end_ns, &mut self.tracker);
            }
        }
        caught
    }
}
