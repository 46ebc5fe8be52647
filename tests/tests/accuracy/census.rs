//! The scheduler's hooks leave only where they must.

use stalltrace_tests::*;

#[test]
fn a_quiet_host_keeps_the_hooks() {
    let (recording, _) = trace(&mut Target::fixture("rates.c", &["drowsy", "1"]), &[]);
    assert!(!recording.json().views["off-cpu"].estimated);
}
