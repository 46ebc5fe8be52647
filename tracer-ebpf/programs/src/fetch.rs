//! Reading the running thread's stack. A read costs as much as copying 5 KB, so they are few and long.

use crate::maps::{READ_LENGTHS, SCRATCH, element, load, opaque, store};
use crate::walk::mix;
use aya_ebpf::helpers::generated;
use stalltrace_common::unwind::Memory;

const MOST_BYTES: u64 = 3 * PAGE_BYTES;
const PAGE_BYTES: u64 = 4096;
const LINE_BYTES: u64 = 64;

/// Lengths that are known to be readable and needed, by where the read begins. Each word is a hash
/// of that place, with the number of lines in its lowest byte.
pub type ReadLengths = [u64; 1 << 12];

/// Aligned like the source, because some processors copy much faster then.
#[repr(C, align(64))]
pub struct Fetched {
    words: [u64; MOST_BYTES as usize / 8],
    address: u64,
    bytes: u64,
}

impl Fetched {
    #[inline(always)]
    pub fn forget(&mut self) {
        (self.address, self.bytes) = (0, 0);
    }

    #[inline(always)]
    fn read(&mut self, address: u64, bytes: u64) -> bool {
        let bytes = opaque(bytes).min(MOST_BYTES);
        let into = self.words.as_mut_ptr().cast();
        // SAFETY: the helper checks the source, and the destination has `MOST_BYTES` bytes.
        let failed = unsafe { generated::bpf_probe_read_user(into, bytes as u32, address as _) };
        (self.address, self.bytes) = (address, if failed == 0 { bytes } else { 0 });
        failed == 0
    }
}

/// Gives only what has been fetched.
impl Memory for Fetched {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Option<u64> {
        // Rotated, so that a misaligned address is never inside.
        let index = address.wrapping_sub(self.address).rotate_right(3);
        if index >= self.bytes / 8 {
            return None;
        }
        self.words.get(opaque(index) as usize).copied()
    }
}

/// Fetches what is missing, into the work area with this number.
pub struct Fetching(pub u32);

impl Memory for Fetching {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Option<u64> {
        if let Some(word) = element(&SCRATCH, self.0)?.fetched.word(address) {
            return Some(word);
        }
        fetch(self.0, address & !(LINE_BYTES - 1));
        element(&SCRATCH, self.0)?.fetched.word(address)
    }
}

/// The word for a place, and what it holds beside the length.
#[inline(always)]
fn length_word(lengths: &mut ReadLengths, place: u64) -> (&mut u64, u64) {
    let hash = mix(0, place);
    (&mut lengths[opaque(hash >> 40) as usize % lengths.len()], hash << 8)
}

/// Reads to the end of the page, since the next may be absent. If an earlier walk from this very
/// address went straight on into further pages, it reads those too.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn fetch(slot: u32, address: u64) -> u32 {
    let (Some(scratch), Some(lengths)) = (element(&SCRATCH, slot), element(&READ_LENGTHS, 0))
    else {
        return 0;
    };
    let (salt, fetched) = (scratch.salt, &mut scratch.fetched);
    let (last_address, last_end) = (fetched.address, fetched.address + fetched.bytes);
    let (word, check) = length_word(lengths, address ^ salt);
    let lines = load(word) ^ check;
    let is_known = (1..=MOST_BYTES / LINE_BYTES).contains(&lines);
    if !is_known || !fetched.read(address, lines * LINE_BYTES) {
        if is_known {
            store(word, 0);
        }
        fetched.read(address, PAGE_BYTES - address % PAGE_BYTES);
    }
    let joined_bytes = (address + fetched.bytes).wrapping_sub(last_address);
    if address.wrapping_sub(last_end) < PAGE_BYTES && joined_bytes <= MOST_BYTES {
        let (word, check) = length_word(lengths, last_address ^ salt);
        store(word, check | (joined_bytes / LINE_BYTES));
    }
    0
}
