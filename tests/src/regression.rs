//! Recordings of two builds of `regress.c`, and their diff.

use crate::{Fixture, Recording, Target, run, stalltrace, trace};
use serde_json::Value;

pub fn record(parses: u32, rounds: &str, flags: &[&str]) -> Recording {
    let program = Fixture::new("regress.c").flags(&format!("-DPARSES={parses}")).build();
    trace(&mut Target::start(&program, &[rounds]), flags).0
}

pub fn diff(base: &Recording, new: &Recording) -> std::process::Command {
    let mut diff = stalltrace();
    diff.args(["diff", "--view", "alloc-calls", "--per", "total"]);
    diff.arg(base.capture()).arg(new.capture());
    diff
}

/// The functions that changed, largest change first.
pub fn changes(base: &Recording, new: &Recording) -> Vec<(String, f64)> {
    let json: Value =
        serde_json::from_str(&run(diff(base, new).args(["--format", "json"]))).unwrap();
    let functions = json["functions"].as_array().unwrap().iter();
    functions
        .filter(|function| function["delta"] != 0.0)
        .map(|function| (function["name"].to_string(), function["delta"].as_f64().unwrap()))
        .collect()
}
