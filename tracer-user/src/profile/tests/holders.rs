use super::*;
use crate::capture::WaitReason;

#[test]
fn a_slow_holder_gets_the_time_of_all_who_queued_behind_it() {
    let mut script = Script::new();
    let (first, second) = (script.on_mutex(OTHER, "read", 64), script.on_mutex(THIRD, "read", 64));
    script.woken(&first, (10, 100), WORKER, "evict;pthread_mutex_unlock");
    script.woken(&second, (20, 101), OTHER, "read;pthread_mutex_unlock");
    let capture = script.finish(200);
    assert_eq!(
        totals(&capture, &capture.tables.holders),
        [("evict", 0, 170 * MS), ("read", 0, MS)]
    );
}

#[test]
fn a_timeout_releases_nothing_so_its_time_goes_to_the_next_release() {
    let mut script = Script::new();
    let waiter = script.on_mutex(OTHER, "read", 64);
    script.woken(&waiter, (0, 100), THIRD, "bystander;hrtimer_interrupt_[k]");
    script.woken(&waiter, (101, 150), WORKER, "evict;pthread_mutex_unlock");
    let capture = script.finish(200);
    assert_eq!(totals(&capture, &capture.tables.holders), [("evict", 0, 149 * MS)]);
}

#[test]
fn what_the_holder_itself_waited_for_explains_its_part_of_the_waiting() {
    let mut script = Script::new();
    let flush = script.waiter(WORKER, "evict;fsync;io_schedule_[k]", WaitClass::UNINTERRUPTIBLE, 0);
    script.woken(&flush, (20, 95), THIRD, "idle;hrtimer_interrupt_[k]");
    let waiter = script.on_mutex(OTHER, "read", 64);
    script.woken(&waiter, (0, 100), WORKER, "evict;pthread_mutex_unlock");
    let wait = script.finish(200).locks[0].holder_waits[0];
    assert_eq!((wait.cause, wait.wait_ns), (Cause::Wait(WaitReason::Disk), 75 * MS));
}

#[test]
fn a_holders_wait_without_a_stack_does_not_get_that_of_an_idle_thread() {
    let mut script = Script::new();
    let idle = script.waiter(THIRD, "idle;nanosleep;do_nanosleep_[k]", 0, 0);
    script.woken(&idle, (0, 10), THIRD, "idle;hrtimer_interrupt_[k]");
    let own = Waiter { thread: WORKER, stack: stalltrace_common::records::NO_STACK, ..idle };
    script.woken(&own, (20, 95), THIRD, "idle;hrtimer_interrupt_[k]");
    let waiter = script.on_mutex(OTHER, "read", 64);
    script.woken(&waiter, (0, 100), WORKER, "evict;pthread_mutex_unlock");
    let wait = script.finish(200).locks[0].holder_waits[0];
    assert_eq!((wait.stack, wait.wait_ns), (None, 75 * MS));
}

#[test]
fn sampled_wake_ups_are_scaled_to_the_exact_waiting_time() {
    let mut script = Script::new();
    let waiter = script.on_mutex(OTHER, "read", 64);
    for (instant_ms, holder) in [(100, "evict"), (200, "evict"), (300, "evict"), (400, "insert")] {
        script.wake(&waiter, (instant_ms - 1, instant_ms + 1), (WORKER, holder), 100 * MS);
    }
    script.wait(&waiter, 500, 700);
    let capture = script.finish(1000);
    assert_eq!(
        totals(&capture, &capture.tables.holders),
        [("evict", 0, 150 * MS), ("insert", 0, 50 * MS)]
    );
    assert!(capture.tables.holders.unwrap().estimated);
}

#[test]
fn one_long_hold_keeps_its_own_time_among_short_ones_that_were_seldom_sampled() {
    let mut script = Script::new();
    let waiter = script.on_mutex(OTHER, "read", 64);
    script.wake(&waiter, (199, 201), (WORKER, "insert"), 200 * MS);
    script.woken(&waiter, (1000, 1200), THIRD, "evict");
    [200, 600, 1210].into_iter().for_each(|at_ms| script.summed(&waiter, at_ms, 20, 2 * MS, 0));
    let capture = script.finish(2000);
    let expected = [("evict", 0, 200 * MS), ("insert", 0, 120 * MS)];
    assert_eq!(totals(&capture, &capture.tables.holders), expected);
}

#[test]
fn owner_fields_give_the_holders_of_open_waits_and_their_cycle() {
    let mut script = Script::new();
    for (thread, site, address, owner) in
        [(WORKER, "debit", 64, OTHER), (OTHER, "credit", 128, WORKER)]
    {
        // The word after the futex counts recursions, and only happens to equal a thread's id.
        let (waiter, owners) = (
            script.on_mutex(thread, site, address),
            vec![(address + 4, Owner::Thread(THIRD)), (address + 8, Owner::Thread(owner))],
        );
        script.open_waits.push(OpenWait { waiter, interval: interval(0, 500), owners });
    }
    let capture = script.finish(500);
    let cycle = capture.deadlocks[0].cycle.iter().map(|stuck| root(&capture, stuck.stack));
    assert_eq!(cycle.collect::<Vec<_>>(), ["debit", "credit"]);
    assert_eq!(
        totals(&capture, &capture.tables.holders),
        [("credit", 0, 500 * MS), ("debit", 0, 500 * MS)]
    );
}

#[test]
fn among_locks_of_one_name_the_queue_is_charged_to_its_head() {
    let mut script = Script::new();
    let waits = "update;ObjectMonitor::enter;pthread_cond_wait";
    let [first, second] =
        [OTHER, THIRD].map(|thread| script.waiter(thread, waits, WaitClass::FUTEX, 64));
    script.woken(&first, (0, 100), WORKER, "commit;pthread_cond_signal");
    script.woken(&second, (10, 101), OTHER, "update;pthread_cond_signal");
    let capture = script.finish(200);
    assert_eq!(
        totals(&capture, &capture.tables.holders),
        [("commit", 0, 190 * MS), ("update", 0, MS)]
    );
}
