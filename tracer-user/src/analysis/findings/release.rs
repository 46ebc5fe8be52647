//! `heap-trim` and `mmap-churn`: memory goes back to the kernel, only to be faulted in again.

use super::edges::Edges;
use super::evidence::Portion;
use super::facts::{Calls, Kind};
use super::judge::Judge;
use super::thresholds::{
    Bar, EXPLICIT_TRIMS, FEWEST_RELEASES, FREQUENT_RELEASES, LONG_PAUSE_NS, NEARLY_ALL, RELEASES,
};
use super::{Evidence, Finding};
use crate::analysis::load::{SlowWork, Topic};
use crate::analysis::slow_paths::count_calls;
use crate::analysis::{Figure, Site, Trust, View, roles, share};
use crate::capture::{ProcessId, Sample, Thread};
use crate::programs::{Facts, Problem, fact, is_listed};
use rustc_hash::FxHashMap;

/// A heap that only grows calls brk too, but never from these.
const FREES: &[&str] = &["free", "libc_free", "cfree", "systrim", "heap_trim", "int_free*"];

/// Calls that gave memory back.
struct Releases<'a> {
    calls: u64,
    trust: Trust,
    process: ProcessId,
    site: Site<'a>,
    part: Portion,
    samples: Vec<(&'a Sample, u64)>,
}

fn is_under(judge: &Judge, sample: &Sample, functions: &[&str]) -> bool {
    judge.names(sample.stack).any(|name| is_listed(functions, roles::bare(name)))
}

fn faults(judge: &Judge) -> Figure {
    judge.figure(View::PageFaults, judge.total(View::PageFaults))
}

/// Most of their cost shows in the page faults that follow. A trim also keeps the arena's lock.
pub fn infer(judge: &Judge, edges: &mut Edges, known: &FxHashMap<Topic, Vec<Finding>>) {
    let found = [SlowWork::Resizing, SlowWork::Mapping].map(Topic::SlowPath).into_iter();
    let found = found.filter_map(|topic| Some((known.get(&topic)?.first()?.cost_ns, topic)));
    let Some((_, heaviest)) = found.max() else { return };
    edges.infer(Topic::Faults, heaviest, judge.time_of(Topic::Faults));
    for (topic, _) in judge.parts().into_iter().filter(|own| matches!(own.0, Topic::Lock(_))) {
        let held = edges.threads(topic);
        let held =
            held.filter(|own| judge.slow_work(own.stack).map(Topic::SlowPath) == Some(heaviest));
        edges.infer(topic, heaviest, held.map(|own| own.wait_ns).sum());
    }
}

pub fn trim(judge: &Judge) -> Option<Finding> {
    explicit_trim(judge).or_else(|| automatic_trim(judge))
}

fn explicit_trim(judge: &Judge) -> Option<Finding> {
    let row = judge.slow_path("malloc_trim")?;
    let mut trims = Releases::of(judge, judge.slow_path_samples(row.id), row.trust())?;
    // The system calls that it makes are slow paths of their own.
    let all = judge.samples(View::SlowPath).map(|(sample, _)| sample);
    let inside = Portion::of(all.filter(|sample| is_under(judge, sample, &["malloc_trim"])));
    if inside.weight > trims.part.weight {
        trims.part = inside;
    }
    let is_long = judge.sampled_call_ns(row.path).unwrap_or(row.path.max_ns) >= LONG_PAUSE_NS;
    (is_long || trims.reach(judge, EXPLICIT_TRIMS) || trims.churn(judge)).then(|| {
        let kind = Kind::Trim { calls: trims.calls(Some(row.longest())), faults: faults(judge) };
        trims.finding(
            judge,
            kind,
            Problem::HeapWalk,
            Facts::default().with(fact::CALL, ["malloc_trim"]),
        )
    })
}

fn automatic_trim(judge: &Judge) -> Option<Finding> {
    let (brk, madvise) = (judge.slow_path("brk"), judge.slow_path("madvise"));
    let shrinks = brk.iter().flat_map(|row| judge.slow_path_samples(row.id));
    let releases = (shrinks.filter(|(sample, _)| is_under(judge, sample, FREES)))
        .chain(madvise.iter().flat_map(|row| judge.slow_path_samples(row.id)))
        .filter(|(sample, _)| !is_under(judge, sample, &["malloc_trim"]));
    let is_estimated = brk.iter().chain(&madvise).any(|row| row.trust() != Trust::Exact);
    let trims = Releases::of(judge, releases, Trust::new(is_estimated, false))?;
    let kind = Kind::Trim { calls: trims.calls(None), faults: faults(judge) };
    trims.churn(judge).then(|| trims.finding(judge, kind, Problem::Trimming, Facts::default()))
}

pub fn mapping(judge: &Judge) -> Option<Finding> {
    let munmap = judge.slow_path("munmap")?;
    let unmaps = Releases::of(judge, judge.slow_path_samples(munmap.id), munmap.trust())?;
    // Dropping a big structure once unmaps much, and maps nothing again.
    let mmap = judge
        .slow_path("mmap")
        .filter(|mmap| mmap.calls >= unmaps.calls / 4 && unmaps.churn(judge))?;
    let maps = Releases::of(judge, judge.slow_path_samples(mmap.id), mmap.trust())?;
    let block_bytes = munmap.path.bytes / munmap.calls.max(1);
    let known = Some(block_bytes.min(1 << 40)).filter(|bytes| *bytes > 0);
    let facts = Facts::default()
        .with(fact::BLOCK_BYTES, known)
        .with(fact::KEEP_BYTES, known.map(|bytes| 4 * bytes.next_power_of_two()));
    let asker = (&maps.site).into();
    let kind =
        Kind::Mapping { unmaps: unmaps.calls(None), asker, block_bytes, faults: faults(judge) };
    Some(Finding {
        evidence: Evidence::at(View::SlowPath, Some(&maps.site)),
        cost_ns: unmaps.part.weight + maps.part.weight,
        ..maps.finding(judge, kind, Problem::Mapping, facts)
    })
}

impl<'a> Releases<'a> {
    fn of(
        judge: &Judge<'a>,
        samples: impl Iterator<Item = (&'a Sample, u64)>,
        trust: Trust,
    ) -> Option<Self> {
        let samples: Vec<_> = samples.collect();
        let stacks = judge.sum_stacks(samples.iter().copied());
        let weights = stacks.iter().map(|s| (s.stack, s.value, false));
        Some(Self {
            calls: count_calls(samples.iter().map(|(sample, _)| *sample)),
            trust,
            site: judge.sites_of(View::SlowPath, weights, 1).pop()?,
            process: stacks[0].process,
            part: Portion::of(samples.iter().map(|(sample, _)| *sample)),
            samples,
        })
    }

    fn calls(&self, longest: Option<Figure>) -> Calls {
        let [count, time] =
            [self.calls, self.part.weight].map(|value| Figure { value, trust: self.trust });
        Calls { count, time, longest, payer: (&self.site).into() }
    }

    fn finding(&self, judge: &Judge, kind: Kind, problem: Problem, more: Facts) -> Finding {
        let is_main = |thread: &Thread| thread.tid == judge.capture[thread.process].pid;
        let of_main =
            self.samples.iter().filter(|(sample, _)| is_main(&judge.capture[sample.thread]));
        let main_calls = of_main.map(|(sample, _)| sample.count).sum();
        let facts = judge
            .with_samples(judge.with_site(more, self.process, Some(&self.site)), &self.samples)
            .flag(fact::MAIN_ARENA, share(main_calls, self.calls) >= NEARLY_ALL);
        let evidence = Evidence {
            part: Some(self.part.clone()),
            ..Evidence::at(View::SlowPath, Some(&self.site))
        };
        let advice = judge.advise(self.process, problem, facts);
        Finding { cost_ns: self.part.weight, ..Finding::new(kind, self.process, advice, evidence) }
    }

    fn reach(&self, judge: &Judge, bar: Bar) -> bool {
        let low_ns = || match self.trust {
            Trust::Exact => self.part.weight,
            _ => judge.low_end(View::SlowPath, self.samples.iter().map(|(sample, _)| *sample)),
        };
        self.calls >= FEWEST_RELEASES && judge.reaches(bar, self.part.weight, low_ns)
    }

    fn churn(&self, judge: &Judge) -> bool {
        let (rate, if_frequent) = FREQUENT_RELEASES;
        self.reach(judge, if judge.per_second(self.calls) >= rate { if_frequent } else { RELEASES })
    }
}
