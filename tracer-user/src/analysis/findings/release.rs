//! `heap-trim` and `mmap-churn`: memory goes back to the kernel, only to be faulted in again.

use super::memory::fault_rate;
use super::{Evidence, Finding, Judge, LONG_PAUSE_NS, Portion, code};
use crate::analysis::load::Topic;
use crate::analysis::quantity::{self, Trust, counted, time};
use crate::analysis::slow_paths::count_calls;
use crate::analysis::{Site, SlowPathRow, View, roles, share};
use crate::capture::{ProcessId, Sample, Thread};
use crate::programs::{Facts, Problem, fact};

/// Calls that gave memory back.
struct Releases<'a> {
    calls: u64,
    total_ns: u64,
    trust: Trust,
    process: ProcessId,
    site: Site<'a>,
    part: Portion,
    samples: Vec<(&'a Sample, u64)>,
}

pub fn find(judge: &Judge) -> impl Iterator<Item = Finding> {
    let rows = judge.analysis.slow_paths();
    let named = |name: &str| rows.iter().find(|row| row.path.name == name);
    let explicit = named("malloc_trim").and_then(|row| explicit_trim(judge, row));
    let trim = explicit.or_else(|| automatic_trim(judge, named("brk"), named("madvise")));
    trim.into_iter().chain(named("munmap").and_then(|row| mmap_churn(judge, row, named("mmap"))))
}

fn explicit_trim(judge: &Judge, row: &SlowPathRow) -> Option<Finding> {
    let analysis = judge.analysis;
    let mut trims = Releases::of(judge, analysis.slow_path_samples(row.id), row.trust())?;
    // The system calls that it makes are slow paths of their own.
    let is_inside = |sample: &Sample| {
        analysis.names(sample.stack).any(|name| roles::bare(name) == "malloc_trim")
    };
    let inside = analysis.samples(View::SlowPath).filter(|(sample, _)| is_inside(sample));
    let inside = Portion::of(inside);
    if inside.weight > trims.total_ns {
        (trims.total_ns, trims.part) = (inside.weight, inside);
    }
    let repeated = row.calls >= 10 && judge.matters(trims.total_ns, 0.0005, 0.02);
    if row.path.max_ns < LONG_PAUSE_NS && !repeated && !trims.churn(judge) {
        return None;
    }
    Some(Finding::new(
        "heap-trim",
        format!(
            "{} calls malloc_trim{}, which locks each arena while it returns memory: {}, for {}.{}",
            code(&trims.site),
            judge.within(trims.process),
            trims.tally(),
            row.say_longest(),
            fault_rate(judge),
        ),
        judge.advise(
            trims.process,
            Problem::HeapWalk,
            trims.facts(judge).with(fact::CALL, ["malloc_trim"]),
        ),
        trims.evidence(),
        trims.total_ns + faults_ns(judge),
    ))
}

fn automatic_trim(
    judge: &Judge,
    brk: Option<&SlowPathRow>,
    madvise: Option<&SlowPathRow>,
) -> Option<Finding> {
    let analysis = judge.analysis;
    let samples = |row: Option<&SlowPathRow>| {
        row.map(|row| row.id).into_iter().flat_map(|id| analysis.slow_path_samples(id))
    };
    // A heap that only grows calls brk too, but never from `free`.
    let shrinks = |(sample, _): &(&Sample, u64)| {
        let mut names = analysis.names(sample.stack).map(roles::bare);
        names.any(|name| {
            let name = name.trim_start_matches("libc_");
            ["free", "cfree", "systrim", "heap_trim"].contains(&name)
                || name.starts_with("int_free")
        })
    };
    let estimated = brk.iter().chain(&madvise).any(|row| row.trust() != Trust::Exact);
    let releases = samples(brk).filter(shrinks).chain(samples(madvise));
    let trims = Releases::of(judge, releases, Trust::new(estimated, false))?;
    trims.churn(judge).then(|| {
        Finding::new(
            "heap-trim",
            format!(
                "The allocator{} keeps returning heap memory to the kernel: {}, mostly under {}.{}",
                judge.within(trims.process),
                trims.tally(),
                code(&trims.site),
                fault_rate(judge),
            ),
            judge.advise(trims.process, Problem::Trimming, trims.facts(judge)),
            trims.evidence(),
            trims.total_ns + faults_ns(judge),
        )
    })
}

fn mmap_churn(judge: &Judge, munmap: &SlowPathRow, mmap: Option<&SlowPathRow>) -> Option<Finding> {
    let analysis = judge.analysis;
    let unmaps = Releases::of(judge, analysis.slow_path_samples(munmap.id), munmap.trust())?;
    // Dropping a big structure once unmaps much, and maps nothing again.
    let mmap = mmap.filter(|mmap| mmap.calls >= unmaps.calls / 4 && unmaps.churn(judge))?;
    let maps = Releases::of(judge, analysis.slow_path_samples(mmap.id), mmap.trust())?;
    let block_bytes = munmap.path.bytes / munmap.calls.max(1);
    let size = match block_bytes {
        0 => String::new(),
        bytes => format!(" of about {}", quantity::bytes(bytes as f64)),
    };
    let known = Some(block_bytes.min(1 << 40)).filter(|bytes| *bytes > 0);
    let facts = maps
        .facts(judge)
        .with(fact::BLOCK_BYTES, known)
        .with(fact::KEEP_BYTES, known.map(|bytes| 4 * bytes.next_power_of_two()));
    Some(Finding::new(
        "mmap-churn",
        format!(
            "{} asks for blocks{size}{} that are mapped and unmapped every time: munmap took {}.{}",
            code(&maps.site),
            judge.within(maps.process),
            unmaps.tally(),
            fault_rate(judge),
        ),
        judge.advise(maps.process, Problem::Mapping, facts),
        Evidence::at(View::SlowPath, Some(&maps.site)),
        unmaps.total_ns + maps.total_ns + faults_ns(judge),
    ))
}

/// Most of the cost shows in the page faults that follow.
fn faults_ns(judge: &Judge) -> u64 {
    judge.cost(Topic::Faults).map_or(0, |cost| cost.total_ns())
}

impl<'a> Releases<'a> {
    fn of(
        judge: &Judge<'a>,
        samples: impl Iterator<Item = (&'a Sample, u64)>,
        trust: Trust,
    ) -> Option<Self> {
        let samples: Vec<_> = samples.collect();
        let calls = count_calls(samples.iter().map(|(sample, _)| *sample));
        let stacks = judge.analysis.sum_stacks(samples.iter().copied());
        let weights = stacks.iter().map(|s| (s.stack, s.value, false));
        let site = judge.analysis.sites_of(View::SlowPath, weights, 1).pop()?;
        let part = Portion::of(samples.iter().copied());
        Some(Self {
            calls,
            total_ns: part.weight,
            trust,
            process: stacks[0].process,
            site,
            part,
            samples,
        })
    }

    fn facts(&self, judge: &Judge) -> Facts {
        let capture = judge.analysis.capture;
        let is_main = |thread: &Thread| thread.tid == capture[thread.process].pid;
        let of_main = self.samples.iter().filter(|(sample, _)| is_main(&capture[sample.thread]));
        let main_calls = of_main.map(|(sample, _)| sample.count).sum();
        judge
            .with_samples(judge.facts_at(self.process, Some(&self.site)), &self.samples)
            .flag(fact::MAIN_ARENA, share(main_calls, self.calls) >= 0.9)
    }

    fn evidence(&self) -> Evidence {
        Evidence { part: Some(self.part.clone()), ..Evidence::at(View::SlowPath, Some(&self.site)) }
    }

    /// Faulting the pages in again costs several times the release, so the bars are low.
    fn churn(&self, judge: &Judge) -> bool {
        let frequent = judge.analysis.per_second(self.calls) >= 1000.0;
        let (of_duration, of_work) = if frequent { (0.001, 0.005) } else { (0.002, 0.02) };
        self.calls >= 10 && judge.matters(self.total_ns, of_duration, of_work)
    }

    fn tally(&self) -> String {
        let calls = self.trust.say(counted(self.trust.round(self.calls), "call"));
        format!("{} in {calls}", self.trust.say(time(self.total_ns as f64)))
    }
}
