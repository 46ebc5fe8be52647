//! glibc's heap, read from outside while the process runs. `docs/memory.md` has the method.
//!
//! An arena that is at rest has its lists of free chunks walked, which is exact. If it changes
//! meanwhile, or they are too long, only its large chunks are taken from them, and the others are
//! estimated from pieces of the heap.

mod arenas;
mod lists;
mod pieces;
#[cfg(test)]
mod tests;

pub use arenas::Roots;

use crate::capture::{Arena, Heap};
use crate::process::Pages;
use arenas::Header;
use lists::Walk;
use std::ops::Range;

/// The low bits of a chunk's size.
const FLAGS: u64 = 7;
const PREVIOUS_IN_USE: u64 = 1;
const MAPPED: u64 = 2;
const SMALLEST_CHUNK_BYTES: u64 = 32;
/// The size and the links of a free chunk, which a trim leaves.
const FREE_HEADER_BYTES: u64 = 48;

/// Tells the time in nanoseconds.
type Clock<'a> = &'a dyn Fn() -> u64;

#[derive(Clone, Copy)]
struct Deadline<'a> {
    clock: Clock<'a>,
    at_ns: u64,
}

impl Deadline<'_> {
    fn has_passed(self) -> bool {
        (self.clock)() > self.at_ns
    }
}

#[derive(Clone, Copy)]
struct Chunk {
    address: u64,
    size_bytes: u64,
    is_fast: bool,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.address + self.size_bytes
    }
}

/// The free chunks of one arena, each counted as often as it stands for.
#[derive(Default)]
struct Tally {
    free_bytes: f64,
    fast_chunks: f64,
    fast_bytes: f64,
    /// The pages that a trim would hand back, if they are still in memory.
    whole_pages: Vec<(Range<u64>, f64)>,
}

impl Tally {
    /// The chunks are in order of address. A trim first merges the fast ones with their neighbours.
    fn add(&mut self, chunks: &[Chunk], page_bytes: u64) {
        for chunk in chunks {
            self.free_bytes += chunk.size_bytes as f64;
            self.fast_chunks += f64::from(chunk.is_fast);
            self.fast_bytes += f64::from(chunk.is_fast) * chunk.size_bytes as f64;
        }
        for run in chunks.chunk_by(|a, b| a.end() == b.address) {
            let pages = whole_pages(run[0].address..run[run.len() - 1].end(), page_bytes);
            self.whole_pages.extend((!pages.is_empty()).then_some((pages, 1.0)));
        }
    }

    fn times(self, factor: f64) -> Tally {
        Tally {
            free_bytes: self.free_bytes * factor,
            fast_chunks: self.fast_chunks * factor,
            fast_bytes: self.fast_bytes * factor,
            whole_pages: self.whole_pages.into_iter().map(|(pages, _)| (pages, factor)).collect(),
        }
    }
}

fn whole_pages(free: Range<u64>, page_bytes: u64) -> Range<u64> {
    let start = (free.start + FREE_HEADER_BYTES).next_multiple_of(page_bytes);
    start..(free.end - free.end % page_bytes).max(start)
}

/// Takes about `allowed_ns` at most, however large the heap is.
pub fn survey(pages: &Pages, roots: &Roots, allowed_ns: u64, clock: Clock) -> Option<Heap> {
    let (at_ns, mut headers) = (clock(), roots.arenas(pages)?);
    // The time that the small ones do not need is left to the large.
    headers.sort_by_key(|header| header.size_bytes);
    let share_until = |until_ns: u64, shares: usize| {
        let now_ns = clock();
        Deadline { clock, at_ns: now_ns + until_ns.saturating_sub(now_ns) / shares as u64 }
    };
    let (mut arenas, mut unfinished) = (Vec::new(), Vec::new());
    for (done, old) in headers.iter().enumerate() {
        let header = roots.header(pages, old.address)?;
        let top = header.top(pages)?;
        let deadline = share_until(at_ns + allowed_ns / 4 * 3, (headers.len() - done).min(2));
        let mut walk = Walk::of(pages, &header, deadline);
        let listed_bytes = walk.chunks.iter().map(|chunk| chunk.size_bytes).sum::<u64>();
        let fits = listed_bytes <= header.size_bytes - (top.end - top.start);
        if walk.is_whole && fits && !header.is_locked() && header.is_current(pages) {
            arenas.push((!header.is_main, sum_up(pages, &header, top, &walk, None)));
        } else {
            walk.chunks.retain(|chunk| chunk.size_bytes >= pieces::PIECE_BYTES);
            walk.chunks.shrink_to_fit();
            unfinished.push((header, top, walk));
        }
    }
    for (done, (header, top, walk)) in unfinished.iter().enumerate() {
        let deadline = share_until(at_ns + allowed_ns, unfinished.len() - done);
        let sample = pieces::sample(pages, header, top, walk, deadline);
        arenas.push((!header.is_main, sum_up(pages, header, top.clone(), walk, Some(sample))));
    }
    arenas.sort_by_key(|(is_other, arena)| (*is_other, std::cmp::Reverse(arena.size_bytes)));
    let arenas = arenas.into_iter().map(|(_, arena)| arena).collect();
    Some(Heap { at_ns, arenas, mapped_bytes: roots.mapped_bytes(pages).unwrap_or(0) })
}

/// `sample` stands for the chunks that the walk lacks.
fn sum_up(
    pages: &Pages,
    header: &Header,
    top: Range<u64>,
    walk: &Walk,
    sample: Option<Tally>,
) -> Arena {
    let estimated = sample.is_some();
    let mut tally = sample.unwrap_or_default();
    tally.add(&walk.chunks, pages.page_bytes);

    let top_bytes = top.end - top.start;
    // A sample may have missed fast chunks that the walk has met.
    let missed_bytes = walk.fast_bytes.saturating_sub(tally.fast_bytes as u64);
    let free_bytes = (tally.free_bytes as u64 + missed_bytes + top_bytes).min(header.size_bytes);
    let fast_bytes = (tally.fast_bytes as u64 + missed_bytes).min(free_bytes);
    let fast_chunks = (tally.fast_chunks as u64).max(walk.fast_chunks);
    let top_pages = [(whole_pages(top, pages.page_bytes), 1.0)];
    let all_pages = tally.whole_pages.iter().chain(&top_pages);
    let paged: f64 =
        all_pages.map(|(range, weight)| (range.end - range.start) as f64 * weight).sum();
    let [inside, on_top] =
        [&tally.whole_pages[..], &top_pages].map(|all| pages.resident_bytes(all) as u64);
    // A trim shortens only the main arena.
    let trimmed_top = if header.is_main { on_top } else { 0 };
    let trimmable_bytes = (inside + trimmed_top).min(free_bytes);
    let pinned_bytes = free_bytes.saturating_sub(paged as u64) + on_top - trimmed_top;
    Arena {
        size_bytes: header.size_bytes,
        free_bytes,
        trimmable_bytes,
        pinned_bytes: pinned_bytes.min(free_bytes - trimmable_bytes),
        fast_chunks: fast_chunks.min(fast_bytes / SMALLEST_CHUNK_BYTES),
        fast_bytes,
        scattered_percent: (100 * walk.far_steps / walk.steps.max(1)) as u8,
        estimated,
    }
}

/// Since 2.32 the link of a chunk in a fastbin or a tcache is stored mixed with its own address.
fn unmasked(link: u64, stored_at: u64) -> u64 {
    link ^ (stored_at >> 12)
}

/// False if the block that was handed out at `address` has certainly been freed since.
/// `first_word` is what it holds now.
pub fn may_be_live(pages: &Pages, address: u64, asked_bytes: u64, first_word: u64) -> bool {
    const NEARBY_BYTES: u64 = 256 << 20;
    let Some(size_word) = pages.read::<u64>(address.wrapping_sub(8)) else { return false };
    let size_bytes = size_word & !FLAGS;
    if size_word & MAPPED != 0 {
        return size_bytes >= asked_bytes;
    }
    let next = unmasked(first_word, address);
    let is_cached = next == 0 || (next.is_multiple_of(16) && next.abs_diff(address) < NEARBY_BYTES);
    // A remainder that is too small for a chunk goes with the block.
    let fits =
        (asked_bytes..asked_bytes.saturating_add(2 * SMALLEST_CHUNK_BYTES)).contains(&size_bytes);
    let next_size = || pages.read::<u64>((address - 8).wrapping_add(size_bytes));
    fits && !is_cached && next_size().is_some_and(|word| word & PREVIOUS_IN_USE != 0)
}
