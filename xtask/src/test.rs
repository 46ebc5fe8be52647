//! The gate: everything that a commit must pass. Each of its tests gives the same answer every time.

use crate::arch::Arch;
use crate::shell::{self, Run};
use crate::{dist, lint};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use std::process::Command;
use std::time::Instant;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Stage {
    /// Lint, unit and replay; needs no root
    Quick,
    /// Formatters, linters and type checks, and the state of the BPF objects
    Lint,
    /// Unit and property tests, and the simulator
    Unit,
    /// Saved captures and journals
    Replay,
    /// The page in Chromium and Firefox; needs root
    Browser,
    /// Exact facts of real recordings; needs root
    E2e,
    /// Linux 5.10 under QEMU
    Vm,
    /// `cargo install` and the tarball, from release builds. It is no part of the gate
    Install,
}

const QUICK: &[Stage] = &[Stage::Lint, Stage::Unit, Stage::Replay];
const GATE: &[Stage] = &[Stage::Quick, Stage::Browser, Stage::E2e, Stage::Vm];

impl Stage {
    /// How cargo selects its tests, if the debug build serves them.
    fn selection(self) -> &'static [&'static str] {
        match self {
            Stage::Unit => &["--lib", "--bin", "xtask"],
            Stage::Replay => &["--test", "saved"],
            Stage::Browser => &["--test", "browser"],
            Stage::E2e => &["--test", "e2e"],
            Stage::Vm => &["--test", "oldest_kernel"],
            Stage::Quick | Stage::Lint | Stage::Install => &[],
        }
    }
}

#[derive(clap::Args)]
pub struct Options {
    /// Run these stages only
    stages: Vec<Stage>,
}

/// A step that fails does not stop the later ones, so that one run shows every fault.
pub fn run(options: &Options) -> Result<()> {
    let asked = if options.stages.is_empty() { GATE } else { &options.stages };
    let is_asked = |stage: &Stage| {
        asked.contains(stage) || (asked.contains(&Stage::Quick) && QUICK.contains(stage))
    };
    // All in one run, where the tests that compute fill the time for which the live ones wait.
    let stages = Stage::value_variants().iter().filter(|stage| is_asked(stage));
    let selection: Vec<_> = stages.flat_map(|stage| stage.selection()).copied().collect();

    let mut passed = true;
    if is_asked(&Stage::Lint) {
        passed &= step("Lint", lint::run);
    }
    if !selection.is_empty() {
        let mut tests = runner(&selection);
        if is_asked(&Stage::E2e) {
            tests.env("NEXTEST_PROFILE", "beside-recordings");
        }
        passed &= step("Tests", || tests.env("STALLTRACE", dist::build_debug()?).run());
    }
    if is_asked(&Stage::Install) {
        passed &= step("Install", || {
            runner(&["--test", "install"]).env("STALLTRACE", dist::build(Arch::X86_64)?).run()
        });
    }
    ensure!(passed, "the steps marked FAILED above did not pass");
    Ok(())
}

fn step(name: &str, work: impl FnOnce() -> Result<()>) -> bool {
    let start = Instant::now();
    let result = work();
    let verdict =
        result.as_ref().map_or_else(|error| format!("FAILED: {error:#}"), |()| "passed".into());
    eprintln!("== {name}, {} s: {verdict}", start.elapsed().as_secs());
    result.is_ok()
}

/// Runs tests with nextest if that is installed. Further arguments go to the test binaries.
pub fn runner(selection: &[&str]) -> Command {
    let has_nextest = shell::command("cargo-nextest").arg("--version").output().is_ok();
    let mut cargo = shell::cargo();
    cargo.args(if has_nextest { &["nextest", "run"][..] } else { &["test"] });
    // For one package, cargo would build the dependencies again, with fewer features.
    cargo.args(["--locked", "--no-fail-fast", "--workspace"]).args(selection).arg("--");
    cargo
}
