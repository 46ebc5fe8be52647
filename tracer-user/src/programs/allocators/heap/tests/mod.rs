//! The walker on images of well-formed heaps, and what it says of single blocks.

mod damage;
mod layout;

use super::{Roots, may_be_live, survey};
use crate::binary::tests::fixtures::seeded;
use crate::capture::{Arena, Heap};
use crate::process::image::{Image, PAGE_BYTES, READ_NS};
use layout::Kind::*;
use layout::*;
use proptest::prelude::*;

const ENDLESS_NS: u64 = 1 << 60;
/// One of each layout of an arena, and of each form of a fastbin's links.
const VERSIONS: &[u32] = &[17, 24, 31, 36, 43];

fn main_heap(chunks: &[(Kind, u64)]) -> Layout {
    Layout { version: 36, arenas: vec![vec![chunks.to_vec()]] }
}

/// They are found once, long before most surveys.
fn roots(layout: &Layout) -> Roots {
    let small = Layout { version: layout.version, ..main_heap(&[]) };
    Roots::find(&small.build().0.pages(false), &LIBC, BIAS).unwrap()
}

fn surveyed(layout: &Layout, image: &Image, allowed_ns: u64) -> Option<Heap> {
    fastrand::seed(1);
    survey(&image.pages(false), &roots(layout), allowed_ns, &|| image.now_ns())
}

fn figures(&Arena { size_bytes, free_bytes, fast_chunks, fast_bytes, .. }: &Arena) -> Figures {
    Figures { size_bytes, free_bytes, fast_chunks, fast_bytes }
}

/// The main one stays first.
fn in_order(mut arenas: Vec<Figures>) -> Vec<Figures> {
    arenas[1..].sort();
    arenas
}

fn any_layout() -> impl Strategy<Value = Layout> {
    prop::sample::select(VERSIONS).prop_flat_map(layouts)
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_heap_at_rest_has_exactly_its_figures(layout in any_layout()) {
        let (image, truth) = layout.build();
        let heap = surveyed(&layout, &image, ENDLESS_NS).unwrap();
        prop_assert_eq!(in_order(heap.arenas.iter().map(figures).collect()), in_order(truth.clone()));
        prop_assert_eq!((heap.is_estimated(), heap.mapped_bytes), (false, MAPPED_BYTES));

        let pages = image.pages(false);
        let size_bytes = Roots::find(&pages, &LIBC, BIAS).unwrap().arena_bytes(&pages);
        prop_assert_eq!(size_bytes, Some(truth.iter().map(|arena| arena.size_bytes).sum()));
    }

    #[test]
    fn a_locked_arena_is_estimated_from_the_marks_of_its_chunks(layout in any_layout()) {
        let (mut image, truth) = layout.build();
        (0..truth.len()).for_each(|arena| image.write(arena_at(arena), &[1]));
        let heap = surveyed(&layout, &image, ENDLESS_NS).unwrap();
        prop_assert!(heap.arenas.iter().all(|arena| arena.estimated));
        prop_assert_eq!(in_order(heap.arenas.iter().map(figures).collect()), in_order(truth));
    }
}

#[test]
fn only_whole_resident_pages_and_the_main_top_can_be_trimmed() {
    // In each arena the free chunk holds four whole pages, and the top two.
    let chunks = vec![(Used, 1024), (Sorted, 5 * PAGE_BYTES)];
    let layout = Layout { version: 36, arenas: vec![vec![chunks]; 2] };
    let (mut image, truth) = layout.build();
    image.unmap(MAIN_HEAP + 2 * PAGE_BYTES);
    let heap = surveyed(&layout, &image, ENDLESS_NS).unwrap();
    let found: Vec<_> = heap.arenas.iter().map(|a| (a.trimmable_bytes, a.pinned_bytes)).collect();
    let expected = [
        (5 * PAGE_BYTES, truth[0].free_bytes - 6 * PAGE_BYTES),
        (4 * PAGE_BYTES, truth[1].free_bytes - 4 * PAGE_BYTES),
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_heap_too_large_for_its_time_is_estimated_within_it() {
    const READS: u64 = 400;
    let layout = main_heap(&[(Unsorted, 512), (Used, 1536)].repeat(2048));
    let (image, truth) = layout.build();
    let image = image.allowing(READS + 50);
    let arena = surveyed(&layout, &image, READS * READ_NS).unwrap().arenas[0];
    assert!(arena.estimated && image.bytes.get() < arena.size_bytes / 4);
    assert!(arena.free_bytes.abs_diff(truth[0].free_bytes) < truth[0].free_bytes / 50, "{arena:?}");
}

#[test]
fn a_block_is_live_unless_its_headers_or_its_link_say_otherwise() {
    let (image, _) = main_heap(&[(Used, 64), (Sorted, 64), (Fast, 64)]).build();
    let is_live = |chunk: u64, asked_bytes| {
        let (pages, block) = (image.pages(false), MAIN_HEAP + 64 * chunk + 16);
        may_be_live(&pages, block, asked_bytes, pages.read(block).unwrap_or(0))
    };
    assert_eq!([0, 1, 2, 1 << 20].map(|chunk| is_live(chunk, 56)), [true, false, false, false]);
    assert_eq!([0, 72, u64::MAX].map(|asked_bytes| is_live(0, asked_bytes)), [false; 3]);
}
