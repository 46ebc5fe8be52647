//! Benchmarks. They measure the static release binary, need root, and want a quiet machine.

mod fresh;
mod gauge;
mod heap;
mod intervals;
mod journal;
mod memory;
mod mode;
mod page;
mod peers;
mod plot;
mod report;
mod row;
mod stats;
mod table;
mod unwind;
mod usage;
mod warm;
mod workload;

use crate::arch::Arch;
use crate::dist;
use crate::shell::{self, Run, root};
use anyhow::Result;
use stalltrace_tests::lab;
use std::{env, fs};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Options {
    #[command(subcommand)]
    other: Option<Other>,
    #[command(flatten)]
    fresh: fresh::Options,
}

#[derive(clap::Subcommand)]
enum Other {
    /// One tracer that is paused and resumed: precise, but without its start, its stop and its first seconds
    Warm(warm::Options),
    /// How often the interval of an estimate holds the truth
    Intervals(intervals::Options),
    /// The cost of reading a heap of 800 MB and one of 8 GB
    Heap,
    /// The tracer's memory late in a long recording of MariaDB, against early
    Memory {
        #[arg(long, default_value_t = 10.0)]
        minutes: f64,
        /// Measure `watch`, and not `record`
        #[arg(long)]
        watch: bool,
    },
    /// Time and memory of each format, for many stacks and for ten times as many
    Report {
        #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
        stacks: u32,
    },
    /// How fast the HTML report loads and reacts, with 100,000 stacks and 5,000 statements
    Page,
    /// The time in BPF for each frame of MariaDB's allocating stacks
    Unwind,
}

pub fn run(options: &Options) -> Result<()> {
    if env::var_os("STALLTRACE").is_none() {
        shell::command("scripts/setup").arg("bench").run()?;
        let binary = dist::build(Arch::X86_64)?;
        // SAFETY: no other thread exists yet.
        unsafe { env::set_var("STALLTRACE", binary) };
    }
    lab::enter();
    match &options.other {
        None => fresh::run(&options.fresh),
        Some(Other::Warm(options)) => warm::run(options),
        Some(Other::Intervals(options)) => publish("intervals.md", &intervals::run(options)),
        Some(Other::Heap) => publish("heap.md", &heap::run()),
        Some(Other::Memory { minutes, watch }) => {
            publish("memory.md", &memory::run(*minutes, *watch))
        }
        Some(Other::Report { stacks }) => publish("report.md", &report::run(*stacks)?),
        Some(Other::Page) => publish("page.md", &page::run()),
        Some(Other::Unwind) => publish("unwind.md", &unwind::run()?),
    }
}

fn save(name: &str, content: &str) -> Result<()> {
    let dir = root().join("target/bench");
    fs::create_dir_all(&dir)?;
    Ok(fs::write(dir.join(name), content)?)
}

fn publish(name: &str, table: &str) -> Result<()> {
    println!("{table}");
    eprintln!("saved as target/bench/{name}");
    save(name, table)
}
