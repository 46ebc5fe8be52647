//! While memory grows, has allocations reported with their results, and looks at those blocks again.

use super::memory::Turn;
use super::{Collector, Sink};
use crate::observation::{Block, Look, Observation};
use crate::process::{Pages, usage};
use crate::programs::heap;
use crate::sys;
use std::hash::{BuildHasher, RandomState};

/// So much of a block goes into its hash.
const HASHED_BYTES: usize = 64;

#[derive(Default)]
pub struct Search {
    is_on: bool,
    key: RandomState,
}

impl Collector {
    pub(super) fn read_memory(&mut self, is_last: bool) {
        let Collector { memory: Some(reader), tracker, maps, translator, .. } = self else {
            return;
        };
        let turn = &mut Turn { tracker, maps, translator };
        if is_last { reader.finish(turn) } else { reader.tend(turn) }
    }

    /// Returns are dear, so they are armed only while there is growth to explain.
    pub(super) fn search_if_growing(&mut self, sink: &mut dyn Sink) {
        let options = &self.options;
        if options.budget.is_none() || options.calls.is_some() {
            return;
        }
        let is_on = (options.lifetimes || sink.is_memory_growing()) && !self.follower.is_withdrawn;
        if std::mem::replace(&mut self.search.is_on, is_on) != is_on {
            if !options.lifetimes {
                self.follower.set_pairing(is_on, &self.tracker, &mut self.probes);
            }
            sink.take(Observation::Pairing { at_ns: sys::now_ns(), is_on });
        }
    }

    /// At the end of the recording, all blocks are due.
    pub(super) fn look_at_blocks(&mut self, sink: &mut dyn Sink) {
        let at_ns = sys::now_ns();
        let mut due = sink.blocks_due(if self.end_ns.is_some() { u64::MAX } else { at_ns });
        due.sort_unstable();
        let mut blocks = Vec::new();
        for own in due.chunk_by(|a, b| a.0.address_space == b.0.address_space) {
            let process = self.tracker.live().find(|p| p.serial.0 == own[0].0.address_space);
            let heap = self.memory.as_ref().zip(process).and_then(|(reader, process)| {
                Some((reader.pages(process)?, reader.has_glibc_heap(process)))
            });
            let looks = own.iter().map(|&(block, size_bytes)| match &heap {
                Some((pages, is_glibc)) => {
                    (block, self.search.look(pages, *is_glibc, block, size_bytes))
                }
                None => (block, Look::Unread),
            });
            let looks: Vec<_> = looks.collect();
            // The memory of a process that has just ended cannot be read either.
            let has_ended = process
                .and_then(|p| p.live_thread())
                .is_none_or(|tid| usage::read(tid, 0).is_none());
            blocks.extend(
                looks
                    .into_iter()
                    .map(|(block, look)| (block, if has_ended { Look::Unread } else { look })),
            );
        }
        if !blocks.is_empty() {
            sink.take(Observation::Looks { at_ns, blocks });
        }
    }
}

impl Search {
    fn look(
        &self,
        pages: &Pages,
        is_glibc: bool,
        Block { address, .. }: Block,
        size_bytes: u64,
    ) -> Look {
        if [address.wrapping_sub(8), address.wrapping_add(size_bytes)]
            .iter()
            .any(|at| pages.is_swapped(*at))
        {
            return Look::Unread;
        }
        let mut words = [0u64; HASHED_BYTES / 8];
        let length = size_bytes.clamp(8, HASHED_BYTES as u64) as usize;
        match pages.read_into(address, &mut bytemuck::cast_slice_mut(&mut words)[..length]) {
            Some(()) if !is_glibc || heap::may_be_live(pages, address, size_bytes, words[0]) => {
                Look::Holds(self.key.hash_one(words) as u32)
            }
            _ => Look::Freed,
        }
    }
}
