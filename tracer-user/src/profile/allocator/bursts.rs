//! Tells from CPU samples that a thread has begun something which no window has measured.

use crate::capture::{StackId, ThreadId};
use itertools::Itertools;
use rustc_hash::FxHashMap;

/// So many samples in a row under one call are no chance, if that call is rare.
const RUN_SAMPLES: u32 = 3;
const RARE_SHARE: f64 = 0.03;
/// Nothing is rare before this many samples.
const LEAST_SAMPLES: u32 = 20;
/// A window can come just too late, so a call of the allocator that it has missed gets more.
const TRIES_IN_ALLOCATOR: u8 = 6;
/// It takes this long to learn what a window saw.
const RETRY_NS: u64 = 600_000_000;
/// What was last sampled this many periods ago is probably over.
const FRESH_PERIODS: u64 = 4;
const HOT_CALLS: usize = 10;
const MOST_CALLS: usize = 50_000;

/// What a sample fell into.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Call {
    /// The node of the innermost function's caller.
    Plain(u32),
    /// The allocator, by the stack that its probe has, which no window has seen.
    Unmeasured(StackId),
}

#[derive(Clone, Copy)]
struct Run {
    call: Call,
    samples: u32,
    from_ns: u64,
    fresh_until_ns: u64,
}

#[derive(Default)]
struct Known {
    samples: u32,
    tries: u8,
}

#[derive(Default)]
pub struct Bursts {
    samples: u32,
    calls: FxHashMap<Call, Known>,
    runs: FxHashMap<ThreadId, Run>,
    found: Option<Run>,
    retry_ns: u64,
}

impl Bursts {
    pub fn add_sample(&mut self, thread: ThreadId, call: Call, at_ns: u64, period_ns: u64) {
        if self.calls.len() >= MOST_CALLS {
            *self = Bursts::default();
        }
        let goes_on = |run: &&Run| run.call == call && at_ns <= run.fresh_until_ns;
        let earlier = self.runs.get(&thread).filter(goes_on);
        let run = Run {
            call,
            samples: earlier.map_or(0, |run| run.samples) + 1,
            from_ns: earlier.map_or(at_ns.saturating_sub(period_ns / 2), |run| run.from_ns),
            fresh_until_ns: at_ns + FRESH_PERIODS * period_ns,
        };
        self.runs.insert(thread, run);
        let known = self.calls.entry(call).or_default();
        (known.samples, self.samples) = (known.samples + 1, self.samples + 1);
        let is_new = match call {
            Call::Unmeasured(_) => {
                known.samples > 1 && known.tries < TRIES_IN_ALLOCATOR && at_ns >= self.retry_ns
            }
            Call::Plain(_) => {
                let (own, all) = (known.samples - run.samples, self.samples - run.samples);
                run.samples >= RUN_SAMPLES
                    && known.tries == 0
                    && all >= LEAST_SAMPLES
                    && f64::from(own) <= RARE_SHARE * f64::from(all)
            }
        };
        if is_new {
            self.found = Some(run);
        }
    }

    /// The part of the CPU time that lies outside the hottest calls: much of a server's, and none of a loop's. Without samples it may be all.
    pub fn spread(&self) -> f64 {
        let hot = self.calls.values().map(|known| known.samples).k_largest(HOT_CALLS);
        1.0 - f64::from(hot.sum::<u32>()) / f64::from(self.samples.max(1))
    }

    /// When a burst began that is likely to go on still. It is given once.
    pub fn take(&mut self, now_ns: u64) -> Option<u64> {
        let run = self.found.take().filter(|run| now_ns <= run.fresh_until_ns)?;
        self.calls.get_mut(&run.call)?.tries += 1;
        self.retry_ns = now_ns + RETRY_NS;
        Some(run.from_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::builder::MS;

    /// The samples, 10 ms apart, after which a burst is found, and when each began.
    fn found(calls: impl IntoIterator<Item = Call>) -> Vec<(u64, u64)> {
        let mut bursts = Bursts::default();
        let found = (0..).zip(calls).filter_map(|(index, call)| {
            bursts.add_sample(ThreadId(0), call, 10 * MS * index, 10 * MS);
            Some((index, bursts.take(10 * MS * index)? / MS))
        });
        found.collect()
    }

    #[test]
    fn a_run_under_a_new_call_is_a_burst_once() {
        let calls = (0..400).map(|index| Call::Plain(u32::from(index % 200 >= 195)));
        assert_eq!(found(calls), [(197, 1945)]);
    }

    #[test]
    fn a_server_whose_samples_fall_everywhere_has_none() {
        assert_eq!(found((0..1000).map(Call::Plain)), []);
    }

    #[test]
    fn a_call_of_the_allocator_that_windows_keep_missing_gets_a_few() {
        let call = |index: usize| [Call::Unmeasured(StackId(9)), Call::Plain(1)][index % 2];
        assert_eq!(found((0..1000).map(call)).len(), usize::from(TRIES_IN_ALLOCATOR));
    }

    #[test]
    fn one_that_is_over_gets_no_window() {
        let mut bursts = Bursts::default();
        (0..9).for_each(|at| bursts.add_sample(ThreadId(0), Call::Unmeasured(StackId(9)), at, 1));
        assert_eq!(bursts.take(50), None);
    }
}
