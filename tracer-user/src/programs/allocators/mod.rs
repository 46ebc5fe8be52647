//! The allocators: their inner functions, and their settings.

mod glibc;
pub mod heap;
mod others;

pub use glibc::Glibc;
pub use others::{Jemalloc, Mimalloc, Musl, Tcmalloc};

use super::Program;
use serde::{Deserialize, Serialize};

/// The C libraries lay their locks out differently.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum CLibrary {
    Glibc,
    /// The separate library of threads of a glibc whose rwlocks count their wake-ups, as up to 2.24.
    EarlyPthreads,
    Musl,
}

impl CLibrary {
    /// The one that holds the allocator of this name, if it is a C library's.
    pub fn of_allocator(name: &str) -> Option<CLibrary> {
        let known = [(Glibc.name(), CLibrary::Glibc), (Musl.name(), CLibrary::Musl)];
        known.into_iter().find(|(own, _)| name.starts_with(own)).map(|(_, library)| library)
    }
}

const FIXED_THRESHOLD: &str = "has_fixed_threshold";
const RAISED_THRESHOLD: &str = "has_raised_threshold";
const NO_MAPPING: &str = "has_no_mapping";
const NO_FASTBINS: &str = "has_no_fastbins";
const SLOW_DECAY: &str = "has_slow_decay";

/// Which tunings that matter to a remedy an environment holds. Nothing else of it is kept.
pub fn tuned_by(environment: &str) -> impl Iterator<Item = &'static str> {
    const TUNINGS: &[(&str, &[&str])] = &[
        (
            FIXED_THRESHOLD,
            &[
                "malloc.mmap_threshold=",
                "malloc.trim_threshold=",
                "malloc.top_pad=",
                "_THRESHOLD_=",
                "MALLOC_TOP_PAD_=",
            ],
        ),
        (
            RAISED_THRESHOLD,
            &["malloc.trim_threshold=268435456", "MALLOC_TRIM_THRESHOLD_=268435456"],
        ),
        (NO_MAPPING, &["malloc.mmap_max=0"]),
        (NO_FASTBINS, &["malloc.mxfast=0"]),
        (SLOW_DECAY, &["muzzy_decay_ms:-1,oversize_threshold:0"]),
    ];
    let held =
        TUNINGS.iter().filter(|(_, texts)| texts.iter().any(|text| environment.contains(text)));
    held.map(|(name, _)| *name)
}
