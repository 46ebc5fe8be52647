//! What earlier snapshots knew of the stacks at which threads wait. It does no I/O.
//!
//! Whether a wait is work or idling is inferred from what else its thread does, and a snapshot is short.
//! In the middle of a long stall it can take work for idling, and around one idling for work.

use super::snapshot::Snapshot;
use crate::analysis::{Analysis, Class, Part, View, share};
use crate::capture::StackId;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::hash::BuildHasher;

/// A stack is remembered from a calm snapshot if it had this many threads, in this share of the slices.
const FEWEST_THREADS: f64 = 0.5;
const LEAST_PRESENCE: f64 = 0.9;
/// With this many times the threads that idled at a stack, something else is going on there.
const IDLE_TIMES: f64 = 2.0;

/// Unlike a stack's id, it is the same in every capture. A stack that was not taken has none.
pub fn fingerprint(analysis: &Analysis, stack: StackId) -> Option<u64> {
    let names: Vec<_> = analysis.names(stack).collect();
    (!names.is_empty()).then(|| FxBuildHasher.hash_one(names))
}

/// All by [`fingerprint`].
#[derive(Default)]
pub struct Stacks {
    /// Those of the stalls that go on, each with its part of the load.
    pub waits: FxHashMap<u64, Part>,
    /// The same for the calls in which an event loop froze, each with the name of its delay.
    pub freezes: FxHashMap<u64, String>,
    /// The mean number of threads that idled at each, in the last calm snapshot.
    idlers: FxHashMap<u64, f64>,
    /// Since when threads have waited at each without a break, and with no sign of why.
    unexplained: FxHashMap<u64, u64>,
}

impl Stacks {
    /// Forgets the stalls that have ended.
    pub fn retain(&mut self, goes_on: impl Fn(&str) -> bool) {
        self.waits.retain(|_, part| goes_on(&part.title()));
        self.freezes.retain(|_, name| goes_on(name));
    }

    /// Call it after a snapshot that had no episode, and before [`Stacks::retain`].
    pub fn note_calm(&mut self, snapshot: &Snapshot) {
        let analysis = snapshot.analysis;
        let mut sums = FxHashMap::<StackId, (u64, FxHashSet<usize>)>::default();
        for (sample, ns) in analysis.samples(View::OffCpu) {
            let (sum_ns, slices) = sums.entry(sample.stack).or_default();
            *sum_ns += ns;
            slices.extend(Some(sample.slice as usize).filter(|slice| snapshot.new.contains(slice)));
        }
        let threads = |ns: u64| share(ns, analysis.capture.duration_ns);
        let is_unclear =
            |part: &&Part| part.class == Class::Unexplained && threads(part.ns) >= FEWEST_THREADS;
        let parts = snapshot.series.iter().map(|own| &own.part).filter(is_unclear);
        let unclear: FxHashSet<StackId> =
            parts.flat_map(|part| analysis.part_samples(part)).map(|sample| sample.stack).collect();

        let before = std::mem::take(&mut self.unexplained);
        self.idlers.clear();
        for (stack, (ns, slices)) in sums {
            let is_steady = threads(ns) >= FEWEST_THREADS
                && slices.len() as f64 >= LEAST_PRESENCE * snapshot.new.len() as f64;
            let Some(print) = is_steady.then(|| fingerprint(analysis, stack)).flatten() else {
                continue;
            };
            if unclear.contains(&stack) {
                let from_ns = snapshot.span_of(snapshot.new.clone()).start;
                self.unexplained.insert(print, before.get(&print).copied().unwrap_or(from_ns));
            } else if !self.waits.contains_key(&print) {
                *self.idlers.entry(print).or_default() += threads(ns);
            }
        }
    }

    /// Whether about so many threads idled at these stacks before.
    pub fn was_idling(&self, prints: &FxHashSet<u64>, threads: f64) -> bool {
        threads < IDLE_TIMES * prints.iter().filter_map(|print| self.idlers.get(print)).sum::<f64>()
    }

    /// For stacks that have proved to be inside the work.
    pub fn take_unexplained_from_ns(&mut self, prints: &FxHashSet<u64>) -> Option<u64> {
        prints.iter().filter_map(|print| self.unexplained.remove(print)).min()
    }
}
