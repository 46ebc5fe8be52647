//! Probes on the allocator's entry points, one program for each way of passing the size. Links
//! can tell a program which probe was hit, so under them one serves all, and is verified only once.

use crate::arch;
use crate::fastbins;
use crate::probe::{self, Hit, Taken, on_entry, on_exit, run};
use crate::{size_gates, slow_paths};
use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;
use stalltrace_common::control::Probe;
use stalltrace_common::records::{log2_ceil, sum_kind};

/// No address space has room for a request of this size, so its bytes are not summed.
pub const IMPOSSIBLE_BYTES: u64 = 1 << 47;

macro_rules! entries {
    ($($name:ident: $probe:ident,)*) => {$(
        #[uprobe]
        fn $name(context: ProbeContext) -> u32 {
            enter(&context, Probe::$probe, Asked::of(&context, Probe::$probe))
        }
    )*};
}

entries! {
    enter_malloc: Malloc,
    enter_new: New,
    enter_calloc: Calloc,
    enter_realloc: Realloc,
    enter_reallocarray: ReallocArray,
    enter_aligned_alloc: Aligned,
    enter_posix_memalign: PosixMemalign,
    enter_free: Free,
    enter_delete: Delete,
}

/// The cookie is read twice, so that the verifier need not follow the rest once for each probe.
#[uprobe]
fn enter_allocator(context: ProbeContext) -> u32 {
    let Some(asked) = probe::by_cookie(&context).map(|probe| Asked::of(&context, probe)) else {
        return 0;
    };
    probe::by_cookie(&context).map_or(
        0,
        #[inline(always)]
        |probe| match probe {
            _ if probe.is_size_gate() => size_gates::enter(&context, probe),
            _ if probe.is_slow_path() => slow_paths::enter(&context, probe),
            _ => enter(&context, probe, asked),
        },
    )
}

/// What a call asks for, however its function takes that.
#[derive(Clone, Copy)]
struct Asked {
    /// `None` for a release.
    size_bytes: Option<u64>,
    pointer: u64,
    may_forward: bool,
}

impl Asked {
    #[inline(always)]
    fn of(context: &ProbeContext, probe: Probe) -> Asked {
        let [first, second, third] = probe::arguments(context);
        let block =
            |size, pointer, may_forward| Asked { size_bytes: Some(size), pointer, may_forward };
        let release = |may_forward| Asked { size_bytes: None, pointer: first, may_forward };
        let resized = |size| {
            if first != 0 && size == 0 { release(true) } else { block(size, first, first == 0) }
        };
        match probe {
            Probe::Malloc => block(first, 0, false),
            Probe::New => block(first, 0, true),
            Probe::Calloc => block(product(first, second), 0, false),
            Probe::Realloc => resized(second),
            Probe::ReallocArray => resized(product(second, third)),
            Probe::Aligned => block(second, 0, true),
            Probe::PosixMemalign => block(third, first, false),
            _ => release(probe == Probe::Delete),
        }
    }
}

#[inline(always)]
fn enter(context: &ProbeContext, probe: Probe, asked: Asked) -> u32 {
    on_entry(
        context,
        probe,
        #[inline(always)]
        |hit| match asked.size_bytes {
            Some(size_bytes) => allocate(hit, size_bytes, asked.pointer, asked.may_forward),
            None => release(hit, asked.may_forward),
        },
    )
}

#[uprobe]
fn exit_returns(context: ProbeContext) -> u32 {
    on_exit(&context, Probe::Returns)
}

/// An exit by a jump to a function that returns its first argument, as `memset` does.
#[uprobe]
fn enter_returns(context: ProbeContext) -> u32 {
    run(&context, Probe::Returns, false, |hit, at_ns| hit.report_exit(at_ns, hit.argument(0)))
}

/// Saturates well before 64 bits; BPF has no wide multiplication to check with.
#[inline(always)]
fn product(count: u64, size: u64) -> u64 {
    if log2_ceil(count) + log2_ceil(size) > 62 && count != 0 && size != 0 {
        IMPOSSIBLE_BYTES
    } else {
        count.wrapping_mul(size)
    }
}

#[inline(always)]
fn allocate(hit: &mut Hit, size_bytes: u64, pointer: u64, may_forward: bool) {
    let taken = hit.take_stack();
    if is_forwarded(hit, &taken, size_bytes, may_forward) {
        return;
    }
    let counted = if size_bytes < IMPOSSIBLE_BYTES { size_bytes } else { 0 };
    let is_tight = hit.is_in_tight_loop();
    hit.add(sum_kind::ALLOCATION, log2_ceil(size_bytes), taken.stack, counted, is_tight);
    size_gates::note_entry(hit, &taken, counted);
    if let Some(filler) = fastbins::take(hit, size_bytes) {
        hit.add(sum_kind::REUSE, 0, filler, 0, false);
    }
    if hit.control.report_calls != 0 {
        let last = &mut hit.thread.last_call;
        if hit.probe == Probe::PosixMemalign {
            (last.result_at, last.result_frame) = (pointer, taken.frame);
        } else if last.result_frame == taken.frame {
            last.result_at = 0;
        }
        hit.report_entry(&taken, size_bytes, pointer);
    }
}

#[inline(always)]
fn release(hit: &mut Hit, may_forward: bool) {
    let pointer = hit.argument(0);
    if pointer == 0 {
        return;
    }
    let taken = hit.take_stack();
    if is_forwarded(hit, &taken, pointer, may_forward) {
        return;
    }
    let into_fastbin = fastbins::put(hit, pointer, taken.stack);
    let is_tight = hit.is_in_tight_loop();
    hit.add(sum_kind::FREE, 0, taken.stack, into_fastbin.into(), is_tight);
    if hit.control.report_calls != 0 {
        hit.report_entry(&taken, 0, pointer);
    }
}

/// Whether another entry point jumped here, as `realloc(NULL, n)` does to `malloc`: the same
/// call, with the same argument, has just passed another probe. An entry point that *calls*
/// another shows in the stack, and userspace leaves those out.
#[inline(always)]
fn is_forwarded(hit: &mut Hit, taken: &Taken, argument: u64, may_forward: bool) -> bool {
    let probe = hit.register(arch::PC);
    // Until a new library's table is loaded the caller is unknown. Only `realloc` is then
    // taken to forward, as it does in every allocator.
    let may_forward = may_forward && (taken.frame != 0 || hit.probe == Probe::Realloc);
    let last = &mut hit.thread.last_call;
    let same_caller = last.caller == taken.caller || last.caller == 0;
    let forwarded =
        last.may_forward != 0 && last.argument == argument && same_caller && last.probe != probe;
    if !forwarded {
        (last.probe, last.caller, last.argument) = (probe, taken.caller, argument);
    }
    last.may_forward = may_forward.into();
    forwarded
}
