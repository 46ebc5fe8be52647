//! glibc's allocator. All its tunables need a restart.

use crate::capture::LockKind;
use crate::programs::{Meaning, Patterns, Problem, Program};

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
];

impl Program for Glibc {
    fn name(&self) -> &'static str {
        "glibc"
    }

    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        FRAMES
    }

    fn remedy(&self, problem: Problem) -> Option<String> {
        Some(match problem {
            Problem::Lock(LockKind::MallocArena, _) => {
                "Unset or raise MALLOC_ARENA_MAX (glibc.malloc.arena_max) to the number of busy \
                 threads, try GLIBC_TUNABLES=glibc.malloc.tcache_count=1024, or preload jemalloc. \
                 Each needs a restart and uses more memory."
                    .into()
            }
            Problem::ArenaHeldBy("malloc_trim") => {
                "Call malloc_trim less often, and with a pad such as 64 MiB. The process then keeps \
                 more memory. More arenas do not help, since it locks each in turn."
                    .into()
            }
            Problem::ArenaHeldBy(function @ ("mallinfo" | "mallinfo2" | "malloc_info" | "malloc_stats")) => format!(
                "Call {function} less often or not at all: it walks every free block with the arena \
                 locked, so more arenas do not help. /proc/self/statm gives the size for free."
            ),
            Problem::Churn => {
                "Without a rebuild, try GLIBC_TUNABLES=glibc.malloc.tcache_count=1024 or preloading \
                 jemalloc; both need a restart and keep more memory in each thread."
                    .into()
            }
            Problem::Trimming => {
                "Restart with GLIBC_TUNABLES=glibc.malloc.trim_threshold=268435456:\
                 glibc.malloc.mmap_threshold=33554432 (set both: one freezes the other). Each arena \
                 may then keep 256 MiB that it does not use."
                    .into()
            }
            Problem::Mapping { block_bytes: bytes @ MAX_MMAP_THRESHOLD_BYTES.. } => format!(
                "Or restart with GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={} \
                 and expect the heap to stay at its peak size.",
                bytes.min(1 << 40).next_power_of_two() * 4
            ),
            Problem::Mapping { .. } => format!(
                "Or restart with GLIBC_TUNABLES=glibc.malloc.mmap_threshold={MAX_MMAP_THRESHOLD_BYTES}:\
                 glibc.malloc.trim_threshold=268435456 and expect each arena to keep up to 256 MiB more."
            ),
            Problem::Consolidation => {
                "Restart with GLIBC_TUNABLES=glibc.malloc.mxfast=0 to merge blocks as they are freed. \
                 Measure it: small frees get dearer, and some loads run at half speed."
                    .into()
            }
            Problem::Fragmentation { trim_helps, arenas } => fragmentation_remedy(trim_helps, arenas),
            _ => return None,
        })
    }

    fn remedy_with(&self, settings: &[String], problem: Problem) -> Option<String> {
        let lacks = |name: &str| !settings.iter().any(|setting| setting.ends_with(name));
        Some(match problem {
            Problem::Lock(LockKind::MallocArena, _) if lacks("tcache_count") => {
                "Unset or raise MALLOC_ARENA_MAX to the number of busy threads, or preload jemalloc. \
                 Each needs a restart and uses more memory."
                    .into()
            }
            Problem::Churn if lacks("tcache_count") => {
                "Without a rebuild, preload jemalloc, since this glibc has no cache for each thread. \
                 That needs a restart and keeps more memory."
                    .into()
            }
            Problem::Consolidation if lacks("mxfast") => {
                "Restart with jemalloc preloaded, or call mallopt(M_MXFAST, 0) at the start to merge \
                 blocks as they are freed. Measure it: some loads then run at half speed."
                    .into()
            }
            _ if lacks("trim_threshold") => with_variables(&self.remedy(problem)?),
            _ => self.remedy(problem)?,
        })
    }
}

fn fragmentation_remedy(trim_helps: bool, arenas: usize) -> String {
    const FEW_ARENAS: usize = 4;
    let trim = match trim_helps {
        true => {
            "Have it call malloc_trim(0), which locks each arena in turn. From outside that is `gdb -p PID \
                 -batch -ex 'call (int) malloc_trim(0)'`, which stops the process, and can hang it if it is busy."
        }
        false => "A trim would not help.",
    };
    let restart = match (arenas > FEW_ARENAS, trim_helps) {
        (true, _) => {
            "A restart with MALLOC_ARENA_MAX=2 lets threads reuse what others freed, at the price of \
                      more waiting for the arenas' locks. Preloading jemalloc does both."
        }
        (false, true) => {
            "Fewer arenas would not help. Preloading jemalloc returns such pages by itself."
        }
        (false, false) => {
            "Nor would fewer arenas. A restart frees it, and preloading jemalloc, which keeps \
                           blocks of one size together, may keep it from coming back."
        }
    };
    format!("{trim} {restart}")
}

/// Before there were tunables, each had a variable of its own.
fn with_variables(remedy: &str) -> String {
    let remedy = remedy.replace("GLIBC_TUNABLES=", "").replace(":glibc.", " glibc.");
    ["trim_threshold", "mmap_threshold", "mmap_max"].iter().fold(remedy, |text, name| {
        text.replace(&format!("glibc.malloc.{name}"), &format!("MALLOC_{}_", name.to_uppercase()))
    })
}
