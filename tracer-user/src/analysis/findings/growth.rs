//! `memory-growth`: a process takes more and more memory.

use super::{Evidence, Finding, Judge, MS, Rank};
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{Trust, bytes, lasting, percent, time};
use crate::analysis::{Site, View, share, shorten};
use crate::capture::{Memory, MemoryReading, Rise, Sample};
use crate::programs::Problem;

const LEAST_BYTES: u64 = 8 << 20;
const LEAST_NS: u64 = 3000 * MS;
/// A slower growth than one that doubles the process, or fills its room, in this time is no incident.
const HORIZON_SECONDS: f64 = 86_400.0;

pub fn find(judge: &Judge) -> Vec<Finding> {
    let of_process = |memory: &Memory| {
        let (rise, last) = (memory.rise()?, memory.readings.last()?);
        let room_bytes = memory.room.as_ref().map_or(u64::MAX, |room| room.bytes);
        let matters =
            rise.bytes_per_second() * HORIZON_SECONDS >= last.own_bytes().min(room_bytes) as f64;
        (rise.bytes >= LEAST_BYTES && rise.length_ns() >= LEAST_NS && matters)
            .then(|| (rise.bytes, describe(judge, memory, &rise, last)))
    };
    let mut found: Vec<_> = judge.analysis.capture.memory.iter().filter_map(of_process).collect();
    found.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
    found.into_iter().map(|(_, finding)| finding).collect()
}

/// A cause in words, what to do about it, and where to see it.
type Cause = (String, String, Evidence);

fn describe(judge: &Judge, memory: &Memory, rise: &Rise, last: &MemoryReading) -> Finding {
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
        touched(judge, memory, !is_large(in_mapped))
    } else {
        unknown(judge, memory)
    };
    let remedy = judge.remedy(memory.process, Problem::Growth).unwrap_or_default();
    let advice = format!("{} {advice}", remedy.replace("PID", &process.pid.to_string()));
    Finding {
        rank: Rank::Growth,
        ..Finding::new("memory-growth", text + &cause, advice, evidence, 0)
    }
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
    let own =
        format!("Free what {} allocates, or bound the cache that keeps it.", shorten(site.name));
    let advice =
        judge.if_own_code(memory.process, own + " Until then only a restart gives it back.");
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
    text += &judge.statement_of("the touching", samples.into_iter());
    let advice = "If that is a cache of a set size, the growth ends when it is full: check that this size fits.";
    (text, advice.into(), Evidence::at(View::PageFaults, site.as_ref().map(|(site, _)| site)))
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
    let advice = "Record for longer, or with a higher --budget. `--lifetimes --exact` sees every block that stays, \
                  but slows a busy process several times over.";
    (text, advice.into(), Evidence::at(View::AllocBytes, None))
}
