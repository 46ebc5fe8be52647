//! Who filled the fastbins: the stacks whose small frees went past the tcache, and stayed there.
//!
//! The kernel programs keep, for each thread and size, a count of frees less allocations. The tcache
//! takes seven. A free beyond that goes to a fastbin, and an allocation beyond that takes one back.
//!
//! A consolidation empties the fastbins, so the cause of a pause lies between it and the one before.
//! Windows can miss a burst of frees there. If those that they saw are too few to explain the pause,
//! CPU samples in `free` stand in.

use super::slow_paths::Pause;
use super::windows::{Counted, Settled};
use crate::capture::{FreedBy, ProcessId, StackId, ThreadId};
use crate::observation::HitKind;
use crate::profile::estimate::Weight;
use crate::profile::weights::{Key, Weights};
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::control::Probe;

/// Fewer chunks than this, left by one stack in one window, are ordinary ebb and flow.
const LEAST_IN_WINDOW: f64 = 8.0;
/// Merging one chunk takes about this long, and no longer than that if it misses every cache.
const USUAL_MERGE_NS: f64 = 50.0;
const LONGEST_MERGE_NS: f64 = 500.0;
/// Freeing one into a fastbin takes about this long.
const FREE_NS: f64 = 25.0;
/// A shorter consolidation needs no explanation.
const PAUSE_NS: f64 = 1e6;
const LEAST_SHARE: f64 = 0.005;

/// What one stack has freed.
#[derive(Default)]
struct Frees {
    chunks: f64,
    /// Its frees in windows, and the chunks that those left.
    seen_frees: f64,
    seen_chunks: f64,
    /// CPU samples in `free`.
    free_ns: f64,
}

impl Frees {
    /// Windows give only a lower bound for a tight loop of frees. Its CPU time gives a better one.
    fn seen_by_probes(&self) -> f64 {
        let share = self.seen_chunks / self.seen_frees.max(1.0);
        self.chunks.max(share * self.free_ns / FREE_NS)
    }

    /// A burst that every window missed may have gone anywhere.
    fn missed(&self) -> f64 {
        if self.seen_frees < 2.0 * LEAST_IN_WINDOW { self.free_ns / FREE_NS } else { 0.0 }
    }
}

#[derive(Default)]
pub struct Fastbins {
    /// Over time: the chunks that stayed as the count, and the time of CPU samples as the value.
    weights: Weights,
    /// For each stack, its frees in windows and the chunks that those left.
    seen: FxHashMap<StackId, [f64; 2]>,
    /// Some frees went unseen.
    pub windowed: bool,
}

fn chunks_left(hits: Counted) -> Option<f64> {
    match hits.kind {
        HitKind::Free => Some(hits.value as f64),
        HitKind::Reuse => Some(-(hits.count as f64)),
        _ => None,
    }
}

/// Where causes are looked for.
pub struct Scope<'a> {
    /// Those that had a consolidation.
    pub processes: &'a FxHashSet<ProcessId>,
    pub process_of: &'a dyn Fn(ThreadId) -> ProcessId,
    /// How far a sum's time may be from that of its calls.
    pub blur_ns: u64,
}

impl Fastbins {
    pub(super) fn merge(&mut self, other: &Fastbins) {
        self.weights.merge(&other.weights);
        other.seen.iter().for_each(|(stack, seen)| self.add_seen(*stack, *seen));
        self.windowed |= other.windowed;
    }

    fn add_seen(&mut self, stack: StackId, [frees, chunks]: [f64; 2]) {
        let seen = self.seen.entry(stack).or_default();
        *seen = [seen[0] + frees, seen[1] + chunks];
    }

    fn add_chunks(&mut self, key: Key, at_ns: u64, count: f64) {
        let chunks = Weight { count, ..Weight::default() };
        self.weights.add(Key::plain(key.thread, key.stack), at_ns, chunks);
    }

    pub(super) fn add_steady(&mut self, hits: Counted, at_ns: u64) {
        if let Some(chunks) = chunks_left(hits).filter(|chunks| *chunks != 0.0) {
            self.add_chunks(hits.key, at_ns, chunks);
        }
    }

    /// A window that ends in the middle of a loop's frees finds chunks that the loop would have
    /// taken back. So a stack counts only if most of what it put there stayed, and if its thread did
    /// not merge that over and over.
    pub(super) fn add_window(&mut self, window: &Settled) {
        let (mut sums, mut merges) =
            (FxHashMap::<Key, [f64; 4]>::default(), FxHashMap::<_, u64>::default());
        for scaled in &window.hits {
            if let Some(chunks) = chunks_left(scaled.hits) {
                let [put, left, estimate, freed] = sums.entry(scaled.hits.key).or_default();
                *put += chunks.max(0.0);
                *left += chunks;
                *estimate += chunks / scaled.chance;
                *freed += scaled.hits.count as f64;
            } else if scaled.hits.probe == Probe::Consolidate {
                *merges.entry(scaled.hits.key.thread).or_default() += scaled.hits.count;
            }
        }
        for (key, [put, left, estimate, freed]) in sums {
            let each = left / (1 + merges.get(&key.thread).unwrap_or(&0)) as f64;
            let stayed = each >= LEAST_IN_WINDOW && left > put / 2.0;
            self.add_seen(key.stack, [freed, if stayed { left } else { 0.0 }]);
            if stayed {
                self.add_chunks(key, window.held_ns, estimate);
            }
        }
    }

    pub fn add_cpu_sample(&mut self, key: Key, at_ns: u64, period_ns: u64) {
        self.weights.add(key, at_ns, Weight::time(period_ns));
    }

    /// The causes of the longest pause, or else of those that are nearly as long, and a note on how
    /// sure that is. `pauses` are longest first. Samples prove none that is longer than `proven_ns`.
    pub fn freed_by(
        &self,
        pauses: &[Pause],
        proven_ns: u64,
        scope: &Scope,
    ) -> (Vec<FreedBy>, Option<String>) {
        let longest_ns = pauses.first().map_or(0, |pause| pause.length_ns);
        let like = pauses.iter().take_while(|pause| pause.length_ns >= longest_ns / 2).count();
        let before = |count: usize| {
            let frees = self.frees(|thread, from_ns, to_ns| {
                pauses[..count].iter().any(|pause| {
                    (scope.process_of)(pause.thread) == (scope.process_of)(thread)
                        && from_ns <= pause.start_ns + scope.blur_ns
                        && to_ns + scope.blur_ns > pause.previous_ns
                })
            });
            self.explain(&frees, longest_ns as f64)
        };
        let found = (longest_ns as f64 >= PAUSE_NS).then(|| before(1).or_else(|| before(like)));
        match found.flatten() {
            Some(found) => found,
            None if (proven_ns as f64) < PAUSE_NS => {
                let all = self
                    .frees(|thread, _, _| scope.processes.contains(&(scope.process_of)(thread)));
                (shares(&all, Frees::seen_by_probes).0, None)
            }
            None => {
                let or = if self.windowed { ", or between two sampling windows" } else { "" };
                (Vec::new(), Some(format!("the chunks were freed before the attach{or}")))
            }
        }
    }

    /// That of the threads and the slices of time which `counts` accepts.
    fn frees(&self, counts: impl Fn(ThreadId, u64, u64) -> bool) -> FxHashMap<StackId, Frees> {
        let mut stacks: FxHashMap<StackId, Frees> = FxHashMap::default();
        for (key, from_ns, weight) in self.weights.rows() {
            if counts(key.thread, from_ns, from_ns + self.weights.slice_ns()) {
                let own = stacks.entry(key.stack).or_default();
                [own.seen_frees, own.seen_chunks] =
                    self.seen.get(&key.stack).copied().unwrap_or_default();
                own.chunks += weight.count;
                own.free_ns += weight.value;
            }
        }
        stacks
    }

    /// `None` if the frees are too few for such a pause.
    fn explain(
        &self,
        stacks: &FxHashMap<StackId, Frees>,
        pause_ns: f64,
    ) -> Option<(Vec<FreedBy>, Option<String>)> {
        let (by_probes, seen) = shares(stacks, Frees::seen_by_probes);
        let (with_samples, all) =
            shares(stacks, |frees| frees.seen_by_probes().max(frees.missed()));
        let explains = |chunks: f64| chunks * LONGEST_MERGE_NS >= pause_ns;
        if seen * USUAL_MERGE_NS < pause_ns && self.windowed && all > 2.0 * seen && explains(all) {
            let note =
                "the probes saw few of the frees, so their shares come from CPU samples in free";
            return Some((with_samples, Some(note.to_owned())));
        }
        explains(seen).then_some((by_probes, None))
    }
}

/// The stacks by their share of a weight, and its total.
fn shares(
    stacks: &FxHashMap<StackId, Frees>,
    weight: impl Fn(&Frees) -> f64,
) -> (Vec<FreedBy>, f64) {
    let total: f64 = stacks.values().map(|frees| weight(frees).max(0.0)).sum();
    let all =
        stacks.iter().map(|(stack, frees)| FreedBy { stack: *stack, share: weight(frees) / total });
    let mut shares: Vec<FreedBy> =
        all.filter(|freed| total > 0.0 && freed.share >= LEAST_SHARE).collect();
    shares.sort_by(|a, b| b.share.total_cmp(&a.share).then(a.stack.cmp(&b.stack)));
    (shares, total)
}
