//! How much two recordings of the same thing differ. `docs/diff.md` states the rules.

use std::collections::BTreeMap;

use super::{Change, Per};
use crate::analysis::{Analysis, Class, Part, Unit, View};
use crate::capture::{Cause, Sample};

/// Wide enough that one of a few hundred unchanged sites rarely passes it.
const DEVIATIONS: f64 = 3.0;
/// The relative variance between windows of a site that shows in all of them, as on MariaDB.
const WINDOW_VARIANCE: f64 = 0.36;

/// Totals that differ by more than this are not the same, however noisy they are.
const SAME_TOTAL: f64 = 0.1;

#[derive(Clone, Copy, Debug, Default)]
pub struct Measure {
    value: f64,
    /// From sampling alone.
    variance: f64,
    lower_bound: bool,
}

/// The part of one site, or of the total, in one slice of time.
#[derive(Clone, Copy, Default)]
struct Cell {
    exact: f64,
    scaled: f64,
    /// If the scaled observations are independent.
    variance: f64,
    /// All stacks and threads are watched in the same windows, so those do not add up.
    windows: u32,
    lower_bound: bool,
}

impl Cell {
    fn with(mut self, (sample, weight): (&Sample, u64), scaled: bool) -> Self {
        let (weight, observations) = (weight as f64, sample.observations.max(1));
        self.lower_bound |= sample.lower_bound;
        if scaled {
            self.scaled += weight;
            self.variance += weight * weight / f64::from(observations);
            self.windows = self.windows.max(observations);
        } else {
            self.exact += weight;
        }
        self
    }

    /// `all_windows` is the number of windows in its slice, for a view that is measured in those.
    fn measure(&self, all_windows: Option<u32>) -> Measure {
        let variance = match all_windows {
            Some(all) if self.windows > 0 => {
                let missed = 1.0 - f64::from(self.windows) / f64::from(all);
                self.scaled.powi(2) / f64::from(self.windows) * (WINDOW_VARIANCE + missed)
            }
            _ => self.variance,
        };
        Measure { value: self.exact + self.scaled, variance, lower_bound: self.lower_bound }
    }
}

impl Measure {
    /// A part of the load. Only its CPU time is sampled.
    pub fn of_part(analysis: &Analysis, part: &Part) -> Self {
        let is_sampled =
            |sample: &Sample| part.class != Class::RunQueue && sample.cause == Cause::None;
        let add =
            |cell: Cell, sample: &Sample| cell.with((sample, sample.value), is_sampled(sample));
        analysis.part_samples(part).fold(Cell::default(), add).measure(None)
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
    let always_sampled = matches!(view, View::Cpu | View::AllocTime);
    let windowed = matches!(view.unit(), Unit::Calls | Unit::Bytes);
    let estimated = analysis.estimated(view);
    let add = |cell: Cell, (sample, weight): (&Sample, u64)| {
        let scaled = estimated && u64::from(sample.observations) < sample.count;
        cell.with((sample, weight), always_sampled || scaled)
    };
    let mut slices = BTreeMap::<u32, Cell>::new();
    let mut parts = Vec::new();
    for (sample, weight) in analysis.samples(view) {
        let cell = slices.entry(sample.slice).or_default();
        *cell = add(*cell, (sample, weight));
        parts.push((analysis.site_key(view, sample.stack), *sample, weight));
    }
    parts.sort_unstable_by_key(|(site, sample, _)| (*site, sample.slice));
    let measure = |cell: &Cell, slice| cell.measure(windowed.then(|| slices[&slice].windows));
    let sites = parts.chunk_by(|a, b| a.0 == b.0).map(|parts| {
        let measures = parts.chunk_by(|a, b| a.1.slice == b.1.slice).map(|parts| {
            let weights = parts.iter().map(|(_, sample, weight)| (sample, *weight));
            measure(&weights.fold(Cell::default(), add), parts[0].1.slice)
        });
        (analysis.site_name(parts[0].0), measures.fold(Measure::default(), Measure::plus))
    });
    let total = slices.iter().map(|(&slice, cell)| measure(cell, slice));
    (total.fold(Measure::default(), Measure::plus), sites.collect())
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
