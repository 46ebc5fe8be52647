//! Records the scenarios of `tests/src/scenarios` into `tests/journals`. Needs root.

use crate::dist;
use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use stalltrace_tests::scenarios::{SCENARIOS, Scenario};
use std::path::PathBuf;
use std::thread;

#[derive(clap::Args)]
pub struct Options {
    /// Record only these scenarios
    #[arg(value_parser = PossibleValuesParser::new(SCENARIOS.iter().map(|scenario| scenario.name)))]
    names: Vec<String>,
    /// The tracer [default: a release build of the checkout]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

pub fn run(Options { names, binary }: &Options) -> Result<()> {
    dist::put_under_test(binary.as_deref())?;
    let named = names.iter().map(|name| Scenario::named(name));
    let scenarios = if names.is_empty() { SCENARIOS.to_vec() } else { named.collect() };
    let mut failed = Vec::new();
    for scenario in scenarios {
        // The harness gives each thread its mounts and its journals, as it does a test.
        let recording =
            thread::Builder::new().name(scenario.name.into()).spawn(|| scenario.save())?;
        failed.extend(recording.join().is_err().then_some(scenario.name));
    }
    ensure!(
        failed.is_empty(),
        "these failed their checks, and were not saved: {}",
        failed.join(" ")
    );
    Ok(())
}
