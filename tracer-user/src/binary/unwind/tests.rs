use super::*;
use crate::binary::ElfAddress;
use crate::binary::code::{Flow, decode};
use crate::binary::tests::fixtures::{Debian, seeded};
use proptest::prelude::*;
use stalltrace_common::rule::rule_at;

/// Whether two rules lead to the same caller. One may use the frame pointer and the other not,
/// and a table may leave out that a register has been restored.
fn agree(derived: Rule, truth: Rule) -> bool {
    let same_base = derived.is(RuleKind::Sp) == truth.is(RuleKind::Sp);
    let same_place = |a: i64, b: i64| a == b || a == 0 || b == 0;
    (!same_base || derived.cfa_offset() == truth.cfa_offset())
        && same_place(derived.ra_offset(), truth.ra_offset())
        && (derived.fp_offset() == Rule::FP_LOST
            || same_place(derived.fp_offset(), truth.fp_offset()))
}

/// glibc with its tables hidden is a large body of code whose true rules are known.
#[test]
fn derived_rules_agree_with_the_compilers_at_calls() {
    for debian in Debian::all() {
        let libc = debian.glibc();
        let text = libc.elf.section(".text").unwrap();
        let derived = rows(&tidy(derive::derive(&libc, &[text.addresses()], Vec::new()).spans));
        let bytes = libc.elf.section_bytes(text);
        let (mut calls, mut covered, mut wrong) = (0, 0, Vec::new());
        for call in
            decode(libc.arch(), &bytes, text.address).filter(|i| matches!(i.flow, Flow::Call(_)))
        {
            let [derived, truth] =
                [&derived, libc.unwind_rows()].map(|rows| rule_at(rows, call.end() - 1));
            if truth.is(RuleKind::Sp) || truth.is(RuleKind::Fp) {
                calls += 1;
                covered += usize::from(derived != Rule::GAP);
                wrong.extend((derived != Rule::GAP && !agree(derived, truth)).then_some((
                    ElfAddress(call.address),
                    derived,
                    truth,
                )));
            }
        }

        assert_eq!(wrong, [], "{}", libc.path());
        assert!(covered * 100 > calls * 97, "{covered} of {calls} in {}", libc.path());
    }
}

fn any_spans() -> impl Strategy<Value = Vec<Span>> {
    let span = (0..60u64, 0..12u64, 1..4i64).prop_map(|(start, size_bytes, words)| {
        Span::new(start..start + size_bytes, Rule::new(RuleKind::Sp, 8 * words, 0, -8))
    });
    prop::collection::vec(span, 0..8).prop_map(tidy)
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn rows_hold_the_upper_rule_wherever_there_is_one(top in any_spans(), bottom in any_spans()) {
        let rows = rows(&overlay(top.clone(), bottom.clone()));
        prop_assert!(rows.windows(2).all(|pair| pair[0].address < pair[1].address && pair[0].rule() != pair[1].rule()));
        for address in 0..80 {
            let span = top.iter().chain(&bottom).find(|span| (span.start..span.end).contains(&address));
            prop_assert_eq!(rule_at(&rows, address), span.map_or(Rule::GAP, |span| span.rule));
        }
    }
}
