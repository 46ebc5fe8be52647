//! Under default flags a recording keeps to its budget, and says which figures are estimates.

use stalltrace_tests::*;

#[test]
fn a_larger_budget_is_used_and_kept() {
    let mut target = Target::fixture("rates.c", &["tight", "3"]);
    let (recording, truth) = trace(&mut target, &["--budget", "20%"]);
    assert_eq!(recording.json().overhead.budget, Some(0.2));
    let lost = truth["probed_ns"] as f64 / truth["elapsed_ns"] as f64;
    assert_at_least("time lost to probes", lost, 0.02);
    assert_at_most("time lost to probes", lost, 0.2);
}

#[test]
fn each_of_a_crowd_of_unrelated_processes_gets_a_stack_for_its_waits() {
    let program = Fixture::new("rates.c").build();
    // Each begins at once, so that they wake out of step.
    let start = |_| {
        let mut target = Target::start(&program, &["napping", "60"]);
        target.go();
        target
    };
    let crowd: Vec<Target> = (0..200).map(start).collect();
    let pids: Vec<String> = crowd.iter().map(|target| target.pid().to_string()).collect();
    let recording = Tracer::start(&["-p", &pids.join(","), "-d", "6", "--budget", "0.5"]).finish();
    // One process without a stack would take 0.005.
    recording.folded("off-cpu").assert_share("main;napping", 0.998);
}

#[test]
fn a_healthy_process_is_counted_exactly_and_gets_no_finding() {
    let (recording, truth) = trace(&mut Target::fixture("rates.c", &["calm", "3"]), &[]);
    let report = recording.json();
    assert!(report.findings.is_empty(), "{:#?}", report.findings);
    assert!(!report.views["alloc-calls"].estimated);
    recording.folded("alloc-calls").assert_exactly("main;calm;now_and_then", truth["calls"]);
}

#[test]
fn no_call_is_lost_while_the_probes_move_off_a_busy_thread() {
    let (recording, _) = trace(&mut Target::fixture("rates.c", &["busy_leader", "1"]), &[]);
    recording.folded("alloc-calls").assert_exactly("count_slowly;now_and_then;malloc", 300);
}
