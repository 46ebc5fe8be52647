//! The allocators that can take the place of glibc's.

use crate::capture::LockKind;
use crate::programs::{Meaning, Patterns, Problem, Program};

const CACHES_ALREADY: &str = "This allocator already caches by thread, so tuning it gains little.";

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

    fn remedy(&self, problem: Problem) -> Option<String> {
        let remedy = match problem {
            Problem::Lock(LockKind::MallocArena, _) => {
                "musl's allocator has one lock for all threads, and no setting. Preload or link \
                 mimalloc or jemalloc, which needs a restart and keeps more memory."
            }
            Problem::Churn => {
                "Without a rebuild, preload mimalloc or jemalloc, which are faster than musl's allocator but keep \
                 more memory."
            }
            Problem::Trimming | Problem::Mapping { .. } => {
                "Try jemalloc or mimalloc, which keep freed memory for a while."
            }
            _ => return None,
        };
        Some(remedy.into())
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

    fn remedy(&self, problem: Problem) -> Option<String> {
        let remedy = match problem {
            Problem::Churn => CACHES_ALREADY,
            Problem::Lock(LockKind::MallocArena, _) => {
                "Restart with MALLOC_CONF=narenas:N, for N as large as the number of busy threads, \
                 and with tcache_max above the size of the blocks. Both keep more memory."
            }
            Problem::Trimming | Problem::Mapping { .. } => {
                "Restart with MALLOC_CONF=background_thread:true,dirty_decay_ms:30000,\
                 oversize_threshold:0 and expect freed memory to stay for 30 s."
            }
            _ => return None,
        };
        Some(remedy.into())
    }
    /// A build whose functions have a prefix reads only the variable with that prefix.
    fn remedy_with(&self, settings: &[String], problem: Problem) -> Option<String> {
        const PLAIN: &str = "MALLOC_CONF";
        let variable = settings.iter().find(|name| name.ends_with(PLAIN));
        Some(self.remedy(problem)?.replace(PLAIN, variable.map_or(PLAIN, String::as_str)))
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

    fn remedy(&self, problem: Problem) -> Option<String> {
        let remedy = match problem {
            Problem::Churn => CACHES_ALREADY,
            Problem::Lock(LockKind::MallocArena, _) => {
                "Restart with a larger TCMALLOC_MAX_TOTAL_THREAD_CACHE_BYTES, which keeps more memory."
            }
            Problem::Trimming | Problem::Mapping { .. } => {
                "Restart with TCMALLOC_RELEASE_RATE=0 and expect memory to stay at its peak."
            }
            _ => return None,
        };
        Some(remedy.into())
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

    fn remedy(&self, problem: Problem) -> Option<String> {
        let remedy = match problem {
            Problem::Churn => CACHES_ALREADY,
            Problem::Trimming | Problem::Mapping { .. } => {
                "Restart with MIMALLOC_PURGE_DELAY=10000 (MIMALLOC_DECOMMIT_DELAY before 2.1) and \
                 expect freed memory to stay for 10 s."
            }
            _ => return None,
        };
        Some(remedy.into())
    }
}
