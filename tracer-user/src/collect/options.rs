//! What to record.

use crate::budget::{CpuPeriod, DEFAULT_BUDGET};
use crate::process::Selector;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone)]
pub struct CallOptions {
    pub patterns: Vec<String>,
    pub slower_than_ns: u64,
    /// Report the steps that the trees are built from, too.
    pub report_steps: bool,
}

/// Which kinds of event to record.
#[derive(Clone, Copy)]
pub struct Kinds {
    pub alloc: bool,
    pub wait: bool,
    pub cpu: bool,
}

#[derive(Clone)]
pub struct Options {
    pub selector: Selector,
    pub duration: Option<Duration>,
    /// Only this much of the latest time is kept, and not the whole.
    pub keep: Option<Duration>,
    pub kinds: Kinds,
    /// `None` records every event.
    pub budget: Option<f64>,
    pub lifetimes: bool,
    pub timeline: bool,
    pub follow_children: bool,
    /// Record the processes that the targets wait for, too.
    pub follow_peers: bool,
    /// Read the statements and sessions of known servers.
    pub statements: bool,
    pub allow_risky_kernel: bool,
    /// Print the kernel programs' log.
    pub verbose: bool,
    /// Recognise no server, to test what the diagnosis finds by its method alone.
    pub without_tables: bool,
    pub debug_dirs: Vec<PathBuf>,
    pub calls: Option<CallOptions>,
}

impl Options {
    pub fn new(selector: Selector) -> Options {
        Options {
            selector,
            duration: None,
            keep: None,
            kinds: Kinds { alloc: true, wait: true, cpu: true },
            budget: Some(DEFAULT_BUDGET),
            lifetimes: false,
            timeline: false,
            follow_children: true,
            follow_peers: true,
            statements: true,
            allow_risky_kernel: false,
            verbose: false,
            without_tables: false,
            debug_dirs: Vec::new(),
            calls: None,
        }
    }

    /// Whether events may come far faster than a usual budget lets them.
    pub fn is_dense(&self) -> bool {
        self.budget.is_none_or(|budget| budget > 0.1) || self.lifetimes || self.calls.is_some()
    }

    /// Samples are the main source when nothing else is recorded, and date the calls that end unseen.
    pub fn cpu_period(&self) -> CpuPeriod {
        let alone = !self.kinds.alloc && !self.kinds.wait;
        CpuPeriod::new(self.budget, alone || self.calls.is_some())
    }
}
