//! Commits are flushed in groups: one thread flushes, and the others wait for it on a condition or a
//! lock. Their time belongs to the flush.

use super::DiskUse;
use crate::analysis::stacks::Stacks;
use crate::analysis::{View, heaviest_first, share};
use crate::capture::{Cause, HolderWait, Sample, StackId, WaitReason};
use crate::programs::Meaning;
use rustc_hash::FxHashMap;

/// On a fast disk a flush runs and queues for longer than it sleeps, and only its sleep is seen
/// from the waiter's side. So a waker that sleeps in flushes at all is taken to flush.
const SEEN_FLUSHING: f64 = 0.02;
/// Flushes must be under way for this share of the time that others are said to wait for them.
const UNDER_WAY: f64 = 0.25;

#[derive(Default)]
pub struct Flushes {
    /// All time inside flushes: blocked, running and queued.
    total_ns: u64,
    /// For each stack of waits: their time, and whether their wakers flush.
    waits: FxHashMap<StackId, (u64, bool)>,
}

impl Flushes {
    pub fn find(stacks: &Stacks) -> Flushes {
        let capture = stacks.capture;
        let by_stack =
            |view| heaviest_first(stacks.rows(view).map(|(sample, ns)| (sample.stack, ns)));
        let is_flush = |stack| stacks.disk_use(stack) == DiskUse::Flush;
        let all = [View::OffCpu, View::RunQueue, View::Cpu].into_iter().flat_map(by_stack);
        let total_ns = all.filter(|(stack, _)| is_flush(*stack)).map(|(_, ns)| ns).sum();
        if total_ns == 0 {
            return Flushes::default();
        }
        let usual = usual_shares(stacks);
        // Stacks that differ only in addresses share their few wake-ups.
        let mut seen = FxHashMap::<_, [u64; 2]>::default();
        for dependency in &capture.dependencies {
            let [all_ns, flush_ns] = seen.entry(stacks.functions(dependency.waiter)).or_default();
            *all_ns = all_ns.saturating_add(dependency.blocked.wait_ns);
            let usual_ns =
                usual.get(&dependency.waker).unwrap_or(&0.0) * dependency.blocked.wait_ns as f64;
            *flush_ns = flush_ns
                .saturating_add(flushing_ns(stacks, &dependency.blocked).max(usual_ns as u64));
        }
        let wait = |(stack, ns)| {
            let [all_ns, flush_ns] = seen.get(&stacks.functions(stack)).unwrap_or(&[0; 2]);
            (stack, (ns, share(*flush_ns, *all_ns) >= SEEN_FLUSHING))
        };
        Flushes { total_ns, waits: by_stack(View::OffCpu).into_iter().map(wait).collect() }
    }

    /// Whether flushes can account for so much waiting.
    pub fn can_explain(&self, stacks: &Stacks, wait_ns: u64) -> bool {
        share(self.total_ns, wait_ns.min(stacks.capture.duration_ns)) >= UNDER_WAY
    }

    /// Whether a wait that is not idle is for another thread's flush.
    pub fn hold_up(&self, stacks: &Stacks, sample: &Sample) -> bool {
        self.waits.get(&sample.stack).is_some_and(|&(wait_ns, wakers_flush)| {
            let is_listed = || stacks.means(sample.thread, sample.stack, Meaning::BehindFlush);
            self.can_explain(stacks, wait_ns) && (wakers_flush || is_listed())
        })
    }
}

/// For each waker's stack, the share of all their time that its threads spend in flushes. The few
/// wake-ups that windows of the hooks report may all miss a short flush.
fn usual_shares(stacks: &Stacks) -> FxHashMap<StackId, f64> {
    let capture = stacks.capture;
    let Some(wakers) = capture.tables.wakers.as_ref().filter(|table| table.estimated) else {
        return FxHashMap::default();
    };
    let all =
        [View::OffCpu, View::RunQueue, View::Cpu].into_iter().flat_map(|view| stacks.rows(view));
    let by_stack = heaviest_first(all.map(|(sample, ns)| ((sample.thread, sample.stack), ns)));
    let flushes =
        by_stack.into_iter().filter(|((_, stack), _)| stacks.disk_use(*stack) == DiskUse::Flush);
    let by_thread: FxHashMap<_, _> =
        heaviest_first(flushes.map(|((thread, _), ns)| (thread, ns))).into_iter().collect();
    let mut sums = FxHashMap::<StackId, (f64, f64)>::default();
    for sample in &wakers.samples {
        let (weighted, weight) = sums.entry(sample.stack).or_default();
        let own = share(*by_thread.get(&sample.thread).unwrap_or(&0), capture.duration_ns);
        (*weighted, *weight) =
            (*weighted + own * sample.value as f64, *weight + sample.value as f64);
    }
    sums.into_iter()
        .map(|(stack, (weighted, weight))| (stack, weighted / weight.max(1.0)))
        .collect()
}

fn flushing_ns(stacks: &Stacks, wait: &HolderWait) -> u64 {
    let is_flush = wait.stack.is_some_and(|stack| stacks.disk_use(stack) == DiskUse::Flush);
    if wait.cause == Cause::Wait(WaitReason::Disk) && is_flush { wait.wait_ns } else { 0 }
}
