//! Attaches to a busy MariaDB hundreds of times, and ends each attach badly. Needs root.

use crate::dist;
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 500, value_name = "N")]
    attaches: usize,
    /// Chooses the moments and the flags
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The tracer [default: a release build of the checkout]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

pub fn run(Options { attaches, seed, binary }: &Options) -> Result<()> {
    dist::put_under_test(binary.as_deref())?;
    let queries = stalltrace_tests::soak::run(*attaches, *seed);
    println!("{attaches} attaches, {queries} queries: none failed, and nothing was left behind");
    Ok(())
}
