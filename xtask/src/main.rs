//! The project's chores, run as `cargo xtask COMMAND`.

mod accuracy;
mod arch;
mod bench;
mod dist;
mod ebpf;
mod incidents;
mod journals;
mod lint;
mod shell;
mod soak;
mod test;
mod vm;

use clap::Parser;
use std::process::ExitCode;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Build the kernel programs into tracer-user/bpf
    BuildEbpf(ebpf::Options),
    /// Run the gate: the lints, and every test that gives the same answer each time
    Test(test::Options),
    /// Repeat each statistical claim, and judge its pass rate
    Accuracy(accuracy::Options),
    /// Record the journals that the gate replays against their targets' truth
    Journals(journals::Options),
    /// Run the tests of other kernels and of arm64, or a command, under QEMU
    Vm(vm::Options),
    /// Measure what tracing costs, beside other tracers
    Bench(bench::Options),
    /// Stage incidents on real servers and programs, and grade the diagnosis
    Incidents(incidents::Options),
    /// Attach to a busy MariaDB again and again, end each attach badly, and look for harm
    Soak(soak::Options),
    /// Pack static binaries into dist/
    Dist(dist::Options),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::BuildEbpf(options) => ebpf::run(&options),
        Task::Test(options) => test::run(&options),
        Task::Accuracy(options) => accuracy::run(&options),
        Task::Journals(options) => journals::run(&options),
        Task::Vm(options) => vm::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Incidents(options) => incidents::run(&options),
        Task::Soak(options) => soak::run(&options),
        Task::Dist(options) => dist::run(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
