//! The flags that say what to trace.

use crate::cli::names;
use crate::process::Selector;
use std::ffi::OsString;
use std::path::PathBuf;

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
#[command(next_help_heading = "Target")]
pub struct TargetArgs {
    /// Trace these processes
    #[arg(short, long, value_name = "PID[,PID...]", num_args = 1.., value_parser = pids)]
    pid: Vec<Pids>,
    /// Trace every process of this name
    #[arg(short, long)]
    name: Option<String>,
    /// Trace every process in this cgroup and below it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// Trace every process on the host
    #[arg(short, long)]
    all: bool,
    /// Start this command, as the user who called sudo, and trace it
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Clone)]
pub struct Pids(Vec<u32>);

/// With commas or spaces between them, as `pidof` and `pgrep` print them.
pub fn pids(text: &str) -> Result<Pids, String> {
    let pid = |word: &str| word.parse().ok().filter(|pid| (1..=i32::MAX as u32).contains(pid));
    let pids =
        names::entries(text).map(pid).collect::<Option<Vec<u32>>>().filter(|pids| !pids.is_empty());
    pids.map(Pids)
        .ok_or_else(|| "a pid is a positive number; to trace by name, use -n NAME".to_owned())
}

impl Pids {
    pub fn selector(lists: &[Pids]) -> Selector {
        Selector::Pids(lists.iter().flat_map(|list| list.0.clone()).collect())
    }
}

impl TargetArgs {
    pub fn selector(&self) -> Selector {
        match (&self.name, &self.cgroup) {
            (Some(name), _) => Selector::Name(name.clone()),
            (_, Some(path)) => Selector::Cgroup(path.clone()),
            _ if self.all => Selector::All,
            _ if self.pid.is_empty() => Selector::Command(self.command.clone()),
            _ => Pids::selector(&self.pid),
        }
    }
}
