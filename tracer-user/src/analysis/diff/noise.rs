//! How much two recordings of the same thing differ. `docs/diff.md` states the rules.

use rustc_hash::FxHashMap;

use super::{Change, Per};
use crate::analysis::interval::Tally;
use crate::analysis::{Analysis, Class, Part, Unit, View};
use crate::capture::{Cause, Sample};

/// Wide enough that one of a few hundred unchanged sites rarely passes it.
const DEVIATIONS: f64 = 3.0;

/// Totals that differ by more than this are not the same, however noisy they are.
const SAME_TOTAL: f64 = 0.1;

#[derive(Clone, Copy, Debug, Default)]
pub struct Measure {
    value: f64,
    /// From sampling alone.
    variance: f64,
    lower_bound: bool,
}

impl Measure {
    /// A part of the load. Only its CPU time is sampled.
    pub fn of_part(analysis: &Analysis, part: &Part) -> Self {
        let measure = |sample: &Sample| {
            let is_sampled = part.class != Class::RunQueue && sample.cause == Cause::None;
            let value = sample.value as f64;
            let variance = if is_sampled { sample.variance(value, value) } else { 0.0 };
            Measure { value, variance, lower_bound: sample.lower_bound }
        };
        analysis.part_samples(part).map(measure).fold(Measure::default(), Measure::plus)
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            value: self.value + other.value,
            variance: self.variance + other.variance,
            lower_bound: self.lower_bound || other.lower_bound,
        }
    }
}

/// The total of a view, and each of its sites.
pub fn measure<'a>(analysis: &Analysis<'a>, view: View) -> (Measure, Vec<(&'a str, Measure)>) {
    let (sampling, mut total) = (analysis.sampling(view), Tally::default());
    let mut sites = FxHashMap::<_, Tally>::default();
    for (sample, weight) in analysis.samples(view) {
        sampling.add(&mut total, sample, weight);
        sampling.add(
            sites.entry(analysis.site_key(view, sample.stack)).or_default(),
            sample,
            weight,
        );
    }
    let measure = |sums: &Tally| Measure {
        value: sums.total as f64,
        variance: (sampling.noise(sums, DEVIATIONS) / DEVIATIONS).powi(2),
        lower_bound: sums.lower_bound,
    };
    let sites = sites.iter().map(|(site, sums)| (analysis.site_name(*site), measure(sums)));
    (measure(&total), sites.collect())
}

/// Tells change from noise, for one view of two captures.
pub struct Ruler {
    scales: [f64; 2],
    /// The share of the larger figure by which runs differ anyway.
    jitter: f64,
    /// What is too small to mean anything, in the unit of the result.
    floor: f64,
    /// A count of whole events, some of which fall just outside a capture.
    counts_rates: bool,
}

impl Ruler {
    pub fn new(sides: [&Analysis; 2], view: View, per: Per, totals: [Measure; 2]) -> Self {
        let scales = sides.map(|analysis| per.scale(analysis));
        let estimated = sides.iter().any(|analysis| analysis.estimated(view));
        let larger = |[a, b]: [f64; 2]| (a * scales[0]).max(b * scales[1]);
        let duration_ns = larger(sides.map(|analysis| analysis.capture.duration_ns as f64));
        let total = larger(totals.map(|total| total.value));
        let time_floor = 0.005 * total + 0.002 * duration_ns;
        let (jitter, floor) = match (view, view.unit()) {
            // These depend on what else the host does.
            (View::RunQueue, _) => (0.5, 0.05 * duration_ns),
            // The waits at the start and the end of a capture fall differently each time.
            (View::OffCpu | View::Wakers, _) => (0.25, time_floor + larger([20e6; 2])),
            (_, Unit::Nanoseconds) => (0.25, time_floor + larger([2e6; 2])),
            (_, Unit::Faults) => (0.15, larger([100.0; 2])),
            _ if estimated || per == Per::Second => (0.15, 0.0),
            _ => (0.0, 0.0),
        };
        Self {
            scales,
            jitter,
            floor,
            counts_rates: per == Per::Second && view.unit() == Unit::Calls,
        }
    }

    pub fn change<'a>(&self, name: &'a str, [base, new]: [Measure; 2]) -> Change<'a> {
        let lower_bound = [base.lower_bound, new.lower_bound];
        let jitter = if lower_bound.contains(&true) { 0.5 } else { self.jitter };
        let judge = |[base_scale, new_scale]: [f64; 2]| {
            let (before, after) = (base.value * base_scale, new.value * new_scale);
            let variance = base.variance * base_scale.powi(2) + new.variance * new_scale.powi(2);
            let edge = if self.counts_rates { 2.0 * base_scale.max(new_scale) } else { 0.0 };
            let noise = (DEVIATIONS * variance.sqrt()).max(jitter * before.max(after));
            (before, after, noise.max(self.floor).max(edge))
        };
        let (before, after, noise) = judge(self.scales);

        // The same work in a little more time has a lower rate, but is the same work.
        let stretch = (self.scales[0] / self.scales[1]).max(self.scales[1] / self.scales[0]);
        let (same_before, same_after, same_noise) = judge([self.scales[0]; 2]);
        let gap = (same_after - same_before).abs();
        let same_work = (base.value == new.value && base.variance == 0.0)
            || (stretch < 1.5 && gap <= same_noise.min(SAME_TOTAL * same_before.max(same_after)));
        let changed = (after - before).abs() > noise && !same_work;
        let delta = if changed { after - before } else { 0.0 };
        Change { name, base: before, new: after, delta, noise, lower_bound }
    }
}
