//! What the start and the stop of a recording take from other processes.
//!
//! Both are plain work on a CPU, and cost nobody anything if one was free.

use crate::capture::{Capture, Overhead};
use crate::collect::Options;
use crate::process::procfs;
use crate::sys;
use std::time::Duration;

/// The kernel counts idle time in steps of 10 ms, so a shorter span tells too little.
const SHORTEST_SPAN_NS: u64 = 200_000_000;
/// A recording without a set end pays for its start and stop in this time.
const USUAL_LENGTH: Duration = Duration::from_secs(30);
/// A shorter one cannot pay for them however little it samples, and needs all the samples that it has.
const SHORTEST_PLANNED: Duration = Duration::from_secs(8);
/// The stop's usual share of the start's CPU time.
const STOP_PER_START: f64 = 0.3;

/// The time so far of the CPUs that we may run on.
#[derive(Clone, Copy)]
pub struct Reading {
    at_ns: u64,
    cpus: usize,
    idle_ns: u64,
    own_ns: u64,
}

impl Reading {
    pub fn now() -> Reading {
        let (cpus, idle_ns) = procfs::idle_ns(&procfs::allowed_cpus(std::process::id()));
        Reading { at_ns: sys::now_ns(), cpus: cpus.max(1), idle_ns, own_ns: sys::process_cpu_ns() }
    }

    /// What has passed since an earlier reading: on the clock, idle, and as our CPU time.
    fn since(self, earlier: Reading) -> [f64; 3] {
        let times_ns = |own: Reading| [own.at_ns, own.idle_ns, own.own_ns];
        std::array::from_fn(|at| times_ns(self)[at].saturating_sub(times_ns(earlier)[at]) as f64)
    }
}

#[derive(Clone, Copy)]
pub struct Ends {
    began: Reading,
    live: Reading,
    /// When the recording ended.
    stopped: Option<Reading>,
    /// The length of a recording whose plan has yet to allow for them.
    unplanned: Option<Duration>,
}

impl Ends {
    pub fn new(began: Reading, live: Reading, options: &Options) -> Ends {
        let length = options.duration.or(options.keep).unwrap_or(USUAL_LENGTH);
        Ends {
            began,
            live,
            stopped: None,
            unplanned: Some(length).filter(|all| *all >= SHORTEST_PLANNED),
        }
    }

    pub fn note_stop(&mut self) {
        self.stopped = Some(Reading::now());
    }

    /// The share of our CPU time that others would have used: none if they left a whole CPU idle.
    fn contention(&self, now: Reading) -> f64 {
        let [wall_ns, idle_ns, _] = now.since(self.live);
        (1.0 - idle_ns / wall_ns.max(1.0)).max(0.0)
    }

    /// For each CPU. The load may have begun only after the start, and then left the CPUs idle during it.
    fn start_ns(&self, now: Reading) -> f64 {
        let [wall_ns, idle_ns, own_ns] = self.live.since(self.began);
        let left_ns = (wall_ns * now.cpus as f64 - own_ns).max(1.0);
        own_ns * self.contention(now).min(1.0 - idle_ns / left_ns).max(0.0) / now.cpus as f64
    }

    /// Gives the share of a CPU that they will have taken, once and as soon as that can be told.
    pub fn take_reserve(&mut self, now_ns: u64) -> Option<f64> {
        let is_due = now_ns >= self.live.at_ns + SHORTEST_SPAN_NS;
        let length = self.unplanned.take_if(|_| is_due)?;
        Some(self.reserve(Reading::now(), length))
    }

    fn reserve(&self, now: Reading, length: Duration) -> f64 {
        (1.0 + STOP_PER_START) * self.start_ns(now) / length.as_nanos() as f64
    }

    /// Adds them to a capture's overhead. It is yet to be written and reported, which takes about as long
    /// as it took to put together.
    pub fn state(&self, capture: &mut Capture, assembled_cpu_ns: u64) {
        let now = self.stopped.unwrap_or_else(Reading::now);
        let stop_ns = self.stopped.map_or(0.0, |stopped| {
            let [assembling_ns, so_far_ns] = [assembled_cpu_ns, sys::process_cpu_ns()]
                .map(|ns| ns.saturating_sub(stopped.own_ns));
            (so_far_ns + assembling_ns) as f64 * self.contention(now) / now.cpus as f64
        });
        for (name, cost_ns) in [(Overhead::START, self.start_ns(now)), (Overhead::STOP, stop_ns)] {
            let share = cost_ns / capture.duration_ns.max(1) as f64;
            capture.overhead_parts.insert(name.into(), share);
            capture.overhead.estimated = (capture.overhead.estimated + share).min(1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::Selector;

    fn reading(ms: [u64; 3]) -> Reading {
        let [at_ns, idle_ns, own_ns] = ms.map(|ms| ms * 1_000_000);
        Reading { at_ns, cpus: 2, idle_ns, own_ns }
    }

    /// A start of 300 ms on two CPUs, of which we had 200.
    fn started(idle_ms: u64, seconds: u64) -> Ends {
        let duration = Some(Duration::from_secs(seconds));
        let options = Options { duration, ..Options::new(Selector::All) };
        Ends::new(reading([0; 3]), reading([300, idle_ms, 200]), &options)
    }

    #[test]
    fn a_start_costs_others_only_the_cpus_that_they_wanted() {
        let start_ms = |during_ms: u64, after_ms: u64| {
            started(during_ms, 10).start_ns(reading([1300, during_ms + after_ms, 210])) / 1e6
        };
        assert_eq!([start_ms(0, 0), start_ms(0, 500)], [100.0, 50.0]);
        // One busy thread, and a load that begins later.
        assert_eq!([start_ms(100, 1000), start_ms(400, 0)], [0.0; 2]);
    }

    #[test]
    fn a_recording_is_planned_for_once_unless_it_is_too_short() {
        let turns = |seconds| {
            let mut ends = started(0, seconds);
            [400, 600, 800].map(|ms| ends.take_reserve(ms * 1_000_000).is_some())
        };
        assert_eq!([turns(10), turns(3)], [[false, true, false], [false; 3]]);
    }
}
