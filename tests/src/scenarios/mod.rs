//! Recordings whose targets know the truth, each with what must hold of it.
//!
//! `cargo xtask accuracy` records them afresh. `cargo xtask journals` saves one run of each, and
//! the gate holds its replay to the same check.

mod allocations;
mod blindness;
mod statements;
mod waits;

use crate::{Fixture, Recording, Target, Truth, kept, root, scratch, trace};
use std::fs;
use std::path::PathBuf;

pub struct Scenario {
    pub name: &'static str,
    record: fn() -> (Recording, Truth),
    check: fn(&Recording, &Truth),
}

pub static SCENARIOS: &[&Scenario] = &[
    &waits::LONG_WAIT,
    &waits::SHORT_WAITS,
    &waits::POSTGRES,
    &waits::FROZEN,
    &waits::MANY_WAITERS,
    &waits::MANY_WAITERS_EXACT,
    &allocations::STEADY,
    &allocations::TIGHT,
    &allocations::CPU,
    &allocations::FAULTS,
    &allocations::TRIM,
    &allocations::LEAK,
    &allocations::LEAK_ON_JEMALLOC,
    &allocations::SHOWCASE,
    &blindness::OWN_MALLOC,
    &blindness::INTERRUPTED,
    &blindness::UNARMED,
    &blindness::DISARMED,
    &statements::MANY,
];

impl Scenario {
    #[track_caller]
    pub fn named(name: &str) -> &'static Self {
        let scenario = SCENARIOS.iter().find(|scenario| scenario.name == name);
        scenario.unwrap_or_else(|| panic!("no scenario is named {name}"))
    }

    /// Records it, and checks the recording.
    pub fn run(&self) -> Truth {
        let (recording, truth) = (self.record)();
        (self.check)(&recording, &truth);
        truth
    }

    /// Runs it, and keeps the journal and the truth in `tests/journals`.
    pub fn save(&self) {
        let truth = self.run();
        fs::write(self.file("journal"), fs::read(kept::last_journal()).unwrap()).unwrap();
        fs::write(self.file("truth"), truth.to_string()).unwrap();
    }

    /// Checks the run that was saved.
    pub fn replay(&self) {
        let truth = Truth::parse(&fs::read_to_string(self.file("truth")).unwrap());
        (self.check)(&Recording::saved(self.name), &truth);
    }

    fn file(&self, extension: &str) -> PathBuf {
        root().join(format!("tests/journals/{}.{extension}", self.name))
    }
}

/// A journal has the program's path, so that runs from a copy outside the checkout.
fn start(fixture: Fixture, args: &[&str]) -> (Target, tempfile::TempDir) {
    let (built, dir) = (fixture.build(), scratch());
    let program = dir.path().join(built.file_name().unwrap());
    fs::copy(built, &program).unwrap();
    (Target::start(&program, args), dir)
}

/// With default flags.
fn record(file_name: &str, args: &[&str]) -> (Recording, Truth) {
    trace(&mut start(Fixture::new(file_name), args).0, &[])
}
