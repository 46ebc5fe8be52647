//! While memory grows, has allocations reported with their results, and reads those blocks again.

use super::sizes::Sizes;
use crate::collect::allocator::AllocatorProbes;
use crate::collect::context::Context;
use crate::collect::output::Sink;
use crate::observation::{BlockState, Observation};
use crate::process::{Pages, usage};
use crate::programs::heap;
use crate::sys;
use std::hash::{BuildHasher, RandomState};

/// So much of a block goes into its hash.
const HASHED_BYTES: usize = 64;

#[derive(Default)]
pub struct Blocks {
    /// Allocations are reported with their results.
    is_pairing: bool,
    key: RandomState,
}

impl Blocks {
    /// Probes on returns are costly, so they are armed only while there is growth to explain.
    pub fn pair_if_growing(
        &mut self,
        allocator: &AllocatorProbes,
        cx: &mut Context,
        sink: &mut dyn Sink,
    ) {
        if cx.options.budget.is_none() || cx.options.calls.is_some() {
            return;
        }
        let is_on = (cx.options.lifetimes || sink.is_memory_growing()) && !allocator.is_withdrawn;
        if std::mem::replace(&mut self.is_pairing, is_on) != is_on {
            sink.take(Observation::Pairing { at_ns: sys::now_ns(), is_on });
            if !cx.options.lifetimes {
                allocator.set_pairing(is_on, cx);
            }
        }
    }

    /// At the end of the recording, all blocks are due.
    pub fn read_due(&self, sizes: &Sizes, cx: &Context, sink: &mut dyn Sink) {
        let at_ns = sys::now_ns();
        let mut due = sink.blocks_due(if cx.end_ns.is_some() { u64::MAX } else { at_ns });
        due.sort_unstable();
        let mut blocks = Vec::new();
        for own in due.chunk_by(|a, b| a.0.address_space == b.0.address_space) {
            let process = cx.tracker.live().find(|p| p.serial.0 == own[0].0.address_space);
            let (heap, first) = (process.and_then(|process| sizes.heap(process)), blocks.len());
            for &(block, size_bytes) in own {
                let read = |heap| self.read(heap, block.address, size_bytes);
                blocks.push((block, heap.as_ref().map_or(BlockState::Unread, read)));
            }
            // The blocks of a process that has just ended would read as freed.
            if process.and_then(|process| usage::read(process.live_thread()?, 0)).is_none() {
                blocks[first..].iter_mut().for_each(|(_, found)| *found = BlockState::Unread);
            }
        }
        if !blocks.is_empty() {
            sink.take(Observation::BlockReads { at_ns, blocks });
        }
    }

    fn read(&self, (pages, is_glibc): &(Pages, bool), address: u64, size_bytes: u64) -> BlockState {
        let ends = [address.wrapping_sub(8), address.wrapping_add(size_bytes)];
        if ends.into_iter().any(|at| pages.is_swapped(at)) {
            return BlockState::Unread;
        }
        let mut words = [0u64; HASHED_BYTES / 8];
        let length = size_bytes.clamp(8, HASHED_BYTES as u64) as usize;
        match pages.read_into(address, &mut bytemuck::cast_slice_mut(&mut words)[..length]) {
            Some(()) if !is_glibc || heap::may_be_live(pages, address, size_bytes, words[0]) => {
                BlockState::Holds(self.key.hash_one(words) as u32)
            }
            _ => BlockState::Freed,
        }
    }
}
