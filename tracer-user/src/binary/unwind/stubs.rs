//! Small pieces of code that linkers and assembly often leave without an unwind entry.

use super::derive::derive;
use super::{Span, Table, entry_rule};
use crate::binary::Binary;
use crate::binary::code::{Abi, Effect, Flow, Target, decode};
use crate::binary::elf::Elf;
use stalltrace_common::rule::{Rule, RuleKind};
use stalltrace_common::unwind::Arch;
use std::ops::Range;

const MAX_PLT_BYTES: u64 = 4 << 20;
const MAX_ENTRY_BYTES: u64 = 512;
const MAX_TRAMPOLINES: usize = 64;

/// Each stub starts with the caller's stack, may push a word or two, and jumps.
pub fn plt(binary: &Binary) -> Vec<Span> {
    let (arch, mut spans) = (binary.arch(), Vec::new());
    let (sp, at_entry) = (Abi::of(arch).sp, entry_rule(arch));
    for range in binary.plt_ranges() {
        let size_bytes = (range.end - range.start).min(MAX_PLT_BYTES);
        let bytes = binary.elf.read_at(range.start, size_bytes).unwrap_or_default();
        // The x86-64 stub that calls the loader is entered with one word pushed already.
        let mut pushed_bytes =
            if arch == Arch::X86_64 && bytes.starts_with(&[0xff, 0x35]) { 8 } else { 0 };
        for instruction in decode(arch, &bytes, range.start) {
            let cfa_offset = at_entry.cfa_offset() + pushed_bytes;
            let rule = Rule::new(RuleKind::Sp, cfa_offset, 0, at_entry.ra_offset());
            spans.push(Span::new(instruction.address..instruction.end(), rule));
            for effect in instruction.effects() {
                if let Effect::Set { to, from: Some(from), plus } = effect
                    && (to, from) == (sp, sp)
                {
                    pushed_bytes -= plus;
                }
            }
            if !instruction.falls_through() {
                pushed_bytes = 0;
            }
        }
    }
    spans
}

/// The code that calls `rt_sigreturn`. A handler returns to its first byte, and return
/// addresses are looked up one byte earlier.
pub fn signal_trampolines(elf: &Elf) -> Vec<Span> {
    let patterns: &[&[u8]] = match elf.arch {
        // mov $15, %rax or %eax; syscall
        Arch::X86_64 => &[b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"],
        // mov x8, #139; svc #0
        Arch::Arm64 => &[b"\x68\x11\x80\xd2\x01\0\0\xd4"],
    };
    // Only a C library, the vDSO or a runtime that does without them has one.
    if !elf.needs_nothing() && !elf.is_go() {
        return Vec::new();
    }
    let found = elf.find_all(&elf.code_ranges(), patterns, MAX_TRAMPOLINES);
    let span = |(pattern, start): (usize, u64)| {
        Span::new(start.saturating_sub(1)..start + patterns[pattern].len() as u64, Rule::SIGNAL)
    };
    found.into_iter().map(span).collect()
}

/// The code at which the kernel starts a program or its loader, which has no caller.
pub fn entry_point(binary: &Binary) -> Option<Table> {
    let code = entry_code(binary)?;
    Some(Table { functions: vec![code.clone()], spans: vec![Span::new(code, Rule::ROOT)] })
}

pub fn entry_code(binary: &Binary) -> Option<Range<u64>> {
    let (elf, start) = (&binary.elf, binary.elf.entry());
    // Some linkers give a library its first function as an entry point.
    let is_loader = |soname: String| soname.starts_with("ld") || soname.starts_with("libc.");
    let can_run = binary.interpreter().is_some()
        || (elf.needs_nothing() && elf.soname().is_none_or(is_loader));
    if !can_run || start == 0 || !elf.is_code(start) {
        return None;
    }
    let bytes = elf.read_at(start, MAX_ENTRY_BYTES)?;
    let (mut next_function, mut after_call) = (u64::MAX, None);
    for instruction in decode(elf.arch, &bytes, start) {
        let is_after_call = after_call == Some(instruction.address);
        match instruction.flow {
            _ if instruction.address >= next_function => return Some(start..instruction.address),
            // That is already in another function.
            Flow::Return | Flow::Invalid => break,
            Flow::Jump(_) | Flow::Stop => return Some(start..instruction.end()),
            // arm64 calls `abort` where x86-64 has a trap.
            Flow::Call(_) if is_after_call => return Some(start..instruction.end()),
            Flow::Call(target) => {
                after_call = Some(instruction.end());
                if let Target::Direct(callee) = target
                    && callee > start
                {
                    next_function = next_function.min(callee);
                }
            }
            _ => {}
        }
    }
    after_call.map(|end| start..end)
}

/// The tables that musl's debug builds generate for `__clone` take no notice of the new thread.
pub fn new_thread(binary: &Binary) -> Vec<Span> {
    let is_described = binary.elf.needs_nothing() && binary.elf.section(".debug_frame").is_some();
    let clone = is_described.then(|| binary.symbols().named("__clone")).flatten();
    let code = clone.map(|symbol| symbol.address..symbol.address + MAX_ENTRY_BYTES);
    let spans = derive(binary, code.as_slice(), Vec::new()).spans;
    spans.into_iter().filter(|span| span.rule == Rule::ROOT).take(1).collect()
}

/// V8 embeds code from its own compiler, which keeps frame pointers and follows no other
/// convention. Takes that code out of `gaps`.
pub fn v8_builtins(binary: &Binary, gaps: &mut Vec<Range<u64>>) -> Vec<Span> {
    const MIN_BYTES: u64 = 256 << 10;
    let has_v8 = || binary.symbols().named("_ZN2v87Isolate10GetCurrentEv").is_some();
    let builtins = gaps.extract_if(.., |gap| gap.end - gap.start >= MIN_BYTES && has_v8());
    builtins.map(|gap| Span::new(gap, Rule::FRAME_POINTER)).collect()
}
