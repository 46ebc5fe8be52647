//! What the dynamic loader reads: needed files, exported symbols and relocations.

use super::{Elf, c_string, records, u32_at, u64_at};
use itertools::Itertools;
use object::LittleEndian as LE;
use object::elf::{self, Dyn64, Rela64, Sym64};
use object::read::elf::GnuHashTable;
use stalltrace_common::unwind::Arch;
use std::cmp::Ordering;
use std::ops::Range;

const MAX_DYNAMIC_BYTES: u64 = 1 << 16;
const MAX_HASH_BYTES: u64 = 16 << 20;
const MAX_PATH_BYTES: u64 = 4096;
const SYMBOL_BYTES: u64 = size_of::<Sym64<LE>>() as u64;
const RELOCATION_BYTES: u64 = size_of::<Rela64<LE>>() as u64;

/// Pairs of tag and value.
pub type Dynamic = Vec<(i64, u64)>;
/// Relocations, in the order of the addresses that they fill.
pub type Slots = Vec<Rela64<LE>>;

/// What the loader puts into a slot of the global offset table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SlotTarget {
    Symbol(String),
    Address(u64),
    /// Whatever the resolver at this address chooses for the CPU.
    Resolver(u64),
}

impl Elf {
    fn tags(&self, wanted: impl Into<i64>) -> impl Iterator<Item = u64> {
        let wanted = wanted.into();
        let all = self.dynamic.get_or_init(|| self.read_dynamic().unwrap_or_default());
        all.iter().filter(move |(tag, _)| *tag == wanted).map(|(_, value)| *value)
    }

    fn tag(&self, wanted: impl Into<i64>) -> Option<u64> {
        self.tags(wanted).next()
    }

    fn read_dynamic(&self) -> Option<Dynamic> {
        let segment = self.segments(elf::PT_DYNAMIC).next()?;
        let bytes = self.read(segment.offset, segment.file_bytes.min(MAX_DYNAMIC_BYTES))?;
        let pairs = records::<Dyn64<LE>>(&bytes).iter();
        let pairs = pairs.map(|entry| (entry.d_tag.get(LE), entry.d_val.get(LE)));
        Some(pairs.take_while(|(tag, _)| *tag != 0).collect())
    }

    fn dynamic_string(&self, offset: u64) -> Option<String> {
        let bytes = self.read_at(self.tag(elf::DT_STRTAB)?.checked_add(offset)?, MAX_PATH_BYTES)?;
        Some(String::from_utf8_lossy(c_string(&bytes, 0)?).into())
    }

    pub fn interpreter(&self) -> Option<String> {
        let segment = self.segments(elf::PT_INTERP).next()?;
        let bytes = self.read(segment.offset, segment.file_bytes.min(MAX_PATH_BYTES))?;
        Some(String::from_utf8_lossy(c_string(&bytes, 0)?).into())
    }

    pub fn soname(&self) -> Option<String> {
        self.dynamic_string(self.tag(elf::DT_SONAME)?)
    }

    pub fn needed(&self) -> Vec<String> {
        self.tags(elf::DT_NEEDED).filter_map(|offset| self.dynamic_string(offset)).collect()
    }

    /// True for a static program, for a loader, and for musl.
    pub fn needs_nothing(&self) -> bool {
        self.tag(elf::DT_NEEDED).is_none()
    }

    pub fn run_paths(&self) -> Vec<String> {
        let paths = self.tag(elf::DT_RUNPATH).or_else(|| self.tag(elf::DT_RPATH));
        let paths = paths.and_then(|offset| self.dynamic_string(offset)).unwrap_or_default();
        paths.split(':').filter(|path| !path.is_empty()).map(String::from).collect()
    }

    /// The exported symbols and their strings, found without the section headers.
    pub fn dynamic_symbols(&self) -> Option<(Vec<u8>, Vec<u8>)> {
        let count = match self.tag(elf::DT_HASH) {
            Some(table) => u32_at(&self.read_at(table, 8)?, 4)?,
            None => {
                let bytes = self.read_at(self.tag(elf::DT_GNU_HASH)?, MAX_HASH_BYTES)?;
                let table = GnuHashTable::<elf::FileHeader64<LE>>::parse(LE, &bytes).ok()?;
                table.symbol_table_length(LE)?
            }
        };
        let symbols = self.read_at(self.tag(elf::DT_SYMTAB)?, u64::from(count) * SYMBOL_BYTES)?;
        Some((symbols, self.read_at(self.tag(elf::DT_STRTAB)?, self.tag(elf::DT_STRSZ)?)?))
    }

    /// How far from the thread pointer an exported thread-local variable of a program lies.
    pub fn thread_local(&self, name: &str) -> Option<u64> {
        const ARM64_CONTROL_BLOCK_BYTES: u64 = 16;
        let (symbols, strings) = self.dynamic_symbols()?;
        let symbol = records::<Sym64<LE>>(&symbols).iter().find(|symbol| {
            symbol.st_type() == elf::STT_TLS
                && c_string(&strings, symbol.st_name.get(LE) as usize) == Some(name.as_bytes())
        })?;
        let block = self.segments(elf::PT_TLS).next()?;
        let aligned = |bytes: u64| bytes.checked_next_multiple_of(block.alignment.max(1));
        let start = match self.arch {
            Arch::X86_64 => aligned(block.memory_bytes)?.wrapping_neg(),
            Arch::Arm64 => aligned(ARM64_CONTROL_BLOCK_BYTES)?,
        };
        Some(start.wrapping_add(symbol.st_value.get(LE)))
    }

    /// The address and the size of each part of the general table: the relative run, and the rest.
    fn general_relocations(&self) -> Option<[(u64, u64); 2]> {
        let (address, bytes) = (self.tag(elf::DT_RELA)?, self.tag(elf::DT_RELASZ)?);
        let count = self.tag(elf::DT_RELACOUNT).unwrap_or(0);
        let run_bytes = count.saturating_mul(RELOCATION_BYTES).min(bytes);
        Some([(address, run_bytes), (address.checked_add(run_bytes)?, bytes - run_bytes)])
    }

    /// Linkers sort that run. It is most of the table, and no call goes through it, so it is not kept.
    fn relative_slot(&self, slot: u64) -> Option<Rela64<LE>> {
        let [(address, bytes), _] = self.general_relocations()?;
        let mut left = 0..bytes / RELOCATION_BYTES;
        while !left.is_empty() {
            let middle = left.start.midpoint(left.end);
            let bytes = self.read_at(address + middle * RELOCATION_BYTES, RELOCATION_BYTES)?;
            let found = *records::<Rela64<LE>>(&bytes).first()?;
            match found.r_offset.get(LE).cmp(&slot) {
                Ordering::Less => left.start = middle + 1,
                Ordering::Equal => return Some(found),
                Ordering::Greater => left.end = middle,
            }
        }
        None
    }

    fn other_slots(&self) -> &[Rela64<LE>] {
        self.slots.get_or_init(|| {
            let rest =
                self.general_relocations().and_then(|[_, (at, size)]| self.read_at(at, size));
            let calls = || self.read_at(self.tag(elf::DT_JMPREL)?, self.tag(elf::DT_PLTRELSZ)?);
            // A static program has no dynamic table, but still chooses its `memset` at start.
            let tables = [rest, calls().or_else(|| self.named_section_bytes(".rela.plt"))];
            let all = tables.iter().flatten().flat_map(|bytes| records::<Rela64<LE>>(bytes));
            all.copied().sorted_unstable_by_key(|own| own.r_offset.get(LE)).collect()
        })
    }

    /// The places that the loader fills with the address of a symbol.
    pub fn slots_of(&self, name: &str) -> Vec<u64> {
        let (symbols, strings) = self.dynamic_symbols().unwrap_or_default();
        let is_wanted = |relocation: &&Rela64<LE>| {
            let symbol = records::<Sym64<LE>>(&symbols).get(relocation.r_sym(LE, false) as usize);
            symbol.and_then(|symbol| c_string(&strings, symbol.st_name.get(LE) as usize))
                == Some(name.as_bytes())
        };
        let slots = self.other_slots().iter().filter(is_wanted);
        slots.map(|slot| slot.r_offset.get(LE)).collect()
    }

    pub fn slot_target(&self, slot: u64) -> Option<SlotTarget> {
        let others = self.other_slots();
        let place = others.binary_search_by_key(&slot, |own| own.r_offset.get(LE));
        let relocation = place.ok().map(|at| others[at]).or_else(|| self.relative_slot(slot))?;
        let addend = relocation.r_addend.get(LE) as u64;
        match relocation.r_type(LE, false) {
            elf::R_X86_64_RELATIVE | elf::R_AARCH64_RELATIVE => Some(SlotTarget::Address(addend)),
            elf::R_X86_64_IRELATIVE | elf::R_AARCH64_IRELATIVE => {
                Some(SlotTarget::Resolver(addend))
            }
            _ => {
                let within = u64::from(relocation.r_sym(LE, false)) * SYMBOL_BYTES;
                let symbol = self.read_at(self.tag(elf::DT_SYMTAB)?.checked_add(within)?, 4)?;
                self.dynamic_string(u32_at(&symbol, 0)?.into()).map(SlotTarget::Symbol)
            }
        }
    }

    /// The ELF address that a pointer in the file's data holds once it is loaded.
    pub fn pointer_at(&self, address: u64) -> Option<u64> {
        match self.slot_target(address) {
            Some(SlotTarget::Address(target)) => Some(target),
            Some(_) => None,
            None => u64_at(&self.read_at(address, 8)?, 0),
        }
    }

    /// The words in `ranges` that point to one of `targets` once the file is loaded, each with its
    /// target, in order. A pointer is either stored in its place, or put there by a relocation.
    pub fn pointers_to(&self, targets: &[u64], ranges: &[Range<u64>]) -> Vec<(u64, u64)> {
        const LIMIT: usize = 1024;
        let run = self.general_relocations().and_then(|[(at, size), _]| self.read_at(at, size));
        let relocations = records::<Rela64<LE>>(run.as_deref().unwrap_or_default())
            .iter()
            .chain(self.other_slots());
        let relocated = relocations.map(|r| (r.r_offset.get(LE), r.r_addend.get(LE) as u64));
        let is_wanted = |(place, target): &(u64, u64)| {
            targets.contains(target)
                && place.is_multiple_of(8)
                && ranges.iter().any(|range| range.contains(place))
        };
        let patterns: Vec<_> = targets.iter().map(|target| target.to_le_bytes()).collect();
        let stored = self.find_all(ranges, &patterns, LIMIT).into_iter();
        let stored = stored.map(|(index, place)| (place, targets[index]));
        let mut found: Vec<_> =
            relocated.filter(is_wanted).take(LIMIT).chain(stored.filter(is_wanted)).collect();
        found.sort_unstable();
        found.dedup();
        found
    }
}
