//! A visit to every traced thread, whose cost follows the number of tasks and not that of switches.
//!
//! It keeps each thread's record as the hooks would have left it: running, or off the CPU since some
//! time. What happened between two visits comes from the kernel's own counters, which give the time
//! blocked and queued but not its causes. A long wait is seen open, and so keeps its own.

use crate::classify::{note_patching, note_registers};
use crate::maps::{self, COSTS, element, load, offset, store};
use crate::off_cpu::{add_unattributed, is_reported_alone, note_sleeper};
use crate::saved::Copied;
use crate::task::{Ids, Task, TaskArgument, kernel};
use crate::{arch, files, output};
use aya_ebpf::helpers::generated::bpf_get_task_stack;
use aya_ebpf::programs::BtfTracePointContext;
use stalltrace_common::control::Control;
use stalltrace_common::events::{LongWait, WaitSample, kind};
use stalltrace_common::records::{Counters, NO_STACK, Thread, WaitClass, YOUNG_WAIT_NS};

const OUTLIER_FACTOR: u64 = 100;

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn census(context: *mut u64) -> u32 {
    // The context is a `bpf_iter__task`, whose second member is the task.
    let argument = TaskArgument::of::<1>(&BtfTracePointContext::new(context.cast()));
    let Some(typed) = argument.typed() else { return 0 };
    let control = maps::control();
    if control.clock_is_stale != 0 {
        control.clock_is_stale = 0;
        set_clock();
    }
    let ids = argument.ids();
    if !ids.watched() || maps::recording().is_none() {
        return 0;
    }
    let task = argument.task();
    if prepare_record(ids.tid, ids.pid, task.0) != 0
        && visit(ids.tid, ids.pid, task.0) != 0
        && let Some(thread) = ids.watched_thread()
        && thread.class.has(WaitClass::UNINTERRUPTIBLE)
    {
        // A sleeping task's stack omits the scheduler's functions, and those of the kernel's locks
        // count as such. The call that its innermost frame is in tells which it was.
        let mut innermost = 0u64;
        // SAFETY: the verifier checks the task's type, and the buffer's size.
        unsafe { bpf_get_task_stack(typed.cast(), (&raw mut innermost).cast(), 8, 0) };
        thread.hidden_function = arch::callee(innermost).unwrap_or(0);
    }
    0
}

/// 0 if the thread can have no record. Inline, it would widen the frame of `census`, which adds to
/// those of `visit` and its calls.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn prepare_record(tid: u32, pid: u32, task: u64) -> u32 {
    let Some(thread) = (Ids { tid, pid }).thread_or_new(|| Task(task)) else { return 0 };
    thread.thread_pointer = Task(task).thread_pointer();
    1
}

/// A new thread's counters begin at 0, and it may be gone before the next census.
#[inline(always)]
pub fn begin_thread(ids: Ids, task: Task) {
    if ids.watched()
        && maps::recording().is_some()
        && let Some(thread) = ids.thread_or_new(|| task)
    {
        thread.seen_ns = maps::now_ns();
        thread.counters.until_ns = thread.seen_ns;
    }
}

#[inline(always)]
pub fn end_thread(ids: Ids) {
    if ids.may_be_target() {
        crate::window::end_thread();
    }
    visit_current(ids.tid, ids.pid);
}

/// Where a task is, by the kernel's account.
struct Sighting {
    /// If it is off the CPU, `until_ns` is when it left, or joined its queue.
    counters: Counters,
    switches: u32,
    /// 0 if it is runnable.
    state: u32,
}

#[inline(always)]
fn sight(control: &Control, task: Task, is_running: bool, now_ns: u64) -> Sighting {
    let (state, info, switches) = (task.state(), task.sched_info(), task.switches());
    let mut ran_ns: u64 = kernel(task.0 + offset!(task_ran));
    let ran_before_ns: u64 = kernel(task.0 + offset!(task_ran_before));
    let arrived_ns = info.arrived_ns.wrapping_add(control.clock_shift_ns);
    let mut until_ns = now_ns;
    if offset!(task_sched_info) == 0 {
        // Only the times on the CPU are known.
    } else if is_running {
        // The kernel adds to that time only at its ticks.
        ran_ns = ran_ns.max(ran_before_ns + now_ns.saturating_sub(arrived_ns));
    } else if state == 0 && info.queued_since_ns != 0 {
        until_ns = info.queued_since_ns.wrapping_add(control.clock_shift_ns).min(now_ns);
    } else if state != 0 {
        until_ns = (arrived_ns + ran_ns.saturating_sub(ran_before_ns)).min(now_ns);
    }
    let counters = Counters {
        until_ns,
        ran_ns,
        queued_ns: info.queued_ns,
        sleeps: switches.sleeps,
        arrivals: info.arrivals,
    };
    Sighting { counters, switches: switches.all(), state }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn visit(tid: u32, pid: u32, task: u64) -> u32 {
    update(Ids { tid, pid }, task, kernel::<u8>(task + offset!(task_on_cpu)) != 0)
}

/// It begins no interval, and so fits into what stack its callers have left.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn visit_current(tid: u32, pid: u32) -> u32 {
    update(Ids { tid, pid }, Task::current().0, true)
}

/// Brings a thread's record up to date. 1 if it has found a new interval off the CPU.
#[inline(always)]
fn update(ids: Ids, task: u64, is_running: bool) -> u32 {
    let Some(thread) = ids.watched_thread() else { return 0 };
    let (control, now_ns) = (maps::control(), maps::now_ns());
    let Sighting { mut counters, switches, state } = sight(control, Task(task), is_running, now_ns);
    let (is_first, was_unhooked) = (thread.seen_ns == 0, thread.unhooked != 0);
    let has_interval = load(&thread.since_ns) != 0;
    // The hooks may be at work on the record, unless they are to leave it alone.
    let is_ours = was_unhooked || control.hooked == 0;
    let goes_on = has_interval && !is_running && (!was_unhooked || switches == thread.switches);
    let begins = !is_running
        && !goes_on
        && (is_ours || (is_first && state != 0 && load(&thread.last_switch_ns) == 0));
    let mut is_blocked = state != 0 && !is_running;
    if goes_on {
        is_blocked = !thread.class.has(WaitClass::PREEMPTED);
        if was_unhooked && is_blocked && state == 0 && thread.woken_ns < thread.since_ns {
            thread.woken_ns = counters.until_ns.max(thread.since_ns);
        }
        counters.until_ns = thread.since_ns;
    } else if is_first {
        counters.until_ns = now_ns;
    } else {
        counters.until_ns = counters.until_ns.max(thread.seen_ns);
    }
    counters.sleeps = counters.sleeps.saturating_sub(is_blocked.into());

    let has_moved = !(goes_on && was_unhooked);
    if has_moved && !is_first {
        if (Ids { tid: 0, pid: thread.who.pid }).may_be_target() {
            note_activity(&thread.counters, &counters);
        }
        if was_unhooked {
            let ids = Ids { tid: thread.who.tid, pid: thread.who.pid };
            let counts = (counters.sleeps << 32) | u64::from(counters.arrivals as u32);
            let Counters { until_ns, ran_ns, queued_ns, .. } = counters;
            book_unattributed(ids.word(), until_ns, ran_ns, queued_ns, counts);
        }
    }
    if has_moved || is_first {
        thread.counters = counters;
    }
    if begins {
        // The record has the same ids, so `ids` need not be kept on the stack until here.
        begin_interval(thread.who.tid, thread.who.pid, task, state);
        // Only a wait from before the attach has no switch to its name.
        if !is_first {
            note_sleeper(thread, counters.until_ns);
            thread.last_switch_ns = counters.until_ns;
        }
        store(&mut thread.since_ns, counters.until_ns);
    } else if is_running && is_ours {
        store(&mut thread.since_ns, 0);
        thread.last_switch_ns = now_ns;
    }
    (thread.switches, thread.seen_ns) = (switches, now_ns);
    store(&mut thread.unhooked, u32::from(control.hooked == 0));

    let age_ns = now_ns - counters.until_ns;
    if was_unhooked
        && state != 0
        && age_ns >= YOUNG_WAIT_NS
        && control.report_waits != 0
        && !is_reported_alone(control, thread, age_ns)
    {
        output::send(&WaitSample { kind: kind::WAIT_SAMPLE, who: thread.who });
    }
    begins.into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn begin_interval(tid: u32, pid: u32, task: u64, state: u32) -> u32 {
    let Some(thread) = (Ids { tid, pid }).watched_thread() else { return 0 };
    let argument = note_registers(thread, &Copied::of(thread.registers_at), state);
    if files::may_have_file(&thread.class) {
        note_patching(maps::control(), &mut thread.class);
        files::add_to(&mut thread.class, Task(task), argument);
    }
    (thread.stack, thread.odds, thread.woken_ns) = (NO_STACK, 0, 0);
    (thread.cfs_rq, thread.timeouts_since_ns, thread.hidden_function) = (0, 0, 0);
    0
}

#[inline(always)]
fn note_activity(old: &Counters, new: &Counters) {
    if let Some(costs) = element(&COSTS, maps::cpu()) {
        costs.activity.busy_ns += new.ran_ns.saturating_sub(old.ran_ns);
        costs.activity.sleeps += new.sleeps.saturating_sub(old.sleeps);
    }
}

/// Adds up a thread's time off the CPU since its counters were last read. It takes the new ones, with
/// the low halves of the sleeps and the arrivals in one word.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn book_unattributed(
    ids: u64,
    until_ns: u64,
    ran_ns: u64,
    queued_ns: u64,
    counts: u64,
) -> u32 {
    let Some(thread) = Ids::from_word(ids).watched_thread() else { return 0 };
    let (control, old) = (maps::control(), &thread.counters);
    let elapsed_ns = until_ns.saturating_sub(old.until_ns);
    let added = |new: u64, old: u64| (new.wrapping_sub(old) as i32).max(0) as u64;
    let (mut sleeps, arrivals) = (added(counts >> 32, old.sleeps), added(counts, old.arrivals));
    let mut queued_ns = queued_ns.saturating_sub(old.queued_ns).min(elapsed_ns);
    // The time that interrupts and the hypervisor take is in none of the counters.
    let mut blocked_ns = match sleeps {
        0 => 0,
        _ => (elapsed_ns - queued_ns).saturating_sub(ran_ns.saturating_sub(old.ran_ns)),
    };
    let preemptions = arrivals.saturating_sub(sleeps);
    thread.mean_switch_gap_ns = elapsed_ns.checked_div(arrivals).unwrap_or(elapsed_ns);
    if control.report_waits == 0 {
        return 0;
    }
    let wait_ns = length_of_first_wait(thread, blocked_ns, sleeps);
    let turn_ns = queued_ns.checked_div(arrivals).unwrap_or(queued_ns);
    if wait_ns != 0 && is_reported_alone(control, thread, wait_ns) {
        report_long_wait(thread.who.tid, thread.who.pid, wait_ns, turn_ns);
        (sleeps, queued_ns) = (sleeps.saturating_sub(1), queued_ns - turn_ns);
        blocked_ns = blocked_ns.saturating_sub(wait_ns);
    } else if let Some(mean_ns) = blocked_ns.checked_div(sleeps) {
        thread.usual_wait_ns = mean_ns.min(u32::MAX.into()) as u32;
    }
    if blocked_ns | queued_ns == 0 {
        return 0;
    }
    let is_throttled = control.watch_throttling != 0 && {
        let cfs_rq: u64 = kernel(thread.task + offset!(task_cfs_rq));
        let throttled_for_ns: u64 = kernel(cfs_rq + offset!(cfs_rq_throttled_time));
        let before_ns = core::mem::replace(&mut thread.throttled_seen_ns, throttled_for_ns);
        before_ns != 0 && throttled_for_ns.saturating_sub(before_ns) > queued_ns / 2
    };
    let throttled_ns = if is_throttled { queued_ns } else { 0 };
    add_unattributed(
        thread.who,
        (sleeps, preemptions),
        [blocked_ns, queued_ns - throttled_ns, throttled_ns],
    );
    0
}

/// The wait that the last census found open, or 0. Unless a hook saw its end, it has had all the
/// time blocked that the thread's later waits would not usually take.
#[inline(always)]
fn length_of_first_wait(thread: &Thread, blocked_ns: u64, sleeps: u64) -> u64 {
    let since_ns = thread.since_ns;
    if since_ns == 0 || thread.class.has(WaitClass::PREEMPTED) {
        0
    } else if thread.woken_ns >= since_ns {
        thread.woken_ns - since_ns
    } else {
        let later_ns = sleeps.saturating_sub(1) * u64::from(thread.usual_wait_ns);
        let seen_for_ns = thread.seen_ns.saturating_sub(since_ns);
        // Among many, one wait is only taken for long if it was seen to be, or to dwarf the usual ones.
        let usual_ns = u64::from(thread.usual_wait_ns);
        let stands_out = usual_ns != 0 && seen_for_ns >= OUTLIER_FACTOR * usual_ns;
        if sleeps > 1 && !stands_out && !is_reported_alone(maps::control(), thread, seen_for_ns) {
            return seen_for_ns;
        }
        blocked_ns.saturating_sub(later_ns).max(seen_for_ns)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn report_long_wait(tid: u32, pid: u32, blocked_ns: u64, queued_ns: u64) -> u32 {
    let Some(thread) = (Ids { tid, pid }).watched_thread() else { return 0 };
    let woken_ns = thread.since_ns + blocked_ns;
    output::send(&LongWait {
        kind: kind::LONG_WAIT,
        who: thread.who,
        class: thread.class,
        stack: thread.stack,
        request: thread.request(),
        since_ns: thread.since_ns,
        woken_ns,
        running_ns: woken_ns + queued_ns,
        throttled_ns: 0,
    });
    0
}

/// The thread that takes the census has just had the kernel bring its own time on the CPU up to date.
/// So that time, added to its arrival, is the present on the scheduler's clock.
/// It runs once in a census, and as a call keeps its values out of the frame of `census`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn set_clock() -> u32 {
    let (control, task) = (maps::control(), Task::current());
    let run_ns = task.run_ns();
    control.clock_shift_ns = maps::now_ns().wrapping_sub(task.sched_info().arrived_ns + run_ns);
    0
}
