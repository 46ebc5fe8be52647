//! Estimates an arena's free chunks from pieces of its heap. A piece begins anywhere, so a free chunk
//! is known by its own marks, and counts in the piece in which it begins.

use super::arenas::{FASTBINS, Header};
use super::lists::Walk;
use super::{
    Chunk, Deadline, FLAGS, MAPPED, PREVIOUS_IN_USE, SMALLEST_CHUNK_BYTES, Tally, unmasked,
};
use crate::process::Pages;
use std::ops::Range;

pub const PIECE_BYTES: u64 = 64 << 10;
/// Steps of this share of a ring spread evenly, however many are taken.
const GOLDEN: f64 = 0.618_033_988_75;

struct Scanner<'a> {
    pages: &'a Pages<'a>,
    header: &'a Header,
    extents: Vec<Range<u64>>,
    walk: &'a Walk,
}

/// The free chunks that the walk does not hold, by as many pieces as there is time for.
pub fn sample(
    pages: &Pages,
    header: &Header,
    top: &Range<u64>,
    walk: &Walk,
    deadline: Deadline,
) -> Tally {
    let scanner = Scanner { pages, header, extents: header.extents(pages, top), walk };
    let mut ends = Vec::new();
    for extent in &scanner.extents {
        ends.push(
            ends.last().unwrap_or(&0) + extent.end.div_ceil(PIECE_BYTES)
                - extent.start / PIECE_BYTES,
        );
    }
    // With an odd stride, a ring whose length is a power of two is passed through once.
    let count = ends.last().copied().unwrap_or(0);
    let (ring, first) = (count.next_power_of_two(), fastrand::u64(..));
    let stride = (ring as f64 * GOLDEN) as u64 | 1;
    let order = (0..ring).map(|step| first.wrapping_add(step.wrapping_mul(stride)) % ring);
    let (mut tally, mut scanned) = (Tally::default(), 0u32);
    for index in order.filter(|index| *index < count) {
        let place = ends.partition_point(|end| *end <= index);
        let extent = &scanner.extents[place];
        let start = (extent.end.div_ceil(PIECE_BYTES) - (ends[place] - index)) * PIECE_BYTES;
        let piece = start.max(extent.start)..(start + PIECE_BYTES).min(extent.end);
        tally.add(&scanner.scan(piece), pages.page_bytes);
        scanned += 1;
        if deadline.has_passed() {
            break;
        }
    }
    tally.times(count as f64 / f64::from(scanned.max(1)))
}

impl Scanner<'_> {
    fn has(&self, address: u64) -> bool {
        let next = self.extents.partition_point(|extent| extent.end <= address);
        address.is_multiple_of(16)
            && self.extents.get(next).is_some_and(|own| own.contains(&address))
    }

    /// The first chunk of the walk that ends after an address.
    fn walked_after(&self, address: u64) -> Option<&Chunk> {
        self.walk.chunks.get(self.walk.chunks.partition_point(|chunk| chunk.end() <= address))
    }

    fn scan(&self, mut piece: Range<u64>) -> Vec<Chunk> {
        if let Some(large) = self.walked_after(piece.start).filter(|c| c.address <= piece.start) {
            piece.start = (large.end() & !15).min(piece.end);
        }
        let words = self.pages.copy(piece.start..piece.end + SMALLEST_CHUNK_BYTES);
        let pair = |address: u64| match words.get((address - piece.start) as usize / 8..) {
            Some(&[first, second, ..]) => Some([first, second]),
            _ => self.pages.read(address),
        };
        let (mut chunks, mut address, mut plain_links) =
            (Vec::new(), piece.start, [None; FASTBINS]);
        while address < piece.end {
            let at = (address - piece.start) as usize / 8;
            let (size_word, forward, back) = (words[at + 1], words[at + 2], words[at + 3]);
            let size_bytes = size_word & !FLAGS;
            // The headers that are left inside merged chunks say that a free chunk is before them, where
            // none ends.
            let follows_free =
                chunks.last().is_some_and(|last: &Chunk| last.end() == address && !last.is_fast);
            let may_be_free = size_word & (8 | MAPPED) == 0
                && (size_word & PREVIOUS_IN_USE == 0) == follows_free
                && (SMALLEST_CHUNK_BYTES..=self.header.size_bytes).contains(&size_bytes);
            if !may_be_free {
                address += 16;
                continue;
            }
            let is_link = |link: u64| self.has(link) || self.header.has_bin_at(link);
            // The chunk after a free one repeats its size.
            let is_binned = is_link(forward)
                && is_link(back)
                && self.has(address + size_bytes - 16)
                && pair(address + size_bytes)
                    .is_some_and(|[size, next]| size == size_bytes && next & PREVIOUS_IN_USE == 0);
            let is_fast =
                !is_binned && self.is_fast(address, size_bytes, forward, &mut plain_links);
            let chunk = Chunk { address, size_bytes, is_fast };
            if is_binned || is_fast {
                let is_new =
                    self.walked_after(address).is_none_or(|large| large.address >= chunk.end());
                chunks.extend(is_new.then_some(chunk));
            }
            address += if is_binned || is_fast { size_bytes } else { 16 };
        }
        chunks
    }

    /// A link that is not masked looks like any pointer. To follow each would be too slow, so the first
    /// of each size in a piece decides for the others.
    fn is_fast(
        &self,
        address: u64,
        size_bytes: u64,
        link: u64,
        plain: &mut [Option<bool>],
    ) -> bool {
        let Some(verdict) = plain.get_mut((size_bytes - SMALLEST_CHUNK_BYTES) as usize / 16) else {
            return false;
        };
        let leads_to_like =
            || self.pages.read::<u64>(link + 8).is_some_and(|word| word & !FLAGS == size_bytes);
        match self.walk.is_masked {
            Some(true) => self.has(unmasked(link, address + 16)),
            Some(false) => self.has(link) && *verdict.get_or_insert_with(leads_to_like),
            None => false,
        }
    }
}
