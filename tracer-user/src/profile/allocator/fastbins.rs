//! Who filled the fastbins: the stacks whose small frees went past the tcache, and stayed there.
//!
//! The kernel programs keep, for each thread and size, a count of frees less allocations. The tcache
//! takes seven. A free beyond that goes to a fastbin, and an allocation beyond that takes one back.
//!
//! Windows can miss a burst of frees. If those that they saw are too few to explain the longest
//! consolidation, CPU samples in `free` stand in.

use super::{Counted, Scaled};
use crate::capture::{FreedBy, StackId, ThreadId};
use crate::observation::HitKind;
use crate::profile::weights::Key;
use rustc_hash::FxHashMap;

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

#[derive(Default)]
struct Evidence {
    chunks: f64,
    /// Its frees in windows, and the chunks that those left.
    seen_frees: f64,
    seen_chunks: f64,
    /// CPU samples in `free`.
    free_ns: f64,
}

impl Evidence {
    fn add(&mut self, other: &Evidence) {
        self.chunks += other.chunks;
        self.seen_frees += other.seen_frees;
        self.seen_chunks += other.seen_chunks;
        self.free_ns += other.free_ns;
    }

    /// Windows give only a lower bound for a tight loop of frees. Its CPU time gives a better one.
    fn seen_by_probes(&self) -> f64 {
        let share = self.seen_chunks / self.seen_frees.max(1.0);
        self.chunks.max(share * self.free_ns / FREE_NS)
    }

    /// A burst that every window missed may have gone anywhere.
    fn unseen(&self) -> f64 {
        if self.seen_frees < 2.0 * LEAST_IN_WINDOW { self.free_ns / FREE_NS } else { 0.0 }
    }
}

#[derive(Default)]
pub struct Fastbins {
    stacks: FxHashMap<Key, Evidence>,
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

impl Fastbins {
    pub(super) fn merge(&mut self, other: &Fastbins) {
        other.stacks.iter().for_each(|(key, own)| self.stacks.entry(*key).or_default().add(own));
        self.windowed |= other.windowed;
    }

    pub(super) fn add_steady(&mut self, hits: Counted) {
        if let Some(chunks) = chunks_left(hits).filter(|chunks| *chunks != 0.0) {
            self.stacks.entry(hits.key).or_default().chunks += chunks;
        }
    }

    /// A window that ends in the middle of a loop's frees finds chunks that the loop would have
    /// taken back. So a stack counts only if most of what it put there stayed.
    pub(super) fn add_window(&mut self, window: &[Scaled]) {
        let mut sums: FxHashMap<Key, [f64; 4]> = FxHashMap::default();
        for scaled in window {
            if let Some(chunks) = chunks_left(scaled.hits) {
                let [put, left, estimate, freed] = sums.entry(scaled.hits.key).or_default();
                *put += chunks.max(0.0);
                *left += chunks;
                *estimate += chunks * scaled.factor;
                *freed += scaled.hits.count as f64;
            }
        }
        for (key, [put, left, estimate, freed]) in sums {
            let evidence = self.stacks.entry(key).or_default();
            evidence.seen_frees += freed;
            if left >= LEAST_IN_WINDOW && left > put / 2.0 {
                evidence.chunks += estimate;
                evidence.seen_chunks += left;
            }
        }
    }

    pub fn add_cpu_sample(&mut self, key: Key, period_ns: u64) {
        self.stacks.entry(key).or_default().free_ns += period_ns as f64;
    }

    /// The causes among the threads that `consolidates` accepts, and a note on how sure that is.
    /// `longest_ns` is the longest consolidation.
    pub fn freed_by(
        &self,
        longest_ns: u64,
        consolidates: impl Fn(ThreadId) -> bool,
    ) -> (Vec<FreedBy>, Option<String>) {
        let mut stacks: FxHashMap<StackId, Evidence> = FxHashMap::default();
        for (key, own) in self.stacks.iter().filter(|(key, _)| consolidates(key.thread)) {
            stacks.entry(key.stack).or_default().add(own);
        }
        let (by_probes, seen) = shares(&stacks, Evidence::seen_by_probes);
        let (with_samples, all) =
            shares(&stacks, |evidence| evidence.seen_by_probes().max(evidence.unseen()));
        let pause_ns = longest_ns as f64;
        let explains = |chunks: f64| chunks * LONGEST_MERGE_NS >= pause_ns;
        if pause_ns < PAUSE_NS || seen * USUAL_MERGE_NS >= pause_ns {
            (by_probes, None)
        } else if self.windowed && all > 2.0 * seen && explains(all) {
            let note =
                "the probes saw few of the frees, so their shares come from CPU samples in free";
            (with_samples, Some(note.to_owned()))
        } else if explains(seen) {
            (by_probes, None)
        } else {
            let or = if self.windowed { ", or between two sampling windows" } else { "" };
            (Vec::new(), Some(format!("the chunks were freed before the attach{or}")))
        }
    }
}

/// The stacks by their share of a weight, and its total.
fn shares(
    stacks: &FxHashMap<StackId, Evidence>,
    weight: impl Fn(&Evidence) -> f64,
) -> (Vec<FreedBy>, f64) {
    let total: f64 = stacks.values().map(|evidence| weight(evidence).max(0.0)).sum();
    let all = stacks
        .iter()
        .map(|(stack, evidence)| FreedBy { stack: *stack, share: weight(evidence) / total });
    let mut shares: Vec<FreedBy> =
        all.filter(|freed| total > 0.0 && freed.share >= LEAST_SHARE).collect();
    shares.sort_by(|a, b| b.share.total_cmp(&a.share).then(a.stack.cmp(&b.stack)));
    (shares, total)
}
