//! Time off the CPU. Every switch of a traced thread is timed; stacks are taken for a sample.

use crate::classify::{choose_for_stack, classify};
use crate::maps::{self, COSTS, element, load, store};
use crate::output;
use crate::spells::{note_queue, note_sleeper, switch_in};
use crate::task::{Ids, Task, TaskArgument, user};
use crate::walk::{self, Walker};
use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use stalltrace_common::control::{Activity, Control, Lane};
use stalltrace_common::events::{Wake, kind};
use stalltrace_common::records::{Image, NO_CALL, NO_STACK, WaitClass, Who};

/// Reading the clock costs a good part of a switch's budget, so only one in this many is timed.
const TIMED_SWITCHES: u64 = 64;

#[btf_tracepoint(function = "sched_switch")]
fn sched_switch(context: BtfTracePointContext) -> u32 {
    let Some(control) = maps::recording() else { return 0 };
    let (previous, next) = (
        TaskArgument::of::<1>(&context).ids(control),
        TaskArgument::of::<2>(&context).ids(control),
    );
    if !previous.watched() && !next.watched() {
        return 0;
    }
    let now_ns = maps::now_ns();
    if next.watched() {
        switch_in(next.tid, next.pid, now_ns);
    }
    // A task that is preempted on its way to sleep has its state set already.
    let preempted = !previous.watched() || context.arg::<u64>(0) as u8 != 0;
    let state = if preempted { 0 } else { TaskArgument::of::<1>(&context).state() };
    let stack_ns = switch_out(&context, control, (previous, state), now_ns).unwrap_or(0);
    if let Some(costs) = element(&COSTS, maps::cpu()) {
        note_activity(&mut costs.activity, control, state != 0, now_ns);
        costs.activity.running_since_ns = if next.watched() { now_ns } else { 0 };
        let cost = &mut costs.all[Lane::Switches as usize];
        cost.hits += 1;
        if cost.hits % TIMED_SWITCHES == 0 {
            cost.program_ns += TIMED_SWITCHES * (maps::now_ns() - now_ns - stack_ns).min(5_000);
        }
    }
    0
}

#[inline(always)]
fn note_activity(activity: &mut Activity, control: &Control, sleeps: bool, now_ns: u64) {
    let since_ns = activity.running_since_ns;
    if since_ns != 0 {
        activity.busy_ns += now_ns - since_ns;
        activity.sleeps += u64::from(sleeps);
        let (open_ns, close_ns) = (load(&control.window_open_ns), load(&control.window_close_ns));
        if since_ns < close_ns && now_ns > open_ns {
            activity.window_busy_ns += now_ns.min(close_ns).saturating_sub(since_ns.max(open_ns));
            activity.window_sleeps += u64::from(sleeps && now_ns < close_ns);
        }
    }
}

/// Begins a spell off the CPU, and gives the time spent on its stack.
#[inline(always)]
fn switch_out(
    context: &BtfTracePointContext,
    control: &Control,
    (ids, state): (Ids, u32),
    now_ns: u64,
) -> Option<u64> {
    let task = TaskArgument::of::<1>(context);
    let thread = match ids.thread() {
        Some(thread) => thread,
        None => ids.thread_or_new(ids.process()?, task.task())?,
    };
    if control.report_waits == 0 {
        thread.since_ns = now_ns;
        return None;
    }
    let mut walker = Walker::of(walk::INTERRUPTS_OFF)?;
    walker.start_from_saved_registers(thread.registers_at);
    thread.registers = walker.scratch.stack.registers;
    if state == 0 {
        thread.class = WaitClass { object: 0, call: NO_CALL, flags: WaitClass::PREEMPTED };
        note_queue(control, thread, task);
    } else {
        thread.class = classify(&walker.scratch.saved, state);
        if thread.class.has(WaitClass::UNINTERRUPTIBLE) {
            thread.class.flags |= control.patching as u32 * WaitClass::WHILE_PATCHING;
        } else if ids.may_be_postgres()
            && let Some(process) = ids.process()
            && process.wait_event_pointer != 0
            && let Some(event) = user(process.wait_event_pointer).and_then(user::<u32>)
            && event != 0
        {
            (thread.class.object, thread.class.flags) = (event.into(), WaitClass::POSTGRES);
        }
    }
    thread.stack = NO_STACK;
    let mut stack_ns = 0;
    if choose_for_stack(control, thread, now_ns)
        && let Some(process) = ids.process()
    {
        let began_ns = maps::now_ns();
        walker.begin(thread.who, process.image);
        walker.add_kernel_frames(context.as_ptr());
        thread.stack = walker.finish();
        stack_ns = maps::now_ns() - began_ns;
        output::charge(Lane::WaitStacks, stack_ns);
    } else {
        note_sleeper(ids.tid, now_ns);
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
    let control = maps::recording()?;
    let task = TaskArgument::of::<0>(context);
    let thread = task.ids(control).thread()?;
    let since_ns = load(&thread.since_ns);
    if since_ns == 0 || thread.class.has(WaitClass::PREEMPTED) {
        return None;
    }
    let at_ns = maps::now_ns();
    store(&mut thread.woken_ns, at_ns);
    note_queue(control, thread, task);
    // All threads share one grid of instants. So for each instant userspace learns of every
    // thread that waited then, and of the wake-up that came next, which is the holder's.
    let gap_ns = load(&control.wake_gap_ns) | 1;
    if since_ns / gap_ns == at_ns / gap_ns {
        return None;
    }
    let mut walker = Walker::of(walk::INTERRUPTS_OFF)?;
    let (ids, running) = (Ids::current(control), Task::current());
    let waker_stack = match ids.process().filter(|_| !running.is_exiting()) {
        Some(process) => {
            walker.begin(ids.who(process), process.image);
            walker.add_kernel_frames(context.as_ptr());
            walker.start_from_saved_registers(running.registers_at(control));
            walker.finish()
        }
        None => {
            walker.begin(Who::default(), Image::default());
            walker.add_kernel_frames(context.as_ptr());
            walker.finish_without_user_frames()
        }
    };
    output::send(&Wake {
        kind: kind::WAKE,
        who: thread.who,
        class: thread.class,
        stack: thread.stack,
        since_ns,
        at_ns,
        gap_ns,
        waker: walker.scratch.stack.who,
        waker_stack,
    });
    output::charge(Lane::WakerStacks, maps::now_ns() - at_ns);
    Some(())
}
