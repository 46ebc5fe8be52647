//! The scheduler's hooks. While they are attached, every switch of a traced thread is timed, and
//! stacks are taken for a sample. `census.rs` keeps the time otherwise.
//!
//! Between two switches a server empties the caches, so the price of the usual path is the memory
//! and the code that it touches. All that is rare is marked cold, which moves it out of the way.

use crate::arch;
use crate::classify::{choose_for_stack, note_patching, note_registers};
use crate::files;
use crate::maps::{self, COSTS, element, load, store};
use crate::off_cpu::{end_open_interval, note_queue, note_sleeper, switch_in};
use crate::output;
use crate::saved::Copied;
use crate::task::{Ids, Task, TaskArgument, kernel};
use crate::wait_events;
use crate::walk::{self, Walker};
use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use core::hint::cold_path;
use stalltrace_common::control::{Control, Work};
use stalltrace_common::events::{Wake, kind};
use stalltrace_common::records::{
    Image, LONG_WAIT_NS, NO_STACK, Thread, WIDEST_LOCK_GAP_NS, WaitClass, Who,
};
use stalltrace_common::requests::NO_REQUEST;
use stalltrace_common::shared::SLEEPER_TIME_SHIFT;

/// Reading the clock costs a good part of a switch's budget, so only one in this many is timed.
/// It is odd, so as not to fall into step with two threads that take turns.
const TIMED_SWITCHES: u64 = 63;
const SHORTEST_TIMEOUT_NS: u64 = 1_000_000;

#[btf_tracepoint(function = "sched_switch")]
fn sched_switch(context: BtfTracePointContext) -> u32 {
    let Some(costs) = element(&COSTS, maps::cpu()) else { return 0 };
    costs.hook_calls += 1;
    let (previous, next) =
        (TaskArgument::of::<1>(&context).ids(), TaskArgument::of::<2>(&context).ids());
    let (leaves, comes) = (previous.watched(), next.watched());
    if !leaves && !comes {
        return 0;
    }
    let Some(control) = maps::recording() else { return 0 };
    let cost = &mut costs.work[Work::Switches as usize];
    cost.hits += 1;
    let began_ns = if cost.hits % TIMED_SWITCHES == 0 { maps::now_ns() } else { 0 };
    let now_ns = maps::now_ns();
    if comes
        && let Some(thread) = next.watched_thread()
        && thread.unhooked == 0
    {
        switch_in(control, thread, now_ns);
    }
    let mut stack_ns = 0;
    if leaves {
        let mut state = 0;
        // A task that is preempted on its way to sleep has its state set already.
        if context.arg::<u64>(0) as u8 == 0 {
            state = TaskArgument::of::<1>(&context).state();
        }
        stack_ns = switch_out(&context, control, (previous, state), now_ns).unwrap_or(0);
    }
    if began_ns != 0 {
        cold_path();
        cost.program_ns += TIMED_SWITCHES * (maps::now_ns() - began_ns - stack_ns).min(5_000);
    }
    0
}

/// Begins an interval off the CPU, and gives the time spent on its stack.
#[inline(always)]
fn switch_out(
    context: &BtfTracePointContext,
    control: &mut Control,
    (ids, state): (Ids, u32),
    now_ns: u64,
) -> Option<u64> {
    let task = TaskArgument::of::<1>(context);
    let thread = ids.thread_or_new(
        #[inline(always)]
        || task.task(),
    )?;
    if thread.unhooked != 0 {
        return None;
    }
    end_open_interval(control, thread);
    thread.switches = thread.switches.wrapping_add(1);
    if control.report_waits == 0 {
        thread.since_ns = now_ns;
        return None;
    }
    let argument = match task.saved_registers() {
        Some(saved) => note_registers(thread, &saved, state),
        None => note_registers(thread, &Copied::of(thread.registers_at), state),
    };
    if state == 0 {
        note_queue(control, thread, task);
    } else {
        if files::may_have_file(&thread.class) {
            cold_path();
            note_patching(control, &mut thread.class);
            files::add_to(&mut thread.class, Task::current(), argument);
        } else if ids.may_have_wait_events()
            && let Some(event) = wait_events::event(ids, thread)
        {
            thread.class = thread.class.with_event(event, thread.lock_classes.into());
        }
    }
    // Userspace has been told already if the thread left within the same grain of time, but
    // not that it now waits for a mutex.
    if (now_ns ^ thread.last_switch_ns) >> SLEEPER_TIME_SHIFT != 0
        || thread.class.has(WaitClass::LOCKED_VALUE)
    {
        note_sleeper(thread, now_ns);
    }
    thread.stack = NO_STACK;
    let mut stack_ns = 0;
    if choose_for_stack(control, thread, now_ns) {
        cold_path();
        if let Some(process) = ids.process()
            && let Some(mut walker) = Walker::of(walk::INTERRUPTS_OFF)
        {
            let began_ns = maps::now_ns();
            walker.begin(thread.who, process.image);
            walker.add_kernel_frames(context.as_ptr());
            walker.scratch.stack.registers = thread.registers;
            thread.stack = walker.finish();
            thread.request = walker.request(process);
            stack_ns = maps::now_ns() - began_ns;
            output::charge(Work::WaitStacks, stack_ns);
        }
    }
    store(&mut thread.since_ns, now_ns);
    Some(stack_ns)
}

#[btf_tracepoint(function = "sched_waking")]
fn sched_waking(context: BtfTracePointContext) -> u32 {
    waking(&context);
    0
}

#[inline(always)]
fn waking(context: &BtfTracePointContext) -> Option<()> {
    element(&COSTS, maps::cpu())?.hook_calls += 1;
    let task = TaskArgument::of::<0>(context);
    let ids = Some(task.ids()).filter(|ids| ids.watched())?;
    let control = maps::recording()?;
    let thread = ids.watched_thread()?;
    let since_ns = load(&thread.since_ns);
    if since_ns == 0 {
        store(&mut thread.woken_early, 1);
        return None;
    }
    if thread.class.has(WaitClass::PREEMPTED) {
        return None;
    }
    // This hook may be attached alone, for the end of a long wait that a census has found.
    let is_alone = thread.unhooked != 0;
    if is_alone && (thread.woken_ns >= since_ns || task.task().switches().all() != thread.switches)
    {
        return None;
    }
    let at_ns = maps::now_ns().max(since_ns);
    let mut length_ns = at_ns - since_ns;
    if thread.class.has(WaitClass::FUTEX) && length_ns >= SHORTEST_TIMEOUT_NS && !is_alone {
        cold_path();
        length_ns = at_ns - start_of_pieces(control, thread, since_ns);
    }
    store(&mut thread.woken_ns, at_ns);
    if is_alone && length_ns < LONG_WAIT_NS / 2 {
        return None;
    }
    note_queue(control, thread, task);
    // All threads share one grid of instants. So for each instant userspace learns of every
    // thread that waited then, and of the wake-up that came next, which is the holder's.
    let mut gap_ns = load(&control.wake_gap_ns) | 1;
    if gap_ns > WIDEST_LOCK_GAP_NS
        && (thread.class.may_be_lock() || at_ns - since_ns > WIDEST_LOCK_GAP_NS)
    {
        gap_ns = WIDEST_LOCK_GAP_NS;
    }
    let window_weight = control.hook_window_weight;
    let is_census_time = is_alone || window_weight != 0;
    if length_ns >= LONG_WAIT_NS && is_census_time {
        gap_ns = 1;
    } else if is_alone {
        gap_ns = u64::MAX;
    }
    // Ahead of a long wait in a lock's queue may be one that is a little shorter. That has no weight
    // off the grid, but tells who the real holder was.
    if at_ns % gap_ns >= length_ns && !(is_census_time && length_ns >= LONG_WAIT_NS / 2) {
        return None;
    }
    cold_path();
    let mut walker = Walker::of(walk::INTERRUPTS_OFF)?;
    let (ids, running) = (Ids::current(), Task::current());
    let (waker_stack, waker_request) = match ids.process().filter(|_| !running.is_exiting()) {
        Some(process) => {
            walker.begin(ids.who(process), process.image);
            walker.add_kernel_frames(context.as_ptr());
            walker.start_from_saved_registers(running.registers_at(control));
            (walker.finish(), walker.request(process))
        }
        None => {
            walker.begin(Who::default(), Image::default());
            walker.add_kernel_frames(context.as_ptr());
            (walker.finish_without_user_frames(), NO_REQUEST)
        }
    };
    output::send(&Wake {
        kind: kind::WAKE,
        who: thread.who,
        class: thread.class,
        stack: thread.stack,
        request: thread.request(),
        since_ns,
        at_ns,
        gap_ns,
        window_weight,
        waker: walker.scratch.stack.who,
        waker_pid: ids.pid.into(),
        waker_stack,
        waker_request,
    });
    output::charge(Work::WakerStacks, maps::now_ns() - at_ns);
    Some(())
}

/// Some locks are waited for in short pieces that time out, as Python's GIL is. The release must be
/// as likely to be reported as that of one long wait, so for it the pieces count together.
#[inline(always)]
fn start_of_pieces(control: &Control, thread: &mut Thread, since_ns: u64) -> u64 {
    let goes_on = thread.timeouts_since_ns != 0 && since_ns - thread.woken_ns < SHORTEST_TIMEOUT_NS;
    let first_ns = if goes_on { thread.timeouts_since_ns } else { since_ns };
    let is_release = Ids::current().watched()
        && kernel::<u32>(Task::current().registers_at(control) + 8 * arch::CALL as u64)
            == arch::FUTEX;
    thread.timeouts_since_ns = if is_release { 0 } else { first_ns };
    if is_release { first_ns } else { since_ns }
}
