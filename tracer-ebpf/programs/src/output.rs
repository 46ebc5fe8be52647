//! The ways out: sums, events and cost counters.

use crate::maps::{self, COSTS, EVENTS, SPILL_0, SPILL_1, SUMS_0, SUMS_1, element, entry, load};
use aya_ebpf::bindings::{BPF_NOEXIST, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated;
use aya_ebpf::maps::HashMap;
use stalltrace_common::control::{Control, Cost, Work};
use stalltrace_common::records::{LOST_STACK, Sum, SumKey};
use stalltrace_common::requests::NO_REQUEST;

/// Userspace polls. It is woken only once this much waits for it.
const WAKE_BYTES: u64 = 1 << 19;
/// A program that seems to take longer was preempted.
const LONGEST_PROGRAM_NS: u64 = 200_000;

// SAFETY: the structure holds only integers.
static BLANK_SUM: Sum = unsafe { core::mem::zeroed() };

/// The sum for a key. If the map is full, the key loses its stack and keeps its weight.
#[inline(always)]
pub fn sum(control: &mut Control, key: &mut SumKey) -> Option<&'static mut Sum> {
    let first = load(&control.active_sums) == 0;
    let found = if first { entry_or_new(&SUMS_0, key) } else { entry_or_new(&SUMS_1, key) };
    if found.is_some() {
        return found;
    }
    control.spilled = 1;
    key.stack = LOST_STACK;
    (key.class.object, key.request) = (0, NO_REQUEST);
    if first { entry_or_new(&SPILL_0, key) } else { entry_or_new(&SPILL_1, key) }
}

#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would take up stack")]
#[inline(always)]
fn entry_or_new(map: &HashMap<SumKey, Sum>, key: &SumKey) -> Option<&'static mut Sum> {
    entry(map, key).or_else(|| {
        map.insert(key, &BLANK_SUM, BPF_NOEXIST.into()).ok()?;
        entry(map, key)
    })
}

#[inline(always)]
pub fn wake_flag() -> u64 {
    let full = EVENTS.query(BPF_RB_AVAIL_DATA.into()) >= WAKE_BYTES;
    (if full { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }).into()
}

/// Sends the first `bytes` of an event. False if there was no room.
#[inline(always)]
pub fn send_part<T>(event: &T, bytes: u64) -> bool {
    let (ring, data) = ((&raw const EVENTS).cast_mut().cast(), core::ptr::from_ref(event));
    // SAFETY: the verifier checks `bytes` against the event's memory.
    let sent = unsafe { generated::bpf_ringbuf_output(ring, data as _, bytes, wake_flag()) } == 0;
    if !sent && let Some(costs) = element(&COSTS, maps::cpu()) {
        costs.dropped_events += 1;
    }
    sent
}

#[inline(always)]
pub fn send<T>(event: &T) -> bool {
    send_part(event, size_of::<T>() as u64)
}

#[inline(always)]
pub fn add_cost(cost: &mut Cost, program_ns: u64) {
    cost.hits += 1;
    cost.program_ns += program_ns.min(LONGEST_PROGRAM_NS);
}

#[inline(always)]
pub fn charge(work: Work, program_ns: u64) {
    if let Some(costs) = element(&COSTS, maps::cpu()) {
        add_cost(&mut costs.work[work as usize], program_ns);
    }
}

#[inline(always)]
pub fn wake_reader() {
    let _ =
        EVENTS.output::<u64>(stalltrace_common::events::kind::ALARM, BPF_RB_FORCE_WAKEUP.into());
}
