//! What tells the allocators apart, and the names of their entry points.

use super::Role::{self, *};

pub struct Family {
    pub name: &'static str,
    /// A file that defines one of these symbols holds the allocator.
    pub markers: &'static [&'static str],
    /// What may stand before the names of its C functions.
    pub prefixes: &'static [&'static str],
    /// Its entry points beyond [`STANDARD`], without prefix.
    pub extras: &'static [(&'static str, Role)],
    /// How the name of a library starts that holds nothing else.
    pub library: Option<&'static str>,
    /// A text that a stripped copy still holds.
    pub message: Option<&'static str>,
}

/// Known by its messages, since other allocators define its names.
pub const GLIBC: Family = Family {
    name: "glibc",
    markers: &[],
    // A static program keeps the prefixed names even where it has dropped the plain ones.
    prefixes: &["", "__libc_"],
    extras: &[],
    library: None,
    message: None,
};

/// In the order in which they are tried. A static program may hold a C library's too.
pub const FAMILIES: [&Family; 4] = [
    // Google's tcmalloc defines some of jemalloc's names too.
    &Family {
        name: "tcmalloc",
        markers: &["tc_malloc", "TCMallocInternalMalloc"],
        prefixes: &["", "tc_"],
        extras: &[
            ("tc_new", New),
            ("tc_newarray", New),
            ("tc_delete", Delete),
            ("tc_deletearray", Delete),
            ("tc_free_sized", Delete),
            ("sdallocx", Delete),
            ("tc_malloc_skip_new_handler", New),
        ],
        library: Some("libtcmalloc"),
        message: Some("tcmalloc: allocation failed"),
    },
    &Family {
        name: "jemalloc",
        markers: &[
            "mallctl",
            "je_mallctl",
            "_rjem_mallctl",
            "dallocx",
            "mallocx",
            "je_sdallocx",
            "_rjem_sdallocx",
            "_rjem_malloc",
            "je_malloc_default",
            "_rjem_je_malloc_default",
        ],
        prefixes: &["", "je_", "_rjem_"],
        extras: &[
            ("mallocx", New),
            ("rallocx", Realloc),
            ("dallocx", Delete),
            ("sdallocx", Delete),
        ],
        library: Some("libjemalloc"),
        message: Some("<jemalloc>: Error in "),
    },
    &Family {
        name: "mimalloc",
        markers: &["mi_malloc", "mi_malloc_aligned"],
        prefixes: &["", "mi_"],
        extras: &[
            ("mi_zalloc", New),
            ("mi_malloc_small", New),
            ("mi_zalloc_small", New),
            ("mi_malloc_aligned", New),
            ("mi_zalloc_aligned", New),
            ("mi_calloc_aligned", Calloc),
            ("mi_mallocn", Calloc),
            ("mi_realloc_aligned", Realloc),
            ("mi_free_size", Delete),
            ("mi_free_aligned", Delete),
            ("mi_free_size_aligned", Delete),
            ("mi_new", New),
            ("mi_new_nothrow", New),
            ("mi_new_aligned", New),
            ("mi_new_aligned_nothrow", New),
        ],
        library: Some("libmimalloc"),
        message: Some("mimalloc: warning: "),
    },
    &Family {
        name: "musl",
        markers: &["__libc_malloc_impl", "__simple_malloc", "__dls2b", "__dls3"],
        prefixes: &[""],
        extras: &[],
        library: None,
        message: None,
    },
];

pub const JEMALLOC_PREFIXES: [&str; 2] = ["_rjem_", "je_"];
/// Distributions backport these, so a version does not tell which there are.
pub const GLIBC_TUNABLES: [&str; 2] = ["glibc.malloc.trim_threshold", "glibc.malloc.mxfast"];

/// Where aliases differ in role, the earlier one counts.
pub const STANDARD: [(&str, Role); 13] = [
    ("malloc", Malloc),
    ("calloc", Calloc),
    ("realloc", Realloc),
    ("free", Free),
    ("posix_memalign", PosixMemalign),
    ("aligned_alloc", Aligned),
    ("memalign", Aligned),
    ("valloc", New),
    ("pvalloc", New),
    ("reallocarray", ReallocArray),
    ("cfree", Delete),
    ("free_sized", Delete),
    ("free_aligned_sized", Delete),
];

/// The mangled names of every form of C++'s `operator new` and `operator delete`.
pub fn cpp_operators() -> impl Iterator<Item = (String, Role)> {
    const FORMS: [&str; 4] =
        ["", "RKSt9nothrow_t", "St11align_val_t", "St11align_val_tRKSt9nothrow_t"];
    let operators = [
        ("_Znwm", New),
        ("_Znam", New),
        ("_ZdlPv", Delete),
        ("_ZdaPv", Delete),
        ("_ZdlPvm", Delete),
        ("_ZdaPvm", Delete),
    ];
    operators.into_iter().flat_map(|(stem, role)| FORMS.map(|form| (format!("{stem}{form}"), role)))
}
