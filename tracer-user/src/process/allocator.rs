//! Which allocator a process uses. Many map several, and only the loader knows which serves `malloc`.

use super::memory;
use super::modules::Module;
use super::space::Region;
use super::state::Process;
use crate::binary::{Allocator, Binary};
use std::sync::Arc;

fn is_c_librarys(allocator: &Allocator) -> bool {
    allocator.name.starts_with("glibc") || allocator.name == "musl"
}

impl Process {
    /// The files that offer `malloc` to others.
    fn providers(&self) -> Vec<&Region> {
        let offering = self.binaries().filter(|(_, binary)| binary.linkage().malloc.is_some());
        let mut regions: Vec<&Region> = offering.map(|(region, _)| region).collect();
        regions.dedup_by_key(|region| region.module.index);
        regions
    }

    /// The file that serves `malloc`. `None` in a static program, and until the loader has chosen.
    pub fn malloc_provider(&self) -> Option<&Arc<Module>> {
        self.bound.as_ref().or_else(|| match self.providers()[..] {
            [only] => Some(&only.module),
            _ => None,
        })
    }

    pub(super) fn has_rival_providers(&self) -> bool {
        self.bound.is_none() && self.providers().len() > 1
    }

    /// Reads the loader's choice. A slot that it has yet to fill points at no `malloc`.
    pub(super) fn read_binding(&self) -> Option<Arc<Module>> {
        let (tid, providers) = (self.live_thread()?, self.providers());
        let is_program = |region: &&Region| {
            self.program.as_ref().is_some_and(|p| p.index == region.module.index)
        };
        let users = providers.iter().copied().chain(self.space.regions().iter().find(is_program));
        // A C library calls `malloc` through its slot, so that another can take its place. An
        // allocator that was loaded for private use may have bound its own calls to itself.
        let users = users.filter_map(|region| Some((region, region.module.binary()?)));
        let users = users.filter(|(region, binary)| {
            is_program(region) || binary.allocator().is_some_and(is_c_librarys)
        });
        let slots = users.flat_map(|(region, binary)| {
            binary.malloc_slots().iter().map(|slot| slot.wrapping_add(region.bias))
        });
        slots.filter_map(|slot| memory::read::<u64>(tid, slot)).find_map(|address| {
            let serves = |region: &&&Region| {
                region.module.binary().and_then(|binary| binary.linkage().malloc)
                    == Some(region.elf_address(address))
            };
            providers.iter().find(serves).map(|region| region.module.clone())
        })
    }

    /// `None` if it is not a known one.
    pub fn allocator(&self) -> Option<&Allocator> {
        // One that was linked into the program is in use, even if its functions have a prefix.
        let own = self.program.as_ref().and_then(|program| program.binary()?.allocator());
        match (own, self.malloc_provider()) {
            (Some(own), _) => Some(own),
            (None, Some(provider)) => provider.binary()?.allocator(),
            (None, None) => {
                let mapped = self.binaries().filter_map(|(_, binary)| binary.allocator());
                mapped.min_by_key(|allocator| is_c_librarys(allocator))
            }
        }
    }

    /// The file that holds its allocator.
    pub fn allocator_file(&self) -> Option<(&Region, &Binary)> {
        let used = self.allocator()?;
        self.binaries()
            .find(|(_, binary)| binary.allocator().is_some_and(|own| std::ptr::eq(used, own)))
    }

    /// Of the settings that differ between builds of its allocator, those that it has.
    pub fn allocator_settings(&self) -> Vec<String> {
        let used = self.allocator();
        let is_used = |own: &Allocator| used.is_some_and(|used| std::ptr::eq(used, own));
        let readers = self.binaries().filter(|(_, binary)| {
            binary.linkage().is_loader || binary.allocator().is_some_and(is_used)
        });
        let mut settings: Vec<String> =
            readers.flat_map(|(_, binary)| binary.allocator_settings()).cloned().collect();
        settings.sort_unstable();
        settings.dedup();
        settings
    }
}
