//! The gate: everything that a commit must pass. Each of its tests gives the same answer every time.

use crate::arch::Arch;
use crate::shell::{self, Run};
use crate::{dist, lint, vm};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use std::process::Command;
use std::time::Instant;

#[derive(Clone, Copy, Debug, ValueEnum)]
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
const GATE: &[Stage] =
    &[Stage::Lint, Stage::Unit, Stage::Replay, Stage::Browser, Stage::E2e, Stage::Vm];

#[derive(clap::Args)]
pub struct Options {
    /// Run these stages only
    stages: Vec<Stage>,
}

pub fn run(options: &Options) -> Result<()> {
    run_stages(if options.stages.is_empty() { GATE } else { &options.stages })
}

/// A stage that fails does not stop the later ones, so that one run shows every fault.
fn run_stages(stages: &[Stage]) -> Result<()> {
    let mut failed = Vec::new();
    for stage in stages {
        let start = Instant::now();
        let verdict = match run_stage(*stage) {
            Ok(()) => "passed".to_owned(),
            Err(error) => {
                failed.push(stage);
                format!("FAILED: {error:#}")
            }
        };
        eprintln!("== {stage:?}, {} s: {verdict}", start.elapsed().as_secs());
    }
    ensure!(failed.is_empty(), "failed: {failed:?}");
    Ok(())
}

fn run_stage(stage: Stage) -> Result<()> {
    let on_debug_build = |name| suite(name).env("STALLTRACE", dist::build_debug()?).run();
    match stage {
        Stage::Quick => run_stages(QUICK),
        Stage::Lint => lint::run(),
        Stage::Unit => runner(&["--workspace", "--lib", "--bin", "xtask"]).run(),
        Stage::Replay => on_debug_build("saved"),
        Stage::Browser => on_debug_build("browser"),
        Stage::E2e => on_debug_build("e2e"),
        Stage::Vm => vm::run(&vm::Options::oldest_kernel(dist::build_debug()?)),
        Stage::Install => suite("install").env("STALLTRACE", dist::build(Arch::X86_64)?).run(),
    }
}

/// Runs one binary of `tests/tests`. Further arguments go to it.
pub fn suite(name: &str) -> Command {
    // With one package, cargo would build the dependencies again, for fewer features.
    runner(&["--workspace", "--test", name])
}

/// Runs tests with nextest if that is installed.
fn runner(selection: &[&str]) -> Command {
    let has_nextest = shell::command("cargo-nextest").arg("--version").output().is_ok();
    let mut cargo = shell::cargo();
    cargo.args(if has_nextest { &["nextest", "run"][..] } else { &["test"] });
    cargo.args(["--locked", "--no-fail-fast"]).args(selection).arg("--");
    cargo
}
