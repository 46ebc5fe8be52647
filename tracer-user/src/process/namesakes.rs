//! Finds the processes that take on a name after a recording has begun.
//!
//! To read the name of every process on the host again and again would cost more than a watch may.
//! So that is done only when one that is not traced has been given a likely name.

use super::{Selector, procfs};
use rustc_hash::FxHashSet;
use std::path::Path;

#[derive(Default)]
pub struct Namesakes {
    /// Those that have run `exec` or renamed themselves since the last search, and still live.
    renamed: FxHashSet<u32>,
    has_missed_some: bool,
}

impl Namesakes {
    pub fn note_name(&mut self, pid: u32) {
        self.renamed.insert(pid);
    }

    /// A daemon forks, and its parent exits before any search.
    pub fn note_fork(&mut self, pid: u32, parent_pid: u32) {
        self.renamed.extend(self.renamed.contains(&parent_pid).then_some(pid));
    }

    pub fn note_exit(&mut self, pid: u32) {
        self.renamed.remove(&pid);
    }

    pub fn note_lost_changes(&mut self) {
        self.has_missed_some = true;
    }

    /// All processes of that name, or none if no new one can be among them.
    pub fn search(&mut self, name: &str) -> Vec<u32> {
        let Namesakes { renamed, has_missed_some } = std::mem::take(self);
        if has_missed_some || renamed.into_iter().any(|pid| may_be_named(pid, name)) {
            // It fails if there is none.
            Selector::Name(name.into()).resolve().unwrap_or_default()
        } else {
            Vec::new()
        }
    }
}

/// A process's own name may be cut short, and its program may have been run through a link.
fn may_be_named(pid: u32, name: &str) -> bool {
    procfs::thread_name(pid, pid).is_some_and(|own| name.starts_with(&own))
        || procfs::program(pid).is_some_and(|program| program.ends_with(Path::new(name)))
}
