//! Under default flags a recording keeps to its budget, and says which figures are estimates.

use stalltrace_tests::*;

#[test]
fn a_steady_load_is_estimated_closely() {
    let (recording, truth) = trace(&mut Target::fixture("rates.c", &["steady", "10"]), &[]);
    let (report, calls) = (recording.json(), recording.folded("alloc-calls"));
    for (site, share) in [("six_tenths", 0.6), ("three_tenths", 0.3), ("one_tenth", 0.1)] {
        assert_at_most(&format!("error of {site}"), (calls.share(site) - share).abs(), 0.05);
    }
    let view = &report.views["alloc-calls"];
    assert_within("calls", view.total, truth["calls"], 0.25);
    assert!(view.estimated && !view.lower_bound, "{view:?}");
    let json::Interval(low, Some(high)) = view.interval else { panic!("{view:?}") };
    assert!(low < view.total && view.total < high && high < 2 * low, "{view:?}");
    assert_eq!(report.overhead.budget, Some(0.02));
    assert_at_most("stated overhead", report.overhead.estimated, 0.02);
    assert_mentions(&recording.stdout, &["six_tenths", "estimate", "±"]);
}

#[test]
fn a_tight_loop_ranks_first_as_a_lower_bound_and_is_slowed_within_the_budget() {
    let (recording, truth) = trace(&mut Target::fixture("rates.c", &["tight", "8"]), &[]);
    let report = recording.json();
    let view = &report.views["alloc-calls"];
    assert_eq!(view.sites[0].name, "hot_loop");
    assert!(view.lower_bound && view.sites[0].lower_bound, "{view:?}");
    assert_mentions(&recording.stdout, &["at least"]);
    let finding = report.finding("allocation-churn");
    assert_mentions(&finding.text, &["hot_loop"]);
    assert!(!finding.advice.is_empty());
    assert_at_most("time lost to probes", share_probed(&truth), 0.02);
}

#[test]
fn a_tight_loop_that_takes_little_of_the_time_still_ranks_first() {
    let (recording, _) = trace(&mut Target::fixture("rates.c", &["dense_and_sparse", "10"]), &[]);
    let sites = &recording.json().views["alloc-calls"].sites;
    assert!(sites[0].name == "hot_loop" && sites[0].interval.1.is_none(), "{sites:#?}");
}

#[test]
fn jemallocs_own_count_of_bytes_is_exact_beside_the_estimate() {
    for library in ["-ljemalloc", "-l:libjemalloc_pic.a -lm"] {
        let program = Fixture::new("rates.c").flags(library).build();
        let (recording, truth) = trace(&mut Target::start(&program, &["steady", "1"]), &[]);
        // 64, 200 and 500 bytes fall into the classes of 64, 224 and 512.
        let bytes = truth["calls"] / 10 * (6 * 64 + 3 * 224 + 512);
        assert_eq!(recording.json().counted_bytes, Some(bytes), "{library}");
        assert_mentions(&recording.stdout, &["jemalloc's exact count"]);
    }
}

#[test]
fn a_larger_budget_is_used_and_kept() {
    let mut target = Target::fixture("rates.c", &["tight", "3"]);
    let (recording, truth) = trace(&mut target, &["--budget", "20%"]);
    assert_eq!(recording.json().overhead.budget, Some(0.2));
    assert_at_least("time lost to probes", share_probed(&truth), 0.02);
    assert_at_most("time lost to probes", share_probed(&truth), 0.2);
}

#[test]
fn no_call_is_lost_while_the_probes_move_off_a_busy_thread() {
    let (recording, _) = trace(&mut Target::fixture("rates.c", &["busy_leader", "1"]), &[]);
    recording.folded("alloc-calls").assert_exactly("count_slowly;now_and_then;malloc", 300);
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

fn share_probed(truth: &Truth) -> f64 {
    truth["probed_ns"] as f64 / truth["elapsed_ns"] as f64
}

#[test]
fn a_healthy_process_is_counted_exactly_and_gets_no_finding() {
    let (recording, truth) = trace(&mut Target::fixture("rates.c", &["calm", "3"]), &[]);
    let report = recording.json();
    assert!(report.findings.is_empty(), "{:#?}", report.findings);
    assert!(!report.views["alloc-calls"].estimated);
    recording.folded("alloc-calls").assert_exactly("main;calm;now_and_then", truth["calls"]);
}
