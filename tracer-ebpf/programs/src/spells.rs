//! The books of one spell off the CPU.

use crate::maps::{self, SLEEPERS, element, load, offset, opaque, store};
use crate::output;
use crate::task::{Ids, TaskArgument, kernel};
use stalltrace_common::control::Control;
use stalltrace_common::events::{LongWait, kind};
use stalltrace_common::records::{
    self, LONG_WAIT_NS, NO_STACK, SLEEPER_TIME_SHIFT, SumKey, Thread, Unsummed, WaitClass, Who,
    sum_kind, wait_bucket,
};

/// In place of `throttled_before_ns`: the queue was throttled when the thread joined it.
const THROTTLED_THROUGHOUT: u64 = u64::MAX;

#[inline(always)]
fn sleeper(tid: u32) -> Option<&'static mut u64> {
    Some(&mut element(&SLEEPERS, 0)?[opaque(tid.into()) as usize % records::SLEEPERS])
}

#[inline(always)]
pub fn note_sleeper(tid: u32, now_ns: u64) {
    if let Some(slot) = sleeper(tid) {
        *slot = u64::from(tid) << 32 | u64::from((now_ns >> SLEEPER_TIME_SHIFT) as u32);
    }
}

#[inline(always)]
pub fn note_queue(control: &Control, thread: &mut Thread, task: TaskArgument) {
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
pub extern "C" fn switch_in(tid: u32, pid: u32, now_ns: u64) -> u32 {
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
    if stack == NO_STACK && throttled_ns == 0 && !class.may_be_lock() {
        let run = &mut thread.unsummed
            [opaque(class.flags.into()) as usize & WaitClass::PREEMPTED as usize];
        let sums = control.active_sums as u32;
        if run.class != class || run.sums != sums {
            sum_up(control, who, run);
            (run.class, run.sums) = (class, sums);
        }
        run.count += 1;
        run.blocked_ns += blocked_ns;
        run.queued_ns += now_ns - woken_ns;
        return 0;
    }
    let (kind, bucket) =
        (sum_kind::WAIT, if class.may_be_lock() { wait_bucket(blocked_ns) } else { 0 });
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

#[inline(always)]
pub fn sum_up(control: &Control, who: Who, run: &mut Unsummed) {
    if run.count != 0 {
        output::sum(control, &mut run.key(who)).into_iter().for_each(|sum| run.add_to(sum));
        (run.count, run.blocked_ns, run.queued_ns) = (0, 0, 0);
    }
}
