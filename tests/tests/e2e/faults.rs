//! Page faults are counted one by one while that fits the budget, and under `--exact`.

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
fn a_storm_is_exact_on_request() {
    let (recording, truth) = record(&["storm", "1"], &["--exact"]);
    let faults = recording.folded("page-faults");
    assert_eq!(faults.whole("sixteen_pages") + faults.whole("five_pages"), truth["faults"]);
    assert!(!recording.json().views["page-faults"].estimated);
}
