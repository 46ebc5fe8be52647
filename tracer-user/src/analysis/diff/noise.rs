//! How much two recordings of the same thing differ. `docs/diff.md` states the rules.

use rustc_hash::FxHashMap;

use super::{Change, Per};
use crate::analysis::{Analysis, Unit, View};
use crate::capture::StackId;

/// Wide enough that one of a few hundred unchanged sites rarely passes it.
const DEVIATIONS: f64 = 3.0;
/// The relative variance between windows of a site that shows in all of them, as on MariaDB.
const WINDOW_VARIANCE: f64 = 0.36;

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

/// The total of a view, and each of its sites.
pub fn measure<'a>(
    analysis: &Analysis,
    view: View,
    site: impl Fn(StackId) -> &'a str,
) -> (Measure, FxHashMap<&'a str, Measure>) {
    let always_sampled = matches!(view, View::Cpu | View::AllocTime);
    let windowed = matches!(view.unit(), Unit::Calls | Unit::Bytes);
    let estimated = analysis.estimated(view);
    let mut cells = FxHashMap::<(&str, u32), Cell>::default();
    let mut slices = FxHashMap::<u32, Cell>::default();
    for (sample, weight) in analysis.samples(view) {
        let (weight, observations) = (weight as f64, sample.observations.max(1));
        let scaled = always_sampled || (estimated && u64::from(observations) < sample.count);
        let own = cells.entry((site(sample.stack), sample.slice)).or_default();
        for cell in [own, slices.entry(sample.slice).or_default()] {
            cell.lower_bound |= sample.lower_bound;
            if scaled {
                cell.scaled += weight;
                cell.variance += weight * weight / f64::from(observations);
                cell.windows = cell.windows.max(observations);
            } else {
                cell.exact += weight;
            }
        }
    }
    let add = |measure: &mut Measure, cell: &Cell, all_windows: u32| {
        measure.value += cell.exact + cell.scaled;
        measure.lower_bound |= cell.lower_bound;
        measure.variance += if windowed && cell.windows > 0 {
            let missed = 1.0 - f64::from(cell.windows) / f64::from(all_windows);
            cell.scaled.powi(2) / f64::from(cell.windows) * (WINDOW_VARIANCE + missed)
        } else {
            cell.variance
        };
    };
    let (mut total, mut sites) = (Measure::default(), FxHashMap::default());
    slices.values().for_each(|cell| add(&mut total, cell, cell.windows));
    for ((name, slice), cell) in &cells {
        add(sites.entry(*name).or_default(), cell, slices[slice].windows);
    }
    (total, sites)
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
        let (jitter, floor) = match (view, view.unit()) {
            // These depend on what else the host does.
            (View::RunQueue, _) => (0.5, 0.05 * duration_ns),
            (_, Unit::Nanoseconds) => {
                (0.25, 0.005 * total + 0.002 * duration_ns + larger([2e6; 2]))
            }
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
        let same_work = (base.value == new.value && base.variance == 0.0)
            || (stretch < 1.5 && (same_after - same_before).abs() <= same_noise);
        let changed = (after - before).abs() > noise && !same_work;
        let delta = if changed { after - before } else { 0.0 };
        Change { name, base: before, new: after, delta, noise, lower_bound }
    }
}
