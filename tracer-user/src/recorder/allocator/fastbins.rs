//! Who filled the fastbins: the stacks whose small frees went past the tcache, and stayed there.

use super::{Hits, Scaled, What};
use crate::capture::{FreedBy, StackId, ThreadId};
use crate::recorder::ledger::Key;
use rustc_hash::FxHashMap;

/// Fewer chunks than this, left by one stack in one window, are ordinary ebb and flow.
const LEAST_IN_WINDOW: f64 = 8.0;
/// Merging one chunk takes no longer, even if it misses every cache.
const LONGEST_MERGE_NS: f64 = 500.0;
/// Freeing a chunk takes no less than merging it does, divided by this.
const MERGES_PER_FREE: f64 = 30.0;
const LEAST_SHARE: f64 = 0.005;

#[derive(Default)]
struct Evidence {
    chunks: f64,
    /// Windows in which it freed, and left nothing behind.
    acquittals: u32,
    /// CPU samples in `free`.
    free_ns: f64,
}

#[derive(Default)]
pub struct Fastbins {
    stacks: FxHashMap<Key, Evidence>,
    /// Some frees went unseen.
    pub windowed: bool,
}

fn chunks_left(hits: Hits) -> Option<f64> {
    match hits.what {
        What::Free => Some(hits.value as f64),
        What::Reuse => Some(-(hits.count as f64)),
        _ => None,
    }
}

impl Fastbins {
    pub(super) fn add_steady(&mut self, hits: Hits) {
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
            if left >= LEAST_IN_WINDOW && left > put / 2.0 {
                evidence.chunks += estimate;
            } else if freed >= 2.0 * LEAST_IN_WINDOW {
                evidence.acquittals += 1;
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
            let sum = stacks.entry(key.stack).or_default();
            sum.chunks += own.chunks;
            sum.acquittals += own.acquittals;
            sum.free_ns += own.free_ns;
        }
        let by_probes = shares(&stacks, |evidence| evidence.chunks);
        // Windows can miss a burst of frees, which the CPU samples still see.
        let by_samples =
            shares(&stacks, |e| if self.windowed && e.acquittals == 0 { e.free_ns } else { 0.0 });
        let pause_ns = longest_ns as f64;
        let explained = by_probes.1 * LONGEST_MERGE_NS / pause_ns;
        if explained >= 1.0 || longest_ns < 1_000_000 {
            (by_probes.0, None)
        } else if by_samples.1 * MERGES_PER_FREE >= pause_ns {
            let note =
                "the probes saw few of the frees, so their shares come from CPU samples in free";
            (by_samples.0, Some(note.to_owned()))
        } else if self.windowed {
            let note = "the chunks were freed before the attach, or between two sampling windows";
            (if explained > 0.05 { by_probes.0 } else { Vec::new() }, Some(note.to_owned()))
        } else {
            (Vec::new(), Some("the chunks were freed before the attach".to_owned()))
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
