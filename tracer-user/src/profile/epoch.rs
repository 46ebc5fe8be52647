//! An epoch holds what was observed in about a second.
//!
//! Its weights are not yet scaled. It holds the evidence for that too, and all of it adds up, so
//! any run of epochs merges into one that can be scaled on its own. Weights keep their own times:
//! a long wait is observed at its end, and spread over the slices that it spanned.

use super::allocator::AllocatorSums;
use super::blockers::Blockers;
use super::longest::Longest;
use super::waits::WaitSums;
use super::weights::Weights;
use crate::budget::Costs;
use crate::capture::Run;
use std::collections::BTreeMap;

const EPOCH_NS: u64 = 1_000_000_000;
/// Past this many readings, a gauge keeps every other one.
const MOST_READINGS: usize = 1024;

#[derive(Default)]
pub struct Epoch {
    pub waits: WaitSums,
    pub blockers: Blockers,
    pub allocator: AllocatorSums,
    pub cpu: Weights,
    pub runs: Longest<Run>,
    pub page_faults: Weights,
    /// By name and subject.
    pub gauges: BTreeMap<(String, String), Vec<(u64, u64)>>,
    pub costs: Costs,
}

impl Epoch {
    pub fn merge(&mut self, later: Epoch) {
        self.waits.merge(&later.waits);
        self.blockers.merge(later.blockers);
        self.allocator.merge(&later.allocator);
        self.cpu.merge(&later.cpu, 1.0);
        self.runs.merge(&later.runs);
        self.page_faults.merge(&later.page_faults, 1.0);
        self.costs.add(&later.costs);
        for (gauge, new) in later.gauges {
            let readings = self.gauges.entry(gauge).or_default();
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

    pub fn close(&mut self) {
        self.closed.merge(std::mem::take(&mut self.current));
    }

    pub fn closed(&self) -> &Epoch {
        &self.closed
    }
}
