//! One view of a capture: its samples, its totals and its weighted stacks.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::quantity::Trust;
use super::{Analysis, Interval, Unit, View, share};
use crate::capture::{Cause, Gauge, ProcessId, Sample, StackId};

const NOT_SAMPLED: &str = "not sampled: some of this time had no window of the probes";

/// A view's total, and how far to trust it.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub view: View,
    pub total: u64,
    pub interval: Interval,
    pub estimated: bool,
    pub lower_bound: bool,
    /// The share of the weight whose stack reached the root. 1 for an empty view.
    pub complete_share: f64,
    pub lost: u64,
    /// Why the total is 0, if it is.
    pub empty_because: Option<String>,
}

impl Profile {
    pub fn trust(&self) -> Trust {
        Trust::new(self.estimated, self.lower_bound)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WeightedStack {
    pub process: ProcessId,
    pub stack: StackId,
    pub value: u64,
    pub lower_bound: bool,
}

impl<'a> Analysis<'a> {
    /// The samples of a view, each with its weight in the view's unit. None weighs 0.
    pub fn samples(&self, view: View) -> impl Iterator<Item = (&'a Sample, u64)> {
        let counts = matches!(view.unit(), Unit::Calls | Unit::Faults);
        let table = view.table(self.capture).filter(|_| view != View::Load);
        let load = (view == View::Load).then(|| self.load_items()).into_iter().flatten();
        let samples = table.into_iter().flat_map(|table| &table.samples);
        samples
            .chain(load.map(|item| item.sample))
            .filter(move |sample| match view {
                View::LockWait => matches!(sample.cause, Cause::Lock(_)),
                View::AllocTime => self.in_allocator(sample.stack),
                _ => true,
            })
            .map(move |sample| (sample, if counts { sample.count } else { sample.value }))
            .filter(|&(_, weight)| weight > 0)
    }

    pub fn total(&self, view: View) -> u64 {
        self.samples(view).map(|(_, weight)| weight).sum()
    }

    /// The bytes allocated by the allocator's own count, if every process has one.
    pub fn counted_bytes(&self) -> Option<u64> {
        let counts =
            self.capture.gauges.iter().filter(|gauge| gauge.name == Gauge::ALLOCATED_BYTES);
        let all = counts.clone().count() == self.capture.processes.len().max(1);
        all.then(|| counts.map(Gauge::growth).fold(0, u64::saturating_add))
    }

    /// CPU time always comes from samples.
    pub fn estimated(&self, view: View) -> bool {
        matches!(view, View::Cpu | View::AllocTime)
            || (view == View::Load && self.capture.tables.cpu.is_some())
            || view.table(self.capture).is_some_and(|table| table.estimated)
    }

    /// `None` if the view was not recorded.
    pub fn profile(&self, view: View) -> Option<Profile> {
        let table = view.table(self.capture)?;
        let (mut total, mut incomplete, mut lower_bound) = (0, 0, false);
        for (sample, weight) in self.samples(view) {
            total += weight;
            lower_bound |= sample.lower_bound;
            if self.capture[sample.stack].incomplete.is_some() {
                incomplete += weight;
            }
        }
        let known_cause = table.empty_because.as_deref().filter(|_| table.samples.is_empty());
        let if_empty = if self.is_unsampled(view) { NOT_SAMPLED } else { view.if_empty() };
        Some(Profile {
            view,
            total,
            interval: self.interval(view),
            estimated: self.estimated(view),
            lower_bound,
            complete_share: 1.0 - share(incomplete, total),
            lost: table.lost,
            empty_because: (total == 0).then(|| known_cause.unwrap_or(if_empty).into()),
        })
    }

    /// A view summed over threads and time, heaviest first.
    pub fn stacks(&self, view: View) -> Vec<WeightedStack> {
        self.sum_stacks(self.samples(view))
    }

    pub(super) fn sum_stacks(
        &self,
        samples: impl Iterator<Item = (&'a Sample, u64)>,
    ) -> Vec<WeightedStack> {
        // Samples mostly come in order of their stacks, which a sort gains from and a hash loses.
        let mut stacks: Vec<_> = samples
            .map(|(sample, value)| WeightedStack {
                process: self.capture[sample.thread].process,
                stack: sample.stack,
                value,
                lower_bound: sample.lower_bound,
            })
            .collect();
        stacks.sort_by_key(|stack| (stack.stack, stack.process));
        stacks.dedup_by(|next, kept| {
            let same = (next.stack, next.process) == (kept.stack, kept.process);
            if same {
                kept.value += next.value;
                kept.lower_bound |= next.lower_bound;
            }
            same
        });
        stacks.sort_by_key(|stack| Reverse(stack.value));
        stacks
    }

    /// A view's weight in each process that has any, heaviest first.
    pub fn by_process(&self, view: View) -> Vec<(ProcessId, u64)> {
        let weights =
            self.samples(view).map(|(s, weight)| (self.capture[s.thread].process, weight));
        heaviest_first(weights)
    }

    /// The most telling view that has any weight, for a format that shows only one.
    pub fn default_view(&self) -> Option<View> {
        let filled = View::by_preference().find(|&view| self.samples(view).next().is_some());
        filled.or_else(|| View::recorded(self.capture).next())
    }
}

/// Sums the weights of equal keys.
pub fn heaviest_first<K: Copy + Ord + std::hash::Hash>(
    weights: impl IntoIterator<Item = (K, u64)>,
) -> Vec<(K, u64)> {
    let mut sums = FxHashMap::<K, u64>::default();
    for (key, weight) in weights {
        *sums.entry(key).or_default() += weight;
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_unstable_by_key(|&(key, weight)| (Reverse(weight), key));
    sums
}
