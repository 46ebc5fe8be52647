//! Carries out what the budget decides of the scheduler's hooks, and reads what each census finds.

use super::{Collector, Sink};
use crate::budget::{Activity, HookCosts, Hooked, Hooking};
use crate::capture::LockKind;
use crate::observation::{Glimpse, Observation};
use crate::sys;
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::control::Probe;
use stalltrace_common::records::{NO_STACK, Thread, WaitClass, YOUNG_WAIT_NS};
use std::collections::VecDeque;

/// A census reads the stack of one short wait at random, and of so many that are of a new class.
const MOST_NOVEL_STACKS: usize = 2;
const MOST_CLASSES_KNOWN: usize = 50_000;

/// A wait that may yet turn out to be a long one.
struct Glimpsed {
    thread: Thread,
    censuses: u32,
    age_ns: u64,
}

pub struct Census {
    policy: Hooking,
    /// How the hooks have been since the last census, and the time of that.
    hooked: (Hooked, u64),
    /// The tracer's time in the last turn.
    turn_ns: f64,
    /// Its time on the hook that a stall needed. That is not the census's, which would come more rarely for it.
    watching_ns: f64,
    cpus: f64,
    /// When the recorder last woke. From then on it may have been in the way of those that it looks at.
    woke_ns: u64,
    glimpsed: FxHashMap<u32, Glimpsed>,
    known_classes: FxHashSet<(u32, WaitClass)>,
    /// The threads that have waited a while for a lock, each with the start of that wait.
    stalled: FxHashMap<u32, u64>,
    /// Examples wait for the drain of the time that they are examples for.
    deferred: VecDeque<(u64, Observation)>,
    /// The targets' totals at the last census.
    activity: Activity,
    had_windows: bool,
}

impl Census {
    /// With no `budget` the hooks stand for good.
    pub fn new(budget: Option<f64>, now_ns: u64) -> Census {
        let (glimpsed, known_classes, stalled, deferred) = Default::default();
        Census {
            policy: Hooking::new(budget, now_ns, fastrand::u64(..)),
            hooked: (Hooked::Standing, now_ns),
            turn_ns: 0.0,
            watching_ns: 0.0,
            cpus: sys::online_cpu_count() as f64,
            woke_ns: now_ns,
            glimpsed,
            known_classes,
            stalled,
            deferred,
            activity: Activity { wall_ns: now_ns as f64, ..Activity::default() },
            had_windows: false,
        }
    }

    /// While the hooks stand, any tick will do for the next turn.
    pub fn due_ns(&self) -> Option<u64> {
        self.policy.due_ns()
    }

    pub fn hooked(&self) -> Hooked {
        self.policy.hooked()
    }

    pub fn skip(&mut self, paused_ns: u64) {
        self.policy.skip(paused_ns);
    }

    pub fn release_until(&mut self, until_ns: u64, out: &mut Vec<Observation>) {
        let due = self.deferred.partition_point(|(at_ns, _)| *at_ns <= until_ns);
        out.extend(self.deferred.drain(..due).map(|(_, observation)| observation));
    }
}

impl Collector {
    pub fn note_wake(&mut self) {
        self.census.woke_ns = sys::now_ns();
    }

    /// Looks at the threads that are off the CPU, if that is due.
    pub fn take_turn(&mut self, now_ns: u64, sink: &mut dyn Sink) -> Result<()> {
        let Some(hooks) = &mut self.probes.hooks else { return Ok(()) };
        if self.census.due_ns().is_some_and(|due_ns| due_ns > now_ns) {
            return Ok(());
        }
        let (began_ns, was_off) = (sys::thread_cpu_ns(), self.census.hooked.0 == Hooked::Off);
        let costs = HookCosts {
            hooks_ns: hooks.take_cost_ns(self.probes.traps) + self.census.watching_ns,
            turn_ns: self.census.turn_ns,
            targets_share: hooks.targets_share(),
        };
        let next = self.census.policy.turn(now_ns, costs, &self.settings);
        // The windows of uprobes are compared with all that the targets do.
        let wants_activity = self.has_windows() && now_ns >= self.next_drain_ns();
        if next != Hooked::Standing || self.census.hooked.0 != Hooked::Standing || wants_activity {
            self.take_census(sink)?;
        }
        // Reading the sleepers has a part of the budget to itself.
        let census_ns = sys::thread_cpu_ns() - began_ns;
        if self.options.kinds.wait {
            let age_ns = self.settings.sleeper_age_ns;
            let cost_ns = self.sleepers.look(age_ns, &self.tracker, &mut self.translator);
            self.probes.driver.charge_sleepers(cost_ns);
        }
        let began_ns = sys::thread_cpu_ns();
        self.watch_stalls(sink)?;
        let [census_ns, hook_ns] =
            [census_ns, sys::thread_cpu_ns() - began_ns].map(|ns| ns as f64 / self.census.cpus);
        (self.census.turn_ns, self.census.watching_ns) = match was_off && next == Hooked::Off {
            true => (census_ns, hook_ns),
            false => (census_ns + hook_ns, 0.0),
        };
        self.translator.long_waits.clear();
        self.look_at_queues_if_due(now_ns, sink)
    }

    fn has_windows(&self) -> bool {
        self.follower.probed.contains(&Probe::Malloc) && !self.maps.control.is_steady(Probe::Malloc)
    }

    /// Brings every thread's record up to date, and has the hooks as the policy wants them.
    pub(super) fn take_census(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let Some(hooks) = &mut self.probes.hooks else { return Ok(()) };
        let mut pids = self.tracker.live().map(|process| process.pid);
        let (only, next) = (pids.next().filter(|_| pids.next().is_none()), self.census.hooked());
        drop(pids);
        hooks.take_census(next, only)?;
        let now_ns = sys::now_ns();
        let (hooked, since_ns) = std::mem::replace(&mut self.census.hooked, (next, now_ns));
        let window_ns = if hooked.weight() == 0 { 0 } else { now_ns - since_ns };
        self.census.deferred.extend(match hooked {
            Hooked::Standing => None,
            Hooked::Window { .. } => {
                Some((now_ns, Observation::HookWindow { length_ns: window_ns }))
            }
            Hooked::Off => Some((now_ns, Observation::Census)),
        });
        self.note_activity(now_ns);
        self.read_events(sink);
        self.end_glimpses(now_ns, window_ns);
        self.read_glimpses(now_ns);
        Ok(())
    }

    fn note_activity(&mut self, now_ns: u64) {
        let mut total = Activity { wall_ns: now_ns as f64, ..Activity::default() };
        for cpu in self.maps.costs() {
            total.busy_ns += cpu.activity.busy_ns as f64;
            total.sleeps += cpu.activity.sleeps as f64;
        }
        let before = std::mem::replace(&mut self.census.activity, total);
        let has_windows = self.has_windows();
        let had_windows = std::mem::replace(&mut self.census.had_windows, has_windows);
        // The first such census may reach far back into a time without windows.
        let is_recent = total.wall_ns - before.wall_ns < 2.0 * self.cadence.drain_ns() as f64;
        if has_windows && (had_windows || is_recent) {
            self.costs.activity.add(total.since(before));
        }
    }

    /// A wait that has ended is an example, unless it was reported on its own.
    fn end_glimpses(&mut self, now_ns: u64, window_ns: u64) {
        let Collector { census, maps, translator, sleepers, tracker, .. } = self;
        for (tid, since_ns) in &translator.long_waits {
            if census.glimpsed.get(tid).is_some_and(|seen| seen.thread.since_ns == *since_ns) {
                census.glimpsed.remove(tid);
            }
        }
        let has_ended = |tid: &u32, seen: &mut Glimpsed| {
            maps.thread(*tid).is_none_or(|now| now.since_ns != seen.thread.since_ns)
        };
        for (_, Glimpsed { thread, censuses, age_ns }) in census.glimpsed.extract_if(has_ended) {
            let (who, caught) = (thread.who, sleepers.sleep(&thread));
            // A server's wait that ended before its event could be read tells nothing.
            let mut has_events = |process| translator.servers.wait_events(process).is_some();
            if caught.stack == NO_STACK
                && !caught.class.has(WaitClass::WAIT_EVENT | WaitClass::UNINTERRUPTIBLE)
                && tracker.process(who).is_some_and(&mut has_events)
            {
                continue;
            }
            let waiter = translator.waiter(who, caught, tracker);
            let glimpse = waiter.map(|waiter| Glimpse { waiter, censuses, age_ns, window_ns });
            census.deferred.extend(glimpse.map(|glimpse| (now_ns, Observation::Glimpse(glimpse))));
        }
    }

    fn read_glimpses(&mut self, now_ns: u64) {
        let Collector { census, maps, translator, sleepers, tracker, .. } = self;
        let tids = std::mem::take(&mut translator.glimpsed);
        let mut threads: Vec<Thread> =
            tids.into_iter().filter_map(|tid| maps.thread(tid)).collect();
        threads.retain(|thread| {
            thread.since_ns != 0 && thread.since_ns + YOUNG_WAIT_NS <= census.woke_ns
        });
        for thread in &threads {
            sleepers.classify(thread, tracker, translator);
            let new = Glimpsed { thread: *thread, censuses: 0, age_ns: 0 };
            let seen = census.glimpsed.entry(thread.who.tid).or_insert(new);
            (seen.censuses, seen.age_ns) =
                (seen.censuses + 1, now_ns.saturating_sub(thread.since_ns));
        }
        if census.known_classes.len() > MOST_CLASSES_KNOWN {
            census.known_classes.clear();
        }
        threads.retain(|thread| sleepers.lacks_stack(thread));
        fastrand::shuffle(&mut threads);
        let mut novel = 0;
        for (place, thread) in threads.iter().enumerate() {
            let (who, class) = (thread.who, sleepers.sleep(thread).class);
            let key = (if class.has(WaitClass::WAIT_EVENT) { 0 } else { who.tid }, class);
            if place == 0 || (novel < MOST_NOVEL_STACKS && !census.known_classes.contains(&key)) {
                novel += usize::from(place > 0);
                sleepers.catch(thread, tracker, translator);
                census.known_classes.extend((!sleepers.lacks_stack(thread)).then_some(key));
            }
        }
    }

    pub(super) fn awaited_lock(
        &mut self,
        thread: &Thread,
        sink: &mut dyn Sink,
    ) -> Option<LockKind> {
        let sleep = Some(self.sleepers.sleep(thread)).filter(|sleep| sleep.class.may_be_lock())?;
        let waiter = self.translator.waiter(thread.who, sleep, &self.tracker)?;
        self.flush(sink);
        sink.awaited_lock(&waiter)
    }

    /// Only a hook can tell who ends a wait for a lock, so one stays while such a wait lasts.
    fn watch_stalls(&mut self, sink: &mut dyn Sink) -> Result<()> {
        for thread in std::mem::take(&mut self.sleepers.lasting) {
            self.stops.note(&thread);
            if let Some(kind) = self.awaited_lock(&thread, sink) {
                self.census.stalled.insert(thread.who.tid, thread.since_ns);
                self.looks.is_wanted |= kind.is_transactional();
            }
        }
        if self.options.budget.is_none() {
            return Ok(());
        }
        let Collector { census, maps, probes, .. } = self;
        census.stalled.retain(|tid, since_ns| {
            maps.thread(*tid)
                .is_some_and(|now| now.since_ns == *since_ns && now.woken_ns < *since_ns)
        });
        let watch = !census.stalled.is_empty() && census.policy.may_watch();
        let is_wanted = watch || census.hooked.0 != Hooked::Off;
        probes.hooks.iter_mut().try_for_each(|hooks| hooks.watch_wakes(is_wanted))
    }
}
