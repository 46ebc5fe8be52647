//! Whose address spaces get the breakpoints.
//!
//! A link names a process. A perf event names one of its threads, the *host thread*, each of whose switches
//! then takes a microsecond longer. A part of that stays after it has been relieved. So a thread that
//! mostly sleeps is to host the probes, from the start if possible.

use crate::collect::options::Options;
use crate::probes::Scope;
use crate::process::{Process, Selector, Serial, Tracker, procfs};
use crate::sys;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

/// Arming for each process costs a visit to every process that maps the file.
const MOST_SCOPED_PROCESSES: usize = 4;
/// A child runs unprobed until we hear of it, so frequent forks call for probing everybody.
const MOST_SCOPED_FORKS: u32 = 8;
/// A host thread may switch this often in a second for each 1% of budget, which costs a quarter of it.
const SWITCHES_PER_PERCENT: f64 = 2500.0;
/// Another thread takes over much sooner, if it is quieter.
const RELIEF_FACTOR: f64 = 8.0;
/// The oldest threads are the likeliest to stay.
const MOST_CANDIDATES: usize = 64;

#[derive(Clone, Copy)]
struct HostThread {
    tid: u32,
    /// Its count of switches at the last review.
    switches: u32,
}

impl HostThread {
    /// Hands over to a quieter thread if it is busy. False if it has switched more than `most`
    /// times since the last call, and none is quieter.
    fn keep_below(
        &mut self,
        most: f64,
        tids: &FxHashSet<u32>,
        switches: impl Fn(u32) -> u32,
    ) -> bool {
        let before = std::mem::replace(&mut self.switches, switches(self.tid));
        let lately = f64::from(self.switches.saturating_sub(before));
        if lately <= most / RELIEF_FACTOR {
            return true;
        }
        let candidate = |tid| HostThread { tid, switches: switches(tid) };
        let is_quiet =
            |other: &HostThread| f64::from(other.switches) * RELIEF_FACTOR < self.switches.into();
        let quiet = candidates(tids).map(candidate).find(is_quiet);
        *self = quiet.unwrap_or(*self);
        quiet.is_some() || lately <= most
    }
}

fn has_lost_first_thread(process: &Process) -> bool {
    !process.live_threads.is_empty() && !process.live_threads.contains(&process.pid)
}

fn candidates(tids: &FxHashSet<u32>) -> impl Iterator<Item = u32> {
    tids.iter().copied().k_smallest(MOST_CANDIDATES)
}

/// How often threads had switched at some time before our programs began to count.
struct Survey {
    at_ns: u64,
    switches: FxHashMap<u32, u64>,
}

impl Survey {
    fn take(tracker: &Tracker) -> Survey {
        let processes = tracker.targets().take(MOST_SCOPED_PROCESSES);
        let tids = processes.flat_map(|process| candidates(&process.live_threads));
        let switches = tids.map(|tid| (tid, procfs::switches(tid))).collect();
        Survey { at_ns: sys::now_ns(), switches }
    }

    fn switches_since(&self, tid: u32) -> u32 {
        procfs::switches(tid).saturating_sub(self.switches.get(&tid).copied().unwrap_or(0)) as u32
    }
}

pub struct Scoper {
    budget: Option<f64>,
    pub host_wide: bool,
    /// The probes are armed by links, so each process's first thread hosts them at no cost.
    pub by_process: bool,
    pub forks: u32,
    host_threads: FxHashMap<Serial, HostThread>,
    scope: Option<Scope>,
    survey: Option<Survey>,
}

impl Scoper {
    pub fn new(options: &Options, tracker: &Tracker) -> Scoper {
        // `--exact` must see a forked child's first allocation, which comes before we hear of it.
        let host_wide = (options.budget.is_none() && options.follow_children)
            || matches!(options.selector, Selector::All);
        Scoper {
            budget: options.budget,
            host_wide,
            by_process: false,
            forks: 0,
            host_threads: FxHashMap::default(),
            scope: None,
            survey: (options.budget.is_some() && !host_wide).then(|| Survey::take(tracker)),
        }
    }

    /// Whether a host thread has ended before its process, which went without probes for a moment.
    pub fn has_lost_host_thread(&self, tracker: &Tracker) -> bool {
        let has_lost = |process: &Process| {
            let host_thread = self.host_threads.get(&process.serial);
            process.has_new_first_thread
                || host_thread
                    .is_some_and(|b| b.tid != process.pid && !process.live_threads.contains(&b.tid))
        };
        !self.host_wide && tracker.targets().any(has_lost)
    }

    /// Relieves the host threads that have switched too often in the last `elapsed_ns`.
    pub fn relieve(&mut self, tracker: &Tracker, elapsed_ns: u64, switches: impl Fn(u32) -> u32) {
        let Some(budget) = self.budget.filter(|_| !self.host_wide && !self.by_process) else {
            return;
        };
        let most = SWITCHES_PER_PERCENT * 100.0 * budget * elapsed_ns as f64 / 1e9;
        for process in tracker.targets() {
            if let Some(host_thread) = self.host_threads.get_mut(&process.serial) {
                self.host_wide |= !host_thread.keep_below(most, &process.live_threads, &switches);
            }
        }
    }

    /// The scope, if it has changed.
    pub fn rescope(&mut self, tracker: &Tracker) -> Option<Scope> {
        // After an exec by another thread, probes are bound to the thread that had its id before.
        let is_unbound = |process: &Process| {
            process.has_new_first_thread || (self.by_process && has_lost_first_thread(process))
        };
        let is_too_wide = self.forks > MOST_SCOPED_FORKS
            || tracker.targets().count() > MOST_SCOPED_PROCESSES
            || tracker.targets().any(is_unbound);
        self.host_wide |= is_too_wide;
        if !self.host_wide {
            self.appoint(tracker);
        }
        if let Some(survey) = self.survey.take() {
            self.relieve(tracker, sys::now_ns() - survey.at_ns, |tid| survey.switches_since(tid));
            for host_thread in self.host_threads.values_mut() {
                host_thread.switches = procfs::switches(host_thread.tid) as u32;
            }
        }
        let tids = self.host_threads.values().map(|host_thread| host_thread.tid).sorted_unstable();
        let tasks = || Scope::Tasks(tids.chain(tracker.awaited()).collect());
        let scope = if self.host_wide { Scope::Host } else { tasks() };
        (self.scope.replace(scope.clone()).as_ref() != Some(&scope)).then_some(scope)
    }

    fn appoint(&mut self, tracker: &Tracker) {
        let host_thread = |process: &Process| {
            let old = self.host_threads.get(&process.serial).copied();
            let first = || Some(HostThread { tid: process.live_thread()?, switches: 0 });
            let host_thread =
                old.filter(|old| process.live_threads.contains(&old.tid)).or_else(first)?;
            Some((process.serial, host_thread))
        };
        self.host_threads = tracker.targets().filter_map(host_thread).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host thread after thread 0 has hosted the probes, and whether it stays below 1000 switches.
    fn after(switches: &[u32]) -> (u32, bool) {
        let (mut host_thread, tids) =
            (HostThread { tid: 0, switches: 0 }, (0..switches.len() as u32).collect());
        let fits = host_thread.keep_below(1000.0, &tids, |tid| switches[tid as usize]);
        (host_thread.tid, fits)
    }

    #[test]
    fn a_busy_host_thread_hands_over_to_the_oldest_quiet_thread() {
        assert_eq!(after(&[100, 0]), (0, true));
        assert_eq!(after(&[5000, 4000, 20, 0]), (2, true));
    }

    #[test]
    fn without_a_quiet_thread_it_stays_until_that_is_too_dear() {
        assert_eq!(after(&[900, 800]), (0, true));
        assert_eq!(after(&[5000, 4000]), (0, false));
    }
}
