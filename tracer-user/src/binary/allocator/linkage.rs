//! What a file tells of which allocator a process uses, and of how that can be set up.

use super::table::{FAMILIES, GLIBC_TUNABLES, JEMALLOC_PREFIXES};
use crate::binary::{Binary, ElfAddress};
use std::sync::OnceLock;

#[derive(Default)]
pub struct Linkage {
    /// The `malloc` that it offers to other files.
    pub malloc: Option<ElfAddress>,
    /// It has a `malloc` that it keeps to itself.
    pub has_private_malloc: bool,
    /// It has C++'s `operator new`.
    pub has_new: bool,
    pub is_loader: bool,
    slots: OnceLock<Vec<u64>>,
    settings: OnceLock<Vec<String>>,
    hidden: OnceLock<Option<&'static str>>,
}

impl Linkage {
    pub(in crate::binary) fn find(binary: &Binary) -> Linkage {
        let is_loader = binary.elf.soname().is_some_and(|name| name.starts_with("ld-linux"));
        // An old loader has a `malloc` of its own, for the time before the libraries are loaded.
        let own = binary.symbols().named("malloc").filter(|_| !is_loader);
        Linkage {
            malloc: own.filter(|own| own.is_exported).map(|own| ElfAddress(own.address)),
            has_private_malloc: own.is_some_and(|own| !own.is_exported),
            has_new: binary.symbols().named("_Znwm").is_some(),
            is_loader,
            ..Linkage::default()
        }
    }
}

impl Binary {
    /// Where the loader writes the address of the `malloc` that it has bound.
    pub fn malloc_slots(&self) -> &[u64] {
        self.linkage().slots.get_or_init(|| self.elf.slots_of("malloc"))
    }

    /// The settings that differ between builds of an allocator, and that this file reads.
    pub fn allocator_settings(&self) -> &[String] {
        self.linkage().settings.get_or_init(|| {
            if self.allocator().is_some_and(|allocator| allocator.name == "jemalloc") {
                let has = |name: String| self.symbols().named(&name).is_some();
                let is_own = |p: &&str| has(format!("{p}malloc")) || has(format!("{p}mallctl"));
                let prefix = JEMALLOC_PREFIXES.into_iter().find(is_own).unwrap_or_default();
                return vec![format!("{}MALLOC_CONF", prefix.to_uppercase())];
            }
            let is_static = self.glibc().is_some() && self.elf.needs_nothing();
            if !self.linkage().is_loader && !is_static {
                return Vec::new();
            }
            let data = self.elf.segments(object::elf::PT_LOAD).map(|segment| segment.addresses());
            let found = self.elf.find_all(&data.collect::<Vec<_>>(), &GLIBC_TUNABLES, 64);
            found.into_iter().map(|(index, _)| GLIBC_TUNABLES[index].to_owned()).collect()
        })
    }

    /// An allocator whose messages it holds, although no symbol tells where its functions are.
    pub fn hidden_allocator(&self) -> Option<&'static str> {
        *self.linkage().hidden.get_or_init(|| {
            let is_stripped = self.allocator().is_none() && !self.symbols().is_full;
            let families: Vec<_> =
                FAMILIES.iter().filter_map(|f| Some((f.name, f.message?))).collect();
            let messages: Vec<_> = families.iter().map(|(_, message)| message).collect();
            let found =
                is_stripped.then(|| self.elf.find_all(&self.elf.constant_ranges(), &messages, 1));
            found?.first().map(|(index, _)| families[*index].0)
        })
    }
}
