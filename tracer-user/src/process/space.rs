//! The code in one address space, now and in the recent past.

use super::modules::{Code, Module};
use super::procfs::CodeMapping;
use crate::binary::{ElfAddress, FileOffset};
use std::ops::Range;
use std::sync::Arc;

const REPLACED_KEPT: usize = 256;

#[derive(Clone)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    /// A process address less this is the module's own.
    pub bias: u64,
    pub module: Arc<Module>,
    /// The code was copied to anonymous or huge pages, which uprobes do not reach.
    pub is_copy: bool,
    mapped_ns: u64,
}

impl Region {
    pub(super) fn new(mapping: &CodeMapping, module: Arc<Module>, mapped_ns: u64) -> Region {
        let own_start = match &module.code {
            Code::Elf(binary) => binary
                .address_of_mapping(FileOffset(mapping.offset))
                .map_or(mapping.offset, |address| address.0),
            Code::Unreadable => mapping.offset,
            Code::Jit { .. } => mapping.start,
        };
        let bias = mapping.start.wrapping_sub(own_start);
        Region { start: mapping.start, end: mapping.end, bias, module, is_copy: false, mapped_ns }
    }

    pub(super) fn copy(
        addresses: Range<u64>,
        module: Arc<Module>,
        bias: u64,
        mapped_ns: u64,
    ) -> Region {
        Region {
            start: addresses.start,
            end: addresses.end,
            bias,
            module,
            is_copy: true,
            mapped_ns,
        }
    }

    pub fn contains(&self, address: u64) -> bool {
        (self.start..self.end).contains(&address)
    }

    pub fn elf_address(&self, address: u64) -> ElfAddress {
        ElfAddress(address.wrapping_sub(self.bias))
    }

    fn is_like(&self, other: &Region) -> bool {
        self.module.index == other.module.index
            && self.bias == other.bias
            && self.is_copy == other.is_copy
    }
}

/// The kernel does not report unmappings, so a region stays until another takes its place.
#[derive(Clone, Default)]
pub struct Space {
    /// Sorted, and without overlaps.
    regions: Vec<Region>,
    replaced: Vec<Region>,
}

impl Space {
    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    pub fn region(&self, address: u64) -> Option<&Region> {
        let index = self.regions.partition_point(|region| region.end <= address);
        self.regions.get(index).filter(|region| region.contains(address))
    }

    /// The region that held an address at some time.
    pub fn region_at(&self, address: u64, at_ns: u64) -> Option<&Region> {
        let replaced = self.replaced.iter().rev().filter(|region| region.contains(address));
        self.region(address).into_iter().chain(replaced).find(|region| region.mapped_ns <= at_ns)
    }

    /// False if the space had all of it already.
    pub(super) fn add(&mut self, mut new: Region) -> bool {
        if self.region(new.start).is_some_and(|old| old.is_like(&new) && old.end >= new.end) {
            return false;
        }
        let mut kept = Vec::with_capacity(self.regions.len() + 2);
        for old in std::mem::take(&mut self.regions) {
            if old.is_like(&new) && old.start <= new.end && new.start <= old.end {
                (new.start, new.end) = (new.start.min(old.start), new.end.max(old.end));
                new.mapped_ns = new.mapped_ns.min(old.mapped_ns);
            } else if old.end <= new.start || new.end <= old.start {
                kept.push(old);
            } else {
                if old.start < new.start {
                    kept.push(Region { end: new.start, ..old.clone() });
                }
                if new.end < old.end {
                    kept.push(Region { start: new.end, ..old.clone() });
                }
                self.replaced.push(old);
            }
        }
        kept.insert(kept.partition_point(|region| region.start < new.start), new);
        self.regions = kept;
        self.replaced.drain(..self.replaced.len().saturating_sub(REPLACED_KEPT));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::super::modules::Modules;
    use super::*;

    #[test]
    fn an_address_belongs_to_whatever_was_mapped_there_at_the_time() {
        let (mut modules, mut space) = (Modules::default(), Space::default());
        for (inode, start, end, at_ns) in [(1, 0x1000, 0x4000, 10), (2, 0x2000, 0x3000, 20)] {
            let path = format!("/gone/{inode}");
            let mapping = CodeMapping { start, end, inode, path, ..CodeMapping::default() };
            let region = Region::new(&mapping, modules.of_mapping(0, 0, &mapping), at_ns);
            assert!(space.add(region.clone()));
            assert!(!space.add(region));
        }
        let name = |address, at_ns| Some(space.region_at(address, at_ns)?.module.name.as_str());
        assert_eq!(
            [name(0x2000, 5), name(0x2000, 15), name(0x2000, 25)],
            [None, Some("1"), Some("2")]
        );
        assert_eq!(
            [name(0x1fff, 25), name(0x3000, 25), name(0x4000, 25)],
            [Some("1"), Some("1"), None]
        );
    }
}
