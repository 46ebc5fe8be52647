//! The symbols of `.dynsym`, `.symtab` and `.gnu_debugdata`, as one table.

use super::{display_name, without_suffixes};
use crate::binary::elf::{Elf, MAX_ADDRESS, c_string, records};
use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use rustc_hash::FxHashMap;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::OnceLock;

const MAX_SYMBOLS: usize = 4_000_000;
/// How many earlier symbols may be tried for one that encloses an address.
const MAX_NESTING: usize = 8;

pub struct Symbol {
    pub address: u64,
    /// 0 for a bare label, which names only the code that is known to start there.
    pub size_bytes: u64,
    /// Its code only chooses the function that the name stands for.
    pub is_resolver: bool,
    pub is_exported: bool,
    name: Range<u32>,
    shown: OnceLock<Box<str>>,
}

impl Symbol {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.size_bytes
    }
}

#[derive(Default)]
pub struct SymbolTable {
    strings: Vec<u8>,
    /// Both sorted by address, and among aliases the best name first.
    functions: Vec<Symbol>,
    data: Vec<Symbol>,
    /// From the hash of a name to an index that counts through `functions` and then `data`.
    by_name: OnceLock<FxHashMap<u64, u32>>,
    /// It has more than the exported symbols.
    pub is_full: bool,
}

impl SymbolTable {
    pub fn read(elf: &Elf) -> SymbolTable {
        let mut table = SymbolTable::default();
        let exported = section_symbols(elf, elf::SHT_DYNSYM).or_else(|| elf.dynamic_symbols());
        if let Some((symbols, strings)) = exported {
            table.add(elf, &symbols, strings, true);
        }
        let full = section_symbols(elf, elf::SHT_SYMTAB)
            .or_else(|| section_symbols(&elf.mini_debug_info()?, elf::SHT_SYMTAB));
        if let Some((symbols, strings)) = full {
            table.add(elf, &symbols, strings, false);
            table.is_full = true;
        }
        for symbols in [&mut table.functions, &mut table.data] {
            symbols.sort_unstable_by_key(|symbol| symbol.address);
            for aliases in symbols.chunk_by_mut(|a, b| a.address == b.address) {
                aliases.sort_by_cached_key(|symbol| rank(symbol, raw_name(&table.strings, symbol)));
            }
        }
        table
    }

    fn add(&mut self, elf: &Elf, symbols: &[u8], mut strings: Vec<u8>, is_exported: bool) {
        let base = self.strings.len() as u32;
        // The first table, often the only one, is not copied.
        match base {
            0 => self.strings = strings,
            _ => self.strings.append(&mut strings),
        }
        let strings = &self.strings[base as usize..];
        for symbol in records::<Sym64<LE>>(symbols).iter().take(MAX_SYMBOLS) {
            let (address, size_bytes) = (symbol.st_value.get(LE), symbol.st_size.get(LE));
            let section = symbol.st_shndx.get(LE);
            if matches!(section, elf::SHN_UNDEF | elf::SHN_ABS)
                || address.max(size_bytes) >= MAX_ADDRESS
            {
                continue;
            }
            let list = match symbol.st_type() {
                elf::STT_FUNC | elf::STT_GNU_IFUNC => &mut self.functions,
                elf::STT_OBJECT => &mut self.data,
                // Assembly often leaves the type out, as musl does for `_start`.
                elf::STT_NOTYPE if address == elf.entry() => &mut self.functions,
                _ => continue,
            };
            let offset = symbol.st_name.get(LE);
            let Some(name) = c_string(strings, offset as usize) else { continue };
            // `$x` and `$d` only mark code and data on arm64.
            if matches!(name, [] | [b'$', ..]) {
                continue;
            }
            let length = memchr::memchr(b'@', name).unwrap_or(name.len()) as u32;
            list.push(Symbol {
                address,
                size_bytes,
                is_resolver: symbol.st_type() == elf::STT_GNU_IFUNC,
                is_exported,
                name: base + offset..base + offset + length,
                shown: OnceLock::new(),
            });
        }
    }

    pub fn raw_name(&self, symbol: &Symbol) -> &str {
        raw_name(&self.strings, symbol)
    }

    pub fn name<'a>(&'a self, symbol: &'a Symbol) -> &'a str {
        symbol.shown.get_or_init(|| self.public_name(self.raw_name(symbol)).into())
    }

    /// The name to show for a raw one. A piece or an inlined copy of `__libc_malloc` is `malloc`.
    pub fn public_name(&self, raw: &str) -> String {
        let stem = without_suffixes(raw);
        let whole = stem.starts_with("__").then(|| self.named(stem)).flatten();
        let public = whole.and_then(|symbol| self.function_starting_at(symbol.address));
        display_name(public.map_or(stem, |symbol| self.raw_name(symbol)))
    }

    /// One for each address, under its best name.
    pub fn functions(&self) -> impl Iterator<Item = &Symbol> {
        self.functions.chunk_by(|a, b| a.address == b.address).map(|aliases| &aliases[0])
    }

    pub fn functions_in(&self, range: &Range<u64>) -> &[Symbol] {
        let index = |address| self.functions.partition_point(|symbol| symbol.address < address);
        &self.functions[index(range.start)..index(range.end)]
    }

    /// Whether it is the rarely run piece of a function, which is jumped to and never called.
    pub fn is_cold_part(&self, symbol: &Symbol) -> bool {
        self.raw_name(symbol).split('.').skip(1).any(|suffix| suffix == "cold")
    }

    pub fn function_starting_at(&self, address: u64) -> Option<&Symbol> {
        starting_at(&self.functions, address)
    }

    pub fn function_around(&self, address: u64) -> Option<&Symbol> {
        around(&self.functions, address)
    }

    pub fn data_around(&self, address: u64) -> Option<&Symbol> {
        around(&self.data, address).or_else(|| starting_at(&self.data, address))
    }

    /// An exported symbol wins over a local one of the same name.
    pub fn named(&self, raw: &str) -> Option<&Symbol> {
        let hash = |name: &[u8]| rustc_hash::FxBuildHasher.hash_one(name);
        let by_name = self.by_name.get_or_init(|| {
            let all = || self.functions.iter().chain(&self.data).enumerate();
            let locals = all().filter(|(_, symbol)| !symbol.is_exported);
            let ordered = locals.chain(all().filter(|(_, symbol)| symbol.is_exported));
            let mut by_name = FxHashMap::default();
            by_name.reserve(self.functions.len() + self.data.len());
            by_name.extend(
                ordered.map(|(index, own)| (hash(raw_bytes(&self.strings, own)), index as u32)),
            );
            by_name
        });
        let index = *by_name.get(&hash(raw.as_bytes()))? as usize;
        let symbol =
            self.functions.get(index).or_else(|| self.data.get(index - self.functions.len()));
        symbol.filter(|symbol| self.raw_name(symbol) == raw)
    }
}

fn section_symbols(elf: &Elf, kind: u32) -> Option<(Vec<u8>, Vec<u8>)> {
    let symbols = elf.sections().iter().find(|section| section.kind == kind)?;
    let strings = elf.sections().get(symbols.link as usize)?;
    Some((elf.section_bytes(symbols), elf.section_bytes(strings)))
}

fn raw_name<'a>(strings: &'a [u8], symbol: &Symbol) -> &'a str {
    std::str::from_utf8(raw_bytes(strings, symbol)).unwrap_or("?")
}

fn raw_bytes<'a>(strings: &'a [u8], symbol: &Symbol) -> &'a [u8] {
    &strings[symbol.name.start as usize..symbol.name.end as usize]
}

/// Among aliases, the lowest is the one that callers write.
fn rank<'a>(symbol: &Symbol, name: &'a str) -> impl Ord + use<'a> {
    let is_mangled = name.starts_with("_Z") || name.starts_with("_R");
    let underscores = if is_mangled { 0 } else { name.bytes().take_while(|b| *b == b'_').count() };
    let is_branded = ["tc_", "mi_", "je_"].iter().any(|prefix| name.starts_with(prefix));
    // Where `new` and `new[]` share their code, the plain one is the likelier caller.
    let is_array_form = name.starts_with("_Zna") || name.starts_with("_Zda");
    let is_internal = name.starts_with("__GI_") || name.starts_with("__libc_");
    (
        symbol.size_bytes == 0,
        !symbol.is_exported,
        underscores,
        is_branded,
        is_internal || is_array_form,
        name.len(),
        name,
    )
}

fn starting_at(symbols: &[Symbol], address: u64) -> Option<&Symbol> {
    let first = symbols.partition_point(|symbol| symbol.address < address);
    symbols.get(first).filter(|symbol| symbol.address == address)
}

fn around(symbols: &[Symbol], address: u64) -> Option<&Symbol> {
    let mut before = &symbols[..symbols.partition_point(|symbol| symbol.address <= address)];
    for _ in 0..MAX_NESTING {
        let start = before.last()?.address;
        let best = before.partition_point(|symbol| symbol.address < start);
        if before[best].addresses().contains(&address) {
            return Some(&before[best]);
        }
        before = &before[..best];
    }
    None
}
