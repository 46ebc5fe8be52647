//! An epoch holds what was observed in about a second.
//!
//! Its weights are not yet scaled. It holds the samples for that too, and all of it adds up, so
//! any run of epochs merges into one that can be scaled on its own. Weights keep their own times:
//! a long wait is observed at its end, and spread over the slices that it spanned.

use super::allocator::AllocatorSums;
use super::blockers::Blockers;
use super::endpoints::EndpointSums;
use super::longest::Longest;
use super::waits::WaitSums;
use super::weights::Weights;
use crate::budget::Costs;
use crate::capture::Run;
use crate::observation::{OffCpu, Waiter};
use std::collections::{BTreeMap, VecDeque};

const EPOCH_NS: u64 = 1_000_000_000;
/// Past this many readings, a gauge keeps every other one.
const MOST_READINGS: usize = 1024;

#[derive(Default)]
pub struct Epoch {
    pub waits: WaitSums,
    pub blockers: Blockers,
    pub endpoints: EndpointSums,
    pub allocator: AllocatorSums,
    pub cpu: Weights,
    pub runs: Longest<Run>,
    pub page_faults: Weights,
    /// By name and subject.
    pub gauges: BTreeMap<(String, String), Vec<(u64, u64)>>,
    pub costs: Costs,
    /// In a watch, the waits that reach too far back to be spread over slices at once.
    pub lasting_waits: Vec<(Waiter, OffCpu)>,
}

impl Epoch {
    pub fn merge(&mut self, later: &Epoch) {
        self.waits.merge(&later.waits);
        self.blockers.merge(&later.blockers);
        self.endpoints.merge(&later.endpoints);
        self.allocator.merge(&later.allocator);
        self.cpu.merge(&later.cpu);
        self.runs.merge(&later.runs);
        self.page_faults.merge(&later.page_faults);
        self.costs.add(&later.costs);
        self.lasting_waits.extend_from_slice(&later.lasting_waits);
        for (gauge, new) in &later.gauges {
            let readings = self.gauges.entry(gauge.clone()).or_default();
            if readings.len() >= MOST_READINGS {
                *readings = readings.iter().copied().step_by(2).collect();
            }
            readings.extend(new);
        }
    }
}

#[derive(Default)]
pub struct Epochs {
    /// All that are closed, as one.
    closed: Epoch,
    /// In a watch they stay apart instead, each with its start.
    kept: VecDeque<(u64, Epoch)>,
    pub keep_ns: Option<u64>,
    /// When the last one was closed.
    closed_ns: u64,
    pub current: Epoch,
    /// When the current one began, from the start of the recording.
    began_ns: u64,
}

impl Epochs {
    /// True if the current epoch is due to be closed.
    pub fn begin_next(&mut self, now_ns: u64) -> bool {
        let is_due = now_ns >= self.began_ns + EPOCH_NS;
        if is_due {
            self.began_ns = now_ns;
        }
        is_due
    }

    /// `now_ns` is no earlier than anything in it.
    pub fn close(&mut self, now_ns: u64) {
        let (epoch, from_ns) = (std::mem::take(&mut self.current), self.closed_ns);
        self.closed_ns = now_ns.max(from_ns);
        let Some(keep_ns) = self.keep_ns else { return self.closed.merge(&epoch) };
        self.kept.push_back((from_ns, epoch));
        while self.kept.get(1).is_some_and(|(from_ns, _)| from_ns + keep_ns <= now_ns) {
            self.kept.pop_front();
        }
    }

    /// In a watch, the epochs that can hold anything from a time on, and when the first began.
    pub fn since(&self, from_ns: u64) -> (u64, Epoch) {
        let first =
            self.kept.partition_point(|(began_ns, _)| *began_ns <= from_ns).saturating_sub(1);
        let mut all = Epoch::default();
        self.kept.range(first..).for_each(|(_, epoch)| all.merge(epoch));
        (self.kept.get(first).map_or(0, |(began_ns, _)| *began_ns), all)
    }

    pub fn closed(&self) -> &Epoch {
        &self.closed
    }
}
