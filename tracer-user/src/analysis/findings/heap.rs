//! What glibc's heap holds that is free: `heap-fragmentation`, and the backlog of the fastbins.

use super::{Evidence, Finding, Judge, Rank};
use crate::analysis::quantity::{Trust, bytes, count, counted, percent, time, with_digits};
use crate::analysis::{View, share};
use crate::capture::{Arena, Heap, Memory};
use crate::programs::{Advice, Facts, Problem, fact};

const LEAST_HELD_BYTES: u64 = 64 << 20;
const LEAST_HELD_SHARE: f64 = 1.0 / 3.0;
const LEAST_BACKLOG: u64 = 500_000;
/// The least and the most time for merging one chunk: beside the one before it, and far from it.
/// A far one may be in the last-level cache, or in memory behind a miss of the TLB.
const NEAR_NS: [f64; 2] = [3.0, 20.0];
const FAR_NS: [f64; 2] = [10.0, 250.0];

fn held_bytes(arena: &Arena) -> u64 {
    arena.trimmable_bytes + arena.pinned_bytes
}

pub fn find(judge: &Judge) -> Vec<Finding> {
    let all = judge.analysis.capture.memory.iter();
    let mut heaps: Vec<_> =
        all.filter_map(|memory| Some((memory, memory.heap.as_ref()?))).collect();
    heaps.sort_by_key(|(_, heap)| std::cmp::Reverse(heap.sum(held_bytes)));
    let both = |(memory, heap)| [fragmentation(judge, memory, heap), backlog(judge, memory, heap)];
    heaps
        .into_iter()
        .flat_map(both)
        .flatten()
        .map(|found| Finding { rank: Rank::Latent, ..found })
        .collect()
}

fn owner(judge: &Judge, memory: &Memory) -> String {
    let process = &judge.analysis.capture[memory.process];
    format!("{} (pid {})", process.name, process.pid)
}

/// The arenas that hold more than a trifle of what is free.
fn holding(heap: &Heap) -> usize {
    heap.arenas
        .iter()
        .filter(|arena| held_bytes(arena) > heap.sum(held_bytes) / (8 * heap.arenas.len() as u64))
        .count()
}

pub fn remedy(judge: &Judge, memory: &Memory) -> Advice {
    let trim_helps = memory
        .heap
        .as_ref()
        .is_some_and(|heap| heap.sum(|arena| arena.trimmable_bytes) >= heap.sum(held_bytes) / 4);
    let facts = Facts::default().flag(fact::TRIM_HELPS, trim_helps);
    judge.advise(memory.process, Problem::Fragmentation, facts)
}

fn fragmentation(judge: &Judge, memory: &Memory, heap: &Heap) -> Option<Finding> {
    let (held, trimmable) = (heap.sum(held_bytes), heap.sum(|arena| arena.trimmable_bytes));
    let part = share(held, held + heap.used_bytes());
    if held < LEAST_HELD_BYTES || part < LEAST_HELD_SHARE {
        return None;
    }
    let about = |amount: u64| Trust::Estimate.say(bytes(amount as f64));
    let text = format!(
        "The heap of {} holds {} that is free, in {}, beside {} in use: {} of its memory. A trim would give \
         back {}. The rest shares its pages with blocks in use, or ends an arena.",
        owner(judge, memory),
        about(held),
        counted(holding(heap) as u64, "arena"),
        Trust::new(heap.is_estimated(), false).say(bytes(heap.used_bytes() as f64)),
        percent(part),
        if trimmable < held / 100 { "next to nothing".into() } else { about(trimmable) },
    );
    Some(Finding::new(
        "heap-fragmentation",
        text,
        remedy(judge, memory),
        Evidence::at(View::FreeCalls, None),
        0,
    ))
}

fn backlog(judge: &Judge, memory: &Memory, heap: &Heap) -> Option<Finding> {
    let arena = heap
        .arenas
        .iter()
        .max_by_key(|arena| arena.fast_chunks)
        .filter(|a| a.fast_chunks >= LEAST_BACKLOG)?;
    let far = f64::from(arena.scattered_percent.min(100)) / 100.0;
    let [least, most] = [0, 1].map(|end| {
        let pause_ns = arena.fast_chunks as f64 * (far * FAR_NS[end] + (1.0 - far) * NEAR_NS[end]);
        with_digits(&time(pause_ns), 1, [f64::floor, f64::ceil][end])
    });
    let text = format!(
        "A pause is to come: {} has a backlog of {} small free chunks in the fastbins of one arena. Its next \
         request of 1 KiB or more, or free of 64 KiB, makes malloc_consolidate merge them all, which takes \
         {least} to {most} with the arena locked.",
        owner(judge, memory),
        Trust::new(arena.estimated, false).say(count(arena.fast_chunks as f64)),
    );
    let advice = judge.advise(memory.process, Problem::Consolidation, Facts::default());
    Some(Finding::new(
        "fastbin-consolidation",
        text,
        advice,
        Evidence::at(View::FreeCalls, None),
        0,
    ))
}
