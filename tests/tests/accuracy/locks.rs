//! Which lock, how much waiting, and who held it: under default flags, with libc stripped.

use stalltrace_tests::*;
use std::path::Path;

/// The holder sleeps with the lock, and the others only take it and let go.
fn assert_convoy(program: &Path, args: &[&str], waiter: &str, holder: &str) -> json::Report {
    let (recording, truth) = trace(&mut Target::start(program, args), &[]);
    let report = expect::convoy(&recording, &truth, waiter, holder);
    let lock = &report.locks[0];
    assert_within("wait for the lock", lock.wait_ns, truth["wait_ns"], 0.05);
    // Waits without a stack are shared out among the stacks, and each share is rounded.
    assert_within("the histogram", lock.waits_in_histogram(), lock.waits, 0.02);
    recording.folded("lock-wait").assert_share("start_thread", 0.99);
    let held_ns = recording.folded("lock-holder").whole(holder);
    assert_within("the holder's time", held_ns, truth["wait_ns"], 0.1);
    report
}

fn in_c(fixture: Fixture) {
    let report = assert_convoy(&fixture.build(), &["mutex_convoy", "2"], "lookup", "evict");
    assert_eq!([&report.locks[0].name, &report.locks[1].name], ["cache_lock", "stats_lock"]);
    assert_eq!(report.findings[0].id, "lock-contention");
    assert_mentions(&report.findings[0].text, &["cache_lock", "evict"]);
    assert_convoy(&fixture.build(), &["rwlock_convoy", "2"], "search_index", "rebuild_index");
}

fn in_rust(kind: &str) {
    assert_convoy(&Fixture::rust("convoy", ""), &[kind], "convoy::lookup", "convoy::evict");
}

#[test]
fn a_mutex_and_an_rwlock() {
    in_c(Fixture::new("locks.c"));
}

#[test]
fn the_same_on_glibc_2_17() {
    in_c(Fixture::new("locks.c").on_old_glibc());
}

#[test]
fn rusts_mutex() {
    in_rust("std");
}

#[test]
fn rusts_rwlock() {
    in_rust("std-rwlock");
}

#[test]
fn parking_lot() {
    in_rust("parking_lot");
}

#[test]
fn a_holder_that_itself_waits() {
    expect::chain(&trace(&mut Target::fixture("locks.c", &["chain", "2"]), &[]).0.json());
}

#[test]
fn the_kernels_mmap_lock_has_its_holder() {
    let report = trace(&mut Target::fixture("locks.c", &["address_space", "2"]), &[]).0.json();
    let lock = report.lock_taken_by("map_page");
    assert!(lock.holders[0].stack.has("populate"), "{lock:#?}");
}

#[test]
fn waits_that_our_probes_cause_are_not_the_programs() {
    let (recording, _) =
        trace(&mut Target::fixture("locks.c", &["alone", "3"]), &["--budget", "50"]);
    let report = recording.json();
    assert!(report.locks.is_empty(), "{:#?}", report.locks);
    assert!(report.views["alloc-calls"].estimated, "the probes were never armed and disarmed");
}

#[test]
fn a_malloc_arena() {
    let mut crowded = command(Fixture::new("locks.c").build(), ["arena", "3"]);
    let (recording, _) = trace(&mut Target::spawn(crowded.env("MALLOC_ARENA_MAX", "1")), &[]);
    let report = recording.json();
    let lock = &report.locks[0];
    assert_eq!(lock.kind, "malloc-arena");
    assert!(lock.holders[0].stack.has("allocate_in_arena"), "{lock:#?}");
    assert_mentions(&report.finding("arena-contention").advice, &["arena_max"]);
}

#[test]
fn a_holder_among_thousands_of_sleepers_has_its_own_stack() {
    let program = Fixture::new("locks.c").flags("-foptimize-sibling-calls").build();
    let mut target = Target::start(&program, &["many_sleepers"]);
    let tracer = Tracer::attach(target.pid(), &[]);
    // By then the budget takes few stacks.
    sleep_ms(700);
    target.work();
    let recording = tracer.stop();
    assert_eq!(recording.json().findings[0].id, "lock-contention");
    assert_mentions(&recording.stdout, &["Because  parse_config"]);
}
