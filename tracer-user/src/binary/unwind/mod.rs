//! Compiles all that a file says about its frames into one sorted list of rows.

mod cfi;
mod derive;
mod detours;
mod rules;
mod stubs;
#[cfg(test)]
mod tests;

use super::Binary;

use stalltrace_common::rule::{Row, Rule, RuleKind};
use stalltrace_common::unwind::Arch;
use std::ops::Range;

/// One rule over a range of ELF addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: u64,
    pub end: u64,
    pub rule: Rule,
}

impl Span {
    pub fn new(range: Range<u64>, rule: Rule) -> Span {
        Span { start: range.start, end: range.end, rule }
    }
}

pub struct Unwind {
    pub rows: Vec<Row>,
    /// What the addresses of the rows count from.
    pub base: u64,
    pub has_signal_returns: bool,
    /// Sorted pieces that lie apart from their functions, each with the address that it goes back to.
    detours: Vec<(Range<u64>, u64)>,
    /// The functions that the rows came from, sorted.
    functions: Vec<Range<u64>>,
}

/// What one source says.
#[derive(Default)]
pub struct Table {
    pub functions: Vec<Range<u64>>,
    pub spans: Vec<Span>,
}

impl Table {
    /// Takes from `other` what this table, which must be tidy, does not cover.
    fn fill_from(&mut self, other: Table) {
        self.spans = overlay(std::mem::take(&mut self.spans), tidy(other.spans));
        self.functions.extend(other.functions);
        self.functions.sort_by_key(|function| function.start);
        self.functions.dedup_by_key(|function| function.start);
    }

    /// The parts of `code` that no span covers.
    fn gaps(&self, code: Vec<Range<u64>>) -> Vec<Range<u64>> {
        code.into_iter().flat_map(|range| uncovered(&self.spans, range)).collect()
    }
}

impl From<Vec<Span>> for Table {
    fn from(spans: Vec<Span>) -> Table {
        Table { functions: Vec::new(), spans }
    }
}

impl Unwind {
    /// Each source fills only what the ones before it have left.
    pub fn build(binary: &Binary) -> Unwind {
        let elf = &binary.elf;
        let mut table = Table::default();
        table.fill_from(stubs::signal_trampolines(elf).into());
        table.fill_from(stubs::entry_point(binary).unwrap_or_default());
        table.fill_from(stubs::new_thread(binary).into());
        table.fill_from(binary.go().map(|go| go.spans(elf)).unwrap_or_default().into());
        table.fill_from(cfi::eh_frame(elf));
        let detours = detours::mend(elf, &mut table);
        // Go's only repeats its own table.
        if binary.go().is_none() {
            table.fill_from(cfi::debug_frame(elf));
        }
        table.fill_from(stubs::plt(binary).into());
        let mut gaps = table.gaps(elf.code_ranges());
        table.fill_from(stubs::v8_builtins(binary, &mut gaps).into());
        let tabled = table.functions.iter().map(|function| function.start).collect();
        table.fill_from(derive::derive(binary, &gaps, tabled));
        table.functions.shrink_to_fit();
        let base = binary.base();
        table.spans.retain(|span| span.start >= base);
        for span in &mut table.spans {
            (span.start, span.end) = (span.start - base, span.end - base);
        }
        let has_signal_returns = table.spans.iter().any(|span| span.rule == Rule::SIGNAL);
        Unwind {
            rows: rows(&table.spans),
            base,
            has_signal_returns,
            detours,
            functions: table.functions,
        }
    }

    /// For an address in a detour: one in the function that it is a piece of.
    pub fn rejoin_address(&self, address: u64) -> Option<u64> {
        let after = self.detours.partition_point(|(piece, _)| piece.start <= address);
        self.detours[..after].last().filter(|(piece, _)| piece.contains(&address)).map(|d| d.1)
    }

    pub fn function_around(&self, address: u64) -> Option<Range<u64>> {
        let after = self.functions.partition_point(|function| function.start <= address);
        self.functions[..after].last().filter(|function| function.contains(&address)).cloned()
    }
}

/// The rule at the first instruction of a function.
pub fn entry_rule(arch: Arch) -> Rule {
    match arch {
        Arch::X86_64 => Rule::new(RuleKind::Sp, 8, 0, -8),
        Arch::Arm64 => Rule::new(RuleKind::Sp, 0, 0, 0),
    }
}

/// Whether the stack is as the caller left it.
pub fn is_frameless(arch: Arch, rule: Rule) -> bool {
    rule.is(RuleKind::Sp) && rule.cfa_offset() == entry_rule(arch).cfa_offset()
}

/// Sorted and without overlap. Only a damaged table has any, and the earlier span wins.
fn tidy(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_by_key(|span| span.start);
    let mut end = 0;
    spans.retain_mut(|span| {
        span.start = span.start.max(end);
        end = end.max(span.end);
        span.start < span.end
    });
    spans
}

/// All of `top`, and of `bottom` what that leaves uncovered. Both must be tidy. One of them is usually
/// a whole `.eh_frame` and the other a few stubs, so the larger keeps its memory.
fn overlay(mut top: Vec<Span>, mut bottom: Vec<Span>) -> Vec<Span> {
    let mut pieces = Vec::new();
    bottom.retain(|span| {
        let first = top.partition_point(|above| above.end <= span.start);
        let is_clear = top.get(first).is_none_or(|above| span.end <= above.start);
        if !is_clear {
            let gaps = uncovered(&top[first..], span.start..span.end);
            pieces.extend(gaps.into_iter().map(|gap| Span::new(gap, span.rule)));
        }
        is_clear
    });
    if top.len() < bottom.len() {
        std::mem::swap(&mut top, &mut bottom);
    }
    bottom.extend(pieces);
    bottom.sort_by_key(|span| span.start);
    // From the back, each span moves straight to its place.
    let mut unmoved = top.len();
    top.extend(&bottom);
    for (before, span) in bottom.iter().enumerate().rev() {
        let place = top[..unmoved].partition_point(|other| other.start < span.start);
        top.copy_within(place..unmoved, place + before + 1);
        (top[place + before], unmoved) = (*span, place);
    }
    top
}

/// The parts of a range that none of these tidy spans covers.
fn uncovered(spans: &[Span], Range { mut start, end }: Range<u64>) -> Vec<Range<u64>> {
    let (first, mut gaps) = (spans.partition_point(|span| span.end <= start), Vec::new());
    for span in spans[first..].iter().take_while(|span| span.start < end) {
        gaps.extend((start < span.start).then_some(start..span.start));
        start = span.end;
    }
    gaps.extend((start < end).then_some(start..end));
    gaps
}

/// Rows hold 32-bit addresses, so code more than 4 GiB above the base has none.
fn rows(spans: &[Span]) -> Vec<Row> {
    let mut rows: Vec<Row> = Vec::with_capacity(2 * spans.len());
    for span in spans {
        let (Ok(start), Ok(end)) = (u32::try_from(span.start), u32::try_from(span.end)) else {
            break;
        };
        rows.pop_if(|gap| gap.address == start);
        if rows.last().is_none_or(|last| last.rule() != span.rule) {
            rows.push(Row::new(start, span.rule));
        }
        rows.push(Row::new(end, Rule::GAP));
    }
    rows.shrink_to_fit();
    rows
}
