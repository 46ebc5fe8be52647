//! `memory-growth`: a process takes more and more memory.

use super::{Evidence, Finding, Judge, MS, Rank};
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{Trust, bytes, lasting, percent, time};
use crate::analysis::{Site, View, share, shorten};
use crate::capture::{Memory, MemoryReading, Rise, Sample};
use crate::programs::{Advice, Facts, Meaning, Problem, fact};

const LEAST_BYTES: u64 = 8 << 20;
const LEAST_NS: u64 = 3000 * MS;
/// A slower growth than one that doubles the process, or fills its room, in this time is no incident.
const HORIZON_SECONDS: f64 = 86_400.0;
/// A growth that has ended matters if it is this part of the process, or of its room.
const LEAST_PART_IF_ENDED: f64 = 0.5;

pub fn find(judge: &Judge) -> Vec<Finding> {
    let of_process = |memory: &Memory| {
        let (rise, last) = (memory.rise()?, memory.readings.last()?);
        let room_bytes = memory.room.as_ref().map_or(u64::MAX, |room| room.bytes);
        let stake_bytes = last.own_bytes().min(room_bytes);
        let matters = match rise.goes_on {
            true => rise.bytes_per_second() * HORIZON_SECONDS >= stake_bytes as f64,
            false => share(rise.bytes, stake_bytes) >= LEAST_PART_IF_ENDED,
        };
        (rise.bytes >= LEAST_BYTES && rise.length_ns() >= LEAST_NS && matters)
            .then(|| Some((rise.bytes, describe(judge, memory, &rise, last)?)))?
    };
    let mut found: Vec<_> = judge.analysis.capture.memory.iter().filter_map(of_process).collect();
    found.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
    found.into_iter().map(|(_, finding)| finding).collect()
}

/// A cause in words, what to do about it, and where to see it.
type Cause = (String, Advice, Evidence);

fn describe(judge: &Judge, memory: &Memory, rise: &Rise, last: &MemoryReading) -> Option<Finding> {
    let process = &judge.analysis.capture[memory.process];
    let mut text = format!(
        "{} (pid {}) grew by {}/s, from {} to {} in {}.",
        process.name,
        process.pid,
        bytes(rise.bytes_per_second()),
        bytes(memory.readings[0].own_bytes() as f64),
        bytes(last.own_bytes() as f64),
        time(rise.length_ns() as f64),
    );
    text += &outlook(memory, rise);
    let part_in = |figure: fn(&MemoryReading) -> Option<i64>| {
        memory.change(&rise.span_ns, figure).map(|bytes| bytes / rise.bytes as f64)
    };
    let in_use = memory.net_change(&rise.span_ns).map(|bytes| bytes / rise.bytes as f64);
    let in_mapped = part_in(|r| Some(r.mapped_bytes? as i64));
    let in_arenas =
        part_in(|r| Some(r.heap_bytes? as i64)).map(|all| all - in_mapped.unwrap_or(0.0));
    // No more can stay than was asked for, if every call was counted.
    let asked: u64 = samples(judge, View::AllocBytes, memory).iter().map(|(_, bytes)| bytes).sum();
    let asked = (!judge.analysis.estimated(View::AllocBytes)).then(|| share(asked, rise.bytes));
    let is_large = |part: Option<f64>| part.is_some_and(|part| part >= 0.5);
    let is_small = |part: Option<f64>| part.is_some_and(|part| part < 0.5);
    let (cause, advice, evidence) = if is_small(in_use) && is_large(in_arenas) {
        unused(judge, memory)
    } else if let Some(kept) = kept(judge, memory).filter(|_| !is_small(in_use)) {
        kept
    } else if is_small(in_arenas.or(in_use).or(asked)) {
        if warms_up(judge, memory, rise, last) {
            return None;
        }
        touched(judge, memory, !is_large(in_mapped))
    } else {
        unknown(judge, memory)
    };
    Some(Finding {
        rank: Rank::Growth,
        ..Finding::new("memory-growth", text + &cause, advice, evidence, 0)
    })
}

/// It fills memory that it had set aside, as a buffer pool or a bounded heap does, and all of that fits.
fn warms_up(judge: &Judge, memory: &Memory, rise: &Rise, last: &MemoryReading) -> bool {
    let reserved = memory.change(&rise.span_ns, |reading| Some(reading.reserved_bytes? as i64));
    let unfilled_bytes = last.writable_bytes.map(|bytes| bytes.saturating_sub(last.own_bytes()));
    let is_unbounded = samples(judge, View::PageFaults, memory)
        .iter()
        .any(|(sample, _)| judge.analysis.means(sample.thread, sample.stack, Meaning::GrowingHeap));
    reserved.is_some_and(|bytes| bytes < rise.bytes as f64 / 2.0)
        && unfilled_bytes.zip(memory.room.as_ref()).is_some_and(|(bytes, room)| bytes < room.bytes)
        && !is_unbounded
}

fn advise(judge: &Judge, memory: &Memory, facts: Facts, samples: &[(&Sample, u64)]) -> Advice {
    let mut sessions = judge.analysis.capture.sessions.iter();
    let pid = judge.analysis.capture[memory.process].pid;
    let session = sessions.find(|own| own.is_process && own.pid == pid && own.user.is_some());
    let facts = facts.with(fact::SESSION, session.map(|session| session.id));
    judge.advise(memory.process, Problem::Growth, judge.with_samples(facts, samples))
}

fn outlook(memory: &Memory, rise: &Rise) -> String {
    let Some(room) = memory.room.as_ref().filter(|_| rise.goes_on) else {
        return if rise.goes_on { String::new() } else { " Then it stopped growing.".into() };
    };
    let limit = match &room.cgroup {
        Some((path, limit)) => {
            format!("the limit of {} of its cgroup {path}", bytes(*limit as f64))
        }
        None => "the end of the host's free memory".into(),
    };
    format!(
        " At that rate it reaches {limit} in about {}.",
        lasting(room.bytes as f64 / rise.bytes_per_second())
    )
}

fn samples<'a>(judge: &Judge<'a>, view: View, memory: &Memory) -> Vec<(&'a Sample, u64)> {
    let capture = judge.analysis.capture;
    judge
        .analysis
        .samples(view)
        .filter(|(s, _)| capture[s.thread].process == memory.process)
        .collect()
}

/// The heaviest site, and its share.
fn leader<'a>(
    judge: &Judge<'a>,
    view: View,
    samples: &[(&Sample, u64)],
) -> Option<(Site<'a>, f64)> {
    let stacks = samples.iter().map(|(sample, weight)| (sample.stack, *weight, false));
    let site =
        judge.analysis.sites_of(view, stacks, 1).pop().filter(|site| site.frame.is_some())?;
    let part = share(site.value, samples.iter().map(|(_, weight)| weight).sum());
    Some((site, part))
}

/// With all the callers that we have, since most servers allocate through wrappers.
fn path(site: &Site) -> String {
    let names: Vec<_> = [site.name].iter().chain(&site.callers).map(|name| shorten(name)).collect();
    names.join(" < ")
}

fn kept(judge: &Judge, memory: &Memory) -> Option<Cause> {
    let is_exact = View::LiveBytes.table(judge.analysis.capture).is_some();
    let view = if is_exact { View::LiveBytes } else { View::HeapGrowth };
    let samples = samples(judge, view, memory);
    let (site, part) = leader(judge, view, &samples)?;
    let part_text = Trust::new(!is_exact, false).say(percent(part));
    let text = match part >= 0.5 {
        true => format!(" Of the blocks that stay, {part_text} are from {}.", path(&site)),
        false => format!(
            " The blocks that stay are from many sites. The largest is {}, with {part_text}.",
            path(&site)
        ),
    };
    let facts = judge.facts_at(memory.process, Some(&site).filter(|_| part >= 0.5));
    let advice = advise(judge, memory, facts, &samples);
    let statement = judge.statement_of("that", samples.into_iter());
    Some((text + &statement, advice, Evidence::at(view, Some(&site))))
}

fn unused(judge: &Judge, memory: &Memory) -> Cause {
    let text = " That is no leak: the heap grows, but most of the growth is free chunks that are not reused.";
    (text.into(), super::heap::remedy(judge, memory), Evidence::at(View::AllocBytes, None))
}

/// Where blocks have pages of their own, the first touch of a page tells whose they are.
fn touched(judge: &Judge, memory: &Memory, is_outside: bool) -> Cause {
    let mut text = String::from(match is_outside {
        true => {
            " Little of it is new blocks of the allocator: it is mappings of its own, or memory that it \
                 had reserved and now fills, as a cache does while it warms up."
        }
        false => " It is in large blocks, each with a mapping of its own.",
    });
    let samples = samples(judge, View::PageFaults, memory);
    let site = leader(judge, View::PageFaults, &samples).filter(|(_, part)| *part >= 0.5);
    text.extend(
        site.iter()
            .map(|(site, _)| format!(" Most new pages are first touched in {}.", path(site))),
    );
    let advice = advise(judge, memory, Facts::default(), &samples);
    text += &judge.statement_of("the touching", samples.into_iter());
    (text, advice, Evidence::at(View::PageFaults, site.as_ref().map(|(site, _)| site)))
}

fn unknown(judge: &Judge, memory: &Memory) -> Cause {
    let why = memory.site_unknown.as_deref().unwrap_or("no blocks were followed");
    let mut text = format!(" The site is not known: {why}.");
    let samples = samples(judge, View::AllocBytes, memory);
    let statements = heaviest_first(
        samples.iter().filter_map(|(s, bytes)| Some((s.request.statement?, *bytes))),
    );
    let total: u64 = statements.iter().map(|(_, bytes)| bytes).sum();
    // The others allocate too little to be the cause.
    if let Some((statement, _)) =
        statements.first().filter(|(_, bytes)| share(*bytes, total) >= 0.95)
    {
        text += &format!(
            " Nearly all that its statements allocate is for {}.",
            judge.analysis.quoted(*statement)
        );
    }
    let advice = advise(judge, memory, Facts::default(), &samples);
    (text, advice, Evidence::at(View::AllocBytes, None))
}
