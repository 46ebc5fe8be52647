//! Finds out who has stopped a target, and whether that lasts.
//!
//! The scheduler's hooks time a stop by a signal or a debugger, but cannot tell whose it is. Of a
//! freeze they see nothing: version 1 freezes a sleeping thread where it lies, and version 2 makes
//! it an ordinary sleep. So the targets are looked at in turn, and at once if the hooks saw a stop.

use super::Collector;
use crate::capture::Stop;
use crate::observation::Observation;
use crate::process::{self, Serial};
use stalltrace_common::records::{Thread, WaitClass};
use std::collections::BTreeMap;

/// A look reads a few small files of one or two processes.
const LOOK_GAP_NS: u64 = 200_000_000;
/// The first look takes in more, which may lie in different cgroups.
const FIRST_LOOKED_AT: usize = 64;

struct Stopped {
    serial: Serial,
    /// A debugger may hold only this thread.
    tid: u32,
    stops: Vec<Stop>,
}

#[derive(Default)]
pub struct Stops {
    by_pid: BTreeMap<u32, Stopped>,
    /// Those that the hooks saw stopped since the last look, each with the thread.
    suspects: BTreeMap<u32, u32>,
    looked_ns: u64,
    /// The last to have had its turn: of all processes, and of the stopped ones.
    turns: [u32; 2],
}

impl Stops {
    /// For a thread that has been off the CPU for a while.
    pub fn note(&mut self, thread: &Thread) {
        if thread.class.has(WaitClass::STOPPED) && !self.by_pid.contains_key(&thread.who.pid) {
            self.suspects.insert(thread.who.pid, thread.who.tid);
        }
    }
}

/// Moves a turn on to the next pid, and from the last back to the first.
fn next_turn(turn: &mut u32, pids: impl Iterator<Item = u32>) -> Option<u32> {
    *turn = pids.min_by_key(|pid| (*pid <= *turn, *pid))?;
    Some(*turn)
}

impl Collector {
    pub(super) fn begin_stops(&mut self) {
        self.stops.looked_ns = self.start_ns;
        let pids = self.tracker.live().take(FIRST_LOOKED_AT).map(|process| process.pid).collect();
        self.look_for_stops(pids, self.start_ns);
    }

    pub(super) fn look_for_stops_if_due(&mut self, now_ns: u64) {
        let Stops { by_pid, suspects, looked_ns, turns: [of_all, of_stopped] } = &mut self.stops;
        if now_ns >= *looked_ns + LOOK_GAP_NS || !suspects.is_empty() {
            let any = next_turn(of_all, self.tracker.live().map(|process| process.pid));
            let stopped = next_turn(of_stopped, by_pid.keys().copied());
            self.look_for_stops(any.into_iter().chain(stopped).collect(), now_ns);
        }
    }

    /// A capture says which stops last, and advice rests on that.
    pub(super) fn confirm_stops(&mut self, now_ns: u64) {
        self.sleepers.lasting.iter().for_each(|thread| self.stops.note(thread));
        let any = next_turn(&mut self.stops.turns[0], self.tracker.live().map(|p| p.pid));
        self.look_for_stops(self.stops.by_pid.keys().copied().chain(any).collect(), now_ns);
    }

    fn look_for_stops(&mut self, pids: Vec<u32>, now_ns: u64) {
        let changed_ns = std::mem::replace(&mut self.stops.looked_ns, now_ns).midpoint(now_ns);
        let mut threads: BTreeMap<u32, Option<u32>> =
            pids.into_iter().map(|pid| (pid, None)).collect();
        threads.extend(
            std::mem::take(&mut self.stops.suspects).into_iter().map(|(pid, tid)| (pid, Some(tid))),
        );
        let mut has_freezer_changed = false;
        for (pid, tid) in &threads {
            has_freezer_changed |= self.look_at(*pid, *tid, changed_ns);
        }
        // A freezer acts on all of its processes at once.
        if has_freezer_changed {
            let pids = self.tracker.live().map(|process| process.pid);
            let pids: Vec<u32> = pids.chain(self.stops.by_pid.keys().copied()).collect();
            for pid in pids {
                if threads.insert(pid, None).is_none() {
                    self.look_at(pid, None, changed_ns);
                }
            }
        }
    }

    /// Begins and ends a process's stops. True if a freezer's was among them.
    fn look_at(&mut self, pid: u32, suspect: Option<u32>, changed_ns: u64) -> bool {
        let process = self.tracker.current(pid);
        let known = self.stops.by_pid.remove(&pid);
        let is_same = known.as_ref().map(|known| known.serial) == process.map(|own| own.serial);
        let tid = process.and_then(|process| {
            let tid = suspect.or(known.as_ref().map(|known| known.tid));
            tid.filter(|tid| process.live_threads.contains(tid)).or(process.live_thread())
        });
        let stoppers = tid.map(process::stoppers).unwrap_or_default();
        let (mut stops, ended): (Vec<Stop>, Vec<Stop>) = known
            .into_iter()
            .flat_map(|known| known.stops)
            .partition(|stop| is_same && stoppers.contains(&stop.by));
        let mut news: Vec<Stop> = ended
            .into_iter()
            .map(|stop| Stop { to_ns: changed_ns, lasts: false, ..stop })
            .collect();
        if let Some((process, tid)) = process.zip(tid).filter(|_| !stoppers.is_empty()) {
            let id = self.translator.process(process);
            for by in stoppers {
                if stops.iter().all(|stop| stop.by != by) {
                    let stop = Stop {
                        process: id,
                        by,
                        from_ns: changed_ns,
                        to_ns: changed_ns,
                        lasts: true,
                    };
                    news.push(stop.clone());
                    stops.push(stop);
                }
            }
            self.stops.by_pid.insert(pid, Stopped { serial: process.serial, tid, stops });
        }
        let has_freezer = news.iter().any(|stop| stop.by.is_freezer());
        self.translator.out.extend(news.into_iter().map(Observation::TargetStop));
        has_freezer
    }
}
