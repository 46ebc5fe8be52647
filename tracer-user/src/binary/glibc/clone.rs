//! `clone` and `clone3`, at the root of every thread. Each has one unwind entry that ends before
//! its system call and another for the new thread, so no single entry gives its extent.

use crate::binary::Binary;
use crate::binary::code::{Flow, decode};
use stalltrace_common::rule::Rule;
use stalltrace_common::unwind::Arch;
use std::ops::Range;

const MAX_CALLS: usize = 16;
/// The test of the system call's result lies within this many bytes.
const MAX_TEST_BYTES: u64 = 32;

pub fn identify(binary: &Binary) -> Vec<(Range<u64>, &'static str)> {
    const NAMES: [&str; 2] = ["clone", "clone3"];
    let patterns: [&[u8]; 2] = match binary.arch() {
        // mov $NUMBER, %eax; syscall
        Arch::X86_64 => [b"\xb8\x38\0\0\0\x0f\x05", b"\xb8\xb3\x01\0\0\x0f\x05"],
        // mov x8, #NUMBER; svc #0
        Arch::Arm64 => [b"\x88\x1b\x80\xd2\x01\0\0\xd4", b"\x68\x36\x80\xd2\x01\0\0\xd4"],
    };
    let mut found = Vec::new();
    for (index, call) in binary.elf.find_all(&binary.elf.code_ranges(), &patterns, MAX_CALLS) {
        let (Some(parent), Some(child)) = (binary.extent_at(call), new_thread(binary, call)) else {
            continue;
        };
        match binary.arch() {
            Arch::X86_64 => found.push((parent.start..child.end, NAMES[index])),
            Arch::Arm64 => found.extend([(parent, NAMES[index]), (child, "thread_start")]),
        }
    }
    found.retain(|(range, _)| binary.symbols().function_around(range.start).is_none());
    found
}

/// `fork` makes the same system call, but does not branch to a root frame.
fn new_thread(binary: &Binary, call: u64) -> Option<Range<u64>> {
    let bytes = binary.elf.read_at(call, MAX_TEST_BYTES)?;
    let test = decode(binary.arch(), &bytes, call)
        .take_while(|instruction| instruction.flow != Flow::Return);
    let mut targets = test.filter_map(|instruction| instruction.jump_target());
    let child = targets.find(|target| *target > call && binary.rule_at(*target) == Rule::ROOT)?;
    binary.unwind().function_around(child)
}
