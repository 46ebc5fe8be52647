//! Allocations, frees and slow paths, from steady probes and from windows.

mod bursts;
mod byte_counts;
mod calibration;
mod cold;
mod fastbins;
mod lifetimes;
mod loops;
mod noise;
mod slow_paths;
mod strata;
mod survivors;
mod windows;

use super::estimate::Weight;
use super::stacks::Stacks;
use super::threads::Threads;
use super::weights::{Key, Weights, add_all};
use crate::budget::Activity;
use crate::capture::{ProcessId, SizeCount, StackId, ThreadId};
use crate::observation::HitKind;
use bursts::Bursts;
pub use bursts::Call;
use calibration::{Calibration, Correction};
pub use cold::ColdCost;
use fastbins::Fastbins;
pub use fastbins::Scope;
use lifetimes::Lifetimes;
pub use lifetimes::MOST_LIVE_BLOCKS;
use loops::{CallCosts, Loops};
use noise::{Noise, Rates};
use rustc_hash::{FxHashMap, FxHashSet};
pub use slow_paths::slow_path_cause;
use slow_paths::{SlowPathSums, SlowPaths};
use stalltrace_common::control::Probe;
use std::collections::BTreeMap;
use std::ops::Range;
use strata::Strata;
pub use survivors::{Proof, Stayed, Survivors};
pub use windows::{Counted, Sampled};
use windows::{Scaled, Settled, Windows};

/// Of all calls.
const MOST_STRAY_SHARE: f64 = 0.25;
const SIZE_MARGIN: f64 = 12.0;

/// What pairs one event with a later one.
#[derive(Default)]
pub struct Allocator {
    pub windows: Windows,
    pub rates: Rates,
    /// Each thread's count of reads and writes at its last CPU sample.
    pub io_calls: FxHashMap<ThreadId, u32>,
    pub bursts: Bursts,
    pub slow_paths: SlowPaths,
    pub lifetimes: Lifetimes,
    pub survivors: Survivors,
}

#[derive(Clone, Default)]
pub struct Tally {
    pub allocations: Weights,
    pub frees: Weights,
    pub temporary: Weights,
    /// The allocations whose sizes are not known: each as one byte, unless they are few.
    pub unsized_allocations: Weights,
    sizes: FxHashMap<(StackId, u8), f64>,
}

impl Tally {
    fn table(&mut self, kind: HitKind) -> Option<&mut Weights> {
        match kind {
            HitKind::Allocation(_) => Some(&mut self.allocations),
            HitKind::Free => Some(&mut self.frees),
            HitKind::Temporary => Some(&mut self.temporary),
            HitKind::SlowPath | HitKind::Reuse => None,
        }
    }

    fn add(&mut self, kind: HitKind, key: Key, span_ns: (u64, u64), weight: Weight) {
        self.table(kind).into_iter().for_each(|table| table.spread(key, span_ns, weight));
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

    /// A few calls of unknown size would make a lower bound of a total that is none, since its other parts
    /// are estimates. So they get the mean size of the others, within a wide margin.
    fn size_stray_calls(&mut self) {
        let [all, stray] = [&self.allocations, &self.unsized_allocations]
            .map(|weights| Weight::sum(weights.rows().map(|row| row.2)));
        if stray.value < MOST_STRAY_SHARE * all.count {
            let mean_bytes = all.value / (all.count - stray.value);
            self.unsized_allocations.update(|_, own| {
                Weight { lower_bound: false, ..own.times(mean_bytes) }
                    .inferred()
                    .within(SIZE_MARGIN)
            });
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
    /// What windows stand for. A merge spreads it into `scaled`, since a period of a watch's has dozens of slices.
    unspread: Vec<(HitKind, Key, (u64, u64), Weight)>,
    pub calibration: Calibration,
    strata: Strata,
    /// Over time: the periods in which `malloc` needed windows as the count, and the windows as the value.
    coverage: Weights,
    /// Of allocations, and of releases.
    loops: [Loops; 2],
    /// The stacks whose allocations size gates have counted.
    pub gated: FxHashSet<StackId>,
    pub fastbins: Fastbins,
    pub slow_paths: SlowPathSums,
}

impl AllocatorSums {
    pub fn merge(&mut self, other: &AllocatorSums) {
        self.counted.merge(&other.counted);
        self.scaled.merge(&other.scaled);
        for &(kind, key, span_ns, weight) in &other.unspread {
            self.scaled.add(kind, key, span_ns, weight);
        }
        self.calibration.merge(&other.calibration);
        self.strata.merge(&other.strata);
        self.coverage.merge(&other.coverage);
        self.loops.iter_mut().zip(&other.loops).for_each(|(sum, part)| sum.merge(part));
        self.gated.extend(&other.gated);
        self.fastbins.merge(&other.fastbins);
        self.slow_paths.merge(&other.slow_paths);
    }

    pub fn loops_of(&mut self, probe: Probe) -> &mut Loops {
        &mut self.loops[usize::from(probe.releases())]
    }

    pub fn add_steady(&mut self, hits: Counted, at_ns: u64) {
        self.fastbins.add_steady(hits, at_ns);
        if hits.probe.is_size_gate() {
            self.gated.insert(hits.key.stack);
        }
        self.counted.add(hits.kind, hits.key, (at_ns, at_ns), hits.weight());
        if let HitKind::Allocation(bucket) = hits.kind {
            *self.counted.sizes.entry((hits.key.stack, bucket)).or_default() += hits.count as f64;
        }
    }

    pub fn add_window(&mut self, window: &Settled, rates: &mut Rates) {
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
        self.calibration.add_window(&window.cpus, window.span_ns as f64, window.cold_factor);
        self.strata.add_window(window);
        let calls = window.unscaled.iter().filter(|own| own.is_call());
        let (releases, allocations): (Vec<_>, Vec<_>) =
            calls.partition(|own| own.kind == HitKind::Free);
        self.loops
            .iter_mut()
            .zip([allocations, releases])
            .for_each(|(own, hits)| own.add_window(&hits));
        for scaled @ Scaled { hits, chance, span_ns } in &window.hits {
            self.mark_estimated(hits.probe);
            // All the hits of a window are one observation, since they come together or not at all.
            let weight = Weight { observations: window.is_new.into(), ..scaled.estimate() };
            match hits.kind {
                HitKind::SlowPath => self.slow_paths.add_estimate(
                    *hits,
                    *span_ns,
                    weight,
                    hits.value as f64 / chance,
                ),
                kind => self.unspread.push((kind, hits.key, *span_ns, weight)),
            }
        }
        for Noise { hits: scaled, deviation } in rates.compare(window) {
            let noise = scaled.estimate().noise(deviation);
            match scaled.hits.kind {
                kind @ (HitKind::Allocation(_) | HitKind::Free | HitKind::Temporary) => {
                    self.unspread.push((kind, scaled.hits.key, scaled.span_ns, noise))
                }
                HitKind::SlowPath | HitKind::Reuse => {
                    self.slow_paths.add_noise(scaled.hits.probe, noise)
                }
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

    /// All calls, counted and estimated, of the epochs that were merged into this one.
    pub fn tally(&self, known: &Known) -> Tally {
        let Known { activity, pair_ns, .. } = *known;
        let Correction { factor, margin, is_lower_bound } = self.calibration.correction(activity);
        let (mut all, mut counted) = (self.scaled.clone(), self.counted.clone());
        for table in all.tables() {
            table.update(|_, weight| weight.times(factor).within(margin));
        }
        let nodes = |stack| known.stacks.user_frames(stack).map(|frame| frame.node);
        let factors = self.strata.factors(nodes);
        for table in [&mut all.allocations, &mut all.temporary] {
            table.update(|key, own| {
                factors.get(&key.stack).map_or(own, |&[calls, bytes]| own.scaled(calls, bytes))
            });
        }
        self.loops[0].weigh_in(&mut all.allocations, pair_ns, &self.calibration);
        let costs = |are_releases| CallCosts { pair_ns, are_releases };
        all.unsized_allocations = self.loops[0].correct(&mut all.allocations, costs(false));
        all.size_stray_calls();
        self.loops[1].correct(&mut all.frees, costs(true));
        for (process, bytes) in &known.counted_bytes {
            let is_own = |thread| known.threads.process_of(thread) == *process;
            // The count has the bytes of the calls of unknown size too.
            let strays = all.unsized_allocations.rows().filter(|row| is_own(row.0.thread));
            let stray_bytes = Weight::sum(strays.map(|row| row.2)).value;
            let part = (MOST_STRAY_SHARE * *bytes as f64 / stray_bytes).min(1.0);
            all.unsized_allocations
                .update(|key, own| if is_own(key.thread) { own.times(part) } else { own });
            let parts = [&mut counted.allocations, &mut all.allocations];
            byte_counts::fit(parts, is_own, *bytes as f64 - part * stray_bytes, known.span_ns);
        }
        let mut calls = FxHashMap::<StackId, f64>::default();
        all.allocations
            .rows()
            .for_each(|(key, _, own)| *calls.entry(key.stack).or_default() += own.count);
        let sizes = self.loops[0].size_shares();
        all.sizes =
            sizes.filter_map(|(key, share)| Some((key, share * calls.get(&key.0)?))).collect();
        // Windows began, and yet all missed the calls that had brought them about.
        let is_lower_bound = is_lower_bound || (self.fastbins.windowed && calls.is_empty());
        all.merge(&counted);
        for table in all.tables().into_iter().filter(|_| is_lower_bound) {
            table.update(|_, weight| Weight { lower_bound: true, ..weight });
        }
        all
    }
}

/// What is known of a span of time besides the allocator's sums.
pub struct Known<'a> {
    pub span_ns: &'a Range<u64>,
    pub threads: &'a Threads,
    pub stacks: &'a Stacks,
    pub activity: Activity,
    /// The tracer's own time for a `malloc` and `free`.
    pub pair_ns: f64,
    /// By the allocators' own counts.
    pub counted_bytes: Vec<(ProcessId, u64)>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_calls_of_unknown_size_make_the_bytes_a_lower_bound() {
        let sized = |calls: u64| {
            let (mut tally, key) = (Tally::default(), Key::plain(ThreadId(0), StackId(7)));
            tally.allocations.add(key, 0, Weight::seen(1000 + calls, 64_000));
            tally.unsized_allocations.add(
                key,
                0,
                Weight { lower_bound: true, ..Weight::time(calls) },
            );
            tally.size_stray_calls();
            let own = Weight::sum(tally.unsized_allocations.rows().map(|row| row.2));
            (own.value, own.lower_bound)
        };
        assert_eq!([10, 1000].map(sized), [(640.0, false), (1000.0, true)]);
    }
}
