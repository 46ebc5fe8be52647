//! `diff` on real recordings of two builds.

use serde_json::Value;
use stalltrace_tests::*;

fn record(parses: u32, rounds: &str, flags: &[&str]) -> Recording {
    let program = Fixture::new("regress.c").flags(&format!("-DPARSES={parses}")).build();
    trace(&mut Target::start(&program, &[rounds]), flags).0
}

fn diff(base: &Recording, new: &Recording) -> std::process::Command {
    let mut diff = stalltrace();
    diff.args(["diff", "--view", "alloc-calls", "--per", "total"]);
    diff.arg(base.capture()).arg(new.capture());
    diff
}

/// The functions that changed, largest change first.
fn changes(base: &Recording, new: &Recording) -> Vec<(String, f64)> {
    let json: Value =
        serde_json::from_str(&run(diff(base, new).args(["--format", "json"]))).unwrap();
    let functions = json["functions"].as_array().unwrap().iter();
    functions
        .filter(|function| function["delta"] != 0.0)
        .map(|function| (function["name"].to_string(), function["delta"].as_f64().unwrap()))
        .collect()
}

#[test]
fn exact_recordings_show_the_tripled_site_and_nothing_else() {
    let [base, again, new] = [4, 4, 12].map(|parses| record(parses, "1000", &["--exact"]));
    assert_eq!(changes(&base, &new), [("\"parse\"".to_owned(), 8000.0)]);
    assert_eq!(changes(&base, &again), []);
    let status =
        |new| diff(&base, new).args(["--fail-over", "10%"]).output().unwrap().status.code();
    assert_eq!((status(&new), status(&again)), (Some(3), Some(0)));
}

#[test]
fn sampled_recordings_show_the_tripled_site_and_no_noise() {
    let [base, again, new] = [4, 4, 12].map(|parses| record(parses, "120000", &[]));
    let (name, delta) = &changes(&base, &new)[0];
    assert_eq!(name, "\"parse\"");
    assert_within("the change", *delta as u64, 8 * 120_000, 0.25);
    assert_eq!(changes(&base, &again), []);
}
