//! Page faults are counted one by one while that fits the budget, and estimated when it does not.

use stalltrace_tests::*;

fn record(arguments: &[&str], flags: &[&str]) -> (Recording, Truth) {
    trace(&mut Target::fixture("faults.c", arguments), flags)
}

#[test]
fn a_trickle_is_exact() {
    let (recording, _) = record(&["trickle"], &[]);
    assert_eq!(recording.folded("page-faults").whole("main;trickle;one_page"), 30);
    assert!(!recording.json().views["page-faults"].estimated);
}

#[test]
fn a_short_burst_is_not_missed() {
    let (recording, truth) = record(&["burst"], &[]);
    let faults = recording.folded("page-faults").whole("main;burst;all_pages");
    assert_within("faults", faults, truth["faults"], 0.05);
}

#[test]
fn a_storm_is_estimated_inside_the_budget() {
    let (recording, truth) = record(&["storm", "10"], &[]);
    let (report, faults) = (recording.json(), recording.folded("page-faults"));
    assert!(report.views["page-faults"].estimated);
    assert_within("faults", faults.whole("main;storm"), truth["faults"], 0.15);
    assert_at_most("error of a share", (faults.share("five_pages") - 5.0 / 21.0).abs(), 0.08);
    assert_at_most("stated overhead", report.overhead.estimated, 0.02);
}

#[test]
fn a_storm_is_exact_on_request() {
    let (recording, truth) = record(&["storm", "1"], &["--exact"]);
    let faults = recording.folded("page-faults");
    assert_eq!(faults.whole("sixteen_pages") + faults.whole("five_pages"), truth["faults"]);
    assert!(!recording.json().views["page-faults"].estimated);
}
