//! Counts large requests where small ones do not pass, while the entry points have only windows.
//!
//! No request is to count twice, and none is to be lost if it takes another way through the allocator.
//! So an entry point counts all that it sees, and a gate that meets the same request either leaves it
//! to a steady entry point, or takes it out of the window's sum.

use crate::allocator::IMPOSSIBLE_BYTES;
use crate::maps::opaque;
use crate::probe::{Hit, generation, on_entry};
use crate::task::{Task, kernel};
use crate::{arch, output};
use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;
use stalltrace_common::control::Probe;
use stalltrace_common::records::{LargeCall, SizeGate, SumKey, WaitClass, log2_ceil, sum_kind};

/// An allocator rounds a size by less than this before it comes to a gate.
const ROUNDING_BYTES: u64 = 64;

#[uprobe]
fn enter_large_requests(context: ProbeContext) -> u32 {
    enter(&context, Probe::Large)
}

#[uprobe]
fn enter_huge_requests(context: ProbeContext) -> u32 {
    enter(&context, Probe::Huge)
}

#[inline(always)]
pub fn note_entry(hit: &mut Hit, stack: u64, size_bytes: u64) {
    let (request, window, cpu, probe) = (hit.request, hit.window, hit.cpu(), hit.probe as u16);
    hit.thread.large_call = LargeCall { size_bytes, stack, request, window, cpu, probe };
}

#[expect(clippy::redundant_closure, reason = "only a closure can be forced inline")]
#[inline(always)]
pub fn enter(context: &ProbeContext, probe: Probe) -> u32 {
    on_entry(
        context,
        probe,
        #[inline(always)]
        |hit| pass(hit),
    )
}

/// The size of the request, if it is this gate's to count.
#[inline(always)]
fn size_bytes(hit: &Hit) -> Option<u64> {
    let gates = &hit.process.size_gates;
    let gate = &gates[opaque((hit.probe == Probe::Huge).into()) as usize % 2];
    let site = (hit.register(arch::PC) & SizeGate::SITE_MASK) as u16;
    let at = Task::current().registers_at(hit.control) + 8 * u64::from(gate.register);
    let size_bytes = kernel::<u64>(at).wrapping_sub(gate.excess_bytes.into());
    let is_next = hit.probe == Probe::Large
        && gates[1].least_bytes != 0
        && size_bytes >= gates[1].least_bytes.into()
        && generation(hit.control, Probe::Huge) != 0;
    let [a, b, c, d] = gate.sites;
    let is_own = gate.least_bytes != 0 && (site == a || site == b || site == c || site == d);
    (is_own && !is_next && size_bytes >= gate.least_bytes.into() && size_bytes < IMPOSSIBLE_BYTES)
        .then_some(size_bytes)
}

#[inline(always)]
fn pass(hit: &mut Hit) {
    // A gate is armed in windows only to learn what it would cost.
    let Some(size_bytes) = size_bytes(hit).filter(|_| hit.window == 0) else { return };
    let call = &mut hit.thread.large_call;
    let asked_bytes = core::mem::take(&mut call.size_bytes);
    let is_aligned =
        call.probe == Probe::Aligned as u16 || call.probe == Probe::PosixMemalign as u16;
    // An aligned request grows by its alignment.
    let rounding_bytes = if is_aligned { asked_bytes } else { ROUNDING_BYTES };
    if asked_bytes.abs_diff(size_bytes) < rounding_bytes {
        if call.window == 0 {
            return;
        }
        let mut key = SumKey {
            who: hit.thread.who,
            stack: call.stack,
            request: call.request,
            class: WaitClass { object: 0, call: call.probe.into(), flags: 0 },
            window: call.window,
            cpu: call.cpu,
            kind: sum_kind::ALLOCATION,
            bucket: log2_ceil(asked_bytes),
        };
        if let Some(sum) = output::sum(hit.control, &mut key) {
            sum.count = sum.count.saturating_sub(1);
            sum.value = sum.value.saturating_sub(asked_bytes);
        }
    }
    let stack = hit.take_stack().stack;
    hit.add(sum_kind::ALLOCATION, log2_ceil(size_bytes), stack, size_bytes, false);
}
