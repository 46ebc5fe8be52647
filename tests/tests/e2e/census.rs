//! What stays exact on a host that switches too often for the scheduler's hooks to stay.

use stalltrace_tests::*;

const HELD_NS: u64 = 200_000_000;

fn record(flags: &[&str]) -> (Recording, Truth) {
    trace(&mut Target::fixture("switches.c", &["needle"]), flags)
}

#[test]
fn every_threads_time_adds_up() {
    let (recording, truth) = record(&[]);
    expect::census_totals(&recording, &truth);
}

#[test]
fn exact_keeps_the_hooks() {
    let (recording, truth) = record(EVERY_WAIT);
    assert!(!recording.json().views["off-cpu"].estimated);
    let found_ns = recording.folded("off-cpu").whole("rebuild");
    assert_between("the holder's sleep", found_ns, HELD_NS, truth["held_ns"]);
}
