//! Drains the kernel's sums. There are two sets, and one is drained while the other fills.

use super::{Collector, Sink};
use crate::observation::Observation;
use crate::sys;
use anyhow::Result;
use stalltrace_common::records::{Sum, SumKey, sum_kind};

#[derive(Default)]
pub struct Sums {
    /// The span over which the idle set was filled.
    idle_ns: (u64, u64),
    /// These wait until the ring has been read, which holds their stacks. Each has its time.
    drained: Vec<(SumKey, Sum, u64)>,
    drained_until_ns: Option<u64>,
}

impl Sums {
    pub fn new(start_ns: u64) -> Sums {
        Sums { idle_ns: (start_ns, start_ns), ..Sums::default() }
    }

    pub fn skip(&mut self, paused_ns: u64) {
        self.idle_ns = (self.idle_ns.0 + paused_ns, self.idle_ns.1 + paused_ns);
    }

    /// The time between the last two drains.
    pub fn last_gap_ns(&self) -> u64 {
        self.idle_ns.1 - self.idle_ns.0
    }
}

impl Collector {
    pub(super) fn next_drain_ns(&self) -> u64 {
        let (gap_ns, last_ns) = (self.cadence.drain_ns(), self.sums.idle_ns.1);
        last_ns + gap_ns - (last_ns - self.start_ns) % gap_ns
    }

    pub(super) fn drain_sums_if_due(&mut self) -> bool {
        let now_ns = sys::now_ns();
        let is_due = self.end_ns.is_none() && now_ns >= self.next_drain_ns();
        if is_due {
            self.drain_sums(now_ns);
            let drained = &self.sums.drained;
            // The sums of a window are few in the capture, however many their lengths make them here.
            let is_of_a_thread = |key: &SumKey| {
                key.kind == sum_kind::UNSEEN || (key.kind == sum_kind::WAIT && key.window == 0)
            };
            let wait_sums = drained.iter().filter(|(key, ..)| is_of_a_thread(key)).count();
            let filled_share = drained.len() as f64 / f64::from(self.maps.capacity.sums);
            self.cadence.note_drain(self.since_start(now_ns), wait_sums, filled_share);
        }
        is_due
    }

    fn drain_sums(&mut self, now_ns: u64) {
        let (from_ns, to_ns) = self.sums.idle_ns;
        let (drained, at_ns) = (&mut self.sums.drained, from_ns.midpoint(to_ns));
        if let Err(error) = self.maps.drain_sums(|key, sum| drained.push((*key, *sum, at_ns))) {
            self.translator.warn(format!("some sums could not be read: {error}"));
        }
        (self.sums.drained_until_ns, self.sums.idle_ns) = (Some(to_ns), (to_ns, now_ns));
    }

    pub(super) fn observe_drained_sums(&mut self, sink: &mut dyn Sink) {
        let Some(until_ns) = self.sums.drained_until_ns.take() else { return };
        for (key, sum, at_ns) in std::mem::take(&mut self.sums.drained) {
            match key.kind {
                sum_kind::NEIGHBOUR => self.surroundings.add_neighbour(&key, &sum),
                _ => _ = self.translator.sum(&key, sum, at_ns, &mut self.tracker),
            }
            self.flush(sink);
        }
        self.census.release_until(until_ns, &mut self.translator.out);
        self.surroundings.read_if_due(until_ns, &mut self.translator.out);
        self.observe_costs();
        self.translator.out.push(Observation::Drained { until_ns });
    }

    /// Once the programs have stopped: both sets, and what threads had yet to add to them.
    pub(super) fn observe_last_sums(&mut self, end_ns: u64, sink: &mut dyn Sink) -> Result<()> {
        self.drain_sums(end_ns);
        self.drain_sums(end_ns);
        self.read_events(sink);
        for thread in self.maps.threads()? {
            for run in thread.unsummed.iter().filter(|run| run.count > 0) {
                let mut sum = Sum::default();
                run.add_to(&mut sum);
                self.translator.sum(
                    &run.key(thread.who),
                    sum,
                    thread.last_switch_ns,
                    &mut self.tracker,
                );
            }
        }
        Ok(())
    }
}
