//! The sites that explain a process's growth. `docs/memory.md` has the method.

use super::allocator::{Proof, Stayed, Survivors};
use super::estimate::Weight;
use super::threads::Threads;
use super::weights::{Key, Weights};
use crate::capture::{Kept, Memory, Rise, StackId};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

/// The blocks that stay must weigh as much as the growth, within their own noise and this factor,
/// by which the estimate of all calls can err.
const AGREEMENT: f64 = 2.0;
/// Where a sum is all that tells stacks which leak from those which do not, it must agree within this.
const AGREEMENT_OF_SUMS: f64 = 1.25;
const FEWEST_BLOCKS: f64 = 4.0;

type Rows = Vec<(Key, Weight)>;

/// What is known of the blocks that were allocated.
pub struct Blocks<'a> {
    pub survivors: &'a Survivors,
    pub allocations: &'a Weights,
    /// The stacks whose large blocks were all counted.
    pub counted: &'a FxHashSet<StackId>,
    pub threads: &'a Threads,
}

/// By how much a process grew in some spans, the lower figure first. Blocks that stay fill holes first,
/// and pages can be touched long after their allocation.
fn growth(memory: &Memory, spans: &[Range<u64>]) -> [f64; 2] {
    let own = |span| memory.change(span, |reading| Some(reading.own_bytes() as i64));
    let own: f64 = spans.iter().filter_map(own).sum();
    let net = spans.iter().map(|span| memory.net_change(span)).sum::<Option<f64>>().unwrap_or(own);
    [own.min(net), own.max(net)]
}

fn bytes(rows: &[(Key, Weight)]) -> f64 {
    rows.iter().map(|(_, weight)| weight.value).sum()
}

impl Blocks<'_> {
    /// The blocks that stayed, scaled to the whole rise, by the strongest evidence that accounts for it.
    pub fn explain(&self, memory: &Memory, rise: &Rise) -> Result<(Rows, Kept), &'static str> {
        let stacks = |rows: &Rows| rows.iter().map(|(key, _)| key.stack).collect::<FxHashSet<_>>();
        let followed = |proof| self.followed(memory, proof);
        let (blocks, kept) = match (followed(Proof::Unchanged), followed(Proof::Queued)) {
            (Ok(leak), Ok(queue)) if !stacks(&leak.0).is_disjoint(&stacks(&queue.0)) => queue,
            (Ok(found), _) | (_, Ok(found)) => found,
            (Err(why), _) => {
                let large = self.large(memory, rise).map(|blocks| (blocks, Kept::Summed));
                large.or_else(|| followed(Proof::NeverFreed).ok()).ok_or(why)?
            }
        };
        let scale =
            memory.net_change(&rise.span_ns).unwrap_or(rise.bytes as f64).max(0.0) / bytes(&blocks);
        let scaled = blocks.into_iter().map(|(key, weight)| (key, weight.times(scale).inferred()));
        let mut sums = FxHashMap::<Key, Weight>::default();
        scaled.for_each(|(key, weight)| *sums.entry(key).or_default() += weight);
        Ok((sums.into_iter().collect(), kept))
    }

    /// A process's allocations in some spans.
    fn allocated(
        &self,
        memory: &Memory,
        spans: &[Range<u64>],
    ) -> impl Iterator<Item = (Key, Weight)> {
        let slice_ns = self.allocations.slice_ns();
        let own = self
            .allocations
            .rows()
            .filter(|row| self.threads.process_of(row.0.thread) == memory.process);
        own.map(move |(key, from_ns, weight)| {
            let overlap = |span: &Range<u64>| {
                span.end.min(from_ns + slice_ns).saturating_sub(span.start.max(from_ns))
            };
            (key, weight.times(spans.iter().map(overlap).sum::<u64>() as f64 / slice_ns as f64))
        })
    }

    /// The sampled blocks that stayed, if they account for the growth in their time.
    fn followed(&self, memory: &Memory, proof: Proof) -> Result<(Rows, Kept), &'static str> {
        let [first_ns, last_ns] =
            [memory.readings.first(), memory.readings.last()].map(|r| r.map_or(0, |r| r.at_ns));
        // A queue has given up its old blocks.
        let spans = self.survivors.spans(first_ns..last_ns, proof != Proof::Queued);
        let Some((first, last)) = spans.first().zip(spans.last()) else {
            return Err("no blocks were followed for long enough");
        };
        let is_own = |thread| self.threads.process_of(thread) == memory.process;
        let calls = self.allocated(memory, &spans).map(|(_, weight)| weight.count).sum();
        let Stayed { blocks, occasions, lag_ns } =
            self.survivors.stayed(is_own, first.start..last.end, calls, proof);
        let bytes = bytes(&blocks);
        let effective = bytes * bytes / blocks.iter().map(|(_, w)| w.value * w.value).sum::<f64>();
        // A sum that is the only evidence gets no allowance for blocks that come in bunches.
        let independent =
            if proof == Proof::NeverFreed { effective } else { effective.min(occasions as f64) };
        let noise = (1.96 / independent.max(FEWEST_BLOCKS).sqrt()).exp();
        let (kept, agreement) = match (proof, lag_ns) {
            (Proof::NeverFreed, _) if blocks.iter().map(|(key, _)| key.stack).all_equal() => {
                (Kept::Summed, AGREEMENT)
            }
            (Proof::NeverFreed, _) => (Kept::Summed, AGREEMENT_OF_SUMS),
            (_, Some([first_ns, last_ns])) => (Kept::Queued { first_ns, last_ns }, AGREEMENT),
            _ => (Kept::Followed, AGREEMENT),
        };
        let [least, most] = growth(memory, &spans);
        if blocks.is_empty() || effective < FEWEST_BLOCKS {
            Err(
                "too few of the sampled blocks stayed unchanged, with bytes that tell them from others",
            )
        } else if bytes * noise * agreement < least {
            Err("the sampled blocks that stayed unchanged account for too little of it")
        } else if bytes / noise > agreement * most && lag_ns.is_none() {
            Err("more blocks seem to stay than memory grew, so others have taken their places")
        } else {
            Ok((blocks, kept))
        }
    }

    /// Large blocks are too rare to be followed. This gives those of the one stack, or else of all, whose
    /// bytes add up to the growth.
    fn large(&self, memory: &Memory, rise: &Rise) -> Option<Rows> {
        let spans = std::slice::from_ref(&rise.span_ns);
        let [least, most] = growth(memory, spans);
        let may_stay = |stack| self.counted.contains(&stack) && !self.survivors.frees(stack);
        let all: Rows =
            self.allocated(memory, spans).filter(|(key, _)| may_stay(key.stack)).collect();
        let adds_up = |rows: &Rows| {
            (least / AGREEMENT_OF_SUMS..=most * AGREEMENT_OF_SUMS).contains(&bytes(rows))
        };
        let by_stack = all.iter().copied().into_group_map_by(|(key, _)| key.stack).into_values();
        match by_stack.filter(adds_up).at_most_one() {
            Ok(only) => only.or(Some(all).filter(adds_up)).filter(|rows| bytes(rows) > 0.0),
            Err(_) => None,
        }
    }
}
