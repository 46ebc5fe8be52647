//! Compiles all that a file says about its frames into one sorted list of rows.

mod cfi;
mod program;
mod stubs;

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
    /// The functions that the rows came from, sorted.
    functions: Vec<Range<u64>>,
}

impl Unwind {
    pub fn build(binary: &Binary) -> Unwind {
        let elf = &binary.elf;
        let cfi::Table { mut functions, spans } = cfi::eh_frame(elf);
        let mut spans = tidy(spans);
        let fallback = cfi::debug_frame(elf);
        spans = overlay(spans, tidy(fallback.spans));
        functions.extend(fallback.functions);
        spans = overlay(spans, tidy(stubs::plt(binary)));
        let mut special = stubs::signal_trampolines(elf);
        if let Some(entry) = stubs::entry_point(binary) {
            functions.push(entry.clone());
            special.push(Span::new(entry, Rule::ROOT));
        }
        spans = overlay(tidy(special), spans);

        functions.sort_by_key(|function| function.start);
        functions.dedup_by_key(|function| function.start);
        functions.shrink_to_fit();
        Unwind { rows: rows(&spans), functions }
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

/// All of `top`, and of `bottom` what that leaves uncovered. Both must be tidy.
fn overlay(top: Vec<Span>, bottom: Vec<Span>) -> Vec<Span> {
    if bottom.is_empty() {
        return top;
    }
    let mut merged: Vec<Span> = Vec::with_capacity(top.len() + bottom.len());
    let mut top = top.into_iter().peekable();
    for span in bottom {
        loop {
            let start = span.start.max(merged.last().map_or(0, |last| last.end));
            let above = top.next_if(|above| above.start < span.end);
            let end = above.map_or(span.end, |above| above.start);
            if start < end {
                merged.push(Span::new(start..end, span.rule));
            }
            let Some(above) = above else { break };
            merged.push(above);
        }
    }
    merged.extend(top);
    merged
}

/// Rows hold 32-bit addresses, so code above 4 GiB has none.
fn rows(spans: &[Span]) -> Vec<Row> {
    let mut rows: Vec<Row> = Vec::with_capacity(spans.len());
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
