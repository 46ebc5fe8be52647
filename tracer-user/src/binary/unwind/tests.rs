use super::*;
use crate::binary::ElfAddress;
use crate::binary::code::{Flow, decode};
use crate::binary::tests::fixtures::{Debian, LIB, open, run, seeded};
use proptest::prelude::*;
use stalltrace_common::rule::rule_at;
use std::process::Command;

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

/// The rule of one row of `readelf --debug-dump=frames-interp`, if it has one of the common shapes.
fn readelfs_rule(columns: &[&str], cells: &[&str]) -> Option<Rule> {
    let (base, cfa_offset) = cells[1].split_once('+')?;
    let kind = match base {
        "rsp" | "sp" => RuleKind::Sp,
        "rbp" | "x29" => RuleKind::Fp,
        _ => return None,
    };
    let cell = |names: &[&str]| Some(cells[columns.iter().position(|name| names.contains(name))?]);
    let offset = |cell: &str| cell.strip_prefix('c')?.parse::<i64>().ok().filter(|at| *at != 0);
    // readelf prints `u` for a register that has not been saved.
    let fp_offset = cell(&["rbp", "x29"]).filter(|cell| *cell != "u").map_or(Some(0), offset)?;
    Some(Rule::new(kind, cfa_offset.parse().ok()?, fp_offset, offset(cell(&["ra"])?)?))
}

#[track_caller]
fn assert_has_readelfs_rows(binary: &Binary) {
    let ours = rows(&tidy(cfi::eh_frame(&binary.elf).spans));
    let flags = ["--debug-dump=frames-interp", "--debug-dump=no-follow-links"];
    let text = run(Command::new("readelf").args(flags).arg(binary.path()));
    let mut compared = 0;
    for entry in text.split("\n\n").filter(|entry| entry.contains(" FDE ")) {
        let lines: Vec<Vec<_>> =
            entry.lines().map(|line| line.split_whitespace().collect()).collect();
        let [header, columns, theirs @ ..] = &lines[..] else { continue };
        let address = |text| u64::from_str_radix(text, 16).unwrap();
        let end = address(header.last().unwrap().rsplit('.').next().unwrap());
        for (index, cells) in
            theirs.iter().enumerate().filter(|(_, row)| row.len() == columns.len())
        {
            let span = address(cells[0])
                ..theirs.get(index + 1).map_or(end, |next| address(next[0]).min(end));
            let Some(expected) = readelfs_rule(columns, cells).filter(|_| !span.is_empty()) else {
                continue;
            };
            for at in [span.start, span.end - 1] {
                let rule = rule_at(&ours, at);
                let expected = rule.bx_offset().map_or(expected, |bx| expected.with_bx(bx));
                assert!(
                    rule == expected || rule == Rule::SIGNAL,
                    "{} at {at:x}: {rule:?}",
                    binary.path()
                );
            }
            compared += 1;
        }
    }
    assert!(compared > ours.len() / 3, "{compared} of {} in {}", ours.len(), binary.path());
}

#[test]
fn each_glibc_and_its_loader_get_the_rows_that_readelf_shows() {
    for file in Debian::all().iter().flat_map(|debian| [debian.glibc(), debian.loader()]) {
        assert_has_readelfs_rows(&file);
    }
}

#[test]
fn mariadb_and_its_libraries_get_the_rows_that_readelf_shows() {
    let libraries = ["libc.so.6", "libstdc++.so.6"].map(|name| format!("{LIB}/{name}"));
    for path in libraries.iter().map(String::as_str).chain(["/usr/sbin/mariadbd"]) {
        assert_has_readelfs_rows(&open(path));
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
