//! Adds up each interval that a thread spends off the CPU.

use crate::maps::{self, load, offset, opaque, store};
use crate::output;
use crate::task::{Ids, Task, TaskArgument, kernel};
use core::hint::cold_path;
use stalltrace_common::control::{Control, Probe};
use stalltrace_common::events::{LongWait, kind};
use stalltrace_common::records::{
    LONG_WAIT_NS, NO_STACK, SumKey, Thread, Unsummed, WaitClass, Who, sum_kind, wait_bucket,
};
use stalltrace_common::shared::{SLEEPER_ON_MUTEX, SLEEPER_TIME_SHIFT};

/// In place of `throttled_before_ns`: the queue was throttled when the thread joined it.
const THROTTLED_THROUGHOUT: u64 = u64::MAX;

/// Tells userspace to look at the thread, if it is still off the CPU in a while.
#[inline(always)]
pub fn note_sleeper(thread: &Thread, since_ns: u64) {
    let mark = if thread.class.has(WaitClass::LOCKED_VALUE) { SLEEPER_ON_MUTEX } else { 0 };
    *maps::sleeper_slot(thread.who.tid) =
        mark | u64::from(thread.who.tid) << 32 | u64::from((since_ns >> SLEEPER_TIME_SHIFT) as u32);
}

#[inline(always)]
pub fn note_queue(control: &Control, thread: &mut Thread, task: TaskArgument) {
    if control.watch_throttling != 0 {
        cold_path();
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

/// Ends an interval off the CPU, and adds it up. Most are like the thread's last one.
#[inline(always)]
pub fn switch_in(control: &Control, thread: &mut Thread, now_ns: u64) {
    let since_ns = thread.since_ns;
    if since_ns == 0 || since_ns > now_ns {
        return;
    }
    if thread.woken_ns < since_ns && !thread.class.has(WaitClass::PREEMPTED) {
        cold_path();
        // Either the wake-up raced ahead of the switch, or the kernel skipped its hook.
        thread.woken_ns = if load(&thread.woken_early) != 0 { since_ns } else { now_ns };
    }
    thread.woken_early = 0;
    store(&mut thread.since_ns, 0);
    thread.off_cpu_ns += now_ns - since_ns;
    if control.report_waits == 0 {
        return;
    }
    let woken_ns = woken_ns(thread, since_ns, now_ns);
    let plain = thread.stack | thread.cfs_rq | control.hook_window_weight == 0
        && thread.odds != 0
        && !is_reported_alone(control, thread, now_ns - since_ns);
    let class = thread.class;
    let run = run_of(thread);
    if plain && run.class == class && run.sums == control.active_sums as u32 {
        run.add(woken_ns - since_ns, now_ns - woken_ns);
    } else {
        book_interval(thread.who.tid, thread.who.pid, since_ns, now_ns);
    }
}

/// A kernel may skip a hook. If the running thread's interval is still open, the kernel's own account
/// tells when that ended.
#[inline(always)]
pub fn end_open_interval(control: &Control, thread: &mut Thread) {
    if thread.since_ns != 0 && thread.unhooked == 0 {
        cold_path();
        let arrived_ns = arrival_ns();
        switch_in(control, thread, arrived_ns.max(thread.since_ns));
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn arrival_ns() -> u64 {
    maps::now_ns().saturating_sub(Task::current().run_ns())
}

/// A preemption has no time blocked.
#[inline(always)]
fn woken_ns(thread: &Thread, since_ns: u64, now_ns: u64) -> u64 {
    load(&thread.woken_ns).max(since_ns).min(now_ns)
}

/// A wait from before the attach has its stack in userspace, as a long one may.
#[inline(always)]
pub fn is_reported_alone(control: &Control, thread: &Thread, length_ns: u64) -> bool {
    let is_long = length_ns >= LONG_WAIT_NS
        && (thread.class.may_be_lock() || length_ns - LONG_WAIT_NS >= control.longer_wait_ns);
    is_long || thread.last_switch_ns == 0
}

#[inline(always)]
fn run_of(thread: &mut Thread) -> &mut Unsummed {
    &mut thread.unsummed[opaque(thread.class.flags.into()) as usize & WaitClass::PREEMPTED as usize]
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn book_interval(tid: u32, pid: u32, since_ns: u64, now_ns: u64) -> u32 {
    let control = maps::control();
    let Some(thread) = (Ids { tid, pid }).watched_thread() else { return 0 };
    let (who, class, stack) = (thread.who, thread.class, thread.stack);
    let woken_ns = woken_ns(thread, since_ns, now_ns);
    let throttled_ns = throttled_ns(thread, now_ns - woken_ns);
    // A tree of calls learns of a wait from its wake-up, unless no hook saw that.
    let is_news = woken_ns == now_ns && load(&control.steady[Probe::Function as usize]) != 0;
    if is_news || is_reported_alone(control, thread, now_ns - since_ns) {
        let (kind, running_ns) = (kind::LONG_WAIT, now_ns);
        let wait = LongWait {
            kind,
            who,
            class,
            stack,
            request: thread.request(),
            since_ns,
            woken_ns,
            running_ns,
            throttled_ns,
        };
        if output::send(&wait) {
            return 0;
        }
    }
    let blocked_ns = woken_ns - since_ns;
    if thread.odds == 0 {
        // Only userspace can know what it was for, from a census's sample of it.
        let is_preemption = u64::from(class.has(WaitClass::PREEMPTED));
        let times_ns = [blocked_ns, now_ns - woken_ns - throttled_ns, throttled_ns];
        // Inline, so that it reuses this frame. A call would add its own to those of `sched_switch`.
        add_unattributed_inline(control, who, (1 - is_preemption, is_preemption), times_ns);
        return 0;
    }
    // The waits of a window are examples for those that the hooks miss, so their lengths matter.
    let window = u32::from(control.hook_window_weight != 0);
    let has_bucket = window != 0 || class.may_be_lock();
    if stack == NO_STACK && throttled_ns == 0 && !has_bucket {
        let run = run_of(thread);
        let sums = control.active_sums as u32;
        if run.class != class || run.sums != sums {
            sum_up(control, who, run);
            (run.class, run.sums) = (class, sums);
        }
        run.add(blocked_ns, now_ns - woken_ns);
        return 0;
    }
    let (kind, bucket) = (sum_kind::WAIT, if has_bucket { wait_bucket(blocked_ns) } else { 0 });
    let mut key =
        SumKey { who, stack, request: thread.request(), class, window, cpu: 0, kind, bucket };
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

/// Adds waits and preemptions whose causes no hook saw: their times blocked, queued and throttled.
#[inline(always)]
pub fn add_unattributed(
    who: Who,
    (sleeps, preemptions): (u64, u64),
    [blocked, queued, throttled]: [u64; 3],
) {
    sum_unattributed(
        Ids { tid: who.tid, pid: who.pid }.word(),
        sleeps << 32 | preemptions & u64::from(u32::MAX),
        blocked,
        queued,
        throttled,
    );
}

/// A call of its own keeps the key off its callers' stacks, and takes only five words.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn sum_unattributed(
    ids: u64,
    counts: u64,
    blocked_ns: u64,
    queued_ns: u64,
    throttled_ns: u64,
) -> u32 {
    let Some(thread) = Ids::from_word(ids).watched_thread() else { return 0 };
    let counts = (counts >> 32, counts & u64::from(u32::MAX));
    add_unattributed_inline(
        maps::control(),
        thread.who,
        counts,
        [blocked_ns, queued_ns, throttled_ns],
    );
    0
}

#[inline(always)]
fn add_unattributed_inline(
    control: &mut Control,
    who: Who,
    (sleeps, preemptions): (u64, u64),
    [blocked_ns, queued_ns, throttled_ns]: [u64; 3],
) {
    let mut key = SumKey { who, kind: sum_kind::UNATTRIBUTED, ..SumKey::default() };
    if let Some(sum) = output::sum(control, &mut key) {
        sum.count += sleeps;
        sum.count_passed_over += preemptions;
        sum.value += blocked_ns;
        sum.queued_ns += queued_ns;
        sum.throttled_ns += throttled_ns;
    }
}

#[inline(always)]
pub fn sum_up(control: &mut Control, who: Who, run: &mut Unsummed) {
    if run.count != 0 {
        output::sum(control, &mut run.key(who)).into_iter().for_each(|sum| run.add_to(sum));
        (run.count, run.blocked_ns, run.queued_ns) = (0, 0, 0);
    }
}
