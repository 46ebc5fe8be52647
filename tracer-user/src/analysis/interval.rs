//! How far the truth may lie from an estimate. `docs/overhead.md` has the method.

use super::{Analysis, Interval, View};
use crate::capture::{Sample, Table};

/// A normal error lies within this many standard deviations 95 times in 100.
const Z_95: f64 = 1.96;
const MOST_FOR_FEW: f64 = 0.15;
/// What no number of samples removes, as a share of the estimate: mostly that a target which is being
/// looked at runs a little differently.
const BIAS: f64 = 0.09;
/// Their windows are not calibrated, and overcount bursts that are as long as a window.
const BIAS_OF_SLOW_PATHS: f64 = 0.7;
const BIAS_OF_CPU_SAMPLES: f64 = 0.03;
/// A second's waits share their samples, so blocks that are to be independent have this many slices.
const SLICES_PER_BLOCK: f64 = 4.0;
const FEWEST_BLOCKS: usize = 3;
/// A short recording has this many blocks, even if they share some.
const WANTED_BLOCKS: f64 = 5.0;
/// The logarithm of the greatest factor between an estimate and an end of its interval.
const WIDEST_SPREAD: f64 = 3.0;

impl Interval {
    /// An estimate errs by a factor, so its interval reaches further up than down. Only the inferred
    /// part errs, by this logarithm, and the upper end has `room_share` of that part on top.
    fn around(total: u64, inferred: f64, error: f64, room_share: f64) -> Interval {
        let factor = error.min(WIDEST_SPREAD).exp();
        let less = (inferred * (1.0 - 1.0 / factor)) as u64;
        let more = (inferred * (factor - 1.0 + room_share)).ceil() as u64;
        Interval { low: total.saturating_sub(less), high: Some(total.saturating_add(more)) }
    }

    /// That of a count of which `counted` is certain, and whose rest has this standard deviation.
    pub(super) fn of_estimate(total: u64, counted: u64, deviation: u64) -> Interval {
        let inferred = total.saturating_sub(counted) as f64;
        let noise = Z_95 * deviation as f64 / inferred.max(1.0);
        Interval::around(total, inferred, noise.hypot(BIAS_OF_SLOW_PATHS), 0.0)
    }
}

/// Sums that the interval of some of a view's samples takes.
#[derive(Clone, Default)]
pub(super) struct Tally {
    pub total: u64,
    /// The inferred weight in each block of slices.
    inferred: Vec<f64>,
    /// In each block, the standard deviations of its samples.
    deviations: Vec<f64>,
    /// The inferred weight, each part times its bias.
    bias: f64,
    variance: f64,
    pub lower_bound: bool,
}

/// What is common to all the intervals of a view.
pub(super) struct Sampling {
    view: View,
    is_estimated: bool,
    /// The samples say how much of each was inferred.
    is_marked: bool,
    slices_per_block: usize,
    /// The length of each block in slices, or 0 if it had no window. The last has the remainder too.
    blocks: Vec<f64>,
    /// What is to be added to an upper end, as a share of the inferred weight.
    room_share: f64,
}

impl Analysis<'_> {
    pub(super) fn sampling(&self, view: View) -> Sampling {
        let capture = self.capture;
        let slices = capture.duration_ns as f64 / capture.slice_ns.max(1) as f64;
        // Each window is independent of the others, and is found in the slice in which it was held.
        let wanted = if view.has_windows() { 1.0 } else { SLICES_PER_BLOCK };
        let slices_per_block = wanted.min(slices / WANTED_BLOCKS).max(1.0) as usize;
        let count = (slices as usize / slices_per_block).clamp(1, u16::MAX.into());
        let mut blocks = vec![slices_per_block as f64; count];
        blocks[count - 1] = slices - ((count - 1) * slices_per_block) as f64;
        let unsampled = view.table(capture).into_iter().flat_map(|table| &table.unsampled);
        for slice in unsampled {
            blocks.get_mut(*slice as usize).into_iter().for_each(|length| *length = 0.0);
        }
        let is_estimated = self.estimated(view);
        let room = |table: &Table| {
            f64::from(table.burst_room_percent) + f64::from(table.window_slowdown_percent)
        };
        Sampling {
            view,
            is_estimated,
            is_marked: is_estimated
                && self.samples(view).any(|(sample, _)| sample.inferred_percent > 0),
            slices_per_block,
            blocks,
            room_share: view.table(capture).map_or(0.0, room) / 100.0,
        }
    }

    /// The interval of a view's total.
    pub fn interval(&self, view: View) -> Interval {
        match (view, self.total(view)) {
            // The kernel's counters give these totals, however they are shared out.
            (View::OffCpu | View::RunQueue, total) => Interval { low: total, high: Some(total) },
            (_, 0) if self.is_unsampled(view) => Interval { low: 0, high: None },
            _ => self.interval_of(view, self.samples(view)),
        }
    }

    /// That of some of its weights.
    pub(super) fn interval_of<'s>(
        &self,
        view: View,
        weights: impl Iterator<Item = (&'s Sample, u64)>,
    ) -> Interval {
        let (sampling, mut all) = (self.sampling(view), Tally::default());
        weights.for_each(|(sample, weight)| sampling.add(&mut all, sample, weight));
        sampling.interval(&all)
    }

    /// The least time that some samples of a view are likely to stand for.
    pub(super) fn low_end<'s>(&self, view: View, samples: impl Iterator<Item = &'s Sample>) -> u64 {
        self.interval_of(view, samples.map(|sample| (sample, sample.value))).low
    }

    /// Some of the time needed a window and had none.
    pub(super) fn is_unsampled(&self, view: View) -> bool {
        view.table(self.capture).is_some_and(|table| !table.unsampled.is_empty())
    }
}

impl Sampling {
    fn block(&self, sample: &Sample) -> usize {
        (sample.slice as usize / self.slices_per_block).min(self.blocks.len() - 1)
    }

    pub fn add(&self, tally: &mut Tally, sample: &Sample, weight: u64) {
        tally.total += weight;
        tally.lower_bound |= sample.lower_bound;
        if self.is_estimated {
            let percent = if self.is_marked { sample.inferred_percent.min(100) } else { 100 };
            tally.inferred.resize(self.blocks.len(), 0.0);
            tally.deviations.resize(self.blocks.len(), 0.0);
            let inferred = weight as f64 * f64::from(percent) / 100.0;
            tally.inferred[self.block(sample)] += inferred;
            let variance = sample.variance(weight as f64, inferred);
            tally.deviations[self.block(sample)] += variance.sqrt();
            tally.variance += variance;
            tally.bias += inferred * f64::from(sample.bias_percent) / 100.0;
        }
    }

    /// The error of a sum from sampling alone, at `z` standard deviations. Diffs go by this too.
    pub fn noise(&self, tally: &Tally, z: f64) -> f64 {
        if !self.view.has_windows() {
            return z * tally.variance.sqrt();
        }
        // All stacks and threads are watched in the same windows, so at worst they err together. The
        // differences between blocks bound the error too, but take a true burst for one.
        let together = z * tally.deviations.iter().map(|own| own * own).sum::<f64>().sqrt();
        let uneven = self.unevenness(&tally.inferred, z).unwrap_or(WIDEST_SPREAD);
        // A capture whose samples have no bias has no deviations that allow for bursts either.
        let together = if tally.bias > 0.0 { together } else { f64::INFINITY };
        together.min(uneven * tally.inferred.iter().sum::<f64>())
    }

    pub fn interval(&self, tally: &Tally) -> Interval {
        let inferred = tally.inferred.iter().sum::<f64>();
        let noise = self.noise(tally, Z_95) / inferred.max(1.0);
        // A holder often has so few samples that their deviation is itself uncertain, as for Student's t.
        let few = (2.0 * noise * (noise / Z_95).powi(2)).min(MOST_FOR_FEW);
        let noise = if self.view == View::LockHolder { noise + few } else { noise };
        let (noise, bias) = match self.view {
            // Each of these falls where it does regardless of the others.
            View::Cpu | View::AllocTime => (noise, BIAS_OF_CPU_SAMPLES),
            view if view.has_windows() => (noise, BIAS.max(tally.bias / inferred.max(1.0))),
            // Other samples come in bunches, which shows in how much the blocks differ.
            _ => (noise.max(self.unevenness(&tally.inferred, Z_95).unwrap_or(0.0)), BIAS),
        };
        let Interval { low, high } =
            Interval::around(tally.total, inferred, noise.hypot(bias), self.room_share);
        Interval { low, high: high.filter(|_| !tally.lower_bound) }
    }

    /// The margin of a sum, as a share of it, by how much each block differs from the next. A slow
    /// change of the true rate adds little to that.
    fn unevenness(&self, by_block: &[f64], z: f64) -> Option<f64> {
        let sampled = by_block.iter().zip(&self.blocks).filter(|(_, slices)| **slices > 0.0);
        let rates: Vec<f64> = sampled.map(|(sum, slices)| sum / slices).collect();
        let (blocks, sum) = (rates.len() as f64, rates.iter().sum::<f64>());
        // The last is followed by the first, so that a burst at either end counts in full.
        let pairs = rates.iter().zip(rates.iter().cycle().skip(1));
        let squares: f64 = pairs.map(|(rate, next)| (next - rate).powi(2)).sum();
        let widening = (z * z + 1.0) / (4.0 * (blocks - 1.0));
        let student_t = z * (1.0 + widening + 1.6 * widening.powi(2));
        (rates.len() >= FEWEST_BLOCKS && sum > 0.0)
            .then(|| student_t * (blocks * squares / (2.0 * (blocks - 1.0))).sqrt() / sum)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::builder::Builder;

    /// Ten slices, each with these calls from windows.
    fn interval_of(slices: [u64; 10]) -> (u64, u64) {
        let mut builder = Builder::default();
        for (slice, calls) in (0..).zip(slices) {
            builder.slice = slice;
            let sample = builder.allocate("main;parse;malloc", calls, 8);
            (sample.inferred_percent, sample.observations) = (100, 1);
        }
        builder.capture.tables.allocations.as_mut().unwrap().estimated = true;
        let Interval { low, high } = Analysis::new(&builder.capture).interval(View::AllocCalls);
        (low / 10_000, high.unwrap() / 10_000)
    }

    #[test]
    fn an_even_rate_has_a_narrow_interval_and_an_uneven_one_a_wide() {
        assert_eq!(interval_of([100_000; 10]), (91, 109));
        let uneven = std::array::from_fn(|slice| [20_000, 220_000][slice % 2]);
        let (low, high) = interval_of(uneven);
        assert!(low < 60 && high > 240, "{low} {high}");
    }

    #[test]
    fn a_lone_burst_is_as_sure_as_its_windows_and_no_surer_than_its_method() {
        let interval = |error_percent, bias_percent| {
            let mut builder = Builder::default();
            let sample = builder.allocate("main;parse;malloc", 1000, 8);
            *sample = Sample { inferred_percent: 100, error_percent, bias_percent, ..*sample };
            builder.capture.tables.allocations.as_mut().unwrap().estimated = true;
            let Interval { low, high } = Analysis::new(&builder.capture).interval(View::AllocCalls);
            (low / 10, high.unwrap() / 10)
        };
        assert_eq!([interval(10, 9), interval(1, 69)], [(80, 124), (50, 199)]);
    }
}
