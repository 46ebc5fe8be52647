//! Wake-ups, as the kernel samples them.
//!
//! Past the budget, a wake-up is reported only if its wait spans an instant of a grid that all
//! threads share. For each instant we then know every waiter, and the next release of its lock. The
//! instants are at most 200 ms apart for locks and for longer waits, and up to 8 s for the rest.

use crate::capture::{Cause, Request, StackId, ThreadId};
use crate::profile::estimate::Weight;
use stalltrace_common::records::{LONG_WAIT_NS, WaitClass};

/// A database wakes its waiters to check for deadlocks. A wait that resumes within this goes on.
pub const RESUMED_WITHIN_NS: u64 = 20_000_000;

/// A wait, or a part of one. It counts `gap_ns` for each multiple of that which it spans.
#[derive(Clone, Copy)]
pub struct Interval {
    pub since_ns: u64,
    pub until_ns: u64,
    pub gap_ns: u64,
    /// In a window of the hooks, the like waits that it stands for. Otherwise 1.
    pub times: u64,
    /// The start of the recording, on the same clock.
    pub start_ns: u64,
    /// The whole wait is long enough to be reported on its own.
    pub is_long: bool,
}

impl Interval {
    pub fn new((since_ns, until_ns): (u64, u64), gap_ns: u64, times: u64, start_ns: u64) -> Self {
        let is_long = until_ns - since_ns >= LONG_WAIT_NS;
        // Long waits are watched for outside the windows too.
        let times = if is_long { 1 } else { times.max(1) };
        Interval { since_ns, until_ns, gap_ns, times, start_ns, is_long }
    }

    pub fn is_sampled(&self) -> bool {
        self.gap_ns > 1 || self.times > 1
    }

    /// From the start of the recording.
    pub fn span_ns(&self) -> (u64, u64) {
        (self.since_ns.saturating_sub(self.start_ns), self.until_ns.saturating_sub(self.start_ns))
    }

    pub fn length_ns(&self) -> u64 {
        self.until_ns.saturating_sub(self.since_ns)
    }

    /// The chance that a wait of its length had of being reported.
    pub fn chance(&self) -> f64 {
        (self.length_ns().max(1) as f64 / self.gap_ns as f64).min(1.0) / self.times as f64
    }

    /// The waiting that it stands for.
    pub fn weight_ns(&self) -> u64 {
        let instants = (self.until_ns / self.gap_ns).saturating_sub(self.since_ns / self.gap_ns);
        instants * self.gap_ns * self.times
    }

    /// A time that was found by its grid and its window.
    pub fn weigh(&self, ns: u64) -> Weight {
        let time = Weight::time(ns);
        if self.is_sampled() { time.standing_for(1.0) } else { time }
    }

    pub fn within(&self, from_ns: u64, to_ns: u64) -> Interval {
        let (since_ns, until_ns) = (self.since_ns.max(from_ns), self.until_ns.min(to_ns));
        Interval { since_ns, until_ns, ..*self }
    }
}

#[derive(Clone, Copy)]
pub struct Waker {
    /// `None` for an interrupt, such as a timeout's, and for a task that is not traced.
    pub thread: Option<ThreadId>,
    pub stack: StackId,
    pub request: Request,
}

/// What a thread was blocked on, and where if that stack was taken.
pub type Blocked = (Cause, Option<StackId>);

/// A wait whose end was reported.
#[derive(Clone, Copy)]
pub struct Reported {
    pub thread: ThreadId,
    pub cause: Cause,
    pub stack: Option<StackId>,
    pub class: WaitClass,
    pub interval: Interval,
}
