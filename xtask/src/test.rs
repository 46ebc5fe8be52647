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
    /// Formatters, linters and type checks, and whether the BPF objects are stale
    Lint,
    /// Tests inside the crates
    Unit,
    /// Real recordings of real programs; needs root
    E2e,
    /// Other kernels and arm64, under QEMU
    Vm,
}

#[derive(clap::Args)]
pub struct Options {
    /// Run these stages only
    stages: Vec<Stage>,
}

/// A stage that fails does not stop the later ones, so that one run shows every fault.
pub fn run(options: &Options) -> Result<()> {
    let stages = if options.stages.is_empty() { Stage::value_variants() } else { &options.stages };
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
        Stage::Lint => lint::run().and(ebpf::run(&ebpf::Options { check: true, arch: None })),
        Stage::Unit => runner(&["--workspace", "--exclude", "stalltrace-tests"], false).run(),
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
    if has_nextest && one_at_a_time {
        // These compare real times, which a stall of the whole machine can upset.
        cargo.args(["--retries", "2"]);
    }
    cargo.args(["--locked", "--no-fail-fast"]).args(selection).arg("--");
    if one_at_a_time {
        cargo.envs([("NEXTEST_TEST_THREADS", "1"), ("RUST_TEST_THREADS", "1")]);
    }
    cargo
}
