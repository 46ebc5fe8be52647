//! Time off the CPU, by its reason.

use super::profile::heaviest_first;
use super::{Analysis, Site, View};
use crate::capture::{Cause, WaitReason};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RunQueue {
    /// Runnable while the CPUs were taken.
    pub waiting_ns: u64,
    /// Runnable while the cgroup's quota was used up.
    pub throttled_ns: u64,
}

impl<'a> Analysis<'a> {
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

    /// The site that is blocked longest for something that holds up work, as idling does not.
    pub fn busiest_wait(&self) -> Option<(Site<'a>, &'static str)> {
        let heaviest = |reason: WaitReason| {
            let samples =
                self.samples(View::OffCpu).filter(|(s, _)| s.cause == Cause::Wait(reason));
            let stacks = self.sum_stacks(samples).into_iter().map(|s| (s.stack, s.value, false));
            Some((self.sites_of(View::OffCpu, stacks, 1).pop()?, reason.name()))
        };
        let sites = [WaitReason::Disk, WaitReason::PageFault].into_iter().filter_map(heaviest);
        let long = sites.filter(|(site, _)| site.value >= self.capture.duration_ns / 100);
        long.max_by_key(|(site, _)| site.value)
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
