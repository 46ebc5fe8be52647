//! Incidents in the allocators, with the programs of `tests/programs`.

use super::programs::{record, record_waits, start};
use super::run::{Run, Staged};
use crate::Fixture;
use std::process::Command;

pub fn heap_statistics(run: &Run) -> Staged {
    record_waits(&mut run.scenario(&Fixture::new("held_arena.c"), "metrics"), run, 300)
}

pub fn heap_trim(run: &Run) -> Staged {
    record_waits(&mut run.scenario(&Fixture::new("held_arena.c"), "tidy"), run, 50)
}

/// The threads do nothing but allocate, so each voluntary switch is a wait inside the allocator.
fn record_sleeps(program: &mut Command, run: &Run) -> Staged {
    let sleeps = record(&mut start(run.restarted(program), run), run)["sleeps"];
    Staged::proven((sleeps > 500) != run.is_remedied, format!("its threads slept {sleeps} times"))
}

/// The blocks are just larger than those that jemalloc caches for each thread.
pub fn jemalloc_one_arena(run: &Run) -> Staged {
    let mut program = run.scenario(&Fixture::new("decoders.c").flags("-ljemalloc"), "decode");
    record_sleeps(program.env("MALLOC_CONF", "narenas:1"), run)
}

pub fn glibc_one_arena(run: &Run) -> Staged {
    let fixture = Fixture::new("decoders.c").flags("-DSIZE_BYTES=1100");
    record_sleeps(run.scenario(&fixture, "decode").env("MALLOC_ARENA_MAX", "1"), run)
}

/// The blocks are small. musl releases the pages of large ones, and that then leads.
pub fn musl_heap(run: &Run) -> Staged {
    let fixture = Fixture::new("decoders.c").compiler("musl-gcc").flags("-DSIZE_BYTES=200");
    record_sleeps(&mut run.scenario(&fixture, "decode"), run)
}

pub fn consolidation(run: &Run) -> Staged {
    let mut program = run.scenario(&Fixture::new("heap.c"), "consolidate");
    let pause_ms =
        record(&mut start(run.restarted(&mut program), run), run)["longest_pause_ns"] / 1_000_000;
    Staged::proven(
        (pause_ms >= 10) != run.is_remedied,
        format!("the longest pause took {pause_ms} ms"),
    )
}

/// Each step touches at least 256 pages, which fault again if they were given back.
fn record_faults(program: &mut Command, run: &Run) -> Staged {
    let truth = record(&mut start(run.restarted(program), run), run);
    let each = truth["faults"] / truth["calls"];
    Staged::proven((each > 0) != run.is_remedied, format!("{each} faults in each step"))
}

pub fn trimmed_heap(run: &Run) -> Staged {
    record_faults(&mut run.scenario(&Fixture::new("heap.c"), "grow_and_shrink"), run)
}

pub fn trimmed_heap_on_old_glibc(run: &Run) -> Staged {
    record_faults(&mut run.scenario(&Fixture::new("heap.c").on_old_glibc(), "grow_and_shrink"), run)
}

/// A threshold that was set too low maps blocks of 64 KiB.
pub fn mapped_blocks(run: &Run) -> Staged {
    let mut program = run.scenario(&Fixture::new("heap.c"), "grow_and_shrink");
    record_faults(program.env("MALLOC_MMAP_THRESHOLD_", "16384"), run)
}

pub fn huge_blocks(run: &Run) -> Staged {
    record_faults(&mut run.scenario(&Fixture::new("heap.c"), "huge_blocks"), run)
}

pub fn huge_blocks_on_a_thread(run: &Run) -> Staged {
    record_faults(&mut run.scenario(&Fixture::new("heap.c"), "huge_blocks_on_a_thread"), run)
}

/// jemalloc gives blocks of more than 8 MiB back at once.
pub fn huge_blocks_on_jemalloc(run: &Run) -> Staged {
    record_faults(
        &mut run.scenario(&Fixture::new("heap.c").flags("-ljemalloc"), "huge_blocks"),
        run,
    )
}
