//! Up to glibc 2.19, a function waits for a lock in a few instructions that lie apart from it, run
//! in its frame, and jump back. Their table entries compute where they jump to, which no rule can.

use super::{Span, Table, overlay};
use crate::binary::code::{Abi, Effect, Flow, Target, decode};
use crate::binary::elf::Elf;
use stalltrace_common::rule::{Rule, RuleKind};
use std::ops::Range;

const MAX_BYTES: u64 = 64;

/// Gives each such piece the rule of the place that it goes back to. Returns them with those places.
pub fn mend(elf: &Elf, table: &mut Table) -> Vec<(Range<u64>, u64)> {
    let (mut detours, mut spans) = (Vec::new(), Vec::new());
    let unsupported = table.spans.iter().filter(|span| span.rule == Rule::UNSUPPORTED);
    for span in unsupported.filter(|span| span.end - span.start <= MAX_BYTES) {
        if let Some((rejoin, own)) = read(elf, table, span.start..span.end) {
            detours.push((span.start..span.end, rejoin));
            spans.extend(own);
        }
    }
    if !spans.is_empty() {
        table.spans = overlay(spans, std::mem::take(&mut table.spans));
    }
    detours
}

fn read(elf: &Elf, table: &Table, piece: Range<u64>) -> Option<(u64, Vec<Span>)> {
    table.functions.binary_search_by_key(&piece.start, |function| function.start).ok()?;
    let bytes = elf.read_at(piece.start, piece.end - piece.start)?;
    let code: Vec<_> = decode(elf.arch, &bytes, piece.start).collect();
    let (last, rest) = code.split_last()?;
    let Flow::Jump(Target::Direct(rejoin)) = last.flow else { return None };
    rest.iter().all(|step| matches!(step.flow, Flow::Next | Flow::Call(_))).then_some(())?;
    let there = table.spans.get(table.spans.partition_point(|span| span.end <= rejoin))?;
    let rule = Some(there.rule).filter(|rule| there.start <= rejoin && rule.is_plain())?;

    let (sp, mut pushed_bytes, mut spans) = (Abi::of(elf.arch).sp, 0, Vec::new());
    for step in &code {
        let (cfa, fp, ra) = (rule.cfa_offset() + pushed_bytes, rule.fp_offset(), rule.ra_offset());
        let own = if rule.is(RuleKind::Sp) { Rule::new(RuleKind::Sp, cfa, fp, ra) } else { rule };
        spans.push(Span::new(step.address..step.end(), own));
        for effect in step.effects().filter(|_| step.flow == Flow::Next) {
            if let Effect::Set { to, from, plus } = effect
                && to == sp
            {
                pushed_bytes -= (from == Some(sp)).then_some(plus)?;
            }
        }
    }
    (pushed_bytes == 0 && last.end() == piece.end).then_some((rejoin, spans))
}
