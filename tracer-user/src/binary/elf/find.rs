//! Searches through large parts of a file, a piece at a time.

use super::Elf;
use memchr::memmem::Finder;
use std::ops::Range;

/// A piece stays in the cache between its read and its search.
const PIECE_BYTES: u64 = 1 << 17;
/// Each piece reaches this far into the next, so that nothing is missed on the border.
const OVERLAP_BYTES: u64 = 128;

impl Elf {
    /// Pieces of `ranges` with their addresses. What lies in an overlap is seen twice.
    pub fn pieces(&self, ranges: &[Range<u64>]) -> impl Iterator<Item = (u64, Vec<u8>)> {
        ranges.iter().flat_map(move |range| {
            range.clone().step_by(PIECE_BYTES as usize).map_while(move |start| {
                let size_bytes = (range.end - start).min(PIECE_BYTES + OVERLAP_BYTES);
                Some((start, self.read_at(start, size_bytes)?))
            })
        })
    }

    /// Pairs of a pattern's index and an address at which it lies, up to `limit` of them.
    pub fn find_all(
        &self,
        ranges: &[Range<u64>],
        patterns: &[impl AsRef<[u8]>],
        limit: usize,
    ) -> Vec<(usize, u64)> {
        let finders: Vec<_> = patterns.iter().map(Finder::new).collect();
        let mut found = Vec::new();
        for (start, bytes) in self.pieces(ranges) {
            for (index, finder) in finders.iter().enumerate() {
                let addresses = finder.find_iter(&bytes).map(|at| (index, start + at as u64));
                found.extend(addresses.take(limit - found.len()));
            }
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}
