//! Pairs each allocation with its release.

use super::{Hits, What};
use crate::capture::ThreadId;
use crate::recorder::ledger::{Key, Ledger, Weight};
use crate::target::Serial;
use rustc_hash::FxHashMap;
use stalltrace_common::control::Lane;
use stalltrace_common::events::Call;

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
    live: FxHashMap<(Serial, u64), Block>,
    /// Live blocks can be kept only if every release is seen.
    pub keep_live: bool,
    pub overflowed: bool,
}

impl Lifetimes {
    /// Takes the entry of an allocator's function. Gives a temporary allocation that it ends.
    pub fn enter(
        &mut self,
        process: Serial,
        key: Key,
        lane: Lane,
        call: &Call,
        at_ns: u64,
    ) -> Option<Hits> {
        let recent = self.threads.entry(key.thread).or_default();
        let resizes = matches!(lane, Lane::Realloc | Lane::ReallocArray) && call.pointer != 0;
        let released =
            (resizes || lane.releases()).then(|| self.live.remove(&(process, call.pointer)));
        if lane.releases() || (resizes && call.size_bytes == 0) {
            recent.open = None;
            let (_, key, entry) = recent.last.take_if(|(pointer, ..)| *pointer == call.pointer)?;
            let paired = entry.window == call.window && (call.window != 0 || entry.spell != 0);
            let lane = Lane::UPROBES[usize::from(entry.lane)];
            return paired.then_some(Hits { key, lane, what: What::Temporary, count: 1, value: 0 });
        }
        let block = Block { key, size_bytes: call.size_bytes, at_ns };
        *recent = Recent {
            open: Some(Open { block, call: *call, moved: released.flatten() }),
            last: None,
        };
        None
    }

    /// Takes a `ret` of the allocator. That of a function which the open call has called has
    /// another frame.
    pub fn leave(&mut self, process: Serial, thread: ThreadId, exit: &Call) {
        let Some(recent) = self.threads.get_mut(&thread) else { return };
        let returns = |open: &mut Open| open.call.frame == exit.frame || open.call.frame == 0;
        let Some(Open { block, call, moved }) = recent.open.take_if(returns) else { return };
        let (pointer, block) = if exit.pointer == 0 {
            (call.pointer, moved)
        } else {
            recent.last = Some((exit.pointer, block.key, call));
            (exit.pointer, Some(block))
        };
        self.overflowed |= self.live.len() >= MOST_LIVE_BLOCKS;
        if let Some(block) = block.filter(|_| self.keep_live && self.live.len() < MOST_LIVE_BLOCKS)
        {
            self.live.insert((process, pointer), block);
        }
    }

    pub fn live(&self) -> Ledger {
        let mut ledger = Ledger::default();
        for block in self.live.values() {
            let weight =
                Weight { lower_bound: self.overflowed, ..Weight::seen(1, block.size_bytes) };
            ledger.add(block.key, block.at_ns, weight);
        }
        ledger
    }
}
