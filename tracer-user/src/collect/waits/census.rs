//! Carries out what the budget decides of the scheduler's hooks, and samples the short waits that
//! each census finds open.

use super::sleeping_stacks::{SleepingStacks, waiting_since};
use super::waiters::Waiters;
use crate::budget::{HookCosts, Hooked, Hooking, Settings};
use crate::capture::ThreadId;
use crate::collect::cache::Cache;
use crate::collect::context::Context;
use crate::collect::output::Output;
use crate::observation::{Observation, Unattributed, WaitSample};
use crate::sys;
use anyhow::Result;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use stalltrace_common::records::{NO_STACK, Sum, Thread, WaitClass, YOUNG_WAIT_NS};
use std::collections::VecDeque;

/// A census reads the stack of one short wait at random, and of so many that are of a new class.
const MOST_NOVEL_STACKS: usize = 2;
const MOST_CLASSES_KNOWN: usize = 50_000;

/// A wait that becomes a sample when it ends, unless it turns out to be a long one.
struct OpenSample {
    thread: Thread,
    censuses: u32,
    age_ns: u64,
}

pub struct Census {
    pub policy: Hooking,
    /// How the hooks have been since the last census.
    hooked: Hooked,
    taken_ns: u64,
    /// The length of the hooks' window that the last census ended, or 0.
    window_ns: u64,
    /// The tracer's time in the last turn, for each CPU.
    turn_ns: f64,
    /// Its time on the hook that a stall needed. That counts as the hooks', or censuses would grow rarer.
    watching_ns: f64,
    cpus: f64,
    /// When the recorder last woke. Waits that began later may be its own doing, and are not sampled.
    pub woke_ns: u64,
    /// The threads that the last census found in short waits.
    pub found: Vec<u32>,
    open: FxHashMap<u32, OpenSample>,
    /// Those of which a stack has been read.
    known_classes: Cache<(u32, WaitClass), (), MOST_CLASSES_KNOWN>,
    /// The threads that have waited a while for a lock, each with the start of that wait.
    pub stalled: FxHashMap<u32, u64>,
    /// Samples are held back until the sums of their time have been drained.
    deferred: VecDeque<(u64, Observation)>,
}

impl Census {
    pub fn new(cx: &Context) -> Census {
        // A tree of calls shows each wait inside it, so then the hooks stand for good.
        let can_leave = cx.probes.hooks.as_ref().is_some_and(|hooks| hooks.can_leave());
        let budget = cx.options.budget.filter(|_| can_leave && cx.options.calls.is_none());
        Census {
            policy: Hooking::new(budget, cx.start_ns, fastrand::u64(..)),
            hooked: Hooked::Always,
            taken_ns: cx.start_ns,
            window_ns: 0,
            turn_ns: 0.0,
            watching_ns: 0.0,
            cpus: sys::online_cpu_count() as f64,
            woke_ns: cx.start_ns,
            found: Vec::new(),
            open: FxHashMap::default(),
            known_classes: Cache::default(),
            stalled: FxHashMap::default(),
            deferred: VecDeque::new(),
        }
    }

    /// Whether a turn is to be taken. While the hooks stand, any tick will do.
    pub fn is_due(&self, now_ns: u64, cx: &Context) -> bool {
        cx.probes.hooks.is_some() && self.policy.due_ns().is_none_or(|due_ns| due_ns <= now_ns)
    }

    /// Has the budget decide on the hooks. Gives how they were, and how they are to be.
    pub fn decide(&mut self, now_ns: u64, settings: &Settings, cx: &mut Context) -> [Hooked; 2] {
        let Some(hooks) = &mut cx.probes.hooks else { return [self.hooked; 2] };
        let costs = HookCosts {
            hooks_ns: hooks.take_cost_ns(cx.probes.traps) + self.watching_ns,
            turn_ns: self.turn_ns,
            targets_share: hooks.targets_share(),
        };
        [self.hooked, self.policy.turn(now_ns, costs, settings)]
    }

    /// Books the CPU time of a turn: that of its census, and that of watching the stalls.
    pub fn charge(&mut self, hooked: [Hooked; 2], census_ns: u64, watching_ns: u64) {
        let [census_ns, watching_ns] = [census_ns, watching_ns].map(|ns| ns as f64 / self.cpus);
        (self.turn_ns, self.watching_ns) = match hooked {
            [Hooked::Off, Hooked::Off] => (census_ns, watching_ns),
            _ => (census_ns + watching_ns, 0.0),
        };
    }

    /// Brings every thread's record up to date, and has the hooks as the policy wants them. Gives
    /// the time of that, or `None` if there are no hooks.
    pub fn take(&mut self, cx: &mut Context) -> Result<Option<u64>> {
        let Some(hooks) = &mut cx.probes.hooks else { return Ok(None) };
        let only = cx.tracker.live().exactly_one().ok().map(|process| process.pid);
        hooks.take_census(self.policy.hooked(), only)?;
        let now_ns = sys::now_ns();
        self.window_ns = if self.hooked.weight() == 0 { 0 } else { now_ns - self.taken_ns };
        self.deferred.extend(match self.hooked {
            Hooked::Always => None,
            Hooked::Window { .. } => {
                Some((now_ns, Observation::HookWindow { length_ns: self.window_ns }))
            }
            Hooked::Off => Some((now_ns, Observation::Census)),
        });
        (self.hooked, self.taken_ns) = (self.policy.hooked(), now_ns);
        Ok(Some(now_ns))
    }

    /// Has the hooks detached and nothing recorded while `work` runs.
    pub fn without_hooks<T>(&self, cx: &mut Context, work: impl FnOnce() -> T) -> Result<T> {
        if let Some(hooks) = &mut cx.probes.hooks {
            hooks.take_census(Hooked::Off, None)?;
            hooks.watch_wakes(false)?;
        }
        cx.maps.control.set_recording(false);
        let result = work();
        cx.maps.control.set_recording(true);
        // The waits of that time have no samples, so they are left out. Meanwhile the hooks note no
        // registers, so nothing else is done before they report again.
        cx.maps.control.set_report_waits(false);
        if let Some(hooks) = &mut cx.probes.hooks {
            hooks.take_census(self.policy.hooked(), None)?;
        }
        cx.maps.control.set_report_waits(cx.options.kinds.wait);
        Ok(result)
    }

    /// A wait that was reported on its own is no sample.
    pub fn note_long_wait(&mut self, tid: u32, since_ns: u64) {
        if self.open.get(&tid).is_some_and(|open| open.thread.since_ns == since_ns) {
            self.open.remove(&tid);
        }
    }

    /// After the events of a census have been read: makes samples of the waits that have ended.
    pub fn close_samples(&mut self, waiters: &mut Waiters, cx: &mut Context) {
        let (maps, window_ns) = (cx.maps.clone(), self.window_ns);
        let ended = self
            .open
            .extract_if(|tid, open| waiting_since(*tid, open.thread.since_ns, &maps).is_none());
        for (_, OpenSample { thread, censuses, age_ns }) in ended {
            let sleep = waiters.stacks.sleep(&thread);
            // A server's wait that ended before its event could be read tells nothing.
            let is_useless = sleep.stack == NO_STACK
                && !sleep.class.has(WaitClass::WAIT_EVENT | WaitClass::UNINTERRUPTIBLE)
                && cx.tracker.process(thread.who).and_then(|p| cx.servers.wait_events(p)).is_some();
            if !is_useless && let Some(waiter) = waiters.waiter(thread.who, sleep, cx) {
                let sample = WaitSample { waiter, censuses, age_ns, window_ns };
                self.deferred.push_back((self.taken_ns, Observation::WaitSample(sample)));
            }
        }
    }

    /// Notes the short waits that the census found, and reads the stacks of a few.
    pub fn open_samples(&mut self, stacks: &mut SleepingStacks, cx: &mut Context) {
        let mut threads = self.found.drain(..).filter_map(|tid| cx.maps.thread(tid)).collect_vec();
        threads.retain(|own| own.since_ns != 0 && own.since_ns + YOUNG_WAIT_NS <= self.woke_ns);
        for thread in &threads {
            stacks.classify(thread, cx);
            let new = OpenSample { thread: *thread, censuses: 0, age_ns: 0 };
            let open = self.open.entry(thread.who.tid).or_insert(new);
            open.censuses += 1;
            open.age_ns = self.taken_ns.saturating_sub(thread.since_ns);
        }
        threads.retain(|thread| stacks.lacks_stack(thread));
        fastrand::shuffle(&mut threads);
        let mut novel = 0;
        for (place, thread) in threads.iter().enumerate() {
            let class = stacks.sleep(thread).class;
            let key = (if class.has(WaitClass::WAIT_EVENT) { 0 } else { thread.who.tid }, class);
            if place == 0
                || (novel < MOST_NOVEL_STACKS && !self.known_classes.entries.contains(&key))
            {
                novel += usize::from(place > 0);
                stacks.read(thread, cx);
                if !stacks.lacks_stack(thread) {
                    self.known_classes.entries.put(key, ());
                }
            }
        }
    }

    pub fn release_until(&mut self, until_ns: u64, out: &mut Output) {
        let due = self.deferred.partition_point(|(at_ns, _)| *at_ns <= until_ns);
        out.pending.extend(self.deferred.drain(..due).map(|(_, observation)| observation));
    }

    /// Only a hook can tell who ends a wait for a lock, so one stays while such a wait lasts.
    pub fn watch_stalls(&mut self, cx: &mut Context) -> Result<()> {
        let Some(hooks) = cx.probes.hooks.as_mut().filter(|_| cx.options.budget.is_some()) else {
            return Ok(());
        };
        self.stalled.retain(|tid, since_ns| {
            waiting_since(*tid, *since_ns, &cx.maps).is_some_and(|now| now.woken_ns < *since_ns)
        });
        let watch = !self.stalled.is_empty() && self.policy.may_watch();
        hooks.watch_wakes(watch || self.hooked != Hooked::Off)
    }
}

/// A thread's time off the CPU while the hooks were away.
pub fn unhooked_time(thread: ThreadId, sum: Sum, at_ns: u64) -> Observation {
    Observation::Unattributed(Unattributed {
        thread,
        at_ns,
        sleeps: sum.count,
        preemptions: sum.count_passed_over,
        blocked_ns: sum.value,
        queued_ns: sum.queued_ns,
        throttled_ns: sum.throttled_ns,
    })
}
