//! Finds out who has stopped a target, and whether that lasts.
//!
//! The scheduler's hooks time a stop by a signal or a debugger, but cannot tell whose it is. Of a
//! freeze they see nothing: version 1 freezes a sleeping thread where it lies, and version 2 makes
//! it an ordinary sleep. So the targets are checked in turn, and at once if the hooks saw a stop.

use crate::capture::Stop;
use crate::collect::context::Context;
use crate::collect::schedule::Schedule;
use crate::observation::Observation;
use crate::process::{self, Serial};
use stalltrace_common::records::{Thread, WaitClass};
use std::collections::BTreeMap;

/// A check reads a few small files of one or two processes.
const CHECK_GAP_NS: u64 = 200_000_000;
/// The first check takes in more, which may lie in different cgroups.
const FIRST_CHECKED: usize = 64;

struct Stopped {
    serial: Serial,
    /// A debugger may hold only this thread.
    tid: u32,
    stops: Vec<Stop>,
}

#[derive(Default)]
pub struct Stops {
    by_pid: BTreeMap<u32, Stopped>,
    /// Those that the hooks saw stopped since the last check, each with the thread.
    suspects: BTreeMap<u32, Option<u32>>,
    schedule: Schedule,
    /// The last to have had its turn: of all processes, and of the stopped ones.
    turns: [u32; 2],
}

/// Moves a turn on to the next pid, and from the last back to the first.
fn next_turn(turn: &mut u32, pids: impl Iterator<Item = u32>) -> Option<u32> {
    *turn = pids.min_by_key(|pid| (*pid <= *turn, *pid))?;
    Some(*turn)
}

impl Stops {
    pub fn begin(&mut self, cx: &mut Context) {
        self.schedule = Schedule { last_ns: cx.start_ns, gap_ns: CHECK_GAP_NS };
        self.check(cx.tracker.live_pids().take(FIRST_CHECKED).collect(), cx.start_ns, cx);
    }

    /// For a thread that has been off the CPU for a while.
    pub fn note(&mut self, thread: &Thread) {
        if thread.class.has(WaitClass::STOPPED) && !self.by_pid.contains_key(&thread.who.pid) {
            self.suspects.insert(thread.who.pid, Some(thread.who.tid));
        }
    }

    pub fn check_if_due(&mut self, now_ns: u64, cx: &mut Context) {
        if self.schedule.is_due(now_ns) || !self.suspects.is_empty() {
            let any = next_turn(&mut self.turns[0], cx.tracker.live_pids());
            let stopped = next_turn(&mut self.turns[1], self.by_pid.keys().copied());
            self.check(any.into_iter().chain(stopped).collect(), now_ns, cx);
        }
    }

    /// A capture says which stops last, and advice rests on that.
    pub fn confirm(&mut self, now_ns: u64, cx: &mut Context) {
        let any = next_turn(&mut self.turns[0], cx.tracker.live_pids());
        self.check(self.by_pid.keys().copied().chain(any).collect(), now_ns, cx);
    }

    /// Checks these processes, and the suspects.
    fn check(&mut self, pids: Vec<u32>, now_ns: u64, cx: &mut Context) {
        let changed_ns = self.schedule.restart(now_ns).midpoint(now_ns);
        let mut checked: BTreeMap<_, _> = pids.into_iter().map(|pid| (pid, None)).collect();
        checked.append(&mut self.suspects);
        let mut has_freezer_changed = false;
        for (pid, tid) in &checked {
            has_freezer_changed |= self.check_process(*pid, *tid, changed_ns, cx);
        }
        // A freezer acts on all of its processes at once.
        if has_freezer_changed {
            let all = Vec::from_iter(cx.tracker.live_pids().chain(self.by_pid.keys().copied()));
            for pid in all.into_iter().filter(|pid| checked.insert(*pid, None).is_none()) {
                self.check_process(pid, None, changed_ns, cx);
            }
        }
    }

    /// Begins and ends a process's stops at `at_ns`. True if a freezer's was among them.
    fn check_process(
        &mut self,
        pid: u32,
        suspect: Option<u32>,
        at_ns: u64,
        cx: &mut Context,
    ) -> bool {
        let (process, known) = (cx.tracker.current(pid), self.by_pid.remove(&pid));
        let is_same = known.as_ref().map(|known| known.serial) == process.map(|own| own.serial);
        let tid = process.and_then(|process| {
            let tid = suspect.or(known.as_ref().map(|known| known.tid));
            tid.filter(|tid| process.live_threads.contains(tid)).or(process.live_thread())
        });
        let stoppers = tid.map(process::stoppers).unwrap_or_default();
        let mut stops = known.map(|known| known.stops).unwrap_or_default();
        let ended = stops.extract_if(.., |stop| !is_same || !stoppers.contains(&stop.by));
        let mut changed =
            Vec::from_iter(ended.map(|stop| Stop { to_ns: at_ns, lasts: false, ..stop }));
        if let Some((process, tid)) = process.zip(tid).filter(|_| !stoppers.is_empty()) {
            let id = cx.out.process(process);
            for by in stoppers {
                if stops.iter().all(|stop| stop.by != by) {
                    stops.push(Stop { process: id, by, from_ns: at_ns, to_ns: at_ns, lasts: true });
                    changed.extend(stops.last().cloned());
                }
            }
            self.by_pid.insert(pid, Stopped { serial: process.serial, tid, stops });
        }
        let has_freezer = changed.iter().any(|stop| stop.by.is_freezer());
        cx.out.pending.extend(changed.into_iter().map(Observation::TargetStop));
        has_freezer
    }
}
