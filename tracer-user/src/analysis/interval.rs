//! How far the truth may lie from an estimate. `docs/overhead.md` has the method.

use super::{Analysis, Interval, View, heaviest_first, share};
use crate::capture::Sample;

/// A normal error lies within this many standard deviations 95 times in 100.
const Z_95: f64 = 1.96;
/// What no number of samples removes, as a share of the estimate: mostly that a target which is being
/// looked at runs a little differently.
const BIAS: f64 = 0.09;
const BIAS_OF_CPU_SAMPLES: f64 = 0.03;
/// A second's waits share their samples, so blocks that are to be independent have this many slices.
const SLICES_PER_BLOCK: f64 = 4.0;
const FEWEST_BLOCKS: usize = 3;
/// A short recording has this many blocks, even if they share some.
const WANTED_BLOCKS: f64 = 5.0;
/// The logarithm of the greatest factor between an estimate and an end of its interval.
const WIDEST_SPREAD: f64 = 3.0;
const FASTEST_CALL_NS: f64 = 8.0;
/// An allocation and its release, outside a tight loop.
const USUAL_CALL_NS: f64 = 40.0;
/// So many functions stay in the caches and predictors across a trap.
const HOT_FUNCTIONS: usize = 10;

/// Sums that the interval of some of a view's samples takes.
#[derive(Clone, Default)]
pub(super) struct Tally {
    pub total: u64,
    /// The inferred weight in each block of slices.
    inferred: Vec<f64>,
    /// Blocks' weights and allocator's times, in the same unit as the view.
    weights: Vec<f64>,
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
    /// In each block, the time that CPU samples found in the allocator, and that of one sample.
    allocator_ns: Vec<f64>,
    sample_ns: f64,
    /// The view's weight for each call.
    per_call: f64,
    /// The weight that windows are likely to have missed altogether, as a share of the view's.
    missed_share: f64,
    /// The same for a burst that is too slight for CPU samples to show.
    unseen_share: f64,
    /// What the traps may have slowed the target by beyond their own time, which hides as many calls.
    slowed_share: f64,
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
        let mut sampling = Sampling {
            view,
            is_estimated,
            is_marked: is_estimated
                && self.samples(view).any(|(sample, _)| sample.inferred_percent > 0),
            slices_per_block,
            allocator_ns: vec![0.0; count],
            blocks,
            sample_ns: 0.0,
            per_call: 1.0,
            missed_share: 0.0,
            unseen_share: 0.0,
            slowed_share: 0.0,
        };
        if is_estimated && view.has_windows() {
            for (sample, time_ns) in self.samples(View::AllocTime) {
                let block = sampling.block(sample);
                sampling.allocator_ns[block] += time_ns as f64;
                let each_ns = time_ns as f64 / f64::from(sample.observations.max(1));
                sampling.sample_ns = sampling.sample_ns.max(each_ns);
            }
            let mut all = Tally::default();
            self.samples(view).for_each(|(sample, weight)| sampling.add(&mut all, sample, weight));
            let calls: u64 = self.samples(view).map(|(sample, _)| sample.count).sum();
            sampling.per_call = all.total as f64 / calls.max(1) as f64;
            sampling.missed_share = sampling.missed(&all) / all.total.max(1) as f64;
            let call_ns = sampling.allocator_ns.iter().sum::<f64>() / calls.max(1) as f64;
            let hidden_calls = self.cpu_period_ns() / call_ns.max(USUAL_CALL_NS);
            let percents =
                view.table(capture).map(|t| [t.burst_room_percent, t.window_slowdown_percent]);
            let [burst_room, slowdown] =
                percents.unwrap_or_default().map(|own| f64::from(own) / 100.0);
            sampling.unseen_share = burst_room.max(hidden_calls / calls.max(1) as f64);
            sampling.slowed_share = slowdown * self.cold_share();
        }
        sampling
    }

    /// The part of the CPU time that is spread over too much code to stay warm: most of a server's, and
    /// none of a loop's. Without CPU samples it may be all.
    fn cold_share(&self) -> f64 {
        let weights =
            self.samples(View::Cpu).map(|(s, ns)| (self.site_key(View::Cpu, s.stack), ns));
        let hot_ns = heaviest_first(weights).iter().take(HOT_FUNCTIONS).map(|(_, ns)| ns).sum();
        1.0 - share(hot_ns, self.total(View::Cpu))
    }

    fn cpu_period_ns(&self) -> f64 {
        let samples: f64 = self.samples(View::Cpu).map(|(s, _)| f64::from(s.observations)).sum();
        self.total(View::Cpu) as f64 / samples.max(1.0)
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
            tally.weights.resize(self.blocks.len(), 0.0);
            let inferred = weight as f64 * f64::from(percent) / 100.0;
            tally.inferred[self.block(sample)] += inferred;
            tally.weights[self.block(sample)] += weight as f64;
            tally.variance += sample.variance(weight as f64, inferred);
        }
    }

    /// The error of a sum from sampling alone, at `z` standard deviations. Diffs go by this too.
    pub fn noise(&self, tally: &Tally, z: f64) -> f64 {
        if !self.view.has_windows() {
            return z * tally.variance.sqrt();
        }
        // All stacks and threads are watched in the same windows, so their variances do not add.
        let uneven = self.unevenness(&tally.inferred, z).unwrap_or(WIDEST_SPREAD);
        uneven * tally.inferred.iter().sum::<f64>()
    }

    pub fn interval(&self, tally: &Tally) -> Interval {
        let (total, inferred) = (tally.total as f64, tally.inferred.iter().sum::<f64>());
        let noise = self.noise(tally, Z_95) / inferred.max(1.0);
        let (noise, bias) = match self.view {
            // Each of these falls where it does regardless of the others.
            View::Cpu | View::AllocTime => (noise, BIAS_OF_CPU_SAMPLES),
            // Other samples come in bunches, which shows in how much the blocks differ.
            _ => (noise.max(self.unevenness(&tally.inferred, Z_95).unwrap_or(0.0)), BIAS),
        };
        // An estimate errs by a factor, so its interval reaches further up than down.
        let factor = noise.hypot(bias).min(WIDEST_SPREAD).exp();
        let unseen = self.unseen_share * inferred;
        let missed = self.missed_share * total + self.slowed_share * inferred;
        let high = total + (inferred * (factor - 1.0)).hypot(unseen) + missed;
        let less = (inferred * (1.0 - 1.0 / factor)) as u64;
        let more = (high - total).ceil() as u64;
        Interval {
            low: tally.total.saturating_sub(less),
            high: (!tally.lower_bound).then(|| tally.total.saturating_add(more)),
        }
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

    /// The most weight that can lie in surges which CPU samples saw in the allocator, and windows did
    /// not: blocks with far more time there than their calls take in the others.
    fn missed(&self, all: &Tally) -> f64 {
        let blocks = || all.weights.iter().zip(&self.allocator_ns);
        let ns_per_weight = |(weight, time_ns): (f64, f64)| time_ns / weight.max(1.0);
        let sum =
            |sums: (f64, f64), (weight, time_ns): (&f64, &f64)| (sums.0 + weight, sums.1 + time_ns);
        let overall = ns_per_weight(blocks().fold((0.0, 0.0), sum));
        let is_surge = |&(weight, time_ns): &(&f64, &f64)| {
            let usual_ns = weight * overall;
            *time_ns > usual_ns + 3.0 * (usual_ns * self.sample_ns).sqrt() + 2.0 * self.sample_ns
        };
        let calm = ns_per_weight(blocks().filter(|block| !is_surge(block)).fold((0.0, 0.0), sum));
        let (weight, time_ns) = blocks().filter(is_surge).fold((0.0, 0.0), sum);
        // Calls in a burst find the caches warm.
        let fastest = (calm / 4.0).max(FASTEST_CALL_NS / self.per_call.max(1.0));
        (time_ns / fastest - weight).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::builder::{Builder, MS};

    /// Ten slices, each with these calls from windows and these CPU samples in the allocator.
    fn interval_of(slices: [(u64, u32); 10]) -> (u64, u64) {
        let mut builder = Builder::default();
        for (slice, (calls, samples)) in (0..).zip(slices) {
            builder.slice = slice;
            builder.allocate("main;parse;malloc", calls, 8).inferred_percent = 100;
            builder.cpu("main;parse;malloc", u64::from(samples) * 5 * MS).observations = samples;
        }
        builder.capture.tables.allocations.as_mut().unwrap().estimated = true;
        let Interval { low, high } = Analysis::new(&builder.capture).interval(View::AllocCalls);
        (low / 10_000, high.unwrap() / 10_000)
    }

    #[test]
    fn an_even_rate_has_a_narrow_interval_and_an_uneven_one_a_wide() {
        assert_eq!(interval_of([(100_000, 1); 10]), (91, 113));
        let uneven = std::array::from_fn(|slice| ([20_000, 220_000][slice % 2], 1));
        let (low, high) = interval_of(uneven);
        assert!(low < 60 && high > 240, "{low} {high}");
    }

    #[test]
    fn a_surge_that_only_cpu_samples_saw_raises_the_upper_end() {
        let mut slices = [(100_000, 1); 10];
        slices[4].1 = 30;
        let (low, high) = interval_of(slices);
        assert!(low == 91 && high > 400, "{low} {high}");
    }

    #[test]
    fn dear_probes_raise_the_upper_end_for_a_server_and_not_for_a_loop() {
        let high = |functions: u64, window_slowdown_percent| {
            let mut builder = Builder::default();
            for slice in 0..10 {
                builder.slice = slice;
                builder.allocate("main;parse;malloc", 100_000, 8).inferred_percent = 100;
                for function in 0..functions {
                    builder.cpu(&format!("main;step{function}"), MS).observations = 1;
                }
            }
            let table = builder.capture.tables.allocations.as_mut().unwrap();
            (table.estimated, table.window_slowdown_percent) = (true, window_slowdown_percent);
            Analysis::new(&builder.capture).interval(View::AllocCalls).high.unwrap() / 10_000
        };
        assert_eq!(high(3, 150), high(3, 0));
        assert_eq!(high(20, 150) - high(20, 0), 75);
    }
}
