//! What one ELF file offers: unwind rows, names, probe sites, an allocator.
//!
//! The target controls these files and we run as root. Whatever is damaged or too large is left
//! out, and nothing here fails once the file is open.

mod address;
mod allocator;
pub mod code;
mod elf;
mod functions;
mod glibc;
mod go;
mod probe;
mod symbolize;
mod symbols;
#[cfg(test)]
pub mod tests;
mod unwind;

pub use address::{ElfAddress, FileOffset};
pub use allocator::{Allocator, ByteCounter, Consolidate, EntryPoint, Linkage, Role};

pub use probe::{CallProbes, ProbeSite, TimedFunction};
pub use symbolize::{Symbolizer, debug_package, hex, resymbolize};
pub use symbols::{KernelSymbols, PerfMap, without_suffixes};

use anyhow::{Context, Result};
use elf::Elf;
use glibc::Glibc;
use go::GoTable;
use rustc_hash::FxHashMap;
use stalltrace_common::rule::{Row, Rule, rule_at};
use stalltrace_common::unwind::Arch;
use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use symbols::SymbolTable;
use unwind::Unwind;

/// An open ELF file. Each part of it is read when it is first asked for, and then kept.
pub struct Binary {
    pub elf: Elf,
    path: String,
    /// That of a link by which it was started.
    pub link_name: Option<String>,
    /// Different for each `Binary`, so that others can keep what they learn about it.
    pub serial: u64,
    interpreter: OnceLock<Option<String>>,
    plt_ranges: OnceLock<Vec<Range<u64>>>,
    symbols: OnceLock<SymbolTable>,
    unwind: OnceLock<Unwind>,
    /// Whether calls of each target never return, as far as that has been asked.
    fatal: Mutex<FxHashMap<code::Target, bool>>,
    go: OnceLock<Option<GoTable>>,
    glibc: OnceLock<Option<Glibc>>,
    allocator: OnceLock<Option<Allocator>>,
    system_calls: OnceLock<Vec<TimedFunction>>,
    linkage: OnceLock<Linkage>,
}

impl Binary {
    /// `path` is the target's name for the file. Only the headers are read.
    pub fn open(file: File, path: &str) -> Result<Binary> {
        Ok(Binary::new(Elf::open(file).with_context(|| format!("cannot read {path}"))?, path))
    }

    /// For the vDSO, which has no file.
    pub fn from_bytes(bytes: Vec<u8>, path: &str) -> Result<Binary> {
        Ok(Binary::new(
            Elf::from_bytes(&bytes).with_context(|| format!("cannot read {path}"))?,
            path,
        ))
    }

    fn new(elf: Elf, path: &str) -> Binary {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        Binary {
            elf,
            path: path.into(),
            link_name: None,
            serial: OPENED.fetch_add(1, Ordering::Relaxed),
            interpreter: OnceLock::new(),
            plt_ranges: OnceLock::new(),
            symbols: OnceLock::new(),
            unwind: OnceLock::new(),
            fatal: Mutex::default(),
            go: OnceLock::new(),
            glibc: OnceLock::new(),
            allocator: OnceLock::new(),
            system_calls: OnceLock::new(),
            linkage: OnceLock::new(),
        }
    }

    pub fn file(&self) -> &File {
        self.elf.file()
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    /// That of its link, or else the last part of its path.
    pub fn name(&self) -> &str {
        let name = self.path.rsplit('/').next().unwrap_or(&self.path);
        self.link_name.as_deref().or(name.strip_suffix(" (deleted)")).unwrap_or(name)
    }

    pub fn arch(&self) -> Arch {
        self.elf.arch
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.elf.build_id()
    }

    /// An address in the first page, and the little-endian word there, which tells this file
    /// from another that is loaded in its place.
    pub fn fingerprint(&self) -> Option<(ElfAddress, u64)> {
        self.elf.fingerprint().map(|(address, word)| (ElfAddress(address), word))
    }

    /// The address of the first byte of an executable mapping that starts at `offset`.
    pub fn address_of_mapping(&self, offset: FileOffset) -> Option<ElfAddress> {
        self.elf.address_of_mapping(offset.0).map(ElfAddress)
    }

    pub fn interpreter(&self) -> Option<&str> {
        self.interpreter.get_or_init(|| self.elf.interpreter()).as_deref()
    }

    pub fn needed(&self) -> Vec<String> {
        self.elf.needed()
    }

    /// The directories in which it looks for libraries. `$ORIGIN` is not expanded.
    pub fn run_paths(&self) -> Vec<String> {
        self.elf.run_paths()
    }

    /// Sorted, with equal neighbours merged. A gap row closes each covered stretch. Their addresses
    /// count from [`Binary::base`].
    pub fn unwind_rows(&self) -> &[Row] {
        &self.unwind().rows
    }

    /// The same, if anything has needed them yet.
    pub fn unwind_rows_if_read(&self) -> Option<&[Row]> {
        self.unwind.get().map(|unwind| &unwind.rows[..])
    }

    /// Rather more rows than it has, without reading them. Servers have one for 6 bytes of their table, or
    /// for 45 of their code.
    pub fn likely_unwind_rows(&self) -> usize {
        const TABLE_BYTES_PER_ROW: u64 = 4;
        const CODE_BYTES_PER_ROW: u64 = 20;
        let code = self.elf.segments(object::elf::PT_LOAD).filter(|s| s.is_executable());
        let code_bytes: u64 = code.map(|segment| segment.file_bytes).sum();
        let table = self.elf.section(".eh_frame").filter(|_| !self.elf.is_go());
        let by_table = table.map(|table| table.addresses().count() as u64 / TABLE_BYTES_PER_ROW);
        by_table.unwrap_or(code_bytes / CODE_BYTES_PER_ROW) as usize
    }

    /// 0, unless it is linked for an address too high for the 32 bits of a row.
    pub fn base(&self) -> u64 {
        let start = self.elf.segments(object::elf::PT_LOAD).map(|s| s.address).min();
        start.filter(|start| *start > i32::MAX as u64).unwrap_or(0)
    }

    pub fn rule_at(&self, address: u64) -> Rule {
        rule_at(self.unwind_rows(), address.wrapping_sub(self.unwind().base))
    }

    pub fn is_signal_return(&self, address: ElfAddress) -> bool {
        self.unwind().has_signal_returns && self.rule_at(address.0) == Rule::SIGNAL
    }

    /// Whether any of these addresses is in an executable segment.
    pub fn has_code_in(&self, addresses: Range<u64>) -> bool {
        let mut code = self.elf.segments(object::elf::PT_LOAD).filter(|s| s.is_executable());
        code.any(|s| s.address < addresses.end && addresses.start < s.addresses().end)
    }

    pub fn allocator(&self) -> Option<&Allocator> {
        self.allocator.get_or_init(|| Allocator::find(self)).as_ref()
    }

    /// The C library's wrappers of `brk`, `mmap`, `munmap` and `madvise`.
    pub fn system_calls(&self) -> &[TimedFunction] {
        self.system_calls.get_or_init(|| allocator::find_system_calls(self))
    }

    pub fn linkage(&self) -> &Linkage {
        self.linkage.get_or_init(|| Linkage::find(self))
    }

    pub fn has_early_rwlocks(&self) -> bool {
        self.glibc().is_some_and(Glibc::has_early_rwlocks)
    }

    pub fn is_go(&self) -> bool {
        self.go().is_some()
    }

    pub fn symbols(&self) -> &SymbolTable {
        self.symbols.get_or_init(|| SymbolTable::read(&self.elf))
    }

    fn unwind(&self) -> &Unwind {
        self.unwind.get_or_init(|| Unwind::build(self))
    }

    fn plt_ranges(&self) -> &[Range<u64>] {
        const MAX_SECTIONS: usize = 4;
        self.plt_ranges.get_or_init(|| {
            let sections = self.elf.sections().iter().filter(|section| section.is_plt());
            sections.take(MAX_SECTIONS).map(elf::Section::addresses).collect()
        })
    }

    fn go(&self) -> Option<&GoTable> {
        self.go.get_or_init(|| GoTable::find(&self.elf)).as_ref()
    }

    fn glibc(&self) -> Option<&Glibc> {
        self.glibc.get_or_init(|| Glibc::find(self)).as_ref()
    }
}
