//! Allocations, frees and slow paths, from steady probes and from windows.

mod calibration;
mod dense;
mod fastbins;
mod lifetimes;
mod slow_paths;
mod survivors;
mod windows;

use super::estimate::Weight;
use super::weights::{Key, Weights, add_all};
use crate::budget::Activity;
use crate::capture::{SizeCount, StackId, ThreadId};
use crate::observation::HitKind;
use calibration::Calibration;
use dense::FastPaths;
use fastbins::Fastbins;
pub use fastbins::Scope;
use lifetimes::Lifetimes;
pub use lifetimes::MOST_LIVE_BLOCKS;
use rustc_hash::FxHashMap;
pub use slow_paths::slow_path_cause;
use slow_paths::{SlowPathSums, SlowPaths};
use stalltrace_common::control::Probe;
use std::collections::BTreeMap;
pub use survivors::Survivors;
pub use windows::Counted;
use windows::{Scaled, Settled, Windows};

/// What pairs one event with a later one.
#[derive(Default)]
pub struct Allocator {
    pub windows: Windows,
    pub slow_paths: SlowPaths,
    pub lifetimes: Lifetimes,
    pub survivors: Survivors,
}

#[derive(Clone, Default)]
pub struct Tally {
    pub allocations: Weights,
    pub frees: Weights,
    pub temporary: Weights,
    sizes: FxHashMap<(StackId, u8), f64>,
}

impl Tally {
    fn add(&mut self, hits: Counted, span_ns: (u64, u64), weight: Weight) {
        let calls = weight.without_value();
        match hits.kind {
            HitKind::Allocation(bucket) => {
                self.allocations.spread(hits.key, span_ns, weight);
                *self.sizes.entry((hits.key.stack, bucket)).or_default() += weight.count;
            }
            HitKind::Free => self.frees.spread(hits.key, span_ns, calls),
            HitKind::Temporary => self.temporary.spread(hits.key, span_ns, calls),
            HitKind::SlowPath | HitKind::Reuse => {}
        }
    }

    fn tables(&mut self) -> [&mut Weights; 3] {
        [&mut self.allocations, &mut self.frees, &mut self.temporary]
    }

    fn merge(&mut self, other: &Tally) {
        self.allocations.merge(&other.allocations);
        self.frees.merge(&other.frees);
        self.temporary.merge(&other.temporary);
        add_all(&mut self.sizes, &other.sizes, usize::MAX);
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
    /// Over time: the periods in which `malloc` needed windows as the count, and the windows as the value.
    coverage: Weights,
    pub fast_paths: FastPaths,
    pub fastbins: Fastbins,
    pub slow_paths: SlowPathSums,
}

impl AllocatorSums {
    pub fn merge(&mut self, other: &AllocatorSums) {
        self.counted.merge(&other.counted);
        self.scaled.merge(&other.scaled);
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
        if window.span_ns > 0 {
            let (key, period_ns) = (
                Key::plain(ThreadId(0), StackId(0)),
                (window.from_ns, window.from_ns + window.span_ns),
            );
            self.coverage.spread(key, period_ns, Weight::seen(1, 0));
            if window.is_new {
                self.coverage.add(key, window.held_ns, Weight::seen(0, 1));
                self.calibration.note_inside(&window.cpus);
            }
        }
        self.calibration.add_window(&window.cpus, window.span_ns as f64);
        for Scaled { hits, chance, span_ns, dense } in &window.hits {
            self.mark_estimated(hits.probe);
            // All the hits of a window are one observation, since they come together or not at all.
            let seen = Weight {
                observations: window.is_new.into(),
                ..Weight::seen(hits.count, hits.value)
            };
            let weight = Weight { lower_bound: *dense, ..seen.sampled(*chance).inferred() };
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

    /// The slices that had no window, although `malloc` needed them then.
    pub fn unsampled_slices(&self, slice_ns: u64, last_slice: u32) -> Vec<u32> {
        let mut windows = BTreeMap::<u32, f64>::new();
        for (_, at_ns, weight) in self.coverage.rows() {
            *windows.entry(last_slice.min((at_ns / slice_ns) as u32)).or_default() += weight.value;
        }
        windows.into_iter().filter_map(|(slice, count)| (count == 0.0).then_some(slice)).collect()
    }

    /// All calls, counted and estimated.
    pub fn tally(&self, activity: Activity) -> Tally {
        let (factor, bounded) = self.calibration.factor(activity);
        // Windows began, and yet all missed the calls that had brought them about.
        let bounded = bounded || (self.fastbins.windowed && self.scaled.sizes.is_empty());
        let mut all = self.scaled.clone();
        all.tables().into_iter().for_each(|table| table.update(|_, weight| weight.times(factor)));
        all.sizes.values_mut().for_each(|calls| *calls *= factor);
        self.fast_paths.raise_bounds(&mut all.allocations);
        all.merge(&self.counted);
        for table in all.tables().into_iter().filter(|_| bounded) {
            table.update(|_, weight| Weight { lower_bound: true, ..weight });
        }
        all
    }
}
