//! Our interpreter beside gimli's: the same rules, and the time that each takes.

use super::*;
use crate::binary::elf::Elf;
use crate::binary::tests::fixtures::{Debian, LIB, open};
use crate::binary::unwind::{cfi, rows, tidy};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, RegisterRule, UnwindContext, UnwindOffset, UnwindTableRow,
};
use rustc_hash::FxHashMap;
use std::hint::black_box;

impl<'b, S: UnwindSection<Bytes<'b>>> Program<'_, S> {
    fn rule_of(&mut self, row: &UnwindTableRow<usize>) -> Rule {
        let (cfa, cfa_offset) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => (Cfa::Register(register), offset),
            CfaRule::Expression(code) => (self.cfa_expression(code).unwrap_or_default(), 0),
        };
        let saved = |register, unmentioned| match row.register(register) {
            None => unmentioned,
            Some(RegisterRule::SameValue) => Saved::Unchanged,
            Some(RegisterRule::Register(other)) if other == register => Saved::Unchanged,
            Some(RegisterRule::Undefined) => Saved::Undefined,
            Some(RegisterRule::Offset(offset)) => Saved::At(offset),
            Some(RegisterRule::Expression(code)) if self.bytes(code) == Some(&[RBP_PLUS, 0]) => {
                Saved::AtFramePointer
            }
            Some(_) => Saved::Elsewhere,
        };
        let has_other_link = self.arch == Arch::Arm64 && self.ra != gimli::AArch64::X30;
        self.state = State {
            cfa,
            cfa_offset,
            fp: saved(self.fp, Saved::Unchanged),
            ra: saved(self.ra, if has_other_link { Saved::Elsewhere } else { Saved::Unchanged }),
            bx: if self.follows_bx { saved(RBX, Saved::Unchanged) } else { Saved::Unchanged },
        };
        self.rule()
    }
}

/// What `cfi::eh_frame` would be on gimli's rows. So that the times compare, it too parses each
/// common entry once and joins equal neighbours, and it keeps one context for the whole file.
fn gimlis_spans(elf: &Elf) -> Vec<Span> {
    let (address, bytes) = cfi::find_eh_frame(elf).unwrap();
    let mut section = gimli::EhFrame::new(&bytes, gimli::LittleEndian);
    section.set_address_size(8);
    section.set_vendor(cfi::vendor(elf.arch));
    let (bases, dialect) = (BaseAddresses::default().set_eh_frame(address), cfi::dialect(elf));
    let (mut context, mut common) = (UnwindContext::new(), FxHashMap::default());
    let mut spans: Vec<Span> = Vec::new();
    let mut entries = section.entries(&bases);
    while let Some(entry) = entries.next().unwrap() {
        let partial = match entry {
            CieOrFde::Fde(partial) => partial,
            CieOrFde::Cie(cie) => {
                common.insert(cie.offset(), cie);
                continue;
            }
        };
        let cie = &common[&UnwindOffset::into(partial.cie_offset())];
        let fde = partial.parse(|_, _, _| Ok(cie.clone())).unwrap();
        if cie.is_signal_trampoline() {
            spans.push(Span::new(fde.initial_address()..fde.end_address(), Rule::SIGNAL));
            continue;
        }
        let mut program = Program::new(dialect, &section, cie, State::default());
        let (mut table, first) = (fde.rows(&section, &bases, &mut context).unwrap(), spans.len());
        while let Some(row) = table.next_row().unwrap() {
            let (rule, end) = (program.rule_of(row), row.end_address().min(fde.end_address()));
            match spans[first..].last_mut() {
                Some(last) if last.rule == rule => last.end = end,
                _ => spans.push(Span::new(row.start_address()..end, rule)),
            }
        }
    }
    spans
}

#[track_caller]
fn assert_same_rows(path: &str, ours: Vec<Span>, gimlis: Vec<Span>) {
    let [ours, gimlis] = [ours, gimlis].map(|spans| rows(&tidy(spans)));
    assert!(!ours.is_empty(), "{path}");
    for (our, gimli) in ours.iter().zip(&gimlis) {
        assert_eq!((our.address, our.rule()), (gimli.address, gimli.rule()), "{path}");
    }
    assert_eq!(ours.len(), gimlis.len(), "{path}");
}

#[test]
fn each_glibc_and_its_loader_get_gimlis_rows() {
    for file in Debian::all().iter().flat_map(|debian| [debian.glibc(), debian.loader()]) {
        assert_same_rows(file.path(), cfi::eh_frame(&file.elf).spans, gimlis_spans(&file.elf));
    }
}

/// In an optimized build, what this prints is the benchmark of `docs/unwinding.md`.
#[test]
fn mariadb_and_its_libraries_get_gimlis_rows() {
    const ROUNDS: usize = if cfg!(debug_assertions) { 1 } else { 101 };
    let libraries = ["libc.so.6", "libstdc++.so.6"].map(|name| format!("{LIB}/{name}"));
    for path in libraries.iter().map(String::as_str).chain(["/usr/sbin/mariadbd"]) {
        let elf = &open(path).elf;
        let readers: [fn(&Elf) -> Vec<Span>; 2] = [|elf| cfi::eh_frame(elf).spans, gimlis_spans];
        assert_same_rows(path, readers[0](elf), readers[1](elf));

        let mut times_ns = [Vec::new(), Vec::new()];
        // They take turns at going first, so that neither always finds the caches warm.
        for reader in (0..ROUNDS).flat_map(|round| [round % 2, 1 - round % 2]) {
            let start_ns = crate::sys::thread_cpu_ns();
            black_box(readers[reader](elf));
            times_ns[reader].push(crate::sys::thread_cpu_ns() - start_ns);
        }
        let [ours_ms, gimlis_ms] =
            times_ns.map(|mut times_ns| *times_ns.select_nth_unstable(ROUNDS / 2).1 as f64 / 1e6);
        println!("{path}: ours {ours_ms:.2} ms, gimli's {gimlis_ms:.2} ms");
    }
}
