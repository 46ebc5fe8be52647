//! Rules for code that has no table, such as musl and the C runtime's start-up files, from the
//! effect of its instructions on the stack. What is in doubt gets no rule.

mod boundaries;
mod follow;
mod frame;

use super::{Span, Table};
use crate::binary::Binary;
use crate::binary::code::{Abi, Instruction, decode};
use crate::binary::elf::Elf;
use boundaries::Boundaries;
use follow::Stretch;
use stalltrace_common::rule::Rule;
use stalltrace_common::unwind::Arch;
use std::collections::BTreeSet;
use std::ops::Range;

/// Eight times all of musl.
const MAX_INSTRUCTIONS: usize = 1_000_000;
const MAX_BYTES: u64 = 4 << 20;

const BUFFER_BYTES: u64 = 1 << 16;
const MAX_PADDING_BYTES: u64 = 64;

/// `gaps` are sorted, and `tabled` are the sorted starts of the functions around them.
pub fn derive(binary: &Binary, gaps: &[Range<u64>], tabled: Vec<u64>) -> Table {
    let gaps = without_padding(&binary.elf, gaps);
    if gaps.is_empty() {
        return Table::default();
    }
    let abi = Abi::of(binary.arch());
    let mut boundaries = Boundaries::new(tabled, binary.plt_ranges());
    let borders = symbol_borders(binary, &gaps, &mut boundaries);
    let code = sweep(&binary.elf, &gaps, &borders);
    boundaries.note_references(&code, abi);
    let entry = super::stubs::entry_code(binary);
    boundaries.note_references(&sweep(&binary.elf, entry.as_slice(), &borders), abi);
    let is_same_stretch = |a: &Instruction, b: &Instruction| {
        a.end() == b.address
            && !borders.contains(&b.address)
            && !boundaries.called.contains(&b.address)
    };
    let stretches: Vec<&[Instruction]> = code.chunk_by(is_same_stretch).collect();
    boundaries.note_fatal(&stretches);

    let mut table = Table::default();
    for code in stretches {
        let mut stretch = Stretch::new(code, abi, &boundaries);
        stretch.explore();
        add_spans(code, &stretch.frames, abi, &mut table.spans);
        table.functions.extend(stretch.functions);
    }
    table
}

/// Most gaps only align the next function. As many of the others as the limit allows.
fn without_padding(elf: &Elf, gaps: &[Range<u64>]) -> Vec<Range<u64>> {
    let filler: &[u8] = match elf.arch {
        Arch::X86_64 => b"\x00\x90\xcc\x66\x2e\x0f\x1f\x40\x44\x80\x84",
        Arch::Arm64 => b"\x00\x1f\x20\x03\xd5",
    };
    let (mut buffer_start, mut buffer) = (0, Vec::new());
    let mut is_padding = |gap: &Range<u64>| {
        if gap.end > buffer_start + buffer.len() as u64 {
            (buffer_start, buffer) =
                (gap.start, elf.read_at(gap.start, BUFFER_BYTES).unwrap_or_default());
        }
        let bytes =
            buffer.get((gap.start - buffer_start) as usize..(gap.end - buffer_start) as usize);
        bytes.is_none_or(|bytes| bytes.iter().all(|byte| filler.contains(byte)))
    };
    let mut left_bytes = MAX_BYTES;
    let mut code = Vec::new();
    for gap in gaps.iter().filter(|gap| gap.end - gap.start > MAX_PADDING_BYTES || !is_padding(gap))
    {
        let size_bytes = left_bytes.min(gap.end - gap.start);
        if size_bytes == 0 {
            break;
        }
        left_bytes -= size_bytes;
        code.push(gap.start..gap.start + size_bytes);
    }
    code
}

/// Where symbols in the gaps begin and end.
fn symbol_borders(
    binary: &Binary,
    gaps: &[Range<u64>],
    boundaries: &mut Boundaries,
) -> BTreeSet<u64> {
    let symbols = binary.symbols();
    let mut borders = BTreeSet::new();
    for symbol in gaps.iter().flat_map(|gap| symbols.functions_in(gap)) {
        borders.extend([symbol.address, symbol.addresses().end]);
        if !symbols.is_cold_part(symbol) {
            boundaries.called.insert(symbol.address);
        }
    }
    borders
}

/// Starts afresh at each symbol, so that data among the code misleads it no further.
fn sweep(elf: &Elf, gaps: &[Range<u64>], borders: &BTreeSet<u64>) -> Vec<Instruction> {
    let mut code = Vec::new();
    for gap in gaps {
        let bytes = elf.read_at(gap.start, gap.end - gap.start).unwrap_or_default();
        let (mut start, end) = (gap.start, gap.start + bytes.len() as u64);
        for next in borders.range(start..end).copied().chain([end]) {
            let piece = &bytes[(start - gap.start) as usize..(next - gap.start) as usize];
            code.extend(decode(elf.arch, piece, start).take(MAX_INSTRUCTIONS - code.len()));
            start = next;
        }
    }
    code
}

fn add_spans(
    code: &[Instruction],
    frames: &[Option<frame::Frame>],
    abi: &Abi,
    spans: &mut Vec<Span>,
) {
    // Padding after a call was skipped, but a thread may run through it.
    let mut following = None;
    let rules = code.iter().zip(frames).rev().map(|(instruction, frame)| {
        following = frame.or(following.filter(|_| instruction.is_padding));
        following.map_or(Rule::GAP, |frame| frame.rule(instruction, abi))
    });
    let rules: Vec<Rule> = rules.collect();
    for (instruction, rule) in code.iter().zip(rules.into_iter().rev()) {
        match spans.last_mut() {
            Some(last) if last.end == instruction.address && last.rule == rule => {
                last.end = instruction.end()
            }
            _ if rule != Rule::GAP => {
                spans.push(Span::new(instruction.address..instruction.end(), rule))
            }
            _ => {}
        }
    }
}
