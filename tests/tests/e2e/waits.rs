//! Blocked time is counted once, classed by its reason, and kept apart from waiting for a CPU.

use stalltrace_tests::*;
use std::fs;

fn record(args: &[&str]) -> (Recording, Truth) {
    trace(&mut Target::fixture("waits.c", args), EVERY_WAIT)
}

const MS: u64 = 1_000_000;

#[test]
fn sleeps_and_lock_waits_lie_within_the_programs_own_times() {
    let (recording, truth) = record(&["known"]);
    let (blocked, locked) = (recording.folded("off-cpu"), recording.folded("lock-wait"));
    assert_between("sleeping", blocked.whole("take_turns;nap"), 40 * 100 * MS, truth["sleep_ns"]);
    let least_ns = truth["wait_ns"] - recording.folded("run-queue").whole("acquire");
    assert_between("lock-wait", locked.whole("take_turns;acquire"), least_ns, truth["wait_ns"]);
    assert_eq!(blocked.whole("acquire"), locked.whole("acquire"));
    blocked.under("nap").assert_share("*nanosleep_[k]", 1.0);
}

#[test]
fn each_wait_has_its_reason_and_its_waker() {
    let (recording, _) = record(&["reasons"]);
    let (report, blocked) = (recording.json(), recording.folded("off-cpu"));
    for reason in ["condition", "poll", "network"] {
        blocked.assert_has(&format!("on_{reason}"));
        assert_within(reason, report.wait_ns(reason), blocked.whole(&format!("on_{reason}")), 0.05);
    }
    // The main thread has waits of these kinds as well.
    for reason in ["sleep", "pipe"] {
        blocked.assert_has(&format!("on_{reason}"));
        assert!(report.wait_ns(reason) >= blocked.whole(&format!("on_{reason}")), "{reason}");
    }
    assert!(report.wait_ns("join") > 0, "{:#?}", report.waits);
    // An interrupt delivers the packet.
    let woken_ns = recording.folded("wakers").whole("reasons;wake_everyone");
    let ended_ns = blocked.whole("on_condition") + blocked.whole("on_pipe");
    assert_within("waits that wake_everyone ended", woken_ns, ended_ns, 0.05);
}

#[test]
fn a_flush_waits_for_the_disk_and_a_read_of_a_mapping_for_a_page_fault() {
    let (recording, truth) = record(&["disk", env!("CARGO_TARGET_TMPDIR")]);
    let report = recording.json();
    for (reason, site) in [("disk", "write_through"), ("page-fault", "fault_in")] {
        recording.folded("off-cpu").assert_has(site);
        assert!(report.wait_ns(reason) > 0, "{:#?}", report.waits);
    }
    let waited_ns = report.wait_ns("disk") + report.wait_ns("page-fault");
    assert_at_most(
        "their part",
        waited_ns as f64 / (truth["write_through"] + truth["fault_in"]) as f64,
        1.05,
    );
}

#[test]
fn a_thread_asleep_since_before_the_attach_is_shown_and_not_woken() {
    let target = Target::fixture("waits.c", &["asleep"]);
    let switches = || -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", target.pid())).unwrap();
        let statuses: String = threads
            .map(|t| fs::read_to_string(t.unwrap().path().join("status")).unwrap())
            .collect();
        statuses.lines().filter(|line| line.contains("ctxt_switches")).map(Into::into).collect()
    };
    sleep_ms(100);
    let before = switches();
    let recording = Tracer::attach(target.pid(), &["-d", "1"]).finish();
    assert_eq!(switches(), before, "a thread was woken");
    let asleep_ns = recording.folded("off-cpu").whole("sleep_forever;pause");
    assert_within("asleep", asleep_ns, recording.json().duration_ns, 0.05);
}

#[test]
fn each_of_a_crowd_that_slept_before_the_attach_has_its_own_stack() {
    let target = Target::fixture("waits.c", &["crowd"]);
    for duration in ["200ms", "1s"] {
        let recording = Tracer::attach(target.pid(), &["-d", duration]).finish();
        let (blocked, duration_ns) = (recording.folded("off-cpu"), recording.json().duration_ns);
        for (site, threads) in [("sleep_for_long", 80), ("sleep_for_longer", 20)] {
            assert_within(site, blocked.whole(site), threads * duration_ns, 0.02);
        }
    }
}

#[test]
fn waits_that_end_on_another_cpu_or_never_are_counted_once() {
    let mut target = Target::fixture("waits.c", &["migrating"]);
    let tracer = Tracer::attach(target.pid(), EVERY_WAIT);
    let truth = target.work();
    sleep_ms(500);
    let recording = tracer.stop();
    let (blocked, queued) = (recording.folded("off-cpu"), recording.folded("run-queue"));
    let least_ns = truth["wait_ns"] - queued.whole("await_bell");
    assert_between("migrating waits", blocked.whole("await_bell"), least_ns, truth["wait_ns"]);
    let rest_ns = recording.json().duration_ns - truth["wait_ns"];
    assert_between("the open wait", blocked.whole("sleep_forever"), 400 * MS, rest_ns);
}

#[test]
fn more_busy_threads_than_cpus_queue_and_do_not_block() {
    let (recording, truth) =
        trace(&mut Target::fixture("waits.c", &["busy", "6"]), &["--exact", "--only", "wait,cpu"]);
    let queued_ns = recording.folded("run-queue").whole("crunch");
    // Whatever else runs, the six share one CPU for two seconds.
    assert_between("run-queue", queued_ns, 5 * 1800 * MS, truth["runnable_ns"]);
    let blocked_ns = recording.folded("off-cpu").under("crunch").total();
    assert_at_most("blocked against queued", blocked_ns as f64 / queued_ns as f64, 0.01);
    let report = recording.json();
    report.finding("cpu-starvation");
    report.assert_no_finding("cpu-throttling");
}

#[test]
fn a_launched_command_under_a_cpu_quota_is_throttled() {
    let report = launch_under_cpu_quota().json();
    assert_eq!(report.findings[0].id, "cpu-throttling");
}
