//! What glibc's heap holds that is free: `heap-fragmentation`, and the backlog of the fastbins.

use super::facts::Kind;
use super::judge::Judge;
use super::thresholds::{BACKLOG_CHUNKS, FRAGMENTED_BYTES, FRAGMENTED_SHARE};
use super::{Evidence, Finding};
use crate::analysis::{Figure, View, share};
use crate::capture::{Arena, Heap, Memory};
use crate::programs::{Advice, Facts, Problem, fact};

/// The least and the most time for merging one chunk: beside the one before it, and far from it.
/// A far one may be in the last-level cache, or in memory behind a miss of the TLB.
const NEAR_NS: [f64; 2] = [3.0, 20.0];
const FAR_NS: [f64; 2] = [10.0, 250.0];

fn held_bytes(arena: &Arena) -> u64 {
    arena.trimmable_bytes + arena.pinned_bytes
}

pub fn find(judge: &Judge) -> Vec<Finding> {
    let all = judge.capture.memory.iter();
    let mut heaps: Vec<_> =
        all.filter_map(|memory| Some((memory, memory.heap.as_ref()?))).collect();
    heaps.sort_by_key(|(_, heap)| std::cmp::Reverse(heap.sum(held_bytes)));
    let both = |(memory, heap): (&Memory, &Heap)| {
        let process = memory.process;
        let finding =
            |kind, advice| Finding::new(kind, process, advice, Evidence::at(View::FreeCalls, None));
        let merging = || judge.advise(process, Problem::Consolidation, Facts::default());
        [
            fragmentation(heap).map(|kind| finding(kind, remedy(judge, memory))),
            backlog(heap).map(|kind| finding(kind, merging())),
        ]
    };
    heaps.into_iter().flat_map(both).flatten().collect()
}

pub fn remedy(judge: &Judge, memory: &Memory) -> Advice {
    let helps = |heap: &Heap| heap.sum(|arena| arena.trimmable_bytes) >= heap.sum(held_bytes) / 4;
    let facts = Facts::default().flag(fact::TRIM_HELPS, memory.heap.as_ref().is_some_and(helps));
    judge.advise(memory.process, Problem::Fragmentation, facts)
}

fn fragmentation(heap: &Heap) -> Option<Kind> {
    let (free_bytes, used_bytes) = (heap.sum(held_bytes), heap.used_bytes());
    let is_more_than_a_trifle =
        |arena: &&Arena| held_bytes(arena) > free_bytes / (8 * heap.arenas.len() as u64);
    (free_bytes >= FRAGMENTED_BYTES
        && share(free_bytes, free_bytes + used_bytes) >= FRAGMENTED_SHARE)
        .then(|| Kind::Fragmentation {
            free_bytes,
            trimmable_bytes: heap.sum(|arena| arena.trimmable_bytes),
            used: Figure::new(used_bytes, heap.is_estimated()),
            arenas: heap.arenas.iter().filter(is_more_than_a_trifle).count() as u64,
        })
}

fn backlog(heap: &Heap) -> Option<Kind> {
    let arena = heap.arenas.iter().max_by_key(|arena| arena.fast_chunks)?;
    let far = f64::from(arena.scattered_percent.min(100)) / 100.0;
    let pause_ns = [0, 1]
        .map(|end| arena.fast_chunks as f64 * (far * FAR_NS[end] + (1.0 - far) * NEAR_NS[end]));
    let chunks = Figure::new(arena.fast_chunks, arena.estimated);
    (arena.fast_chunks >= BACKLOG_CHUNKS).then_some(Kind::Backlog { chunks, pause_ns })
}
