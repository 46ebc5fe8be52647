//! The allocators that can take the place of glibc's.

use super::SLOW_DECAY;
use crate::programs::fact::UNDER;
use crate::programs::remedies::Harm;
use crate::programs::remedies::Need::{Lacks, Unless};
use crate::programs::remedies::Problem::{Arena, Mapping, Trimming};
use crate::programs::{Meaning, Patterns, Program, Remedy};

#[rustfmt::skip]
const MUSL: &[Remedy] = &[
    Remedy::look(&[Arena], "musl's allocator has one lock for all threads, and no setting. Only fewer calls, or a \
        build with another allocator, can end this"),
];

/// A build whose functions have a prefix reads only the variable with that prefix, which is all that
/// it is known to offer. Its first arena gives blocks of over 8 MiB back at once whatever
/// `oversize_threshold` is, unless one kind of decay is off.
#[rustfmt::skip]
const JEMALLOC: &[Remedy] = &[
    Remedy::cure(&[Arena], "Several threads allocate from one arena. Restart it with this in its environment")
        .risk(Harm::Restart, "keeps more memory")
        .shell(&["export {offered}=narenas:{arenas}"]),
    Remedy::cure(&[Trimming, Mapping], "Restart it with this in its environment")
        .needs(&[Lacks(SLOW_DECAY), Unless(UNDER, &["*mallctl*", "jemalloc_purge"])])
        .risk(Harm::Restart, "keeps freed memory for 30 s, and then until the kernel needs it")
        .shell(&["export {offered}=dirty_decay_ms:30000,muzzy_decay_ms:-1,oversize_threshold:0"]),
];

pub struct Musl;

impl Program for Musl {
    fn name(&self) -> &'static str {
        "musl"
    }

    #[rustfmt::skip]
    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        &[
            (Meaning::Allocator, &["malloc_impl", "malloc_alloc_meta"]),
        ]
    }

    fn remedies(&self) -> &'static [&'static [Remedy]] {
        &[MUSL]
    }
}

pub struct Jemalloc;

impl Program for Jemalloc {
    fn name(&self) -> &'static str {
        "jemalloc"
    }

    #[rustfmt::skip]
    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        &[
            (Meaning::Allocator, &[
                "rjem_*", "je_malloc*", "je_arena_*", "je_tcache_*", "je_free_*", "je_sdallocx*",
            ]),
            (Meaning::AllocatorInItsFile, &["je_*"]),
        ]
    }

    fn remedies(&self) -> &'static [&'static [Remedy]] {
        &[JEMALLOC]
    }
}

pub struct Tcmalloc;

impl Program for Tcmalloc {
    fn name(&self) -> &'static str {
        "tcmalloc"
    }

    #[rustfmt::skip]
    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        &[
            (Meaning::Allocator, &["tcmalloc::*", "tc_new*", "tc_delete*", "tc_free_sized"]),
            (Meaning::AllocatorInItsFile, &["tc_*"]),
        ]
    }
}

pub struct Mimalloc;

impl Program for Mimalloc {
    fn name(&self) -> &'static str {
        "mimalloc"
    }

    #[rustfmt::skip]
    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        &[
            (Meaning::Allocator, &[
                "mi_malloc*", "mi_zalloc*", "mi_realloc*", "mi_new*", "mi_free_*", "mi_heap_*",
            ]),
            // MyISAM's functions begin with mi_ too.
            (Meaning::AllocatorInItsFile, &["mi_*"]),
        ]
    }
}
