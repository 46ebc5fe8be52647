//! Which lock, how much waiting, and who held it: from every event, with libc stripped.

use stalltrace_tests::*;

fn record(args: &[&str]) -> (Recording, Truth) {
    trace(&mut Target::fixture("locks.c", args), EVERY_WAIT)
}

fn rust_convoy(kind: &str) -> json::Lock {
    let (recording, truth) =
        trace(&mut Target::start(&Fixture::rust("convoy", ""), &[kind]), EVERY_WAIT);
    expect::convoy(&recording, &truth, "convoy::lookup", "convoy::evict").locks.remove(0)
}

#[test]
fn a_mutex_leads_by_name_past_100_idle_workers() {
    let (recording, truth) = record(&["mutex_convoy", "1"]);
    let report = expect::convoy(&recording, &truth, "lookup", "evict");
    let lock = &report.locks[0];
    assert_eq!((lock.name.as_str(), lock.kind.as_str()), ("cache_lock", "mutex"));
    assert_eq!(report.locks[1].name, "stats_lock");
    assert!(lock.max_wait_ns > 50_000_000 && lock.max_wait_ns < report.duration_ns);
    assert!(!report.views["lock-holder"].estimated);
    assert_eq!(lock.waits_in_histogram(), lock.waits);
    assert_eq!(report.findings[0].id, "lock-contention");
    assert_mentions(&report.findings[0].text, &["cache_lock", "evict"]);

    let position = |name| recording.stdout.find(name).unwrap_or(usize::MAX);
    assert!(position("cache_lock") < position("idle_worker"));
    let idle_ns = recording.folded("off-cpu").whole("idle_worker");
    assert_within("idle time", idle_ns, 100 * report.duration_ns, 0.001);
}

#[test]
fn an_rwlock() {
    let (recording, truth) = record(&["rwlock_convoy", "1"]);
    let lock = &expect::convoy(&recording, &truth, "search_index", "rebuild_index").locks[0];
    assert_eq!((lock.name.as_str(), lock.kind.as_str()), ("index_lock", "rwlock"));
}

#[test]
fn rusts_mutex() {
    let lock = rust_convoy("std");
    assert_eq!((lock.name.as_str(), lock.kind.as_str()), ("convoy::CACHE_LOCK", "mutex"));
}

#[test]
fn rusts_rwlock() {
    let lock = rust_convoy("std-rwlock");
    assert_eq!((lock.name.as_str(), lock.kind.as_str()), ("convoy::INDEX_LOCK", "rwlock"));
}

#[test]
fn parking_lot_is_known_by_the_code_that_takes_it() {
    assert_mentions(&rust_convoy("parking_lot").name, &["convoy::"]);
}

#[test]
fn the_locks_of_cpp() {
    let report = trace(&mut Target::fixture("objects.cpp", &["locks"]), EVERY_WAIT).0.json();
    for (name, kind, user) in
        [("shop::till", "mutex", "pay"), ("shop::catalogue", "rwlock", "reprice")]
    {
        let lock = report.lock(name);
        assert_eq!(lock.kind, kind);
        assert!(lock.waiters[0].stack.has(user) && lock.holders[0].stack.has(user), "{lock:#?}");
    }
}

#[test]
fn members_heap_locks_semaphores_and_files() {
    let (recording, truth) = record(&["kinds", "1"]);
    let report = recording.json();
    assert_eq!(report.lock_taken_by("take_member").name, "pool+0x40");

    let nameless = report.lock_taken_by("take_nameless");
    assert_eq!(nameless.address, Some(format!("{:#x}", truth["on_heap"])));
    assert_mentions(&nameless.name, &["take_nameless|hold"]);

    let semaphore = report.lock_taken_by("take_permit");
    assert_eq!((semaphore.name.as_str(), semaphore.kind.as_str()), ("permits", "semaphore"));
    for function in ["take_flock", "take_range"] {
        assert_eq!(report.lock_taken_by(function).kind, "file", "{function}");
    }
}

#[test]
fn the_kernels_mmap_lock() {
    let report = record(&["address_space", "1"]).0.json();
    let lock = report.lock_taken_by("map_page");
    assert_eq!(lock.kind, "kernel");
    assert_mentions(&lock.name, &["mmap"]);
    assert!(lock.holders.iter().any(|holder| holder.stack.has("populate")), "{lock:#?}");
}

#[test]
fn a_holder_that_itself_waits() {
    expect::chain(&record(&["chain", "2"]).0.json());
}

#[test]
fn a_deadlock_from_before_the_attach() {
    let target = Target::fixture("locks.c", &["deadlock"]);
    expect::deadlock(&Tracer::attach(target.pid(), &["-d", "1"]).finish().json());
}

/// By the time that a recording has stopped, the longest waiter at its end has got the lock.
#[test]
fn threads_that_take_turns_are_in_no_deadlock() {
    let mut target = Target::fixture("locks.c", &["turns", "6"]);
    target.go();
    for _ in 0..3 {
        let report = Tracer::attach(target.pid(), &["-d", "1"]).finish().json();
        assert!(
            report.lock("cache_lock").waits > 0 && report.deadlocks.is_empty(),
            "{:#?}",
            report.deadlocks
        );
    }
}

/// `refused` is the number of threads to which the kernel has refused their lock.
fn deadlock_of_inheriting_mutexes(refused: &str) {
    let target = Target::fixture("odd_waits.c", &["inheriting", refused]);
    let report = Tracer::attach(target.pid(), &["-d", "1"]).finish().json();
    assert_eq!(report.findings[0].id, "deadlock");
    report.assert_no_finding("lock-contention");
    for (function, lock) in [("steer", "sensor_lock"), ("calibrate", "motor_lock")] {
        let cycle = &report.deadlocks[0].cycle;
        assert!(cycle.iter().any(|t| t.stack.has(function) && t.waits_for == lock), "{cycle:#?}");
    }
}

#[test]
fn a_deadlock_of_mutexes_that_inherit_priority() {
    deadlock_of_inheriting_mutexes("1");
}

#[test]
fn the_same_when_both_threads_close_the_cycle_at_once() {
    deadlock_of_inheriting_mutexes("2");
}

#[test]
fn the_bound_on_locks_is_said() {
    let (recording, _) = trace(&mut Target::fixture("odd_waits.c", &["countless"]), EVERY_WAIT);
    assert_mentions(&recording.json().warnings.concat(), &["20000 locks"]);
}

#[test]
fn two_files_on_one_descriptor_are_two_locks() {
    let dir = scratch();
    let mut target = Target::fixture("odd_waits.c", &["two_files", dir.path().to_str().unwrap()]);
    let report = trace(&mut target, EVERY_WAIT).0.json();
    for file in ["index.lock", "journal.lock"] {
        let lock = report.locks.iter().find(|lock| lock.name.ends_with(file));
        assert_eq!(lock.map(|lock| lock.waits), Some(1), "{file}: {:#?}", report.locks);
    }
}
