//! What a wait is, by its registers, and whether it gets a stack.

use crate::arch;
use crate::maps::load;
use crate::walk::{self, mix};
use aya_ebpf::helpers::generated;
use stalltrace_common::control::Control;
use stalltrace_common::records::{Thread, WaitClass};

const TASK_UNINTERRUPTIBLE: u32 = 2;
const FUTEX_PRIVATE_FLAG: u64 = 128;
const NOVELTY_GAP_NS: u64 = 2_000_000;

#[inline(always)]
pub fn classify(saved: &[u64; arch::WORDS], state: u32) -> WaitClass {
    let [object, operation, expected] = arch::CALL_ARGUMENTS;
    let mut class = WaitClass { object: 0, call: saved[arch::CALL] as u32, flags: 0 };
    if state & TASK_UNINTERRUPTIBLE != 0 {
        class.flags = WaitClass::UNINTERRUPTIBLE;
    } else if class.call == arch::FUTEX {
        class.object = saved[object];
        class.flags = WaitClass::FUTEX;
        if saved[operation] & FUTEX_PRIVATE_FLAG == 0 {
            class.flags |= WaitClass::SHARED;
        }
        let value = saved[expected] as u32;
        if value == 2 || (value >> 30 != 0 && (1..1 << 16).contains(&(value << 2 >> 2))) {
            class.flags |= WaitClass::LOCKED_VALUE;
        }
        if value < 4 {
            class.flags |= WaitClass::SMALL_VALUE;
        }
    } else if class.call == arch::FLOCK || class.call == arch::FCNTL {
        class.object = saved[object];
    }
    class
}

/// Whether to take this wait's stack. The odds follow the thread's recent rate of switches, so
/// a quiet thread has all its stacks taken however busy the others are.
#[inline(always)]
pub fn choose_for_stack(control: &Control, thread: &mut Thread, now_ns: u64) -> bool {
    let wanted_ns = load(&control.stack_gap_ns);
    let longest_ns = wanted_ns * if thread.last_switch_ns == 0 { 1 } else { 16 };
    let gap_ns = (now_ns - thread.last_switch_ns).min(longest_ns);
    thread.last_switch_ns = now_ns;
    thread.mean_switch_gap_ns = (7 * thread.mean_switch_gap_ns + gap_ns) / 8;
    thread.odds = wanted_ns / (thread.mean_switch_gap_ns | 1) + 1;
    // SAFETY: the helper takes no arguments.
    let random = u64::from(unsafe { generated::bpf_get_prandom_u32() });
    if (random * thread.odds) >> 32 == 0 {
        return true;
    }
    // Waits without a stack borrow from the like waits that have one, so each class needs one.
    let class = thread.class;
    let [blocked, preempted] = &thread.unsummed;
    if class == blocked.class
        || class == preempted.class
        || now_ns - thread.last_novelty_ns < NOVELTY_GAP_NS
    {
        return false;
    }
    let id = mix(u64::from(thread.who.tid) << 32 | u64::from(class.call), class.object);
    let id = mix(id, class.flags.into());
    let Some(seen) = walk::seen(id).filter(|seen| **seen != id) else { return false };
    (*seen, thread.last_novelty_ns, thread.odds) = (id, now_ns, 1);
    true
}
