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
