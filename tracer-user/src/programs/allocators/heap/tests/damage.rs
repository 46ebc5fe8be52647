//! The walker on heaps that are torn, cyclic or random.

use super::*;
use crate::process::image::{Harm, harms};

/// With all the time in the world, a walk of a few chunks still takes no more reads than this.
const FEW_READS: u64 = 150;

fn assert_possible(arena: &Arena) {
    assert!(arena.free_bytes <= arena.size_bytes, "{arena:?}");
    assert!(arena.trimmable_bytes + arena.pinned_bytes <= arena.free_bytes, "{arena:?}");
    assert!(arena.fast_bytes.max(32 * arena.fast_chunks) <= arena.free_bytes, "{arena:?}");
}

/// The survey after one word has been overwritten.
fn with_word(layout: &Layout, address: u64, word: u64) -> Option<Heap> {
    let mut image = layout.build().0.allowing(FEW_READS);
    image.put(address, &[word]);
    surveyed(layout, &image, ENDLESS_NS)
}

fn two_states() -> impl Strategy<Value = (Layout, Layout)> {
    prop::sample::select(VERSIONS).prop_flat_map(|version| (layouts(version), layouts(version)))
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn a_harmed_heap_ends_in_time_with_no_invented_figure((layout, later) in two_states(), harm in harms()) {
        const READS: u64 = 600;
        let ((image, truth), (later, later_truth)) = (layout.build(), later.build());
        // When the time is up, each arena still gets one piece, and its free pages are looked up.
        let image = image.harmed(harm, later).allowing(READS + 3 * 450);
        let heap = surveyed(&layout, &image, READS * READ_NS);
        prop_assert!(harm.0 != Harm::Random || heap.is_none());
        for arena in heap.iter().flat_map(|heap| &heap.arenas) {
            assert_possible(arena);
            let is_true = match harm.0 {
                Harm::Overwritten | Harm::Unmapped => truth.contains(&figures(arena)),
                Harm::Changed => truth.iter().chain(&later_truth).any(|own| *own == figures(arena)),
                _ => continue,
            };
            prop_assert!(is_true || arena.estimated, "{arena:?} is not among {truth:?}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn no_other_place_is_taken_for_the_main_arena((layout, later) in two_states(), harm in harms()) {
        // Each empty bin may be the last one of an arena in any of three layouts.
        let image = layout.build().0.harmed(harm, later.build().0).allowing(127 * 3 * 3);
        let found = Roots::find(&image.pages(false), &LIBC, BIAS);
        prop_assert!(harm.0 != Harm::Random || found.is_none());
        if let Some(found) = found.filter(|_| matches!(harm.0, Harm::Overwritten | Harm::Unmapped)) {
            let (whole, truth) = layout.build();
            let size_bytes = truth.iter().map(|arena| arena.size_bytes).sum();
            prop_assert_eq!(found.arena_bytes(&whole.pages(false)), Some(size_bytes));
        }
    }

    #[test]
    fn a_page_that_may_be_in_swap_is_never_read(layout in any_layout(), seed: u64) {
        let image = layout.build().0.harmed((Harm::Unmapped, seed), Image::default());
        survey(&image.pages(true), &roots(&layout), ENDLESS_NS, &|| image.now_ns());
        prop_assert_eq!(image.misses.get(), 0);
    }
}

/// A double free makes such a list.
#[test]
fn a_fastbin_that_runs_in_a_circle_is_left() {
    let layout = main_heap(&[(Fast, 32); 5]);
    for chunk in 0..5 {
        let link = (MAIN_HEAP + 32 * chunk) ^ (MAIN_HEAP >> 12);
        let arena = with_word(&layout, MAIN_HEAP + 16, link).unwrap().arenas[0];
        assert_eq!((arena.estimated, arena.fast_chunks), (true, 5));
    }
}

#[test]
fn a_bin_that_runs_in_a_circle_skips_a_chunk_or_ends_early_is_not_exact() {
    let layout = main_heap(&[(Unsorted, 64), (Used, 64)].repeat(4));
    let free_bytes = layout.build().1[0].free_bytes;
    for link in [MAIN_HEAP, MAIN_HEAP + 128, MAIN_HEAP + 384, layout.top_at(0)] {
        let arena = with_word(&layout, MAIN_HEAP + 128 + 16, link).unwrap().arenas[0];
        assert_eq!((arena.estimated, arena.free_bytes), (true, free_bytes), "{link:x}");
    }
}

#[test]
fn a_free_chunk_of_a_wrong_size_is_not_exact() {
    for chunk in [(Unsorted, 64), (Sorted, 64), (Sorted, 2048)] {
        let layout = main_heap(&[chunk, (Used, 512)]);
        let heap = with_word(&layout, MAIN_HEAP + 8, chunk.1 + 17).unwrap();
        assert!(heap.is_estimated(), "{chunk:?}");
    }
}

#[test]
fn a_page_of_zeros_is_no_top() {
    let layout = main_heap(&[]);
    assert_eq!(with_word(&layout, layout.top_at(0), MAIN_HEAP + PAGE_BYTES), None);
}

#[test]
fn arenas_in_a_circle_without_the_main_one_are_no_heap() {
    let layout = Layout { version: 36, arenas: vec![vec![vec![]]; 4] };
    for arena in 1..4 {
        assert_eq!(with_word(&layout, layout.next_at(3), arena_at(arena)), None);
    }
}

#[test]
fn heaps_in_a_circle_count_once() {
    let heaps = vec![vec![(Sorted, 2048), (Used, 64)]; 2];
    let layout = Layout { version: 36, arenas: vec![vec![vec![]], heaps] };
    for heap in 0..2 {
        let (mut image, truth) = layout.build();
        image.put(heap_at(1, 0) + 8, &[heap_at(1, heap)]);
        // A walk that fails makes it look at the heaps.
        image.put(layout.top_at(1) + 16, &[8]);
        let arena = surveyed(&layout, &image.allowing(FEW_READS), ENDLESS_NS).unwrap().arenas[1];
        assert_eq!((arena.estimated, figures(&arena)), (true, truth[1]));
    }
}

#[test]
fn an_arena_that_is_smaller_than_its_free_chunks_is_not_exact() {
    let chunks = [(Sorted, 3 * PAGE_BYTES), (Fast, 128)].repeat(3);
    let layout = Layout { version: 36, arenas: vec![vec![vec![]], vec![chunks]] };
    let arena = with_word(&layout, layout.next_at(1) + 24, 4 * PAGE_BYTES).unwrap().arenas[1];
    assert!(arena.estimated);
    assert_possible(&arena);
}
