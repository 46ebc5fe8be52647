//! Lays out a heap as glibc's `malloc.c` does, with none of the walker's constants.

use crate::binary::Binary;
use crate::process::image::{Image, PAGE_BYTES};
use proptest::collection::vec;
use proptest::prelude::*;
use std::collections::BTreeMap;
use std::sync::LazyLock;

pub const BIAS: u64 = 0x7f00_0000_0000;
pub const MAIN_ARENA: u64 = BIAS + 0x200;
pub const MAIN_HEAP: u64 = 0x5500_0000_0000;
pub const MAPPED_BYTES: u64 = 5 << 20;
/// `malloc_par`, from its limit of mappings on.
const PARAMETERS: u64 = 0x100;

/// A C library of which there is only the data segment.
pub static LIBC: LazyLock<Binary> = LazyLock::new(|| {
    let mut words = [0u64; PAGE_BYTES as usize / 8];
    words[..8].copy_from_slice(&[0x1_0102_464c_457f, 0, 0x1_003e_0003, 0, 64, 0, 56 << 48, 1]);
    words[8..14].copy_from_slice(&[6 << 32 | 1, 0, 0, 0, PAGE_BYTES, PAGE_BYTES]);
    let parameters = [128 << 10, 128 << 10, 128 << 10, 8, 0, 65536 << 32];
    words[PARAMETERS as usize / 8 - 5..][..6].copy_from_slice(&parameters);
    Binary::from_bytes(bytemuck::cast_slice(&words).to_vec(), "libc.so.6").unwrap()
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Used,
    Fast,
    Unsorted,
    Sorted,
}

/// One heap's, in order of address, each with its size.
pub type Chunks = Vec<(Kind, u64)>;

#[derive(Clone, Debug)]
pub struct Layout {
    /// Of glibc 2.
    pub version: u32,
    /// The heaps of each arena, oldest first. The first arena is the main one, and has one.
    pub arenas: Vec<Vec<Chunks>>,
}

/// An arena's figures in `mallinfo2()`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Figures {
    pub size_bytes: u64,
    pub free_bytes: u64,
    pub fast_chunks: u64,
    pub fast_bytes: u64,
}

pub fn layouts(version: u32) -> impl Strategy<Value = Layout> {
    let size = || prop_oneof![20 => 2..64u64, 6 => 64..400u64, 1 => 4000..4400u64];
    let kind = prop::sample::select(&[Kind::Used, Kind::Used, Kind::Unsorted, Kind::Sorted]);
    let chunk = prop_oneof![3 => (kind, size()), 1 => (Just(Kind::Fast), 2..5u64)];
    let heap = vec(chunk.prop_map(|(kind, units)| (kind, 16 * units)), 1..16);
    (heap.clone(), vec(vec(heap, 1..3), 0..3)).prop_map(move |(main, others)| Layout {
        version,
        arenas: [vec![vec![main]], others].concat(),
    })
}

/// The start of a heap of another arena than the main one.
pub fn heap_at(arena: usize, heap: usize) -> u64 {
    0x7e00_0000_0000 + ((8 * arena + heap) as u64) * (64 << 20)
}

pub fn arena_at(arena: usize) -> u64 {
    if arena == 0 { MAIN_ARENA } else { heap_at(arena, 0) + 48 }
}

impl Layout {
    /// The address of an arena's field `top`. Its fastbins come before, and its bins after.
    pub fn top_at(&self, arena: usize) -> u64 {
        arena_at(arena)
            + match self.version {
                ..27 => 88,
                27..43 => 96,
                _ => 8,
            }
    }

    /// The address of an arena's link to the next.
    pub fn next_at(&self, arena: usize) -> u64 {
        self.top_at(arena) + 2064
    }

    pub fn build(&self) -> (Image, Vec<Figures>) {
        let mut image = Image::default();
        let truth = (0..self.arenas.len()).map(|arena| self.arena(&mut image, arena)).collect();
        image.put_trusted(BIAS + PARAMETERS + 16, &[MAPPED_BYTES, 2 * MAPPED_BYTES, MAIN_HEAP]);
        (image, truth)
    }

    fn arena(&self, image: &mut Image, arena: usize) -> Figures {
        let (mut truth, mut bins, mut fastbins) = (Figures::default(), BTreeMap::new(), [0; 10]);
        let heaps = &self.arenas[arena];
        for (heap, chunks) in heaps.iter().enumerate() {
            let start = if arena == 0 { MAIN_HEAP } else { heap_at(arena, heap) };
            let (mut at, mut previous_in_use) = (start + if arena == 0 { 0 } else { 2304 }, 1);
            let flags = if arena == 0 { 0 } else { 4 };
            // A free chunk would be merged with the top, or with a free one before it.
            for &(kind, size) in chunks.iter().chain(&[(Kind::Used, 32)]) {
                image.write(at, &[]);
                image.put(at + 8, &[size | flags | previous_in_use]);
                let is_binned =
                    matches!(kind, Kind::Sorted | Kind::Unsorted) && previous_in_use == 1;
                if is_binned {
                    let bin = if kind == Kind::Sorted { bin_of(size) } else { 1 };
                    bins.entry(bin).or_insert_with(Vec::new).push(at);
                    image.put(at + size, &[size]);
                    truth.free_bytes += size;
                } else if kind == Kind::Fast && self.version < 43 {
                    let next = std::mem::replace(&mut fastbins[size as usize / 16 - 2], at);
                    let mask = if self.version >= 32 { (at + 16) >> 12 } else { 0 };
                    image.put_trusted(at + 16, &[next ^ mask]);
                    truth.fast_chunks += 1;
                    truth.fast_bytes += size;
                }
                (at, previous_in_use) = (at + size, u64::from(!is_binned));
            }
            let end = (at + 32).next_multiple_of(PAGE_BYTES) + 2 * PAGE_BYTES;
            (start..end).step_by(PAGE_BYTES as usize).for_each(|page| image.write(page, &[]));
            truth.size_bytes += end - start;
            if arena != 0 {
                let previous = heap.checked_sub(1).map_or(0, |heap| heap_at(arena, heap));
                image.put(start, &[arena_at(arena), previous, end - start]);
            }
            if heap == heaps.len() - 1 {
                image.put_trusted(self.top_at(arena), &[at]);
                image.put_trusted(at + 8, &[(end - at) | 1]);
                truth.free_bytes += end - at + truth.fast_bytes;
            }
        }
        if self.version < 43 {
            image.put_trusted(self.top_at(arena) - 80, &fastbins);
        }
        for bin in 1..128 {
            link(image, self.top_at(arena) + 16 * (bin - 1), bins.get(&bin).map_or(&[], |all| all));
        }
        // Arenas count their threads from 2.23 on.
        let size_at = self.next_at(arena) + if self.version < 23 { 16 } else { 24 };
        image.put_trusted(self.next_at(arena), &[arena_at((arena + 1) % self.arenas.len()), 0, 1]);
        image.put_trusted(size_at, &[truth.size_bytes; 2]);
        truth
    }
}

fn bin_of(size: u64) -> u64 {
    let classes = [(63, 4, 0), (48, 6, 48), (20, 9, 91), (10, 12, 110), (4, 15, 119), (2, 18, 124)];
    let class = classes.into_iter().find(|(most, shift, _)| size >> shift <= *most);
    class.map_or(126, |(_, shift, first)| first + (size >> shift))
}

fn link(image: &mut Image, bin: u64, chunks: &[u64]) {
    // Most bins are empty, and would draw nearly all the harm.
    if chunks.is_empty() {
        return image.write(bin + 16, bytemuck::cast_slice(&[bin, bin]));
    }
    let ring = [&[bin], chunks].concat();
    for (place, chunk) in ring.iter().enumerate() {
        let [forward, back] = [1, ring.len() - 1].map(|step| ring[(place + step) % ring.len()]);
        image.put(chunk + 16, &[forward, back]);
    }
}
