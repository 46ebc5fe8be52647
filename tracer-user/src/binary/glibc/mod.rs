//! Recognises the functions inside a glibc that has been stripped of their symbols.

mod clone;
mod consolidate;
mod identify;
mod signatures;

use super::Binary;
use std::ops::Range;

/// `_int_malloc` has had this message since long before any supported version.
const MALLOC_MESSAGE: &str = "malloc(): corrupted unsorted chunks";
const VERSION_PREFIX: &str = " release version 2.";
const FIRST_WITHOUT_HOOKS: u32 = 34;

pub struct Glibc {
    /// The 36 of 2.36. A static program does not say.
    minor_version: Option<u32>,
    /// False for the separate thread library of old versions.
    has_malloc: bool,
    has_c11_threads: bool,
    /// Those that no symbol names.
    recognised: Vec<(Range<u64>, &'static str)>,
}

impl Glibc {
    pub fn find(binary: &Binary) -> Option<Glibc> {
        let elf = &binary.elf;
        let find =
            |text: &str| elf.find_all(&elf.constant_ranges(), &[text], 1).pop().map(|(_, at)| at);
        let soname = elf.soname().unwrap_or_default();
        let is_static = elf.needs_nothing() && soname.is_empty() && find(MALLOC_MESSAGE).is_some();
        let has_malloc = is_static || soname == "libc.so.6";
        if !has_malloc && soname != "libpthread.so.0" {
            return None;
        }
        let minor_version = (!is_static).then(|| find(VERSION_PREFIX)).flatten().and_then(|at| {
            let bytes = elf.read_at(at + VERSION_PREFIX.len() as u64, 4)?;
            let digits = bytes.split(|byte| !byte.is_ascii_digit()).next()?;
            std::str::from_utf8(digits).ok()?.parse().ok()
        });
        let mut recognised = Vec::new();
        if !binary.symbols().is_full {
            recognised = identify::identify(binary, is_static);
            recognised.extend(clone::identify(binary));
        }
        let has_c11_threads = binary.symbols().named("thrd_create").is_some();
        Some(Glibc { minor_version, has_malloc, has_c11_threads, recognised })
    }

    pub fn name(&self) -> String {
        self.minor_version.map_or("glibc".into(), |minor| format!("glibc 2.{minor}"))
    }

    /// Whether its read-write locks are the old kind, which counts wake-ups. glibc replaced them before it
    /// got C11 threads, so a thread library with those has the new kind.
    pub fn has_early_rwlocks(&self) -> bool {
        !self.has_malloc && !self.has_c11_threads
    }

    pub fn has_malloc(&self) -> bool {
        self.has_malloc
    }

    /// Whether its entry points may jump through `__malloc_hook` and its kin.
    pub fn has_hooks(&self) -> bool {
        self.minor_version.is_none_or(|minor| minor < FIRST_WITHOUT_HOOKS)
    }

    pub fn functions(&self) -> impl Iterator<Item = (u64, &str)> {
        self.recognised.iter().map(|(range, name)| (range.start, *name))
    }

    pub fn function_at(&self, address: u64) -> Option<(u64, &'static str)> {
        let (range, name) = self.recognised.iter().find(|(range, _)| range.contains(&address))?;
        Some((range.start, name))
    }

    pub fn start_of(&self, wanted: &str) -> Option<u64> {
        self.functions().find(|(_, name)| *name == wanted).map(|(start, _)| start)
    }
}
