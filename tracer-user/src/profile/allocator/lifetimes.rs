//! Pairs each allocation with its release.

use super::survivors::{Born, Survivors};
use super::windows::Counted;
use crate::capture::ThreadId;
use crate::observation::{self, Call, HitKind};
use crate::profile::estimate::Weight;
use crate::profile::weights::{Key, Weights};
use rustc_hash::FxHashMap;
use stalltrace_common::control::Probe;

pub const MOST_LIVE_BLOCKS: usize = 7_000_000;

#[derive(Clone, Copy)]
struct Block {
    key: Key,
    size_bytes: u64,
    at_ns: u64,
}

/// An allocation that has not returned yet.
struct Open {
    block: Block,
    call: Call,
    /// What `realloc` was given. Another thread may get its address before the call returns.
    moved: Option<Block>,
}

#[derive(Default)]
struct Recent {
    open: Option<Open>,
    /// The pointer and the entry of its last allocation.
    last: Option<(u64, Key, Call)>,
}

#[derive(Default)]
pub struct Lifetimes {
    threads: FxHashMap<ThreadId, Recent>,
    /// By address space and address.
    live: FxHashMap<(u32, u64), Block>,
    /// Live blocks can be kept only if every release is seen.
    pub keep_live: bool,
    pub overflowed: bool,
}

fn resizes(call: &Call) -> bool {
    matches!(call.probe, Probe::Realloc | Probe::ReallocArray) && call.pointer != 0
}

impl Lifetimes {
    /// Takes the entry of an allocator's function. Gives a temporary allocation that it ends.
    pub fn enter(
        &mut self,
        key: Key,
        call: &Call,
        at_ns: u64,
        survivors: &mut Survivors,
    ) -> Option<Counted> {
        let Call { address_space: process, probe, .. } = *call;
        let recent = self.threads.entry(key.thread).or_default();
        if matches!(probe, Probe::Malloc | Probe::Free) {
            survivors.sees_releases = call.window == 0;
        }
        let resizes = resizes(call);
        let released =
            (resizes || probe.releases()).then(|| self.live.remove(&(process, call.pointer)));
        if released.is_some() {
            let block = observation::Block { address_space: process, address: call.pointer };
            survivors.release(block, at_ns, !resizes);
        }
        if probe.releases() || (resizes && call.size_bytes == 0) {
            recent.open = None;
            let (_, key, entry) = recent.last.take_if(|(pointer, ..)| *pointer == call.pointer)?;
            let paired = entry.window == call.window && (call.window != 0 || entry.generation != 0);
            let (probe, kind) = (entry.probe, HitKind::Temporary);
            return paired.then_some(Counted { key, probe, kind, count: 1, value: 0, tight: 0 });
        }
        let block = Block { key, size_bytes: call.size_bytes, at_ns };
        let open = Some(Open { block, call: *call, moved: released.flatten() });
        *recent = Recent { open, last: None };
        None
    }

    /// Takes a `ret` of the allocator. That of a function which the open call has called has
    /// another frame.
    pub fn leave(&mut self, exit: &Call, survivors: &mut Survivors) {
        let Some(recent) = self.threads.get_mut(&exit.thread) else { return };
        let returns = |open: &mut Open| open.call.frame == exit.frame || open.call.frame == 0;
        let Some(Open { block, call, moved }) = recent.open.take_if(returns) else { return };
        let (pointer, block) = if exit.pointer == 0 {
            (call.pointer, moved)
        } else {
            recent.last = Some((exit.pointer, block.key, call));
            if call.window == exit.window || call.window == 0 {
                let (Block { key, size_bytes, at_ns }, window) = (block, exit.window);
                let returned =
                    observation::Block { address_space: exit.address_space, address: exit.pointer };
                let is_resized = resizes(&call);
                survivors.add(returned, Born { key, size_bytes, at_ns, window, is_resized });
            }
            (exit.pointer, Some(block))
        };
        self.overflowed |= self.live.len() >= MOST_LIVE_BLOCKS;
        if let Some(block) = block.filter(|_| self.keep_live && self.live.len() < MOST_LIVE_BLOCKS)
        {
            self.live.insert((exit.address_space, pointer), block);
        }
    }

    pub fn live(&self) -> Weights {
        let mut weights = Weights::default();
        for block in self.live.values() {
            let weight =
                Weight { lower_bound: self.overflowed, ..Weight::seen(1, block.size_bytes) };
            weights.add(block.key, block.at_ns, weight);
        }
        weights
    }
}
