//! `memory-pressure` and `page-faults`.

use super::edges::Edges;
use super::facts::{Faulting, Kind, Limit};
use super::judge::Judge;
use super::thresholds::{AT_LIMIT, MANY_PROCESSES};
use super::{Evidence, Finding};
use crate::analysis::load::{DiskUse, Topic};
use crate::analysis::{Code, View, heaviest_first, share};
use crate::capture::Gauge;
use crate::programs::{Facts, Problem, fact};

const PAGE_BYTES: u64 = 4096;
const COPIES: &[&str] = &["do_wp_page", "wp_page_copy", "do_huge_pmd_wp_page"];
const SWAPS: &[&str] = &["do_swap_page"];

/// Of the cgroups that are at their limits, the one that lost most.
fn limited(judge: &Judge) -> Option<Limit> {
    let cgroups = judge.gauges(Gauge::MEMORY_LIMIT_BYTES).filter_map(|(path, limit_bytes)| {
        let own = |name: &str| {
            judge.capture.gauges.iter().find(|own| own.name == name && own.subject == path)
        };
        let peak_bytes =
            own(Gauge::MEMORY_USED_BYTES)?.readings.iter().map(|(_, bytes)| *bytes).max()?;
        (share(peak_bytes, limit_bytes) >= AT_LIMIT).then(|| Limit {
            path: path.into(),
            limit_bytes,
            reclaimed_bytes: own(Gauge::RECLAIMED_BYTES).map_or(0, Gauge::growth),
            refaulted_bytes: own(Gauge::REFAULTED_BYTES).map(Gauge::growth),
        })
    });
    cgroups.max_by_key(|cgroup| (cgroup.refaulted_bytes, cgroup.reclaimed_bytes))
}

/// Reads and faults are a limit's doing if the pages that it pushed out, and that came back, can
/// account for most of them.
pub fn infer(judge: &Judge, edges: &mut Edges) {
    let topics = [Topic::Disk(DiskUse::Read), Topic::Faults];
    let reads: u64 = topics.iter().flat_map(|topic| judge.waits_of(*topic)).map(|s| s.count).sum();
    let pages =
        |cgroup: Limit| cgroup.refaulted_bytes.unwrap_or(cgroup.reclaimed_bytes) / PAGE_BYTES;
    if limited(judge).map(pages).is_some_and(|pages| pages > reads / 2) {
        topics
            .into_iter()
            .for_each(|topic| edges.infer(topic, Topic::Reclaim, judge.time_of(topic)));
    }
}

/// `heaviest` is the part that lost most to it.
pub fn pressure(judge: &Judge, heaviest: Topic, lost_ns: u64) -> Finding {
    let (cgroup, process) = (limited(judge), judge.process_of(heaviest));
    let facts = cgroup.as_ref().map(|cgroup| {
        higher_limit(judge, cgroup).unwrap_or_default().with(fact::CGROUP, [&cgroup.path])
    });
    let advice = judge.advise(process, Problem::MemoryShortage, facts.unwrap_or_default());
    let (lost, swaps) =
        (judge.figure(View::Load, lost_ns), is_mostly(judge, Topic::Reclaim, SWAPS));
    Finding::new(
        Kind::MemoryPressure { lost, cgroup, swaps },
        process,
        advice,
        Evidence::at(View::Load, None),
    )
}

/// A limit with room for the pages that came back, which is all that was seen to be missing.
fn higher_limit(judge: &Judge, cgroup: &Limit) -> Option<Facts> {
    const MOST_TIMES: u64 = 4;
    let is_own = |file: &str| file.rsplit_once('/').is_some_and(|(path, _)| path == cgroup.path);
    let (file, ceiling_bytes) =
        judge.gauges(Gauge::MEMORY_CEILING_BYTES).find(|own| is_own(own.0))?;
    let missing_bytes = cgroup.refaulted_bytes.filter(|amount| *amount > 0)?;
    let wanted = cgroup.limit_bytes.saturating_add(missing_bytes);
    let mebibytes = wanted.min(cgroup.limit_bytes.saturating_mul(MOST_TIMES)).div_ceil(1 << 20);
    (mebibytes <= ceiling_bytes >> 20).then(|| {
        let facts = Facts::default().with(fact::LIMIT_FILE, [file]).with(fact::LIMIT, [mebibytes]);
        facts.with(fact::LIMIT_VALUE, [mebibytes << 20])
    })
}

pub fn faults(judge: &Judge) -> Finding {
    let topic = Topic::Faults;
    let (process, own_ns) = (judge.process_of(topic), judge.time_of(topic));
    let blocked_ns: u64 = judge.waits_of(topic).map(|sample| sample.value).sum();
    let by_process =
        heaviest_first(judge.samples_of(topic).map(|s| (judge.capture[s.thread].process, s.value)));
    let touched_bytes = judge.total(View::PageFaults).saturating_mul(PAGE_BYTES);
    let peaks =
        judge.capture.memory.iter().map(|own| own.readings.iter().map(|at| at.resident_bytes));
    let peak_bytes: u64 = peaks.filter_map(Iterator::max).sum();
    let (why, problem) = if by_process.len() >= MANY_PROCESSES && by_process[0].1 < own_ns / 10 {
        (Faulting::NewProcesses, Problem::NewProcesses)
    } else if is_mostly(judge, topic, COPIES) {
        (Faulting::CopyOnWrite, Problem::CopyOnWrite)
    } else if blocked_ns > own_ns / 2 {
        (Faulting::MappedFiles, Problem::Reads)
    } else if touched_bytes > 2 * peak_bytes && peak_bytes > 0 {
        (Faulting::GivenBack, Problem::FirstTouch)
    } else {
        (Faulting::FirstTouch, Problem::FirstTouch)
    };
    let site = judge.main_site(judge.samples_of(topic));
    let kind = Kind::PageFaults {
        took: judge.figure(View::Load, own_ns),
        faults: judge.figure(View::PageFaults, judge.total(View::PageFaults)),
        code: site.as_ref().map(Code::from),
        why,
    };
    let facts = Facts::default().flag(fact::GIVEN_BACK, why == Faulting::GivenBack);
    let advice = judge.advise(process, problem, facts);
    Finding::new(kind, process, advice, Evidence::at(View::Load, site.as_ref()))
}

fn is_mostly(judge: &Judge, topic: Topic, kernel_functions: &[&str]) -> bool {
    let inside =
        judge.samples_of(topic).filter(|sample| judge.is_in_kernel(sample, kernel_functions));
    inside.map(|sample| sample.value).sum::<u64>() > judge.time_of(topic) / 2
}
