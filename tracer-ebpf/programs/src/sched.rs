//! Time off the CPU. Every switch of a traced thread is timed; stacks are taken for a sample.

use crate::classify::{choose_for_stack, classify};
use crate::maps::{self, COSTS, SLEEPERS, element, load, offset, opaque, store};
use crate::output;
use crate::task::{Ids, Task, TaskArgument, kernel, user};
use crate::walk::{self, Walker};
use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use stalltrace_common::control::{Activity, Control, Lane};
use stalltrace_common::events::{LongWait, Wake, kind};
use stalltrace_common::records::{
    self, Image, LONG_WAIT_NS, NO_CALL, NO_STACK, SLEEPER_TIME_SHIFT, SumKey, Thread, WaitClass,
    Who, sum_kind, wait_bucket,
};

/// In place of `throttled_before_ns`: the queue was throttled when the thread joined it.
const THROTTLED_THROUGHOUT: u64 = u64::MAX;
/// Reading the clock costs a good part of a switch's budget, so only one in this many is timed.
const TIMED_SWITCHES: u64 = 64;

#[btf_tracepoint(function = "sched_switch")]
fn sched_switch(context: BtfTracePointContext) -> u32 {
    let Some(control) = maps::recording() else { return 0 };
    let (previous, next) = (TaskArgument::of(&context, 1).ids(control), TaskArgument::of(&context, 2).ids(control));
    if !previous.watched() && !next.watched() {
        return 0;
    }
    let now_ns = maps::now_ns();
    switch_in(next.tid, next.pid, now_ns);
    // A task that is preempted on its way to sleep has its state set already.
    let preempted = !previous.watched() || context.arg::<u64>(0) as u8 != 0;
    let state = if preempted { 0 } else { TaskArgument::of(&context, 1).state() };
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
    let task = TaskArgument::of(context, 1);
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

#[inline(always)]
fn sleeper(tid: u32) -> Option<&'static mut u64> {
    Some(&mut element(&SLEEPERS, 0)?[opaque(tid.into()) as usize % records::SLEEPERS])
}

#[inline(always)]
fn note_sleeper(tid: u32, now_ns: u64) {
    if let Some(slot) = sleeper(tid) {
        *slot = u64::from(tid) << 32 | u64::from((now_ns >> SLEEPER_TIME_SHIFT) as u32);
    }
}

#[inline(always)]
fn note_queue(control: &Control, thread: &mut Thread, task: TaskArgument) {
    if control.watch_throttling != 0 {
        thread.cfs_rq = kernel(task.task().0 + offset!(task_cfs_rq));
        let throttled = kernel::<u32>(thread.cfs_rq + offset!(cfs_rq_throttle_count)) != 0;
        thread.throttled_before_ns = if throttled {
            THROTTLED_THROUGHOUT
        } else {
            kernel(thread.cfs_rq + offset!(cfs_rq_throttled_time))
        };
    }
}

#[inline(always)]
fn throttled_ns(thread: &mut Thread, queued_ns: u64) -> u64 {
    let cfs_rq = core::mem::take(&mut thread.cfs_rq);
    if cfs_rq == 0 {
        0
    } else if thread.throttled_before_ns == THROTTLED_THROUGHOUT {
        queued_ns
    } else {
        let after_ns: u64 = kernel(cfs_rq + offset!(cfs_rq_throttled_time));
        after_ns.saturating_sub(thread.throttled_before_ns).min(queued_ns)
    }
}

/// Ends a spell off the CPU, and adds it up.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn switch_in(tid: u32, pid: u32, now_ns: u64) -> u32 {
    let (Some(control), Some(thread)) = (maps::recording(), Ids { tid, pid }.thread()) else {
        return 0;
    };
    let since_ns = thread.since_ns;
    if since_ns == 0 || since_ns > now_ns {
        return 0;
    }
    store(&mut thread.since_ns, 0);
    thread.off_cpu_ns += now_ns - since_ns;
    if control.report_waits == 0 {
        return 0;
    }
    let (who, class, stack) = (thread.who, thread.class, thread.stack);
    if stack == NO_STACK
        && let Some(slot) = sleeper(tid)
        && *slot >> 32 == u64::from(tid)
    {
        *slot = 0;
    }
    // A wake-up that raced ahead of the switch leaves no time blocked.
    let woken_ns = load(&thread.woken_ns).max(since_ns).min(now_ns);
    let throttled_ns = throttled_ns(thread, now_ns - woken_ns);
    // A wait from before the attach has its stack in userspace too.
    if now_ns - since_ns >= LONG_WAIT_NS || thread.last_switch_ns == 0 {
        let (kind, running_ns) = (kind::LONG_WAIT, now_ns);
        let wait =
            LongWait { kind, who, class, stack, since_ns, woken_ns, running_ns, throttled_ns };
        if output::send(&wait) {
            return 0;
        }
    }
    let blocked_ns = woken_ns - since_ns;
    // Only locks have histograms. Fewer keys stay in the caches.
    let may_be_lock = class.object != 0 || class.has(WaitClass::UNINTERRUPTIBLE);
    let (kind, bucket) = (sum_kind::WAIT, if may_be_lock { wait_bucket(blocked_ns) } else { 0 });
    let mut key = SumKey { who, stack, class, window: 0, cpu: 0, kind, bucket };
    if let Some(sum) = output::sum(control, &mut key) {
        sum.count += 1;
        sum.value += blocked_ns;
        sum.max = sum.max.max(blocked_ns);
        sum.count_passed_over += thread.odds - 1;
        sum.value_passed_over += (thread.odds - 1) * blocked_ns;
        sum.queued_ns += now_ns - woken_ns - throttled_ns;
        sum.throttled_ns += throttled_ns;
    }
    0
}

#[btf_tracepoint(function = "sched_waking")]
fn sched_waking(context: BtfTracePointContext) -> u32 {
    waking(&context);
    0
}

#[inline(always)]
fn waking(context: &BtfTracePointContext) -> Option<()> {
    let control = maps::recording()?;
    let task = TaskArgument::of(context, 0);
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
