//! Notices the end of a process that matters, while the other targets go on.

use crate::capture::Process;
use crate::process::{procfs, usage};
use std::collections::BTreeMap;

pub struct Exit {
    pub pid: u32,
    pub name: String,
    /// When a snapshot first had it.
    pub seen_ns: u64,
    pub is_by_oom_killer: bool,
}

struct Known {
    name: String,
    is_top: bool,
    seen_ns: u64,
    is_told: bool,
}

pub struct Exits {
    /// The host's count of kills for lack of memory.
    oom_kills: u64,
    /// By pid, the processes of the last snapshot.
    known: BTreeMap<u32, Known>,
}

impl Exits {
    pub fn new() -> Exits {
        Exits { oom_kills: usage::oom_kills(), known: BTreeMap::new() }
    }

    /// Whether the OOM killer has struck since the last call.
    pub fn was_short_of_memory(&mut self) -> bool {
        std::mem::replace(&mut self.oom_kills, usage::oom_kills()) < self.oom_kills
    }

    /// Workers come and go. So this gives the processes that were targets in their own right, and one
    /// that ended as the OOM killer struck.
    pub fn find(&mut self, processes: &[Process], now_ns: u64) -> Vec<Exit> {
        // The id 0 stands for those that there was no room to list.
        for Process { pid, name, is_top, .. } in processes.iter().filter(|own| own.pid != 0) {
            let (name, is_top) = (name.clone(), *is_top);
            self.known.entry(*pid).or_insert(Known {
                name,
                is_top,
                seen_ns: now_ns,
                is_told: false,
            });
        }
        // The end of the last one is that of the target, which the recorder is about to report.
        if self.known.keys().all(|pid| procfs::has_ended(*pid)) {
            return Vec::new();
        }
        // The kernel counts a kill at once, and its victim takes a while to end. So the count is
        // left for a later snapshot until then.
        let is_dying = |pid: &u32| procfs::was_killed(*pid) && !procfs::has_ended(*pid);
        let has_struck = self.oom_kills < usage::oom_kills()
            && !self.known.keys().any(is_dying)
            && self.was_short_of_memory();
        let mut exits = Vec::<Exit>::new();
        for (&pid, known) in self.known.iter_mut().filter(|(_, known)| !known.is_told) {
            if (known.is_top || (has_struck && exits.is_empty())) && procfs::has_ended(pid) {
                known.is_told = true;
                let (name, seen_ns) = (known.name.clone(), known.seen_ns);
                exits.push(Exit { pid, name, seen_ns, is_by_oom_killer: has_struck });
            }
        }
        let mut pids: Vec<u32> = processes.iter().map(|process| process.pid).collect();
        pids.sort_unstable();
        self.known.retain(|pid, _| pids.binary_search(pid).is_ok());
        exits
    }
}
