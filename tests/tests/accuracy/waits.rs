//! Under default flags, times blocked and queued agree with the programs' own clocks.

use stalltrace_tests::*;
use std::time::Instant;

fn record(args: &[&str]) -> (Recording, Truth) {
    trace(&mut Target::fixture("waits.c", args), &[])
}

#[test]
fn sleeps_and_lock_waits_match_the_programs_own_clock() {
    let (recording, truth) = record(&["known"]);
    let (blocked, locked) = (recording.folded("off-cpu"), recording.folded("lock-wait"));
    assert_within("sleeping", blocked.whole("take_turns;nap"), truth["sleep_ns"], 0.05);
    assert_within("blocked on the lock", blocked.whole("acquire"), truth["wait_ns"], 0.05);
    assert_within("lock-wait", locked.total(), truth["wait_ns"], 0.05);
    locked.assert_share("take_turns;acquire", 0.99);
    blocked.under("nap").assert_share("*nanosleep_[k]", 0.99);
}

/// It has an edge only on a kernel that skips a hook now and then.
#[test]
fn exact_counts_every_sleep_that_the_kernel_does() {
    let (recording, truth) = trace(&mut Target::fixture("waits.c", &["dozing"]), EVERY_WAIT);
    let capture = unpack(recording.capture());
    let capture: serde_json::Value = serde_json::from_str(&capture).unwrap();
    let waits = capture["tables"]["off_cpu"]["samples"].as_array().unwrap().iter();
    let sleeps = waits.filter(|sample| sample["cause"]["wait"] == "sleep");
    assert_eq!(sleeps.filter_map(|sample| sample["count"].as_u64()).sum::<u64>(), truth["sleeps"]);
}

#[test]
fn each_wait_has_its_reason_and_its_waker() {
    let (recording, _) = record(&["reasons"]);
    let report = recording.json();
    for reason in ["condition", "sleep", "poll", "network", "join"] {
        assert_within(reason, report.wait_ns(reason), 500_000_000, 0.15);
    }
    // The main thread waits for the test on a pipe as well.
    assert!(report.wait_ns("pipe") > 450_000_000, "{:#?}", report.waits);
    assert_at_most("ms of lock-wait", report.views["lock-wait"].total as f64 / 1e6, 20.0);
    // The condition and the pipe. An interrupt delivers the packet.
    let woken_ns = recording.folded("wakers").whole("reasons;wake_everyone");
    assert_within("waits that wake_everyone ended", woken_ns, 1_000_000_000, 0.15);
}

#[test]
fn disk_waits_and_page_faults() {
    let (recording, truth) = record(&["disk", env!("CARGO_TARGET_TMPDIR")]);
    let (report, queued) = (recording.json(), recording.folded("run-queue"));
    for (reason, site) in [("disk", "write_through"), ("page-fault", "fault_in")] {
        assert_within(
            reason,
            report.wait_ns(reason) + queued.under(site).total(),
            truth[site],
            0.25,
        );
    }
}

#[test]
fn each_long_wait_keeps_its_stack_among_short_ones() {
    let (recording, truth) = record(&["needles"]);
    assert_at_least("short waits a second", truth["short_waits_a_second"] as f64, 50_000.0);
    // One missed of the ten would be 10%.
    let found_ns = recording.folded("off-cpu").whole("main;needles;rare_wait");
    assert_within("the long waits", found_ns, truth["wait_ns"], 0.05);
}

#[test]
fn waits_that_end_on_another_cpu_or_never_are_counted_once() {
    let mut target = Target::fixture("waits.c", &["migrating"]);
    let tracer = Tracer::attach(target.pid(), &[]);
    let truth = target.work();
    let open_since = Instant::now();
    sleep_ms(2000);
    let open_ns = open_since.elapsed().as_nanos() as u64;
    let blocked = tracer.stop().folded("off-cpu");
    assert_within("migrating waits", blocked.whole("await_bell"), truth["wait_ns"], 0.05);
    assert_within("the open wait", blocked.whole("sleep_forever"), open_ns, 0.05);
}

#[test]
fn more_busy_threads_than_cpus_queue_and_do_not_block() {
    let (recording, truth) = record(&["busy", "6"]);
    let queued_ns = recording.folded("run-queue").whole("crunch");
    assert_within("run-queue", queued_ns, truth["runnable_ns"], 0.05);
    let blocked_ns = recording.folded("off-cpu").under("crunch").total();
    assert_at_most("blocked against queued", blocked_ns as f64 / queued_ns as f64, 0.01);
    let report = recording.json();
    assert_mentions(&report.finding("cpu-bound").text, &["crunch", "had no CPU"]);
    report.assert_no_finding("cpu-throttling");
}

#[test]
fn a_cpu_quota_is_throttling_and_not_starvation() {
    let cgroup = Cgroup::with_cpu_quota(20);
    let mut target = Target::fixture("waits.c", &["busy", "1"]);
    cgroup.add(target.pid());
    let (recording, truth) = trace(&mut target, &[]);
    let queued_ns = recording.folded("run-queue").whole("crunch");
    assert_within("throttled", queued_ns, truth["runnable_ns"], 0.1);
    let report = recording.json();
    report.finding("cpu-throttling");
    report.assert_no_finding("cpu-starvation");
}

#[test]
fn a_launched_command_under_a_cpu_quota_is_throttled_too() {
    let report = launch_under_cpu_quota().json();
    report.finding("cpu-throttling");
    report.assert_no_finding("cpu-starvation");
}
