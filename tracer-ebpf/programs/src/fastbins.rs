//! Which frees fill glibc's fastbins. A thread's tcache takes seven chunks of each size, so
//! only the frees that outrun its allocations by more than that go further.

use crate::maps::{load, opaque};
use crate::probe::Hit;
use crate::task::user;
use stalltrace_common::records::{Bins, FASTBINS};

const TCACHE_CHUNKS: u32 = 7;
const SMALLEST_CHUNK_BYTES: u64 = 32;
const LARGEST_FAST_CHUNK_BYTES: u64 = 128;

/// The thread's model, and the bin for chunks of a size. It starts empty in each window, and
/// after each consolidation.
#[inline(always)]
fn bin<'a>(hit: &'a mut Hit, chunk_bytes: u64) -> Option<(&'a mut Bins, usize)> {
    if chunk_bytes > LARGEST_FAST_CHUNK_BYTES {
        return None;
    }
    let generation = load(&hit.control.window) + load(&hit.control.consolidations);
    let bins = &mut hit.thread.bins;
    if bins.generation != generation {
        bins.generation = generation;
        bins.level = [0; FASTBINS];
    }
    let index = chunk_bytes.saturating_sub(SMALLEST_CHUNK_BYTES) / 16;
    Some((bins, opaque(index) as usize % FASTBINS))
}

/// Notes a free. True if its chunk goes into a fastbin.
#[inline(always)]
pub fn put(hit: &mut Hit, pointer: u64, stack: u64) -> bool {
    if hit.process.fastbins == 0 {
        return false;
    }
    let Some(size_word) = user::<u64>(pointer.wrapping_sub(8)) else { return false };
    let Some((bins, index)) = bin(hit, size_word & !15) else { return false };
    bins.level[index] += 1;
    let overflows = bins.level[index] > TCACHE_CHUNKS;
    if overflows {
        bins.filler[index] = stack;
    }
    overflows
}

/// Notes an allocation. If that takes a chunk back out of a fastbin: who had put it there.
#[inline(always)]
pub fn take(hit: &mut Hit, size_bytes: u64) -> Option<u64> {
    if hit.process.fastbins == 0 {
        return None;
    }
    let (bins, index) = bin(hit, size_bytes.saturating_add(8 + 15) & !15)?;
    let level = bins.level[index];
    bins.level[index] = level.saturating_sub(1);
    (level > TCACHE_CHUNKS).then_some(bins.filler[index])
}
