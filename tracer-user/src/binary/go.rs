//! The table of functions that Go's runtime keeps for its own tracebacks, from Go 1.18 on.
//! Stripping leaves it in place.

use super::code::{Abi, Effect, Flow, Target, decode};
use super::elf::{Elf, MAX_ADDRESS, MAX_READ_BYTES, c_string, u32_at, u64_at};
use super::unwind::{Span, entry_rule};
use stalltrace_common::rule::{Rule, RuleKind};
use stalltrace_common::unwind::Arch;
use std::ops::Range;

const GO_1_18: u32 = 0xffff_fff0;
const GO_1_20: u32 = 0xffff_fff1;
const MAX_FUNCTIONS: usize = 2_000_000;
const MAX_SPANS: usize = 8_000_000;

/// The words of the table's header.
const FUNCTION_COUNT: usize = 8;
const TEXT_START: usize = 24;
const NAMES: usize = 32;
const PC_TABLES: usize = 56;
const FUNCTIONS: usize = 64;
/// Where the runtime's own description of the module has the start of the text.
const MODULE_TEXT_START: u64 = 176;

/// A function's flags: it is the outermost of its stack; it sets the stack pointer at will.
const TOP_FRAME: u8 = 1;
const WRITES_SP: u8 = 2;

/// These switch to the thread's own stack, and are the outermost frame there.
const SWITCHES: [&str; 4] =
    ["runtime.mcall", "runtime.morestack", "runtime.systemstack", "runtime.clone"];
/// This one switches too, and notes on the new stack where it came from.
const CALLS_C: &str = "runtime.asmcgocall";
const MAX_CALLS_C_BYTES: u64 = 1024;
/// Go stops here, but the kernel's signal frame lies above it.
const SIGNAL_HANDLER: &str = "runtime.sigtramp";

pub struct GoTable {
    arch: Arch,
    bytes: Vec<u8>,
    /// Sorted, without overlap.
    functions: Vec<GoFunction>,
}

pub struct GoFunction {
    pub addresses: Range<u64>,
    /// These two are offsets into the table.
    name: usize,
    frame_sizes: Option<usize>,
    flags: u8,
}

impl GoTable {
    pub fn find(elf: &Elf) -> Option<GoTable> {
        elf.is_go().then_some(())?;
        let section = elf.section(".gopclntab").or_else(|| elf.section(".data.rel.ro.gopclntab"));
        if let Some(section) = section {
            return GoTable::read(elf, section.address, section.size_bytes);
        }
        // A C linker merges it into other data.
        let within = elf.section(".data.rel.ro")?.addresses();
        let step = if elf.arch == Arch::Arm64 { 4 } else { 1 };
        let headers =
            [GO_1_18, GO_1_20].map(|magic| [magic.to_le_bytes(), [0, 0, step, 8]].concat());
        let found = elf.find_all(std::slice::from_ref(&within), &headers, 4);
        found.into_iter().find_map(|(_, address)| GoTable::read(elf, address, within.end - address))
    }

    fn read(elf: &Elf, address: u64, size_bytes: u64) -> Option<GoTable> {
        let bytes = elf.read_at(address, size_bytes.min(MAX_READ_BYTES))?;
        let flags_field = match u32_at(&bytes, 0)? {
            GO_1_18 => 37,
            GO_1_20 => 41,
            _ => return None,
        };
        let word =
            |at| u64_at(&bytes, at).map(|word| word as usize).filter(|word| *word < bytes.len());
        let (names, pc_tables, index) = (word(NAMES)?, word(PC_TABLES)?, word(FUNCTIONS)?);
        let text = text_start(elf, address)?;
        let function = |number: usize| {
            let field = |at| u32_at(&bytes, at).map(|field| field as usize);
            let entry = index + 8 * number;
            let record = index + field(entry + 4)?;
            Some(GoFunction {
                addresses: text + field(entry)? as u64..text + field(entry + 8)? as u64,
                name: names + field(record + 4)?,
                frame_sizes: Some(field(record + 16)?)
                    .filter(|at| *at != 0)
                    .map(|at| pc_tables + at),
                flags: *bytes.get(record + flags_field)?,
            })
        };
        let mut functions: Vec<_> =
            (0..word(FUNCTION_COUNT)?.min(MAX_FUNCTIONS)).map_while(function).collect();
        let mut end = 0;
        functions.retain(|function| {
            let keep = function.addresses.start >= end && !function.addresses.is_empty();
            end = if keep { function.addresses.end } else { end };
            // C code that is linked in has an entry with no frame sizes, or none of its own.
            keep && function.frame_sizes.is_some()
        });
        let mut table = GoTable { arch: elf.arch, bytes, functions: Vec::new() };
        let mut left = MAX_SPANS;
        for mut function in functions {
            let ends = table.frame_sizes(&function).take(left).map(|(range, _)| range.end);
            let (count, end) =
                ends.fold((0, function.addresses.start), |(count, _), end| (count + 1, end));
            (left, function.addresses.end) = (left - count, end);
            table.functions.extend((count > 0).then_some(function));
        }
        Some(table)
    }

    pub fn functions(&self) -> &[GoFunction] {
        &self.functions
    }

    pub fn function_around(&self, address: u64) -> Option<&GoFunction> {
        let after = self.functions.partition_point(|function| function.addresses.start <= address);
        self.functions[..after].last().filter(|function| function.addresses.contains(&address))
    }

    pub fn name(&self, function: &GoFunction) -> Option<&str> {
        std::str::from_utf8(c_string(&self.bytes, function.name)?)
            .ok()
            .filter(|name| !name.is_empty())
    }

    pub fn spans(&self, elf: &Elf) -> Vec<Span> {
        let mut spans = Vec::new();
        for function in &self.functions {
            let name = self.name(function).unwrap_or_default();
            if name == CALLS_C {
                spans.extend(self.call_of_c(elf, function));
                continue;
            }
            let is_root = SWITCHES.contains(&name)
                || (function.flags & TOP_FRAME != 0 && name != SIGNAL_HANDLER);
            let rule = |frame_bytes| match () {
                () if is_root => Rule::ROOT,
                () if function.flags & WRITES_SP != 0 && frame_bytes > 0 => Rule::FRAME_POINTER,
                () => self.rule(frame_bytes),
            };
            spans.extend(
                self.frame_sizes(function).map(|(range, size)| Span::new(range, rule(size))),
            );
        }
        spans
    }

    /// The last two words that it stores before its first call through a register are the goroutine and
    /// the depth of its stack. Their places differ between versions. The rest of it gets no rule.
    fn call_of_c(&self, elf: &Elf, function: &GoFunction) -> Vec<Span> {
        let Range { start, end } = function.addresses;
        let bytes = elf.read_at(start, (end - start).min(MAX_CALLS_C_BYTES)).unwrap_or_default();
        let (sp, mut stored) = (Abi::of(self.arch).sp, Vec::new());
        for step in decode(self.arch, &bytes, start) {
            if let (Flow::Call(Target::Computed), [.., goroutine, depth]) = (step.flow, &stored[..])
                && let Some((_, frame_bytes)) =
                    self.frame_sizes(function).find(|(part, _)| part.contains(&step.address))
            {
                return vec![
                    Span::new(start..step.address, Rule::UNSUPPORTED),
                    Span::new(
                        step.address..step.end(),
                        Rule::new(RuleKind::Goroutine, frame_bytes, *goroutine, *depth),
                    ),
                    Span::new(step.end()..end, Rule::UNSUPPORTED),
                ];
            }
            stored.extend(step.effects().filter_map(|effect| match effect {
                Effect::Store { base, offset, .. } if base == sp => Some(offset),
                _ => None,
            }));
        }
        vec![Span::new(start..end, Rule::UNSUPPORTED)]
    }

    /// No Go frame needs its caller's frame pointer to be found, so that is not restored.
    fn rule(&self, frame_bytes: i64) -> Rule {
        match (self.arch, frame_bytes) {
            (_, 0) => entry_rule(self.arch),
            (_, ..0) => Rule::UNSUPPORTED,
            (Arch::X86_64, _) => Rule::new(RuleKind::Sp, frame_bytes + 8, Rule::FP_LOST, -8),
            (Arch::Arm64, _) => Rule::new(RuleKind::Sp, frame_bytes, Rule::FP_LOST, -frame_bytes),
        }
    }

    /// The size of the frame over each stretch of a function. The table holds pairs of a change
    /// in size, zigzag coded, and a distance in instruction steps.
    fn frame_sizes(
        &self,
        function: &GoFunction,
    ) -> impl Iterator<Item = (Range<u64>, i64)> + use<'_> {
        let mut rest = function.frame_sizes.and_then(|at| self.bytes.get(at..)).unwrap_or_default();
        let step_bytes = if self.arch == Arch::Arm64 { 4 } else { 1 };
        let (Range { start: mut at, end }, mut size_bytes) = (function.addresses.clone(), -1);
        std::iter::from_fn(move || {
            let change = i64::from(varint(&mut rest).filter(|change| *change != 0 && at < end)?);
            size_bytes += (change >> 1) ^ -(change & 1);
            let start = at;
            at = end
                .min(at + u64::from(varint(&mut rest).filter(|steps| *steps != 0)?) * step_bytes);
            Some((start..at, size_bytes))
        })
    }
}

/// Go 1.26 no longer writes it into the table, but the module that points to the table has it.
fn text_start(elf: &Elf, table: u64) -> Option<u64> {
    let code_at = |pointer| {
        elf.pointer_at(pointer).filter(|start| *start < MAX_ADDRESS && elf.is_code(*start))
    };
    code_at(table + TEXT_START as u64).or_else(|| {
        elf.pointers_to(&[table], &elf.loaded_ranges())
            .into_iter()
            .find_map(|(module, _)| code_at(module.checked_add(MODULE_TEXT_START)?))
    })
}

fn varint(bytes: &mut &[u8]) -> Option<u32> {
    let mut value = 0;
    for shift in (0..32).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
