//! The entries of `.eh_frame` and `.debug_frame`, whose instructions gimli runs.

use super::rules::Rules;
use super::{Span, Table};
use crate::binary::elf::{Elf, MAX_ADDRESS, MAX_READ_BYTES};
use gimli::{
    BaseAddresses, CieOrFde, EndianSlice, LittleEndian, Register, RegisterRule, UnwindContext,
    UnwindContextStorage, UnwindOffset, UnwindSection, UnwindTableRow, Vendor,
};
use rustc_hash::FxHashMap;
use stalltrace_common::rule::Rule;
use stalltrace_common::unwind::Arch;
use std::ops::Range;

pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;

const MAX_SPANS: usize = 8_000_000;
const MAX_COMMON_ENTRIES: usize = 100_000;
/// gimli runs a common entry's instructions again for each function, so a long one could take hours.
/// Real ones hold a few instructions.
const MAX_COMMON_ENTRY_BYTES: usize = 128;
const MAX_SPANS_IN_ENTRY: usize = 1 << 20;

/// Room for 32 saved registers and 64 nested states. gimli copies a whole row for each function and
/// each remembered state, so its default of 192 registers is slow.
struct Storage;

impl UnwindContextStorage<usize> for Storage {
    type Rules = [(Register, RegisterRule<usize>); 32];
    type Stack = Box<[UnwindTableRow<usize, Self>; 64]>;
}

pub fn eh_frame(elf: &Elf) -> Table {
    let Some((address, bytes)) = find_eh_frame(elf) else { return Table::default() };
    let mut section = gimli::EhFrame::new(&bytes, LittleEndian);
    section.set_address_size(8);
    section.set_vendor(vendor(elf.arch));
    read(elf, &section, &BaseAddresses::default().set_eh_frame(address))
}

pub fn debug_frame(elf: &Elf) -> Table {
    let Some(bytes) = elf.named_section_bytes(".debug_frame") else { return Table::default() };
    let mut section = gimli::DebugFrame::new(&bytes, LittleEndian);
    section.set_address_size(8);
    section.set_vendor(vendor(elf.arch));
    read(elf, &section, &BaseAddresses::default())
}

fn vendor(arch: Arch) -> Vendor {
    if arch == Arch::Arm64 { Vendor::AArch64 } else { Vendor::Default }
}

/// A static program may lack the index, and any file may lack section headers.
fn find_eh_frame(elf: &Elf) -> Option<(u64, Vec<u8>)> {
    if let Some(section) = elf.section(".eh_frame") {
        return Some((section.address, elf.section_bytes(section)));
    }
    let index = elf.segments(object::elf::PT_GNU_EH_FRAME).next()?;
    let bytes = elf.read_at(index.address, 32)?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index.address);
    let header = gimli::EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, 8).ok()?;
    let address = header.eh_frame_ptr().direct().ok()?;
    Some((address, elf.read_at(address, MAX_READ_BYTES)?))
}

/// Reads up to the first damage that hides where the next entry starts.
fn read<'a, S: UnwindSection<Bytes<'a>>>(elf: &Elf, section: &S, bases: &BaseAddresses) -> Table {
    let rules = Rules::new(elf, section);
    let mut context = UnwindContext::<usize, Storage>::new_in();
    let mut table = Table::default();
    let (mut common, mut functions) = (FxHashMap::default(), Vec::new());
    let mut entries = section.entries(bases);
    while let Ok(Some(entry)) = entries.next()
        && functions.len() < MAX_SPANS
        && common.len() < MAX_COMMON_ENTRIES
    {
        match entry {
            CieOrFde::Cie(cie) if cie.entry_len() > MAX_COMMON_ENTRY_BYTES => {}
            CieOrFde::Cie(cie) => _ = common.insert(cie.offset(), cie),
            CieOrFde::Fde(partial) => {
                let fde = partial.parse(|_, _, at| known(&common, at));
                functions.extend(fde.map(|fde| (fde.initial_address(), fde.offset())));
            }
        }
    }
    // There are ten spans to a function, and in this order they need no sorting.
    functions.sort_unstable();
    for (_, offset) in functions {
        let fde = section.fde_from_offset(bases, offset.into(), |_, _, at| known(&common, at));
        let Some(fde) = fde.ok().filter(|_| table.spans.len() < MAX_SPANS) else { continue };
        let (cie, range) = (fde.cie(), fde.initial_address()..fde.end_address());
        // The linker leaves the entries of discarded functions at address 0.
        if range.start == 0 || range.is_empty() || range.end >= MAX_ADDRESS {
            continue;
        }
        if cie.is_signal_trampoline() {
            table.spans.push(Span::new(range.clone(), Rule::SIGNAL));
        } else {
            let Ok(mut rows) = fde.rows(section, bases, &mut context) else { continue };
            let next_row = || {
                let row = rows.next_row().ok()??;
                Some((rules.of(row, cie.return_address_register()), row.end_address()))
            };
            add_spans(&range, next_row, &mut table.spans);
        }
        table.functions.push(range);
    }
    table
}

fn known<T: Clone>(common: &FxHashMap<usize, T>, at: impl UnwindOffset) -> gimli::Result<T> {
    common.get(&UnwindOffset::into(at)).cloned().ok_or(gimli::Error::NoUnwindInfoForAddress)
}

/// Covers all of a function with its rows, each a rule and its end. What follows a damaged
/// instruction is unsupported.
fn add_spans(
    function: &Range<u64>,
    mut next_row: impl FnMut() -> Option<(Rule, u64)>,
    spans: &mut Vec<Span>,
) {
    let (mut at, first) = (function.start, spans.len());
    while at < function.end {
        let row = next_row().filter(|_| spans.len() - first < MAX_SPANS_IN_ENTRY);
        let (rule, end) = row.unwrap_or((Rule::UNSUPPORTED, function.end));
        let end = end.min(function.end);
        match spans[first..].last_mut() {
            Some(last) if last.rule == rule => last.end = end,
            _ if end > at => spans.push(Span::new(at..end, rule)),
            _ => {}
        }
        at = end;
    }
}
