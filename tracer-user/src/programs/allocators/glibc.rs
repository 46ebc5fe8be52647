//! glibc's allocator. All its tunables need a restart.

use super::{FIXED_THRESHOLD, NO_FASTBINS, NO_MAPPING, RAISED_THRESHOLD};
use crate::programs::fact::*;
use crate::programs::remedies::Harm;
use crate::programs::remedies::Need::{AtLeast, Below, Has, Is, Lacks, Otherwise};
use crate::programs::remedies::Problem::*;
use crate::programs::{Meaning, Patterns, Program, Remedy};

pub struct Glibc;

const MAX_MMAP_THRESHOLD_BYTES: u64 = 32 << 20;

#[rustfmt::skip]
const FRAMES: &[(Meaning, Patterns)] = &[
    (Meaning::Allocator, &[
        "malloc_consolidate", "int_malloc", "int_free*", "int_realloc", "int_memalign",
        "mid_memalign", "sysmalloc*", "systrim", "mtrim", "heap_trim", "munmap_chunk",
        "mremap_chunk", "arena_get2", "tcache_thread_shutdown", "malloc_arena_thread_freeres",
        "libc_malloc*",
    ]),
    (Meaning::AllocatorInItsFile, &["libc_free*"]),
    (Meaning::HeapWalk, &["malloc_trim", "mallinfo", "mallinfo2", "malloc_info", "malloc_stats"]),
];

const RESTART: &str = "Restart it with this in its environment";
/// To set either threshold freezes the other, so both are set.
const THRESHOLDS: &[&str] = &[
    "export GLIBC_TUNABLES=glibc.malloc.trim_threshold=268435456:glibc.malloc.mmap_threshold=33554432",
];
const OLD_THRESHOLDS: &[&str] =
    &["export MALLOC_TRIM_THRESHOLD_=268435456 MALLOC_MMAP_THRESHOLD_=33554432"];
const KEEPS_MORE: &str = "lets each arena keep up to 256 MiB that it does not use";
const HAS_TUNABLES: &[&str] = &["*trim_threshold"];

#[rustfmt::skip]
const REMEDIES: &[Remedy] = &[
    Remedy::cure(&[Arena], "Several threads allocate from one arena. Restart it with this in its environment, in \
        place of any glibc.malloc.arena_max")
        .risk(Harm::Restart, "keeps more memory")
        .shell(&["export MALLOC_ARENA_MAX={arenas}"]),
    Remedy::cure(&[Trimming], RESTART)
        .needs(&[Is(OFFERED, HAS_TUNABLES), Lacks(RAISED_THRESHOLD)])
        .risk(Harm::Restart, KEEPS_MORE)
        .shell(THRESHOLDS),
    // The threshold rises to such blocks by itself, unless it was fixed. Only the environment can undo that.
    Remedy::cure(&[Mapping], RESTART)
        .needs(&[Is(OFFERED, HAS_TUNABLES), Below(BLOCK_BYTES, MAX_MMAP_THRESHOLD_BYTES),
            Has(FIXED_THRESHOLD), Lacks(RAISED_THRESHOLD)])
        .risk(Harm::Restart, KEEPS_MORE)
        .shell(THRESHOLDS),
    // Before 2.22 only the main arena obeys the threshold of trimming.
    Remedy::cure(&[Trimming], RESTART)
        .needs(&[Otherwise, Has(MAIN_ARENA), Below(GLIBC_MINOR, 34), Lacks(RAISED_THRESHOLD)])
        .risk(Harm::Restart, KEEPS_MORE)
        .shell(OLD_THRESHOLDS),
    Remedy::cure(&[Mapping], RESTART)
        .needs(&[Otherwise, Has(MAIN_ARENA), Below(GLIBC_MINOR, 34), Below(BLOCK_BYTES, MAX_MMAP_THRESHOLD_BYTES),
            Has(FIXED_THRESHOLD), Lacks(RAISED_THRESHOLD)])
        .risk(Harm::Restart, KEEPS_MORE)
        .shell(OLD_THRESHOLDS),
    Remedy::look(&[Mapping], "glibc keeps blocks of this size unless its thresholds were fixed. Look for a call of \
        mallopt, which no variable overrides")
        .needs(&[Otherwise, Below(BLOCK_BYTES, MAX_MMAP_THRESHOLD_BYTES)]),
    // Another arena's heaps end at 64 MiB, and it maps what does not fit whatever is set.
    Remedy::cure(&[Mapping], RESTART)
        .needs(&[Is(OFFERED, HAS_TUNABLES), AtLeast(BLOCK_BYTES, MAX_MMAP_THRESHOLD_BYTES), Has(MAIN_ARENA),
            Lacks(NO_MAPPING)])
        .risk(Harm::Restart, "keeps the heap at its peak size")
        .shell(&["export GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={keep_bytes}"]),
    Remedy::cure(&[Consolidation], "To merge blocks as they are freed, restart it with this in its environment")
        .needs(&[Is(OFFERED, &["*mxfast"]), Lacks(NO_FASTBINS)])
        .risk(Harm::Restart, "makes small frees dearer. Measure it: some loads run at half speed")
        .shell(&["export GLIBC_TUNABLES=glibc.malloc.mxfast=0"]),
    Remedy::cure(&[Consolidation], "If its code is yours, call mallopt(M_MXFAST, 0) at its start to merge blocks as \
        they are freed")
        .needs(&[Otherwise, Lacks(SERVER), Lacks(NO_FASTBINS)])
        .risk(Harm::Restart, "makes small frees dearer. Measure it: some loads run at half speed"),
];

impl Program for Glibc {
    fn name(&self) -> &'static str {
        "glibc"
    }

    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        FRAMES
    }

    fn remedies(&self) -> &'static [&'static [Remedy]] {
        &[REMEDIES]
    }
}
