//! Under `--exact`, page faults are counted one by one.

use stalltrace_tests::*;

#[test]
fn a_storm_is_exact_on_request() {
    let (recording, truth) = trace(&mut Target::fixture("faults.c", &["storm", "1"]), &["--exact"]);
    let faults = recording.folded("page-faults");
    assert_eq!(faults.whole("sixteen_pages") + faults.whole("five_pages"), truth["faults"]);
    assert!(!recording.json().views["page-faults"].estimated);
}
