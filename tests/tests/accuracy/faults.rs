//! Page faults are counted one by one while that fits the budget, which the whole host draws on.

use stalltrace_tests::*;

#[test]
fn a_short_burst_is_not_missed() {
    let (recording, truth) = trace(&mut Target::fixture("faults.c", &["burst"]), &[]);
    let faults = recording.folded("page-faults").whole("main;burst;all_pages");
    assert_within("faults", faults, truth["faults"], 0.05);
}

#[test]
fn a_trickle_is_exact() {
    let (recording, _) = trace(&mut Target::fixture("faults.c", &["trickle"]), &[]);
    assert_eq!(recording.folded("page-faults").whole("main;trickle;one_page"), 30);
    assert!(!recording.json().views["page-faults"].estimated);
}
