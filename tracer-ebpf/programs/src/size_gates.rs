//! Counts large requests where small ones do not pass, while the entry points have only windows.
//!
//! No request is to count twice, and none is to be lost if it takes another way through the allocator.
//! So an entry point counts all that it sees, and a gate that meets the same request either leaves it
//! to a steady entry point, or takes it out of the window's sum.

use crate::allocator::IMPOSSIBLE_BYTES;
use crate::maps::opaque;
use crate::probe::{Hit, Taken, generation, on_entry};
use crate::task::{Task, kernel, user};
use crate::walk::mix;
use crate::{arch, output};
use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;
use stalltrace_common::control::Probe;
use stalltrace_common::records::{CountedCall, SizeGate, SumKey, WaitClass, log2_ceil, sum_kind};

#[uprobe]
fn enter_large_requests(context: ProbeContext) -> u32 {
    enter(&context, Probe::Large)
}

#[uprobe]
fn enter_huge_requests(context: ProbeContext) -> u32 {
    enter(&context, Probe::Huge)
}

#[inline(always)]
pub fn note_entry(hit: &mut Hit, &Taken { stack, frame, .. }: &Taken, size_bytes: u64) {
    let (request, window, cpu, probe) = (hit.request, hit.window, hit.cpu(), hit.probe as u16);
    hit.thread.counted_call = CountedCall { size_bytes, frame, stack, request, window, cpu, probe };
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
    // All that comes to the second gate has come to the first.
    let is_counted = hit.probe == Probe::Huge
        && gates[0].least_bytes != 0
        && generation(hit.control, Probe::Large) != 0;
    let [a, b, c, d] = gate.sites;
    let is_own = gate.least_bytes != 0 && (site == a || site == b || site == c || site == d);
    (is_own
        && !is_counted
        && size_bytes >= gate.least_bytes.into()
        && size_bytes < IMPOSSIBLE_BYTES)
        .then_some(size_bytes)
}

#[inline(always)]
fn pass(hit: &mut Hit) {
    // A gate is armed in windows only to learn what it would cost.
    let Some(size_bytes) = size_bytes(hit).filter(|_| hit.window == 0) else { return };
    let (sp, caller) = (hit.register(arch::SP), hit.thread.last_call.caller);
    let call = &mut hit.thread.counted_call;
    let asked_bytes = core::mem::take(&mut call.size_bytes);
    // The thread is still in that call if its return address is still in its place.
    let return_address = user::<u64>(call.frame.wrapping_sub(arch::RETURN_ADDRESS_BYTES));
    if asked_bytes != 0
        && sp < call.frame
        && return_address.is_some_and(|at| mix(call.frame, at) == caller)
    {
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
