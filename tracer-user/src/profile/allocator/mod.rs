//! Allocations, frees and slow paths, from steady probes and from windows.

mod calibration;
mod coverage;
mod dense;
mod fastbins;
mod lifetimes;
mod slow_paths;
mod survivors;
mod windows;

use super::weights::{Key, Weight, Weights};
use crate::budget::Activity;
use crate::capture::{SizeCount, StackId};
use crate::observation::HitKind;
use calibration::Calibration;
use coverage::Coverage;
use dense::FastPaths;
use fastbins::Fastbins;
pub use fastbins::Scope;
use lifetimes::Lifetimes;
pub use lifetimes::MOST_LIVE_BLOCKS;
use rustc_hash::FxHashMap;
pub use slow_paths::slow_path_cause;
use slow_paths::{SlowPathSums, SlowPaths};
use stalltrace_common::control::Probe;
use survivors::Survivors;
use windows::{Scaled, Settled, Windows};

/// What pairs one event with a later one.
#[derive(Default)]
pub struct Allocator {
    pub windows: Windows,
    pub slow_paths: SlowPaths,
    pub lifetimes: Lifetimes,
    pub survivors: Survivors,
}

/// Hits of one probe at one stack.
#[derive(Clone, Copy)]
pub struct Counted {
    pub key: Key,
    pub probe: Probe,
    pub kind: HitKind,
    pub count: u64,
    pub value: u64,
}

#[derive(Clone, Default)]
pub struct Tally {
    pub allocations: Weights,
    pub frees: Weights,
    pub temporary: Weights,
    sizes: FxHashMap<(StackId, u8), f64>,
}

impl Tally {
    fn add(&mut self, hits: Counted, (from_ns, to_ns): (u64, u64), weight: Weight) {
        let calls = Weight { value: 0.0, ..weight };
        match hits.kind {
            HitKind::Allocation(bucket) => {
                self.allocations.spread(hits.key, from_ns, to_ns, weight);
                *self.sizes.entry((hits.key.stack, bucket)).or_default() += weight.count;
            }
            HitKind::Free => self.frees.spread(hits.key, from_ns, to_ns, calls),
            HitKind::Temporary => self.temporary.spread(hits.key, from_ns, to_ns, calls),
            HitKind::SlowPath | HitKind::Reuse => {}
        }
    }

    fn tables(&mut self) -> [&mut Weights; 3] {
        [&mut self.allocations, &mut self.frees, &mut self.temporary]
    }

    fn merge(&mut self, other: &Tally, factor: f64) {
        self.allocations.merge(&other.allocations, factor);
        self.frees.merge(&other.frees, factor);
        self.temporary.merge(&other.temporary, factor);
        for (key, calls) in &other.sizes {
            *self.sizes.entry(*key).or_default() += calls * factor;
        }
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

/// An epoch's part.
#[derive(Default)]
pub struct AllocatorSums {
    counted: Tally,
    /// Kept apart, because all of it is calibrated by one factor that improves to the end.
    scaled: Tally,
    pub calibration: Calibration,
    pub coverage: Coverage,
    pub fast_paths: FastPaths,
    pub fastbins: Fastbins,
    pub slow_paths: SlowPathSums,
}

impl AllocatorSums {
    pub fn merge(&mut self, other: &AllocatorSums) {
        self.counted.merge(&other.counted, 1.0);
        self.scaled.merge(&other.scaled, 1.0);
        self.calibration.merge(&other.calibration);
        self.coverage.merge(&other.coverage);
        self.fast_paths.merge(&other.fast_paths);
        self.fastbins.merge(&other.fastbins);
        self.slow_paths.merge(&other.slow_paths);
    }

    pub fn add_steady(&mut self, hits: Counted, at_ns: u64) {
        self.fastbins.add_steady(hits, at_ns);
        self.counted.add(hits, (at_ns, at_ns), Weight::seen(hits.count, hits.value));
    }

    pub fn add_window(&mut self, window: &Settled) {
        self.fastbins.add_window(window);
        self.coverage.add_period(window.from_ns, window.from_ns + window.span_ns);
        self.calibration.add_window(&window.cpus, window.span_ns as f64);
        for Scaled { hits, factor, span_ns, dense, is_new } in &window.hits {
            self.mark_estimated(hits.probe);
            let weight = Weight::seen(hits.count, hits.value).times(*factor);
            let weight = Weight { observations: (*is_new).into(), lower_bound: *dense, ..weight };
            match hits.kind {
                HitKind::SlowPath => self.slow_paths.add_estimate(*hits, *span_ns, weight),
                _ => self.scaled.add(*hits, *span_ns, weight),
            }
        }
    }

    /// From now on, some of a probe's calls go unseen.
    pub fn mark_estimated(&mut self, probe: Probe) {
        if probe.is_slow_path() {
            self.slow_paths.mark_sampled(probe);
        } else {
            self.note_missed_calls();
        }
        self.fastbins.windowed |= probe == Probe::Free;
    }

    /// Some process ran for a while without its probes.
    pub fn note_missed_calls(&mut self) {
        self.counted.tables().into_iter().for_each(|weights| weights.estimated = true);
    }

    /// All calls, counted and estimated.
    pub fn tally(&self, activity: Activity) -> Tally {
        let (factor, bounded) = self.calibration.factor(activity);
        // Windows began, and yet all missed the calls that had brought them about.
        let bounded = bounded || (self.fastbins.windowed && self.scaled.sizes.is_empty());
        let mut all = self.counted.clone();
        let mut scaled = Tally::default();
        scaled.merge(&self.scaled, factor);
        self.fast_paths.raise_bounds(&mut scaled.allocations);
        for table in scaled.tables() {
            *table = table.map(|key, weight| Some((key, weight.inferred())));
        }
        all.merge(&scaled, 1.0);
        for table in all.tables().into_iter().filter(|_| bounded) {
            *table = table.map(|key, weight| Some((key, Weight { lower_bound: true, ..weight })));
        }
        all
    }
}
