//! Page faults that come too fast for each to get a stack.

use stalltrace_tests::*;

#[test]
fn a_short_burst_is_not_missed() {
    let (recording, truth) = trace(&mut Target::fixture("faults.c", &["burst"]), &[]);
    let faults = recording.folded("page-faults").whole("main;burst;all_pages");
    assert_within("faults", faults, truth["faults"], 0.05);
}
