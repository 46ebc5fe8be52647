//! What changed between two captures, matched by name.

mod change;
mod noise;
#[cfg(test)]
mod tests;

pub use change::{Change, Per};

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{Analysis, Class, Unit, View, roles};
use crate::capture::Frame;
use noise::{Measure, Ruler};

const MOST_PARTS: usize = 50;

/// One view of two captures. Every figure is in the view's unit, or in that for each second.
pub struct Diff<'a> {
    pub base: &'a Analysis<'a>,
    pub new: &'a Analysis<'a>,
    pub view: View,
    pub per: Per,
    pub total: Change<'a>,
    /// Every site of either capture, the largest change first.
    pub functions: Vec<Change<'a>>,
}

/// One stack, matched by the names of its frames, whatever its process.
#[derive(Clone, Debug, PartialEq)]
pub struct StackChange<'a> {
    /// Root first.
    pub frames: Vec<&'a Frame>,
    pub incomplete: Option<&'a str>,
    pub base: f64,
    pub new: f64,
    /// `new - base`, or 0 if the change of the stack's site is no more than noise.
    pub delta: f64,
}

impl<'a> Diff<'a> {
    pub fn new(base: &'a Analysis<'a>, new: &'a Analysis<'a>, view: View, per: Per) -> Self {
        let mut sites = FxHashMap::<&str, [Measure; 2]>::default();
        let mut totals = [Measure::default(); 2];
        for (side, analysis) in [base, new].into_iter().enumerate() {
            let (total, measures) = noise::measure(analysis, view);
            totals[side] = total;
            for (name, measure) in measures {
                let sum = &mut sites.entry(roles::without_suffix(name)).or_default()[side];
                *sum = sum.plus(measure);
            }
        }
        let ruler = Ruler::new([base, new], view, per, totals);
        let mut functions: Vec<_> =
            sites.into_iter().map(|(name, m)| ruler.change(name, m)).collect();
        functions.sort_unstable_by(|a, b| {
            let by_weight = || (b.base + b.new).total_cmp(&(a.base + a.new));
            b.delta.abs().total_cmp(&a.delta.abs()).then_with(by_weight).then(a.name.cmp(b.name))
        });
        Self { base, new, view, per, total: ruler.change("total", totals), functions }
    }

    /// The growth beyond noise as a share of the base total: infinite if that was 0. A site's
    /// clear change counts even where the noise of heavier sites hides it in the total.
    pub fn growth(&self) -> f64 {
        let of_sites = || self.functions.iter().map(|change| change.delta).sum();
        let delta = if self.total.delta == 0.0 { of_sites() } else { self.total.delta };
        if delta == 0.0 { 0.0 } else { delta / self.total.base }
    }

    /// The view that changed most, if any changed. Of views that changed about as much, the most telling.
    pub fn most_changed(base: &'a Analysis<'a>, new: &'a Analysis<'a>, per: Per) -> Option<View> {
        use View::*;
        // Counts come last, since they fall with the throughput whatever holds that back.
        const CANDIDATES: [View; 9] =
            [LockWait, SlowPath, RunQueue, AllocTime, Cpu, Load, AllocCalls, AllocBytes, LiveBytes];
        let larger = |view: View| {
            [base, new]
                .map(|side| side.total(view) as f64 * per.scale(side))
                .into_iter()
                .fold(0.0, f64::max)
        };
        let score = |view: View| {
            let changes: f64 = Diff::new(base, new, view, per)
                .functions
                .iter()
                .map(|change| change.delta.abs())
                .sum();
            // All times are weighed against the load, so that a small one which doubles does not lead.
            let whole = if view.unit() == Unit::Nanoseconds {
                larger(Load).max(larger(view))
            } else {
                larger(view)
            };
            if changes > 0.0 { (changes / whole).min(1.0) } else { 0.0 }
        };
        let shared = CANDIDATES
            .into_iter()
            .filter(|view| [base, new].iter().all(|side| view.table(side.capture).is_some()));
        let scores: Vec<(View, f64)> = shared.map(|view| (view, score(view))).collect();
        let best = scores.iter().map(|(_, score)| *score).fold(0.0, f64::max);
        scores.into_iter().find(|(_, score)| *score > 0.75 * best).map(|(view, _)| view)
    }

    /// Each part of the load of either capture, heaviest first. The changes have no names.
    pub fn load_parts(&self) -> Vec<(Class, String, Change<'a>)> {
        let sides = [self.base, self.new];
        if sides.iter().any(|side| View::Load.table(side.capture).is_none()) {
            return Vec::new();
        }
        let mut parts = BTreeMap::<(Class, String), [Measure; 2]>::new();
        for (side, analysis) in sides.into_iter().enumerate() {
            for part in analysis.load_parts().iter().take(MOST_PARTS) {
                let sum = &mut parts.entry((part.class, part.name.clone())).or_default()[side];
                *sum = sum.plus(Measure::of_part(analysis, part));
            }
        }
        let totals = [0, 1]
            .map(|side| parts.values().fold(Measure::default(), |sum, part| sum.plus(part[side])));
        let change = |((class, name), measures): ((Class, String), _)| {
            let view = if class == Class::RunQueue { View::RunQueue } else { View::Load };
            (class, name, Ruler::new(sides, view, self.per, totals).change("", measures))
        };
        let mut changes: Vec<_> = parts.into_iter().map(change).collect();
        changes.sort_by(|(.., a), (.., b)| b.base.max(b.new).total_cmp(&a.base.max(a.new)));
        changes
    }

    /// Every stack of either capture.
    pub fn stacks(&self) -> Vec<StackChange<'a>> {
        let changed: FxHashMap<&str, bool> =
            self.functions.iter().map(|change| (change.name, change.delta != 0.0)).collect();
        let mut name_ids = FxHashMap::<&str, u32>::default();
        let mut places = FxHashMap::<(bool, Vec<u32>), usize>::default();
        let mut stacks = Vec::<(StackChange, bool)>::new();
        for (is_new, analysis) in [(false, self.base), (true, self.new)] {
            let capture = analysis.capture;
            let mut id_of = |frame: &'a Frame| {
                let next = name_ids.len() as u32;
                *name_ids.entry(roles::without_suffix(&frame.name)).or_insert(next)
            };
            let ids: Vec<u32> = capture.frames.iter().map(&mut id_of).collect();
            for weighted in analysis.stacks(self.view) {
                let stack = &capture[weighted.stack];
                let names = stack.frames.iter().map(|frame| ids[frame.0 as usize]).collect();
                let place =
                    *places.entry((stack.incomplete.is_some(), names)).or_insert_with(|| {
                        let frames = stack.frames.iter().map(|&frame| &capture[frame]).collect();
                        let incomplete = stack.incomplete.as_deref();
                        let site = roles::without_suffix(analysis.site(self.view, weighted.stack));
                        let change =
                            StackChange { frames, incomplete, base: 0.0, new: 0.0, delta: 0.0 };
                        stacks.push((change, changed[site]));
                        stacks.len() - 1
                    });
                let change = &mut stacks[place].0;
                let side = if is_new { &mut change.new } else { &mut change.base };
                *side += weighted.value as f64 * self.per.scale(analysis);
            }
        }
        let finish = |(stack, changed): (StackChange<'a>, bool)| StackChange {
            delta: if changed { stack.new - stack.base } else { 0.0 },
            ..stack
        };
        stacks.into_iter().map(finish).collect()
    }
}
