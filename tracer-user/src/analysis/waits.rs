//! Time off the CPU, by its reason.

use super::{Analysis, View, heaviest_first};
use crate::capture::Cause;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RunQueue {
    /// Runnable while the CPUs were taken.
    pub waiting_ns: u64,
    /// Runnable while the cgroup's quota was used up.
    pub throttled_ns: u64,
}

impl Analysis<'_> {
    /// Blocked time for each reason, `lock` among them, heaviest first.
    pub fn waits(&self) -> Vec<(&'static str, u64)> {
        heaviest_first(self.samples(View::OffCpu).map(|(sample, wait_ns)| {
            let reason = match sample.cause {
                Cause::Wait(reason) => reason.name(),
                Cause::Lock(_) => "lock",
                Cause::None | Cause::SlowPath(_) | Cause::Throttled => "other",
            };
            (reason, wait_ns)
        }))
    }

    pub fn run_queue(&self) -> RunQueue {
        let mut sums = RunQueue::default();
        for (sample, wait_ns) in self.samples(View::RunQueue) {
            match sample.cause {
                Cause::Throttled => sums.throttled_ns += wait_ns,
                _ => sums.waiting_ns += wait_ns,
            }
        }
        sums
    }
}
