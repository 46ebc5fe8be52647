//! `allocation-churn`: allocating is a large part of what a program does.

use super::facts::Kind;
use super::judge::{Judge, leader, work_of};
use super::thresholds::{CHURN, CHURN_CALLS, CHURN_RATE, CHURN_RATE_IF_PROBED, CHURN_RATES_ALONE};
use super::{Evidence, Finding};
use crate::analysis::load::{Class, Item, Topic};
use crate::analysis::{Figure, Trust, View, heaviest, share};
use crate::capture::{ProcessId, Sample};
use crate::programs::Problem;
use rustc_hash::FxHashMap;

/// The sums of all processes of one name, so that neither idle neighbours nor forks dilute them.
#[derive(Default)]
struct Program<'a> {
    process: ProcessId,
    calls: u64,
    lower_bound: bool,
    allocating: Vec<Item<'a>>,
    cpu_ns: u64,
}

impl<'a> Program<'a> {
    /// Its time in the allocator outside the slow paths.
    fn own_ns(&self) -> u64 {
        let own = self.allocating.iter().filter(|item| item.topic == Topic::Allocator);
        own.map(|item| item.sample.value).sum()
    }

    fn churns(&self, judge: &Judge<'a>) -> bool {
        let capture = judge.capture;
        let (rate, has_samples) = (judge.per_second(self.calls), capture.tables.cpu.is_some());
        let is_costly = (rate >= CHURN_RATE || capture.tables.allocations.is_none())
            && self.own_ns()
                >= self.allocating.iter().map(|item| item.sample.value).sum::<u64>() / 2
            && judge.load_reaches(CHURN, self.allocating.iter().copied());
        // Probes on every call distort the CPU samples, so there the rates must tell.
        if has_samples && capture.overhead.budget.is_some() {
            return is_costly;
        }
        // A big server allocates often just because it has many CPUs.
        let per_cpu_second = self.calls as f64 * 1e9 / self.cpu_ns.max(1) as f64;
        let [lower, higher] = CHURN_RATES_ALONE;
        let is_frequent = rate.min(per_cpu_second) >= lower && rate.max(per_cpu_second) >= higher;
        let is_held_back = has_samples && per_cpu_second >= CHURN_RATE_IF_PROBED;
        let is_dense = rate >= CHURN_RATE && (self.lower_bound || is_held_back);
        is_costly || (self.calls >= CHURN_CALLS && (is_frequent || is_dense))
    }
}

/// The allocator's time counts towards the bar, but for the `released` parts, whose finding is about the
/// same calls. A consolidation only does what many small frees have put off.
pub fn find(judge: &Judge, released: &[Topic]) -> Option<Finding> {
    let capture = judge.capture;
    let name_of = |sample: &Sample| capture[capture[sample.thread].process].name.as_str();
    let mut programs = FxHashMap::<&str, Program>::default();
    for (sample, calls) in judge.samples(View::AllocCalls) {
        let program = programs.entry(name_of(sample)).or_default();
        program.process = capture[sample.thread].process;
        program.calls += calls;
        program.lower_bound |= sample.lower_bound;
    }
    for (sample, cpu_ns) in judge.samples(View::Cpu) {
        let program = programs.entry(name_of(sample)).or_default();
        program.process = capture[sample.thread].process;
        program.cpu_ns += cpu_ns;
    }
    let topics = judge.parts().into_iter().map(|(topic, _)| topic);
    let topics = topics.filter(|own| own.class() == Class::Allocator && !released.contains(own));
    for item in topics.flat_map(|topic| judge.items(topic)) {
        programs.entry(name_of(item.sample)).or_default().allocating.push(item);
    }
    let churning = programs.into_iter().filter(|(_, program)| program.churns(judge));
    let (name, program) = churning.max_by_key(|(name, p)| (p.calls, p.allocating.len(), *name))?;

    let view = if program.calls > 0 { View::AllocCalls } else { View::AllocTime };
    let own: Vec<_> = judge.samples(view).filter(|(sample, _)| name_of(sample) == name).collect();
    let site = judge
        .sites_of(View::AllocCalls, own.iter().map(|(s, weight)| (s.stack, *weight, false)), 1)
        .pop()?;
    let cost_ns = program.own_ns();
    let trust = Trust::new(judge.estimated(View::AllocCalls), program.lower_bound);
    let classes = judge.sizes().remove(site.name).unwrap_or_default();
    let sized: u64 = classes.iter().map(|(_, calls)| calls).sum();
    let is_timed = program.calls == 0 || (cost_ns > 0 && capture.overhead.budget.is_some());
    let kind = Kind::Churn {
        calls: (program.calls > 0).then_some(Figure { value: program.calls, trust }),
        allocator_share: is_timed.then(|| share(cost_ns, judge.load().total_ns)),
        leader: leader(&site, own.iter().map(|(_, weight)| weight).sum()),
        size_class: heaviest(classes).filter(|top| top.1 > sized / 2).map(|top| top.0),
    };
    let advice =
        judge.advise(program.process, Problem::Churn, judge.facts_at(program.process, Some(&site)));
    let finding = Finding::new(kind, program.process, advice, Evidence::at(view, Some(&site)));
    Some(Finding { work: work_of(&own), cost_ns, ..finding })
}
