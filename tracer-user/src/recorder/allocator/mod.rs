//! Allocations, frees and slow paths, from steady probes and from windows.

mod fastbins;
mod lifetimes;
mod slow_paths;
mod windows;

use super::ledger::{Key, Ledger, Weight};
use crate::capture::{SizeCount, StackId};
use crate::governor::{Activity, Calibration};
pub use fastbins::Fastbins;
pub use lifetimes::{Lifetimes, MOST_LIVE_BLOCKS};
use rustc_hash::FxHashMap;
pub use slow_paths::{PATHS, SlowPaths};
use stalltrace_common::control::Lane;
pub use windows::{Scaled, Settled, Windows};

#[derive(Clone, Copy, PartialEq)]
pub enum What {
    /// With the bucket of its size.
    Allocation(u8),
    Free,
    Reuse,
    Temporary,
    SlowPath,
}

/// Hits of one lane at one stack. `value` is as in the kernel's sum of that kind.
#[derive(Clone, Copy)]
pub struct Hits {
    pub key: Key,
    pub lane: Lane,
    pub what: What,
    pub count: u64,
    pub value: u64,
}

#[derive(Clone, Default)]
pub struct Tally {
    pub allocations: Ledger,
    pub frees: Ledger,
    pub temporary: Ledger,
    sizes: FxHashMap<(StackId, u8), f64>,
}

impl Tally {
    fn add(&mut self, hits: Hits, (from_ns, to_ns): (u64, u64), weight: Weight) {
        let calls = Weight { value: 0.0, ..weight };
        match hits.what {
            What::Allocation(bucket) => {
                self.allocations.spread(hits.key, from_ns, to_ns, weight);
                *self.sizes.entry((hits.key.stack, bucket)).or_default() += weight.count;
            }
            What::Free => self.frees.spread(hits.key, from_ns, to_ns, calls),
            What::Temporary => self.temporary.spread(hits.key, from_ns, to_ns, calls),
            What::SlowPath | What::Reuse => {}
        }
    }

    fn ledgers(&mut self) -> [&mut Ledger; 3] {
        [&mut self.allocations, &mut self.frees, &mut self.temporary]
    }

    pub fn sizes(&self) -> Vec<SizeCount> {
        let count = |(&(stack, bucket), calls): (_, &f64)| SizeCount {
            stack,
            bucket,
            calls: calls.round() as u64,
        };
        let mut sizes: Vec<SizeCount> = self.sizes.iter().map(count).collect();
        sizes.sort_unstable_by_key(|size| (size.stack, size.bucket));
        sizes
    }
}

#[derive(Default)]
pub struct Allocator {
    counted: Tally,
    /// Kept apart, because all of it is calibrated by one factor that improves to the end.
    scaled: Tally,
    pub calibration: Calibration,
    pub fastbins: Fastbins,
    pub slow_paths: SlowPaths,
    pub lifetimes: Lifetimes,
}

impl Allocator {
    pub fn add_steady(&mut self, hits: Hits, at_ns: u64) {
        self.fastbins.add_steady(hits);
        self.counted.add(hits, (at_ns, at_ns), Weight::seen(hits.count, hits.value));
    }

    pub fn add_window(&mut self, window: &Settled) {
        self.fastbins.add_window(&window.hits);
        self.calibration.add_window(&window.cpus, window.span_ns as f64);
        for Scaled { hits, factor, span_ns, dense, is_new } in &window.hits {
            let weight = Weight::seen(hits.count, hits.value).times(*factor);
            let weight = Weight { observations: (*is_new).into(), lower_bound: *dense, ..weight };
            match hits.what {
                What::SlowPath => self.slow_paths.add_estimate(*hits, *span_ns, weight),
                _ => self.scaled.add(*hits, *span_ns, weight),
            }
        }
    }

    /// From now on, some of a lane's calls go unseen.
    pub fn mark_estimated(&mut self, lane: Lane) {
        if lane.is_slow_path() {
            self.slow_paths.mark_sampled(lane);
        } else {
            self.note_missed_calls();
        }
        self.fastbins.windowed |= lane == Lane::Free;
    }

    /// Some process ran for a while without its probes.
    pub fn note_missed_calls(&mut self) {
        self.counted.ledgers().into_iter().for_each(|ledger| ledger.estimated = true);
    }

    /// All calls, counted and estimated.
    pub fn tally(&self, between_windows: Activity) -> Tally {
        let (factor, bounded) = self.calibration.factor(between_windows);
        // Windows began, and yet all missed the calls that had brought them about.
        let bounded = bounded || (self.fastbins.windowed && self.scaled.sizes.is_empty());
        let mut all = self.counted.clone();
        let scaled = [&self.scaled.allocations, &self.scaled.frees, &self.scaled.temporary];
        for (into, from) in all.ledgers().into_iter().zip(scaled) {
            into.match_slices(from.slice_ns());
            from.rows().for_each(|(key, at_ns, weight)| into.add(key, at_ns, weight.times(factor)));
            if bounded {
                *into = into.map(|key, weight| Some((key, Weight { lower_bound: true, ..weight })));
            }
        }
        for (key, calls) in &self.scaled.sizes {
            *all.sizes.entry(*key).or_default() += calls * factor;
        }
        all
    }
}
