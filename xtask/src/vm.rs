//! Runs the tests of `tests/tests/vm.rs`, or any command, on other kernels and on arm64.

use crate::arch::Arch;
use crate::shell::{self, Run};
use crate::{dist, test};
use anyhow::{Context, Result};
use stalltrace_tests::guest::Guest;
use std::path::PathBuf;

const KERNELS: [&str; 3] = ["5.10", "6.1", "6.12"];
const NEWEST: &str = KERNELS[2];

#[derive(clap::Args)]
pub struct Options {
    /// Boot this kernel only
    #[arg(long, value_parser = KERNELS)]
    kernel: Option<String>,
    /// Emulate this processor only
    #[arg(long)]
    arch: Option<Arch>,
    /// Use this static binary instead of building one
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// Put a program on the guest's PATH, for COMMAND
    #[arg(long, value_name = "PATH", requires = "command")]
    with: Vec<PathBuf>,
    /// Run this shell command instead of the tests. The files that it makes land in target/guest
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let binary = |arch| match &options.binary {
        Some(path) => path.canonicalize().with_context(|| path.display().to_string()),
        None => dist::build(arch),
    };
    let arch = options.arch.unwrap_or(Arch::X86_64);
    if !options.command.is_empty() {
        let kernel = options.kernel.as_deref().unwrap_or(NEWEST);
        return run_command(Guest::new(kernel, arch == Arch::Arm64, &binary(arch)?), options);
    }

    let mut guests = match (options.kernel.as_deref(), arch) {
        (Some(kernel), _) => vec![(arch, kernel)],
        (None, Arch::Arm64) => vec![(arch, NEWEST)],
        (None, Arch::X86_64) => KERNELS.map(|kernel| (arch, kernel)).to_vec(),
    };
    if options.kernel.is_none() && options.arch.is_none() && options.binary.is_none() {
        guests.push((Arch::Arm64, NEWEST));
    }
    let mut tests = test::runner(&["--test", "vm"]);
    tests.arg("--exact");
    for (arch, kernel) in &guests {
        tests.arg(format!("{}_linux_{}", arch.machine(), kernel.replace('.', "_")));
    }
    if guests.contains(&(Arch::X86_64, "6.1")) {
        tests.args(["all_of_200_processes", "a_cpu_that_comes_online_is_said_to_be_unseen"]);
    }
    for arch in Arch::ALL.into_iter().filter(|arch| guests.iter().any(|guest| guest.0 == *arch)) {
        let binary = binary(arch)?;
        tests.env(format!("STALLTRACE_{}", arch.machine().to_uppercase()), &binary);
        // It also reads the captures that come back.
        if arch == Arch::X86_64 {
            tests.env("STALLTRACE", binary);
        }
    }
    tests.run()
}

fn run_command(guest: Guest, options: &Options) -> Result<()> {
    for program in &options.with {
        guest.add_program(program);
    }
    let files = guest.run(&options.command.join(" ")).context("the command failed in the guest")?;
    shell::command("cp").arg("-rT").arg(files.path()).arg("target/guest").run()
}
