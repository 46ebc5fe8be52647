//! Finds the arenas of a live process. No symbol names them, so they are known by their shape.

use super::{FLAGS, SMALLEST_CHUNK_BYTES};
use crate::binary::Binary;
use crate::process::Pages;
use crate::programs::cycle_guard::CycleGuard;
use std::ops::Range;

pub const BINS: usize = 127;
pub const FASTBINS: usize = 10;
/// From an arena's start to `top`, in words: from 2.27, before that, and without fastbins from 2.43.
const TOPS: [usize; 3] = [12, 11, 1];
/// From `top` to the bins, and to the next arena.
const FIRST_BIN: usize = 2;
const NEXT: usize = FIRST_BIN + 2 * BINS + 2;
const MOST_ARENAS: usize = 4096;
/// What a heap of another arena than the main one is aligned to: as a rule, and on huge pages.
const HEAP_ALIGNMENTS: [u64; 3] = [64 << 20, 8 << 20, 4 << 30];
const MOST_HEAPS: usize = 1 << 14;
/// A static program has the arena among all its other data.
const MOST_DATA_BYTES: u64 = 16 << 20;
/// The defaults of `n_mmaps_max`, and of `arena_test` and `arena_max`.
const USUAL_MOST_MAPPINGS: u32 = 65536;
const USUAL_ARENA_LIMITS: [u64; 2] = [8, 0];
const MOST_HUGE_PAGE_WORDS: usize = 6;

/// Where one process keeps its allocator's state.
#[derive(Clone, Copy)]
pub struct Roots {
    main: u64,
    /// These count words from an arena's start.
    top: usize,
    size: usize,
    /// The address of the sum of the blocks that have mappings of their own.
    mapped: Option<u64>,
}

/// An arena at one time.
pub struct Header {
    pub address: u64,
    pub is_main: bool,
    pub size_bytes: u64,
    words: Vec<u64>,
    top: usize,
}

impl Roots {
    /// `None` also until the process has first allocated.
    pub fn find(pages: &Pages, binary: &Binary, bias: u64) -> Option<Roots> {
        let segments = binary.elf.segments(object::elf::PT_LOAD);
        let mut data = segments
            .filter(|s| s.flags & object::elf::PF_W != 0 && s.file_bytes <= MOST_DATA_BYTES);
        data.find_map(|segment| {
            let start = segment.address.wrapping_add(bias) & !7;
            let words = pages.copy(start..start.checked_add(segment.file_bytes & !7)?);
            let address = |index: usize| start + 8 * index as u64;
            // The last bin is never used, and an empty bin points at itself as if it were a chunk.
            let last_bins = (2..words.len().saturating_sub(1))
                .rev()
                .filter(|&at| words[at..at + 2] == [address(at - 2); 2]);
            let tops = last_bins.filter_map(|at| at.checked_sub(FIRST_BIN + 2 * (BINS - 1)));
            let mut layouts = tops.flat_map(|at| TOPS.map(|top| (at, top)));
            layouts.find_map(|(at, top)| {
                // Arenas came to count their threads at 2.23, or earlier by a backport.
                let counts_threads = top != TOPS[1] || *words.get(at + NEXT + 2)? < 4096;
                let size = top + NEXT + 2 + usize::from(counts_threads);
                let roots = Roots { main: address(at.checked_sub(top)?), top, size, mapped: None };
                roots.arenas(pages)?.first()?.top(pages)?;
                let initial = binary.elf.read_at(start.wrapping_sub(bias), 8 * words.len() as u64);
                let mapped = initial.and_then(|bytes| sum_of_mappings(&bytes)).map(address);
                Some(Roots { mapped, ..roots })
            })
        })
    }

    pub(super) fn header(&self, pages: &Pages, address: u64) -> Option<Header> {
        let mut words = vec![0; self.size + 1];
        pages.read_into(address, bytemuck::cast_slice_mut(&mut words))?;
        let (is_main, size_bytes) = (address == self.main, words[self.size]);
        (size_bytes < 1 << 47).then_some(Header {
            address,
            is_main,
            size_bytes,
            words,
            top: self.top,
        })
    }

    /// The main one first. `None` unless they form a ring.
    pub(super) fn arenas(&self, pages: &Pages) -> Option<Vec<Header>> {
        let (mut headers, mut next, mut guard) = (Vec::new(), self.main, CycleGuard::default());
        while headers.len() < MOST_ARENAS {
            guard.visit(next)?;
            let header = self.header(pages, next)?;
            next = header.words[self.top + NEXT];
            headers.push(header);
            if next == self.main {
                return Some(headers);
            }
        }
        None
    }

    pub fn mapped_bytes(&self, pages: &Pages) -> Option<u64> {
        pages.read(self.mapped?).filter(|bytes| *bytes < 1 << 47)
    }

    pub fn arena_bytes(&self, pages: &Pages) -> Option<u64> {
        Some(self.arenas(pages)?.iter().map(|header| header.size_bytes).sum())
    }
}

/// The word of a segment in which `malloc_par` sums up the mapped blocks. That is known by its values
/// in the file, since tunables change them in memory, and the heap need not lie in one piece.
fn sum_of_mappings(initial: &[u8]) -> Option<usize> {
    let words: Vec<u64> = bytemuck::pod_collect_to_vec(initial);
    let halves: &[u32] = bytemuck::cast_slice(&words);
    words.windows(5).enumerate().find_map(|(at, start)| {
        // It begins with three sizes in whole pages, and two limits on arenas.
        let is_size = |bytes: &u64| *bytes != 0 && bytes.is_multiple_of(4096);
        (start[..3].iter().all(is_size) && start[3..] == USUAL_ARENA_LIMITS).then_some(())?;
        // Releases differ in the fields on huge pages that follow. Then come the limit of mappings,
        // two more integers, and the sum.
        let mut later = (2 * (at + 5)..halves.len()).take(2 * MOST_HUGE_PAGE_WORDS + 2);
        let limit = later.find(|half| halves[*half] == USUAL_MOST_MAPPINGS)?;
        Some((limit + 3).div_ceil(2))
    })
}

impl Header {
    /// Its lock's holder may have taken chunks off the lists, and be waiting for a CPU.
    pub fn is_locked(&self) -> bool {
        self.words[0] as u32 != 0
    }

    /// Whether the arena is still as it was.
    pub fn is_current(&self, pages: &Pages) -> bool {
        let mut now = vec![0u64; self.words.len()];
        pages.read_into(self.address, bytemuck::cast_slice_mut(&mut now)).is_some()
            && now == self.words
    }

    /// The first chunk of each fastbin, with the size that all of its chunks have.
    pub fn fastbins(&self) -> impl Iterator<Item = (u64, u64)> {
        let heads = &self.words[self.top.checked_sub(FASTBINS).unwrap_or(self.top)..self.top];
        heads.iter().copied().zip((SMALLEST_CHUNK_BYTES..).step_by(16))
    }

    /// What the chunks at the ends of a bin point to, and its first chunk. Bin 0 is the unsorted one.
    pub fn bin(&self, index: usize) -> (u64, u64) {
        let at = self.top + FIRST_BIN + 2 * index;
        (self.address + 8 * (at as u64 - 2), self.words[at])
    }

    pub fn last_in_bin(&self, index: usize) -> u64 {
        self.words[self.top + FIRST_BIN + 2 * index + 1]
    }

    pub fn has_bin_at(&self, address: u64) -> bool {
        (self.bin(0).0..=self.bin(BINS - 1).0).contains(&address)
    }

    /// The free chunk at the end, from which new blocks are cut.
    pub fn top(&self, pages: &Pages) -> Option<Range<u64>> {
        // In a busy arena the chunk has soon been cut, so its place is read just before its size.
        const TRIES: usize = 8;
        (0..TRIES).find_map(|_| {
            let start: u64 = pages.read(self.address + 8 * self.top as u64)?;
            let size_bytes = pages.read::<u64>(start.checked_add(8)?)? & !FLAGS;
            let end = start.checked_add(size_bytes)?;
            let fits = (SMALLEST_CHUNK_BYTES..=self.size_bytes).contains(&size_bytes);
            (fits && end.is_multiple_of(4096)).then_some(start..end)
        })
    }

    /// Where its chunks lie, but for the top, in order.
    pub fn extents(&self, pages: &Pages, top: &Range<u64>) -> Vec<Range<u64>> {
        if self.is_main {
            let start = top.end.saturating_sub(self.size_bytes).min(top.start) & !15;
            return std::iter::once(start..top.start).collect();
        }
        // Each heap begins with its arena, the heap before it and its size.
        let heap = |at: u64| {
            let [arena, previous, size_bytes] = pages.read::<[u64; 3]>(at)?;
            (arena == self.address && size_bytes <= self.size_bytes)
                .then(|| (at..at + size_bytes, previous))
        };
        let newest = HEAP_ALIGNMENTS.iter().find_map(|bytes| heap(top.start & !(bytes - 1)));
        let newest = newest.map(|(range, previous)| (range.start..top.start, previous));
        let mut guard = CycleGuard::default();
        let heaps = std::iter::successors(newest, |(_, previous)| {
            guard.visit(*previous)?;
            heap(*previous)
        });
        let mut extents: Vec<_> = heaps.take(MOST_HEAPS).map(|(range, _)| range).collect();
        extents.sort_by_key(|range| range.start);
        extents.dedup_by(|later, kept| later.start < kept.end);
        extents
    }
}
