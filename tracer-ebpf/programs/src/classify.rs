//! What a wait is, by its registers, and whether it gets a stack.

use crate::arch;
use crate::maps::{load, opaque};
use crate::saved::Saved;
use crate::walk::{self, mix};
use stalltrace_common::control::Control;
use stalltrace_common::records::{NO_CALL, Thread, WaitClass};

const TASK_UNINTERRUPTIBLE: u32 = 2;
const TASK_STOPPED: u32 = 4;
const TASK_TRACED: u32 = 8;
const FUTEX_PRIVATE_FLAG: u64 = 128;
const PREEMPTED: usize = WaitClass::PREEMPTED as usize;
const NOVELTY_GAP_US: u32 = 2_000;
const SHARING_GAP_NS: u64 = 1_000_000_000;
/// A thread is young until it has spent this long off the CPU.
const YOUNG_NS: u64 = 200_000_000;

/// Gives the system call's first argument.
#[inline(always)]
pub fn note_registers(thread: &mut Thread, saved: &impl Saved, state: u32) -> u64 {
    thread.registers = saved.registers();
    thread.class = match state {
        0 => WaitClass { object: 0, call: NO_CALL, flags: WaitClass::PREEMPTED },
        // The registers still show the call that the stop interrupted.
        _ if state & (TASK_STOPPED | TASK_TRACED) != 0 => {
            WaitClass { object: 0, call: NO_CALL, flags: WaitClass::STOPPED }
        }
        _ => classify(saved, state),
    };
    saved.word(arch::CALL_ARGUMENTS[0])
}

#[inline(always)]
pub fn note_patching(control: &Control, class: &mut WaitClass) {
    if class.has(WaitClass::UNINTERRUPTIBLE) {
        class.flags |= control.patching as u32 * WaitClass::WHILE_PATCHING;
    }
}

#[inline(always)]
fn classify(saved: &impl Saved, state: u32) -> WaitClass {
    let [object, operation, expected] = arch::CALL_ARGUMENTS;
    let mut class = WaitClass { object: 0, call: saved.call(), flags: 0 };
    if state & TASK_UNINTERRUPTIBLE != 0 {
        class.flags = WaitClass::UNINTERRUPTIBLE;
    } else if class.call == arch::FUTEX2_WAIT {
        (class.object, class.flags) =
            (saved.word(object), WaitClass::FUTEX | value_flags(saved.word(operation)));
    } else if class.call == arch::FUTEX || (class.call == arch::RESTART && is_futex_wait(saved)) {
        class.object = saved.word(object);
        class.flags = WaitClass::FUTEX;
        if saved.word(operation) & FUTEX_PRIVATE_FLAG == 0 {
            class.flags |= WaitClass::SHARED;
        }
        class.flags |= value_flags(saved.word(expected));
    }
    class
}

#[inline(always)]
fn value_flags(expected: u64) -> u32 {
    let value = expected as u32;
    let is_locked = value == 2 || (value >> 30 != 0 && (1..1 << 16).contains(&(value << 2 >> 2)));
    (u32::from(is_locked) * WaitClass::LOCKED_VALUE)
        | (u32::from(value < 4) * WaitClass::SMALL_VALUE)
}

/// A timed wait that a stop interrupted goes on as `restart_syscall`, with its old arguments. Those
/// of a sleep or a poll can pass for a futex's, so userspace checks the kernel's frames too.
#[inline(always)]
fn is_futex_wait(saved: &impl Saved) -> bool {
    const OPERATION_MASK: u64 = !(FUTEX_PRIVATE_FLAG | 256);
    const WAIT: u64 = 0;
    const WAIT_BITSET: u64 = 9;
    let [address, operation, _] = arch::CALL_ARGUMENTS;
    saved.word(address) >= 4096
        && matches!(saved.word(operation) & OPERATION_MASK, WAIT | WAIT_BITSET)
}

/// Whether to take this wait's stack. The odds follow the thread's recent rate of switches, so
/// a quiet thread has all its stacks taken however busy the others are.
#[inline(always)]
pub fn choose_for_stack(control: &Control, thread: &mut Thread, now_ns: u64) -> bool {
    let wanted_ns = load(&control.stack_gap_ns);
    let is_first = thread.last_switch_ns == 0;
    let longest_ns = if is_first { wanted_ns.min(SHARING_GAP_NS) } else { 16 * wanted_ns };
    let gap_ns = (now_ns - thread.last_switch_ns).min(longest_ns);
    thread.last_switch_ns = now_ns;
    thread.mean_switch_gap_ns = (7 * thread.mean_switch_gap_ns + gap_ns) / 8;
    thread.odds = wanted_ns / (thread.mean_switch_gap_ns | 1) + 1;
    // The clock's jitter is as good as the helper for random numbers, and costs no call.
    let random = mix(mix(0, now_ns), thread.off_cpu_ns) >> 32;
    if (random * thread.odds) >> 32 == 0 {
        return true;
    }
    is_novel(thread, wanted_ns >= SHARING_GAP_NS, now_ns)
}

/// Waits without a stack borrow from the like waits that have one, so each class needs one. A class
/// that is passed over stays novel, and gets its stack at a later wait.
#[inline(always)]
fn is_novel(thread: &mut Thread, is_crowded: bool, now_ns: u64) -> bool {
    let class = thread.class;
    // Where processes come and go too fast for each to have a stack taken, one stack serves all the
    // young siblings. Forked children share the addresses of their stack and code.
    let owner = match is_crowded && thread.off_cpu_ns < YOUNG_NS && class.is_common() {
        true => mix(thread.registers.sp >> 24, thread.registers.pc),
        false => thread.who.tid.into(),
    };
    let id = mix(mix(owner, u64::from(class.call) << 32 | u64::from(class.flags)), class.object);
    let (mark, now_us) = ((id >> 48) as u16, (now_ns / 1000) as u32);
    let known = &mut thread.known_classes[opaque(class.flags.into()) as usize & PREEMPTED];
    if *known == mark || now_us.wrapping_sub(thread.last_novelty_us) < NOVELTY_GAP_US {
        return false;
    }
    *known = mark;
    let Some(seen) = walk::seen(id).filter(|seen| **seen != id) else { return false };
    (*seen, thread.last_novelty_us, thread.odds) = (id, now_us, 1);
    true
}
