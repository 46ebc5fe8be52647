//! Walks an arena's lists of free chunks. Each step is checked, since the process may change a list
//! under us.

use super::arenas::{BINS, Header};
use super::{Chunk, Deadline, FLAGS, SMALLEST_CHUNK_BYTES, unmasked};
use crate::process::Pages;
use crate::programs::cycle_guard::CycleGuard;

/// This bounds our own memory.
const MOST_CHUNKS: usize = 500_000;
/// A list whose steps are shorter than this is read in blocks of this size.
const BLOCK_BYTES: u64 = 4096;
const STEPS_PER_CLOCK: usize = 64;
/// The bins of chunks of 1 KiB and more begin here.
const FIRST_LARGE_BIN: usize = 63;

#[derive(Default)]
pub struct Walk {
    /// In order of address.
    pub chunks: Vec<Chunk>,
    /// Every list was followed to its end.
    pub is_whole: bool,
    /// The chunks that were met in fastbins.
    pub fast_chunks: u64,
    pub fast_bytes: u64,
    /// The steps that were taken there, and those of them that led far away.
    pub steps: u64,
    pub far_steps: u64,
    /// Whether their links are masked, if any was read.
    pub is_masked: Option<bool>,
}

struct Walker<'a> {
    pages: &'a Pages<'a>,
    header: &'a Header,
    /// The last block that was read, with its address, and the last chunk.
    block: (u64, Vec<u64>),
    last: u64,
    deadline: Deadline<'a>,
    walk: Walk,
}

impl Walk {
    pub fn of(pages: &Pages, header: &Header, deadline: Deadline) -> Walk {
        let (block, last, walk) = Default::default();
        let mut walker = Walker { pages, header, block, last, deadline, walk };
        // The chunks that a sample could miss come first.
        let (large, small) = ((FIRST_LARGE_BIN..BINS).rev().chain([0]), 1..FIRST_LARGE_BIN);
        let mut broken = large.chain(small).filter(|bin| walker.bin(*bin).is_none()).count();
        broken +=
            header.fastbins().filter(|(head, size)| walker.fastbin(*head, *size).is_none()).count();
        let Walker { mut walk, .. } = walker;
        let met = walk.chunks.len();
        walk.chunks.sort_unstable_by_key(|chunk| chunk.address);
        // A chunk that moved to another list, or back to the head of its own, is met again.
        walk.chunks.dedup_by(|later, kept| later.address < kept.end());
        let fast = walk.chunks.iter().filter(|chunk| chunk.is_fast);
        let (fast_chunks, fast_bytes) =
            (fast.clone().count() as u64, fast.map(|chunk| chunk.size_bytes).sum());
        Walk { is_whole: broken == 0 && walk.chunks.len() == met, fast_chunks, fast_bytes, ..walk }
    }
}

impl Walker<'_> {
    /// A chunk's size and its two links, if there is time for the step and it may be a chunk.
    fn step(&mut self, address: u64, steps: usize) -> Option<[u64; 3]> {
        let is_late = steps.is_multiple_of(STEPS_PER_CLOCK)
            && (self.deadline.has_passed() || self.walk.chunks.len() >= MOST_CHUNKS);
        if is_late || !address.is_multiple_of(16) {
            return None;
        }
        let start = address - address % BLOCK_BYTES;
        if std::mem::replace(&mut self.last, address).abs_diff(address) < BLOCK_BYTES / 4
            && start != self.block.0
        {
            self.block =
                (start, self.pages.read::<[u64; BLOCK_BYTES as usize / 8]>(start)?.to_vec());
        }
        let [_, size_word, forward, back] = self.chunk_at(address)?;
        let size_bytes = size_word & !FLAGS;
        (SMALLEST_CHUNK_BYTES..=self.header.size_bytes)
            .contains(&size_bytes)
            .then_some([size_bytes, forward, back])
    }

    fn chunk_at(&self, address: u64) -> Option<[u64; 4]> {
        let (start, words) = &self.block;
        let known = address.checked_sub(*start).and_then(|at| words.get(at as usize / 8..));
        known.and_then(|words| words.first_chunk().copied()).or_else(|| self.pages.read(address))
    }

    /// A small bin has one size. In the others, the next chunk must repeat it.
    fn has_right_size(&self, chunk: Chunk, bin: usize) -> bool {
        match bin {
            1..FIRST_LARGE_BIN => chunk.size_bytes == 16 * (bin as u64 + 1),
            _ => self.chunk_at(chunk.end()).is_some_and(|[size, ..]| size == chunk.size_bytes),
        }
    }

    fn bin(&mut self, index: usize) -> Option<()> {
        let (bin, mut address) = self.header.bin(index);
        let (mut previous, mut steps, mut sizes_agree) = (bin, 0, true);
        while address != bin {
            let [size_bytes, next, _] =
                self.step(address, steps).filter(|[.., back]| *back == previous)?;
            let chunk = Chunk { address, size_bytes, is_fast: false };
            // One that has just been cut is still a better guess than none, so the walk goes on.
            sizes_agree = sizes_agree && self.has_right_size(chunk, index);
            self.walk.chunks.push(chunk);
            (previous, address, steps) = (address, next, steps + 1);
        }
        (sizes_agree && previous == self.header.last_in_bin(index)).then_some(())
    }

    /// Takes its first steps even if the time is up, since only they tell how its chunks are linked.
    fn fastbin(&mut self, mut address: u64, size_bytes: u64) -> Option<()> {
        let (mut steps, mut guard) = (1, CycleGuard::default());
        while address != 0 {
            guard.visit(address)?;
            let [_, link, _] =
                self.step(address, steps).filter(|[size, ..]| *size == size_bytes)?;
            let is_masked = match self.walk.is_masked {
                Some(is_masked) => is_masked,
                None => link != 0 && self.step(link, 1).is_none_or(|[size, ..]| size != size_bytes),
            };
            let next = if is_masked { unmasked(link, address + 16) } else { link };
            self.walk.is_masked = Some(is_masked);
            self.walk.chunks.push(Chunk { address, size_bytes, is_fast: true });
            self.walk.steps += 1;
            self.walk.far_steps += u64::from(next.abs_diff(address) > BLOCK_BYTES);
            (address, steps) = (next, steps + 1);
        }
        Some(())
    }
}
