//! One incident is one finding, however many parts of the load it holds up.

use super::*;

const SLEEP: Cause = Cause::Wait(WaitReason::Sleep);

/// A new thread waits for a new lock in `waiter`, for `seconds`, and `holder` holds it.
fn queue(b: &mut Builder, name: &str, waiter: &str, holder: &str, seconds: u64) -> Cause {
    let (lock, ns) = (b.lock(Some(name), LockKind::Mutex, 50 * MS), seconds * SECOND);
    b.thread(101 + b.capture.threads.len() as u32, "worker");
    b.wait(&format!("main;{waiter};pthread_mutex_lock"), lock, 400, ns);
    b.add(|t| &mut t.holders, &format!("main;{holder};pthread_mutex_unlock"), lock, 400, ns);
    lock
}

/// The holder of the latest lock was blocked for a part of that lock's waiting.
fn meanwhile(b: &mut Builder, cause: Cause, stack: &str, wait_ns: u64) {
    let stack = Some(b.stack(stack));
    b.capture.locks.last_mut().unwrap().holder_waits.push(HolderWait { cause, stack, wait_ns });
}

#[test]
fn a_chain_of_any_length_is_one_finding_about_its_last_lock() {
    let (mut b, flush) = (Builder::default(), "main;step0;libc.so.6!fsync;io_schedule_[k]");
    b.wait(flush, DISK, 400, 7 * SECOND);
    let mut awaited = (DISK, flush.to_owned());
    for depth in 1..=5 {
        let (waiter, holder) = (format!("step{depth}"), format!("step{}", depth - 1));
        let lock = queue(&mut b, &format!("lock{depth}"), &waiter, &holder, 4 + depth);
        meanwhile(&mut b, awaited.0, &awaited.1, (3 + depth) * SECOND);
        awaited = (lock, format!("main;{waiter};pthread_mutex_lock"));
    }
    let words = [
        "on lock5",
        "step2 (from main) held lock3",
        "the disk (fsync)",
        "Have step0 let go of lock1",
    ];
    let finding = only(&b, "lock-contention", &words);
    assert_eq!((finding.chain.len(), finding.share), (6, Some(1.0)));
}

#[test]
fn a_holders_sleep_is_part_of_its_locks_finding_unless_it_is_far_larger() {
    let with_sleep = |seconds: u64| {
        let (mut b, sleep) = (Builder::default(), "main;save;retry;libc.so.6!nanosleep");
        b.wait("main;libc.so.6!accept", Cause::Wait(WaitReason::Network), 100, SECOND);
        b.wait(sleep, SLEEP, 400, seconds * SECOND);
        queue(&mut b, "table_lock", "look_up", "save", 4);
        meanwhile(&mut b, SLEEP, sleep, SECOND);
        ids(&b)
    };
    assert_eq!(with_sleep(2), ["lock-contention"]);
    assert_eq!(with_sleep(9), ["long-wait", "lock-contention"]);
}

#[test]
fn two_locks_with_holders_of_their_own_are_two_findings() {
    let mut b = Builder::default();
    queue(&mut b, "table_lock", "look_up", "save", 8);
    queue(&mut b, "log_lock", "log", "rotate", 6);
    assert_eq!(ids(&b), ["lock-contention"; 2]);
}

#[test]
fn those_behind_a_deadlock_are_its_symptoms() {
    let mut b = Builder::default();
    let mut cycle = Vec::new();
    for (name, waiter, holder) in [("a", "debit", "credit"), ("b", "credit", "debit")] {
        let Cause::Lock(waits_for) = queue(&mut b, name, waiter, holder, 10) else {
            unreachable!()
        };
        let stack = b.stack(&format!("main;{waiter};pthread_mutex_lock"));
        cycle.push(DeadlockedThread { thread: b.thread, stack, waits_for });
    }
    b.capture.deadlocks.push(Deadlock { cycle });
    queue(&mut b, "outer", "audit", "debit", 10);
    meanwhile(&mut b, Cause::Lock(LockId(1)), "main;credit;pthread_mutex_lock", 10 * SECOND);
    assert_eq!(only(&b, "deadlock", &["33% on outer"]).share, Some(1.0));
}

#[test]
fn those_who_wait_for_an_arena_while_it_is_consolidated_are_that_findings() {
    let with_pause = |pause_ns: u64| {
        let mut b = busy(1);
        let path = b.slow_path("malloc_consolidate", pause_ns);
        b.slow("main;rebuild;malloc;malloc_consolidate", path, 10, 10 * pause_ns);
        queue(&mut b, "main_arena", "fill;malloc", "rebuild;malloc", 2);
        b.capture.locks[0].kind = LockKind::MallocArena;
        ids(&b)
    };
    assert_eq!(with_pause(200 * MS), ["fastbin-consolidation"]);
    assert_eq!(with_pause(20 * MS), ["arena-contention", "fastbin-consolidation"]);
}

#[test]
fn an_estimate_that_rests_on_too_little_raises_nothing() {
    let on_samples = |observations: u32| {
        let mut b = busy(1);
        b.cpu("main;serve;put;exc_page_fault_[k]", 1500 * MS).observations = observations;
        ids(&b).len()
    };
    assert_eq!([on_samples(150), on_samples(2)], [1, 0]);
}

#[test]
fn the_run_queue_is_a_spins_doing_only_if_cpus_are_short() {
    let percent_on = |cpus| {
        let mut b = Builder::default();
        b.capture.cpus = cpus;
        b.cpu("main;serve", 7 * SECOND);
        b.add(|t| &mut t.run_queue, "main;serve", Cause::None, 5000, 5 * SECOND);
        for tid in [101, 102] {
            b.thread(tid, "worker");
            b.cpu("main;count;libc.so.6!pthread_spin_lock", 1500 * MS);
        }
        let finding = only(&b, "lock-contention", &["2 threads spun"]);
        (100.0 * finding.share.unwrap()).round() as u64
    };
    assert_eq!([1, 4].map(percent_on), [53, 20]);
}
