//! The C library's wrappers of the system calls through which allocators get and release memory.

use crate::binary::code::{Abi, Body, Flow};
use crate::binary::{Binary, TimedFunction};
use stalltrace_common::unwind::Arch;

struct Wrapper {
    name: &'static str,
    /// What a static program may keep in place of the plain name.
    alias: &'static str,
    x86_64: u64,
    arm64: u64,
}

const WRAPPERS: [Wrapper; 4] = [
    Wrapper { name: "brk", alias: "__brk", x86_64: 12, arm64: 214 },
    Wrapper { name: "mmap", alias: "__mmap", x86_64: 9, arm64: 222 },
    Wrapper { name: "munmap", alias: "__munmap", x86_64: 11, arm64: 215 },
    Wrapper { name: "madvise", alias: "__madvise", x86_64: 28, arm64: 233 },
];

const MAX_WRAPPER_BYTES: u64 = 160;

pub fn find_system_calls(binary: &Binary) -> Vec<TimedFunction> {
    let timed = |wrapper: &Wrapper| {
        // An allocator may define the plain name to watch the calls, and then call this one.
        let starts = [wrapper.alias, wrapper.name].map(|name| binary.start_of(name));
        let calls_the_kernel =
            |body: Body| body.instructions.iter().any(|i| i.flow == Flow::SystemCall);
        let start = starts
            .into_iter()
            .flatten()
            .find(|start| binary.body(*start).is_some_and(calls_the_kernel))?;
        binary.timed(wrapper.name, start)
    };
    WRAPPERS.iter().filter_map(timed).collect()
}

/// Without symbols: for each system call, the only short function that makes it and no other.
pub fn wrappers_by_number(binary: &Binary) -> Vec<(&'static str, u64)> {
    let register = Abi::of(binary.arch()).system_call_number;
    let only_call = |body: &Body| {
        let calls = binary.values(body).filter(|(i, _)| i.flow == Flow::SystemCall);
        match calls.map(|(_, before)| before.constant(register)).collect::<Vec<_>>()[..] {
            [Some(number)] => Some((number, body.start)),
            _ => None,
        }
    };
    let bodies = binary.may_call_the_kernel();
    let short = bodies.iter().filter(|body| body.size_bytes() <= MAX_WRAPPER_BYTES);
    let is_leaf = |body: &&Body| !body.instructions.iter().any(|i| matches!(i.flow, Flow::Call(_)));
    let calls: Vec<_> = short.filter(is_leaf).filter_map(only_call).collect();
    let find = |wrapper: &Wrapper| {
        let wanted = if binary.arch() == Arch::X86_64 { wrapper.x86_64 } else { wrapper.arm64 };
        let mut starts = calls.iter().filter(|(number, _)| *number == wanted);
        starts.next().filter(|_| starts.next().is_none()).map(|(_, start)| (wrapper.name, *start))
    };
    WRAPPERS.iter().filter_map(find).collect()
}
