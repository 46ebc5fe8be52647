//! On a host that switches too often for the scheduler's hooks to stay, little is lost.

use stalltrace_tests::*;

fn record(args: &[&str]) -> (Recording, Truth) {
    let (recording, truth) = trace(&mut Target::fixture("switches.c", args), &[]);
    assert_at_least("short waits a second", truth["short_waits_a_second"] as f64, 50_000.0);
    assert!(recording.json().views["off-cpu"].estimated, "the hooks never left");
    (recording, truth)
}

#[test]
fn one_long_wait_keeps_its_stack_its_length_and_its_holder() {
    let (recording, truth) = record(&["needle"]);
    let report = recording.json();
    let lock = report.lock("index_lock");
    assert!(lock.waiters[0].stack.has("search"), "{lock:#?}");
    assert!(lock.holders[0].stack.has("rebuild"), "{lock:#?}");
    assert_within("the wait", lock.max_wait_ns, truth["wait_ns"], 0.1);
    assert_within("its stack", recording.folded("off-cpu").whole("search"), truth["wait_ns"], 0.1);
}

#[test]
fn a_lock_with_only_short_waits_has_its_share_and_its_holder() {
    let (recording, truth) = record(&["lesser_lock", "10"]);
    let (blocked, queued) = (recording.folded("lock-wait"), recording.folded("run-queue"));
    let waited_ns = blocked.whole("search") + queued.under("search").total();
    assert_within("waiting in search", waited_ns, truth["wait_ns"], 0.15);
    let report = recording.json();
    assert!(report.lock("index_lock").holders[0].stack.has("update"), "{:#?}", report.locks);
    recording.assert_complete(0.99);
}

#[test]
fn a_quiet_host_and_exact_keep_the_hooks() {
    let (recording, truth) = trace(&mut Target::fixture("switches.c", &["needle"]), &["--exact"]);
    let report = recording.json();
    assert!(!report.views["off-cpu"].estimated);
    assert_within("the wait", report.lock("index_lock").wait_ns, truth["wait_ns"], 0.05);
    let (recording, _) = trace(&mut Target::fixture("rates.c", &["drowsy", "1"]), &[]);
    assert!(!recording.json().views["off-cpu"].estimated);
}
