//! Which function or variable an address belongs to. None of this reads DWARF, so it is quick
//! enough to use while recording.

use super::glibc::Glibc;
use super::symbols::Symbol;
use super::{Binary, ElfAddress};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function<'a> {
    pub start: ElfAddress,
    /// Demangled, without hash, parameters or compiler suffix.
    pub name: Option<&'a str>,
}

impl Binary {
    /// A function without a name of its own has none: it never takes a neighbour's.
    pub fn function_at(&self, ElfAddress(address): ElfAddress) -> Option<Function<'_>> {
        if let Some(function) = self.go_function(address) {
            return Some(function);
        }
        let (symbols, address) =
            (self.symbols(), self.unwind().rejoin_address(address).unwrap_or(address));
        let start = self.extent_at(address).map(|extent| extent.start);
        let symbol = start.and_then(|start| symbols.function_starting_at(start));
        let named = symbol.map(|symbol| (symbol.address, symbols.name(symbol)));
        let named = named.or_else(|| self.glibc()?.function_at(address));
        let start = named.map(|(start, _)| start).or(start)?;
        Some(Function { start: ElfAddress(start), name: named.map(|(_, name)| name) })
    }

    /// Every function that has a name and can be called.
    pub fn functions(&self) -> impl Iterator<Item = (ElfAddress, &str)> {
        let symbols = self.symbols();
        let is_called = |symbol: &&Symbol| {
            !symbol.is_resolver
                && !symbols.is_cold_part(symbol)
                && self.go_function(symbol.address).is_none()
        };
        let native = symbols.functions().filter(is_called).map(|s| (s.address, symbols.name(s)));
        let go = self.go().into_iter().flat_map(|table| {
            table.functions().iter().filter_map(|f| Some((f.addresses.start, table.name(f)?)))
        });
        let recognised = self.glibc().into_iter().flat_map(Glibc::functions);
        native.chain(go).chain(recognised).map(|(start, name)| (ElfAddress(start), name))
    }

    /// The variable that holds an address, and how far into it that lies.
    pub fn data_symbol_at(&self, address: ElfAddress) -> Option<(&str, u64)> {
        let symbol = self.symbols().data_around(address.0)?;
        Some((self.symbols().name(symbol), address.0 - symbol.address))
    }

    pub fn symbol_address(&self, raw_name: &str) -> Option<ElfAddress> {
        self.symbols().named(raw_name).map(|symbol| ElfAddress(symbol.address))
    }

    /// The start of a function, by its symbol or because it was recognised.
    pub(super) fn start_of(&self, name: &str) -> Option<u64> {
        let symbol = self.symbols().named(name).map(|symbol| symbol.address);
        symbol.or_else(|| self.glibc()?.start_of(name)).filter(|start| self.elf.is_code(*start))
    }

    /// The function, or the piece of one, that holds an address.
    pub(super) fn extent_at(&self, address: u64) -> Option<Range<u64>> {
        let go = self.go().and_then(|table| table.function_around(address));
        (go.map(|function| function.addresses.clone()))
            .or_else(|| self.symbols().function_around(address).map(Symbol::addresses))
            .or_else(|| self.unwind().function_around(address))
    }

    pub(super) fn go_function(&self, address: u64) -> Option<Function<'_>> {
        let table = self.go()?;
        let function = table.function_around(address)?;
        Some(Function { start: ElfAddress(function.addresses.start), name: table.name(function) })
    }
}
