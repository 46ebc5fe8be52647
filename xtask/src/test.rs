//! Everything that a commit must pass.

use crate::arch::Arch;
use crate::shell::{self, Run};
use crate::{dist, ebpf, lint, vm};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use std::process::Command;
use std::time::Instant;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Stage {
    /// Lint, unit and replay; needs no root
    Quick,
    /// Formatters, linters and type checks, and whether the BPF objects are stale
    Lint,
    /// Tests inside the crates
    Unit,
    /// Saved captures, read by a debug build
    Replay,
    /// Real recordings of real programs, and the replays, by the static binary; needs root
    E2e,
    /// Other kernels and arm64, under QEMU
    Vm,
}

const QUICK: &[Stage] = &[Stage::Lint, Stage::Unit, Stage::Replay];
/// `E2e` includes the replays.
const EVERYTHING: &[Stage] = &[Stage::Lint, Stage::Unit, Stage::E2e, Stage::Vm];

#[derive(clap::Args)]
pub struct Options {
    /// Run these stages only
    stages: Vec<Stage>,
}

pub fn run(options: &Options) -> Result<()> {
    run_stages(if options.stages.is_empty() { EVERYTHING } else { &options.stages })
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
    match stage {
        Stage::Quick => run_stages(QUICK),
        Stage::Lint => lint::run().and(ebpf::run(&ebpf::Options { check: true, arch: None })),
        Stage::Unit => runner(&["--workspace", "--exclude", "stalltrace-tests"], false).run(),
        Stage::Replay => {
            // Otherwise the first test builds it, out of sight, while the others wait.
            shell::cargo().args(["build", "--locked", "--package", "stalltrace"]).run()?;
            runner(
                &[
                    "--package",
                    "stalltrace-tests",
                    "--test",
                    "replay",
                    "--test",
                    "report",
                    "--test",
                    "manual",
                ],
                false,
            )
            .env("STALLTRACE", "target/debug/stalltrace")
            .run()
        }
        Stage::E2e => runner(&["--package", "stalltrace-tests"], true)
            .env("STALLTRACE", dist::build(Arch::X86_64)?)
            .run(),
        Stage::Vm => vm::run(&vm::Options::default()),
    }
}

/// Runs tests with nextest if that is installed. Further arguments go to the test binaries.
pub fn runner(selection: &[&str], one_at_a_time: bool) -> Command {
    let has_nextest = shell::command("cargo-nextest").arg("--version").output().is_ok();
    let mut cargo = shell::cargo();
    cargo.args(if has_nextest { &["nextest", "run"][..] } else { &["test"] });
    cargo.args(["--locked", "--no-fail-fast"]).args(selection).arg("--");
    if one_at_a_time {
        // For `cargo test`. nextest has the same rule in `.config/nextest.toml`.
        cargo.env("RUST_TEST_THREADS", "1");
    }
    cargo
}
