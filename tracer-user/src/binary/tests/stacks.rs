//! Unwinding real processes with our rows.

use super::fixtures::{ARM64_GCC, Debian, Workshop, open, start_of};
use super::tracee::{Tracee, registers};
use crate::binary::code::{Flow, Target, decode};
use crate::binary::unwind::entry_rule;
use stalltrace_common::rule::{Rule, rule_at};
use stalltrace_common::unwind::{Arch, End, Memory};
use std::collections::BTreeMap;
use std::path::Path;

/// Steps through a program, and compares each walk with the calls that were seen to be open.
/// Returns the functions in which a walk gave up, with how often, and the number of steps.
fn step_through(program: &Path, skip_loader: bool) -> (BTreeMap<String, usize>, usize) {
    let mut tracee = Tracee::stopped(program);
    let (mut gave_up, mut steps) = (BTreeMap::new(), 0);
    // For each open call, where its return address is and what it is.
    let mut open_calls: Vec<(u64, u64)> = Vec::new();
    if skip_loader {
        tracee.run_to_entry();
    }
    loop {
        let frame = registers(tracee.pid());
        open_calls.retain(|(place, _)| *place >= frame.sp);
        let (found, end) = tracee.walk(frame);
        let truth: Vec<u64> =
            [frame.pc].into_iter().chain(open_calls.iter().rev().map(|(_, to)| to - 1)).collect();
        let names = |tracee: &mut Tracee, all: &[u64]| {
            all.iter().map(|a| tracee.name_at(*a)).collect::<Vec<_>>()
        };
        if end == End::Root {
            assert!(
                found == truth,
                "{found:x?} {:?} for {:?}",
                names(&mut tracee, &found),
                names(&mut tracee, &truth)
            );
        } else {
            let (binary, address) = tracee
                .locate(*found.last().unwrap())
                .map_or((String::new(), 0), |(b, a)| (b.name().to_owned(), a.0));
            assert!(
                truth.starts_with(&found),
                "{end:?} {found:x?} {:?} for {truth:x?} {:?}",
                names(&mut tracee, &found),
                names(&mut tracee, &truth)
            );
            *gave_up.entry(format!("{binary}+{address:#x} {end:?}")).or_default() += 1;
        }
        let code = [0, 8].map(|at| (&tracee).word(frame.pc + at).unwrap_or(0).to_le_bytes());
        let instruction = decode(Arch::X86_64, code.as_flattened(), frame.pc).next().unwrap();
        if matches!(instruction.flow, Flow::Call(_)) {
            open_calls.push((frame.sp - 8, instruction.end()));
        }
        steps += 1;
        if !tracee.step() {
            return (gave_up, steps);
        }
    }
}

fn assert_whole_at_every_instruction(compiler: &str, skip_loader: bool) {
    let workshop = Workshop::new();
    let program = workshop.build(&format!("{compiler} -O2 -fomit-frame-pointer"), "frames.c");
    let keep = if compiler.contains(" -g") { "--keep-section=.debug_frame" } else { "" };
    let stripped = workshop.copy(&program, &format!("--strip-all {keep}"), "stripped");
    let (gave_up, steps) = step_through(&stripped, skip_loader);
    let failures: usize = gave_up.values().sum();

    assert!(steps > 5000 && failures * 1000 < steps, "{failures} of {steps}: {gave_up:?}");
}

#[test]
fn glibc_stacks_are_right_at_every_instruction() {
    assert_whole_at_every_instruction("gcc -fuse-ld=lld ", true);
}

#[test]
fn static_stacks_are_right_from_debug_frame() {
    assert_whole_at_every_instruction("gcc -static -g -fno-asynchronous-unwind-tables", false);
}

#[test]
fn shared_musl_stacks_are_right_at_every_instruction() {
    assert_whole_at_every_instruction("musl-gcc", true);
}

#[test]
fn static_musl_stacks_are_right_without_any_table() {
    assert_whole_at_every_instruction("musl-gcc -static -fno-asynchronous-unwind-tables", false);
}

/// The stack is whole, and has these functions in this order.
fn assert_passes((names, end): &(Vec<String>, End), expected: &[&str]) {
    let found: Vec<_> = names.iter().filter(|name| expected.contains(&name.as_str())).collect();
    assert!(*end == End::Root && found == expected, "{end:?} {names:?}");
}

#[test]
fn stacks_pass_signal_handlers_and_realigned_frames_and_end_in_clone() {
    for compiler in ["gcc", "gcc -static", "musl-gcc", "musl-gcc -static"] {
        let workshop = Workshop::new();
        let stacks =
            Tracee::sleeping_stacks(&workshop.build(&format!("{compiler} -O2"), "frames.c"));
        assert_passes(&stacks[0], &["_start", "main", "realigned", "handler", "sleeper", "pause"]);
        assert_passes(&stacks[1], &["worker", "sleeper", "pause"]);
    }
}

#[test]
fn stripped_go_stacks_are_whole_and_named() {
    for flags in [&["-ldflags=-s -w"][..], &["-buildmode=pie", "-ldflags=-s -w -linkmode=external"]]
    {
        let workshop = Workshop::new();
        let stacks = Tracee::sleeping_stacks(&workshop.build_go("amd64", flags));
        let main = stacks.iter().find(|(names, _)| names.iter().any(|name| name == "main.sleep"));
        assert_passes(
            main.unwrap(),
            &["runtime.goexit", "runtime.main", "main.main", "main.outer", "main.sleep"],
        );
        stacks.iter().for_each(|stack| assert_passes(stack, &[]));
    }
}

#[test]
fn signing_the_return_address_keeps_the_arm64_rules() {
    let workshop = Workshop::new();
    let binary =
        open(workshop.build(&format!("{ARM64_GCC} -O2 -mbranch-protection=standard"), "frames.c"));
    let rule = |address| rule_at(binary.unwind_rows(), address);
    let body = binary.body(start_of(&binary, "with_library").0).unwrap();
    assert_eq!(
        binary.elf.read_at(body.start, 4).unwrap(),
        0xd503_233f_u32.to_le_bytes(),
        "paciasp"
    );
    for instruction in &body.instructions {
        match instruction.flow {
            Flow::Call(_) => assert!(rule(instruction.address).ra_offset() < 0),
            Flow::Jump(_) | Flow::Return => {
                assert_eq!(rule(instruction.address), entry_rule(Arch::Arm64))
            }
            _ => {}
        }
    }
    assert_eq!(rule(start_of(&binary, "_start").0), Rule::ROOT);
    assert_eq!(rule(binary.plt_ranges()[0].end - 4), entry_rule(Arch::Arm64));
}

#[test]
fn each_musl_has_rules_at_nearly_all_calls_and_for_threads_and_signals() {
    for debian in Debian::all() {
        let musl = debian.musl();
        let text = musl.elf.section(".text").unwrap();
        let bytes = musl.elf.section_bytes(text);
        let calls =
            decode(musl.arch(), &bytes, text.address).filter(|i| matches!(i.flow, Flow::Call(_)));
        let calls = calls.filter(|call| call.address.wrapping_sub(musl.elf.entry()) > 32);
        let rules: Vec<_> = calls.map(|call| rule_at(musl.unwind_rows(), call.end() - 1)).collect();
        let count = |wanted| rules.iter().filter(|rule| **rule == wanted).count();

        assert!(count(Rule::GAP) * 500 < rules.len(), "{}", musl.path());
        assert!(musl.unwind_rows().iter().any(|row| row.rule() == Rule::SIGNAL));
        assert_eq!(count(Rule::ROOT), 1, "only `__clone` has a root besides the entry point");
    }
}

#[test]
fn each_loaders_entry_is_a_root_while_it_runs_constructors() {
    for debian in Debian::all() {
        let loader = debian.loader();
        let init = debian.debug_file(&loader).symbol_address("_dl_init").unwrap();
        let bytes = loader.elf.read_at(loader.elf.entry(), 512).unwrap();
        let mut code = decode(loader.arch(), &bytes, loader.elf.entry());
        let call = code.find(|i| i.flow == Flow::Call(Target::Direct(init.0))).unwrap();
        assert_eq!(rule_at(loader.unwind_rows(), call.end() - 1), Rule::ROOT, "{}", loader.path());
    }
}
