//! The entries of `.eh_frame` and `.debug_frame`.

use super::program::{Dialect, Program, State};
use super::{Span, Table};
use crate::binary::elf::{Elf, MAX_ADDRESS, MAX_READ_BYTES};
use gimli::{
    BaseAddresses, CieOrFde, EndianSlice, LittleEndian, UnwindOffset, UnwindSection, Vendor,
};
use rustc_hash::FxHashMap;
use stalltrace_common::rule::Rule;
use stalltrace_common::unwind::Arch;

pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;

const MAX_SPANS: usize = 8_000_000;
const MAX_COMMON_ENTRIES: usize = 100_000;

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

pub fn vendor(arch: Arch) -> Vendor {
    if arch == Arch::Arm64 { Vendor::AArch64 } else { Vendor::Default }
}

pub fn dialect(elf: &Elf) -> Dialect {
    // The loader finds the frame of its lazy binding through `rbx`.
    let follows_bx = elf.soname().is_some_and(|name| name.starts_with("ld-linux-x86-64"));
    Dialect { arch: elf.arch, follows_bx }
}

/// A static program may lack the index, and any file may lack section headers.
pub fn find_eh_frame(elf: &Elf) -> Option<(u64, Vec<u8>)> {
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
    let dialect = dialect(elf);
    let mut table = Table::default();
    let mut common = FxHashMap::default();
    let mut entries = section.entries(bases);
    while let Ok(Some(entry)) = entries.next()
        && table.spans.len().max(table.functions.len()) < MAX_SPANS
        && common.len() < MAX_COMMON_ENTRIES
    {
        let partial = match entry {
            CieOrFde::Fde(partial) => partial,
            CieOrFde::Cie(cie) => {
                let program = Program::new(dialect, section, &cie, State::default());
                let initial = program.initial_state(cie.instructions(section, bases));
                common.insert(cie.offset(), (cie, initial));
                continue;
            }
        };
        let offset: usize = UnwindOffset::into(partial.cie_offset());
        let Some((cie, Some(initial))) = common.get(&offset) else { continue };
        let Ok(fde) = partial.parse(|_, _, _| Ok(cie.clone())) else { continue };
        let range = fde.initial_address()..fde.end_address();
        // The linker leaves the entries of discarded functions at address 0.
        if range.start == 0 || range.is_empty() || range.end >= MAX_ADDRESS {
            continue;
        }
        if cie.is_signal_trampoline() {
            table.spans.push(Span::new(range.clone(), Rule::SIGNAL));
        } else {
            let instructions = fde.instructions(section, bases);
            Program::new(dialect, section, cie, *initial).run(
                instructions,
                &range,
                &mut table.spans,
            );
        }
        table.functions.push(range);
    }
    table
}
