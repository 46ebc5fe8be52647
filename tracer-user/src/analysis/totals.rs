//! One view of a capture: its total and its weighted stacks.

use super::interval::Tally;
use super::roles::Role;
use super::{Analysis, Interval, Site, Trust, View, heaviest_first, share};
use crate::capture::{Gauge, Module, ProcessId, Sample, StackId};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

const NOT_SAMPLED: &str = "not sampled: some of this time had no window of the probes";

/// A view's total, and how far to trust it.
#[derive(Clone, Debug, PartialEq)]
pub struct Total {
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

impl Total {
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
    /// The bytes allocated by the allocator's own count, if every process has one.
    pub fn counted_bytes(&self) -> Option<u64> {
        let counts =
            self.capture.gauges.iter().filter(|gauge| gauge.name == Gauge::ALLOCATED_BYTES);
        let all = counts.clone().count() == self.capture.processes.len().max(1);
        all.then(|| counts.map(Gauge::growth).fold(0, u64::saturating_add))
    }

    /// `None` if the view was not recorded.
    pub fn total_of(&self, view: View) -> Option<Total> {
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
        Some(Total {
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

    /// The heaviest `limit` sites of a view.
    pub fn sites(&self, view: View, limit: usize) -> Vec<Site<'a>> {
        self.sites_with_intervals(view, view, limit)
    }

    /// For a view of CPU samples, the application's functions that they fell in or under.
    pub fn callers(&self, view: View, limit: usize) -> Vec<Site<'a>> {
        self.sites_with_intervals(view, View::OffCpu, limit)
    }

    fn sites_with_intervals(&self, view: View, rule: View, limit: usize) -> Vec<Site<'a>> {
        let weights = self.samples(view).map(|(s, weight)| (s.stack, weight, s.lower_bound));
        let (mut sites, sampling) = (self.sites_of(rule, weights, limit), self.sampling(view));
        let mut tally: FxHashMap<&str, Tally> =
            sites.iter().map(|site| (site.name, Tally::default())).collect();
        for (sample, weight) in self.samples(view) {
            if let Some(tally) = tally.get_mut(self.site(rule, sample.stack)) {
                sampling.add(tally, sample, weight);
            }
        }
        sites
            .iter_mut()
            .for_each(|site| site.interval = Some(sampling.interval(&tally[site.name])));
        sites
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

    /// The files whose nameless functions are the sites of a tenth of some view, or more.
    pub fn modules_lacking_names(&self) -> Vec<&'a Module> {
        let capture = self.capture;
        let mut modules: Vec<&Module> = Vec::new();
        for view in [View::LockWait, View::LockHolder, View::AllocCalls, View::SlowPath, View::Cpu]
        {
            let rule = if view == View::Cpu { View::OffCpu } else { view };
            let nameless = self.samples(view).filter_map(|(sample, weight)| {
                let site = self.site_key(rule, sample.stack)?;
                let nameless = (self.role(site) == Role::Nameless).then_some(site)?;
                Some((capture[nameless].module?, weight))
            });
            let total = self.total(view);
            for (id, weight) in heaviest_first(nameless) {
                if share(weight, total) >= 0.1 && !modules.contains(&&capture[id]) {
                    modules.push(&capture[id]);
                }
            }
        }
        modules
    }

    /// The most telling view that has any weight, for a format that shows only one.
    pub fn default_view(&self) -> Option<View> {
        let filled = View::by_preference().find(|&view| self.samples(view).next().is_some());
        filled.or_else(|| View::recorded(self.capture).next())
    }
}
