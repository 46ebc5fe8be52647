//! Sends each event and each sum to the part that keeps its kind.

use super::Options;
use super::allocator::{Allocator, Hits, What, Windows};
use super::ledger::{Key, Ledger, Weight};
use super::roster::Roster;
use super::sleepers::Sleepers;
use super::stacks::{Intake, LOST, Stacks};
use super::timeline::Timeline;
use super::waits::{Interval, Spell, Waiter, Waits, Waker};
use crate::binary::KernelSymbols;
use crate::capture::{StackId, ThreadId};
use crate::probes::{Costs, Event, Knob, Maps, Notice, Tables};
use crate::target::Tracker;
use stalltrace_common::control::Lane;
use stalltrace_common::events::{Call, CpuSample, LongWait, Wake};
use stalltrace_common::records::{Sum, SumKey, WaitClass, Who, sum_kind};
use stalltrace_common::unwind::End;
use std::collections::BTreeSet;
use std::sync::Arc;

const MOST_WARNINGS: usize = 40;

pub struct Collector {
    pub maps: Arc<Maps>,
    pub start_ns: u64,
    pub roster: Roster,
    pub stacks: Stacks,
    pub intake: Intake,
    pub sleepers: Sleepers,
    pub allocator: Allocator,
    pub windows: Windows,
    pub waits: Waits,
    pub cpu: Ledger,
    pub page_faults: Ledger,
    pub timeline: Timeline,
    pub costs: Costs,
    pub warnings: Vec<String>,
    /// The kernel met code in these that it did not know.
    pub stale_processes: BTreeSet<u32>,
    /// CPU samples lately, and those of them in a slow path that no probe was timing.
    pub recent_samples: [u32; 2],
}

impl Collector {
    pub fn new(options: &Options, maps: Arc<Maps>, symbols: KernelSymbols) -> Collector {
        let mut allocator = Allocator::default();
        allocator.lifetimes.keep_live = options.budget.is_none();
        Collector {
            maps,
            start_ns: 0,
            roster: Roster::new(),
            stacks: Stacks::new(),
            intake: Intake::new(symbols),
            sleepers: Sleepers::new(options.budget),
            allocator,
            windows: Windows::default(),
            waits: Waits::default(),
            cpu: Ledger::default(),
            page_faults: Ledger::default(),
            timeline: Timeline::new(options.timeline),
            costs: Costs::default(),
            warnings: Vec::new(),
            stale_processes: BTreeSet::new(),
            recent_samples: [0; 2],
        }
    }

    pub fn warn(&mut self, warning: String) {
        if self.warnings.len() < MOST_WARNINGS && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn warn_all(&mut self, warnings: impl IntoIterator<Item = String>) {
        warnings.into_iter().for_each(|warning| self.warn(warning));
    }

    /// Some process ran for a moment without its probes.
    pub fn note_missed_calls(&mut self) {
        self.allocator.allocations.estimated = true;
        self.allocator.frees.estimated = true;
    }

    pub fn since_start(&self, time_ns: u64) -> u64 {
        time_ns.saturating_sub(self.start_ns)
    }

    pub fn is_steady(&self, lane: Lane) -> bool {
        self.maps.knobs.get(Knob::steady(lane)) != 0
    }

    pub fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::Window(window) => self.windows.add_window(window),
            Notice::Windowed(lane) => self.allocator.mark_estimated(lane),
            Notice::Costs(costs) => self.costs = costs,
            Notice::Warning(warning) => self.warn(warning),
            Notice::Interrupted => {
                self.note_missed_calls();
                self.warn("the tracer was stopped or starved for a while, and missed the allocator's calls meanwhile".to_owned());
            }
        }
    }

    fn thread(&mut self, tracker: &mut Tracker, who: Who) -> Option<ThreadId> {
        tracker.catch_up_past(who.born_ns);
        Some(self.roster.thread(tracker.process(who)?, who.tid))
    }

    pub fn event(&mut self, event: Event, tracker: &mut Tracker, tables: &Tables) -> Option<()> {
        match event {
            Event::StackBytes(bytes) => self.intake.add_bytes(bytes),
            Event::Stack(stack, addresses) => {
                if stack.end == End::UnknownCode as u32 {
                    tracker.catch_up_past(stack.at_ns);
                    self.stale_processes.insert(stack.who.pid);
                }
                let (seen, process) = (tables.space(stack.image), tracker.process(stack.who));
                self.intake.add(
                    (stack, addresses),
                    seen,
                    process,
                    &mut self.stacks,
                    &tracker.modules,
                );
            }
            Event::LongWait(wait) => self.long_wait(wait, tracker)?,
            Event::Wake(wake) => self.wake(wake, tracker)?,
            Event::CpuSample(sample) => self.cpu_sample(sample, tracker)?,
            Event::Entry(call) => self.entry(call, tracker)?,
            Event::Exit(call) => self.exit(call, tracker)?,
        }
        Some(())
    }

    /// The class and the stack of one wait, from the kernel or from the watch on sleepers.
    pub fn wait_stack(
        &self,
        who: Who,
        since_ns: u64,
        class: WaitClass,
        stack: u64,
    ) -> (WaitClass, StackId) {
        self.sleepers.caught(who, since_ns).unwrap_or((class, self.intake.stack(stack)))
    }

    /// Runs `work` on the waits with all that is known of one waiter.
    fn with_waiter<T>(
        &mut self,
        tracker: &mut Tracker,
        who: Who,
        wait: (WaitClass, StackId),
        work: impl FnOnce(&mut Waits, &Waiter) -> T,
    ) -> Option<T> {
        tracker.catch_up_past(who.born_ns);
        Some(work(
            &mut self.waits,
            &Waiter::new(who, wait, tracker, &mut self.roster, &self.stacks)?,
        ))
    }

    fn long_wait(&mut self, wait: &LongWait, tracker: &mut Tracker) -> Option<()> {
        let [since_ns, woken_ns, running_ns] =
            [wait.since_ns, wait.woken_ns, wait.running_ns].map(|ns| self.since_start(ns));
        let spell = Spell {
            since_ns,
            woken_ns,
            running_ns,
            throttled_ns: wait.throttled_ns.min(running_ns - woken_ns),
        };
        let taken = self.wait_stack(wait.who, wait.since_ns, wait.class, wait.stack);
        self.with_waiter(tracker, wait.who, taken, |waits, waiter| waits.add_spell(waiter, spell))
            .map(drop)
    }

    fn wake(&mut self, wake: &Wake, tracker: &mut Tracker) -> Option<()> {
        let stack = self.intake.stack(wake.waker_stack);
        // The task that an interrupt happens to land on has no part in the wake-up.
        let waker = match self.stacks.interrupt_part(stack, &tracker.modules) {
            Some(stack) => Waker { thread: None, stack },
            None => Waker { thread: self.thread(tracker, wake.waker), stack },
        };
        let (since_ns, until_ns, gap_ns, start_ns) =
            (wake.since_ns, wake.at_ns, wake.gap_ns, self.start_ns);
        let interval = Interval { since_ns, until_ns: until_ns.max(since_ns), gap_ns, start_ns };
        let taken = self.wait_stack(wake.who, since_ns, wake.class, wake.stack);
        let span = self.with_waiter(tracker, wake.who, taken, |waits, waiter| {
            waits.add_wake(waiter, interval, waker)
        })?;
        self.timeline.add(span);
        Some(())
    }

    fn cpu_sample(&mut self, sample: &CpuSample, tracker: &mut Tracker) -> Option<()> {
        let (thread, stack) = (self.thread(tracker, sample.who)?, self.intake.stack(sample.stack));
        if self.stacks.is_probe_cost(stack) {
            return None;
        }
        let (at_ns, modules) = (self.since_start(sample.at_ns), &tracker.modules);
        if sample.in_window == 0 {
            self.cpu.add(Key::plain(thread, stack), at_ns, Weight::seen(1, sample.period_ns));
        }
        let mut slow = None;
        if self.stacks.is_in_allocator(stack) {
            slow = match self.stacks.slow_path_part(stack, modules) {
                Some(part) => Some(part).filter(|(lane, _)| !self.is_steady(*lane)),
                // The allocator made the system call itself, past libc's wrapper.
                None => lane_of_call(sample.call)
                    .map(|lane| (lane, self.stacks.user_part(stack, modules))),
            };
            if let Some(release) = self.stacks.release_part(stack, modules) {
                self.allocator
                    .fastbins
                    .add_cpu_sample(Key::plain(thread, release), sample.period_ns);
            }
        }
        self.recent_samples[0] += 1;
        self.recent_samples[1] += u32::from(slow.is_some());
        self.allocator.slow_paths.add_cpu_sample(thread, slow, at_ns, sample.period_ns);
        Some(())
    }

    /// Whether a probe's hit is a call of the application's, or of the allocator's on the system.
    fn counts(&self, lane: Lane, stack: StackId) -> bool {
        match lane {
            Lane::Consolidate | Lane::Trim => true,
            _ if lane.is_slow_path() => self.stacks.is_in_allocator(stack),
            _ => stack == LOST || !self.stacks.is_nested_call(stack),
        }
    }

    fn entry(&mut self, call: &Call, tracker: &mut Tracker) -> Option<()> {
        let lane = *Lane::UPROBES.get(usize::from(call.lane))?;
        let key = Key::plain(self.thread(tracker, call.who)?, self.intake.stack(call.stack));
        let at_ns = self.since_start(call.at_ns);
        if !self.counts(lane, key.stack) {
            return None;
        } else if lane.is_slow_path() {
            self.allocator.slow_paths.enter(key, lane, call, at_ns);
        } else {
            let temporary = self.allocator.lifetimes.enter(
                tracker.process(call.who)?.serial,
                key,
                lane,
                call,
                at_ns,
            )?;
            self.add_hits(temporary, call.window, call.cpu, at_ns);
        }
        Some(())
    }

    fn exit(&mut self, call: &Call, tracker: &mut Tracker) -> Option<()> {
        let (lane, thread) =
            (*Lane::UPROBES.get(usize::from(call.lane))?, self.thread(tracker, call.who)?);
        if lane.is_slow_path() {
            let (at_ns, traps_ns) =
                (self.since_start(call.at_ns), self.costs.traps_ns[lane as usize]);
            self.timeline
                .add(self.allocator.slow_paths.leave(thread, lane, call, at_ns, traps_ns)?);
        } else {
            self.allocator.lifetimes.leave(tracker.process(call.who)?.serial, thread, call);
        }
        Some(())
    }

    fn add_hits(&mut self, hits: Hits, window: u32, cpu: u16, at_ns: u64) {
        match window {
            0 => self.allocator.add_steady(hits, at_ns),
            _ => self.windows.add_hits(window, cpu, hits),
        }
    }

    /// Takes a sum that was gathered around `at_ns` from the start.
    pub fn sum(
        &mut self,
        key: &SumKey,
        sum: &Sum,
        at_ns: u64,
        tracker: &mut Tracker,
    ) -> Option<()> {
        let stack = self.intake.stack(key.stack);
        let what = match key.kind {
            sum_kind::WAIT => {
                let add = |waits: &mut Waits, waiter: &Waiter| {
                    waits.add_sum(waiter, sum, key.bucket, at_ns)
                };
                return self.with_waiter(tracker, key.who, (key.class, stack), add);
            }
            sum_kind::PAGE_FAULT => {
                let key = Key::plain(self.thread(tracker, key.who)?, stack);
                self.page_faults.estimated |= sum.value != sum.count;
                let weight = Weight { count: sum.value as f64, ..Weight::seen(sum.count, 0) };
                return (!self.stacks.is_probe_cost(stack))
                    .then(|| self.page_faults.add(key, at_ns, weight));
            }
            sum_kind::ALLOCATION => What::Allocation(key.bucket),
            sum_kind::FREE => What::Free,
            sum_kind::REUSE => What::Reuse,
            _ => What::SlowPath,
        };
        let lane = *Lane::UPROBES
            .get(key.class.call as usize)
            .filter(|lane| self.counts(**lane, stack))?;
        let hits = Hits {
            key: Key::plain(self.thread(tracker, key.who)?, stack),
            lane,
            what,
            count: sum.count,
            value: sum.value,
        };
        self.add_hits(hits, key.window, key.cpu, at_ns);
        Some(())
    }

    /// Scales up the windows whose hits had all been summed by `drained_ns`.
    pub fn settle_windows(&mut self, drained_ns: u64, end_ns: Option<u64>) {
        while let Some(window) = self.windows.settle(self.start_ns, drained_ns, end_ns) {
            self.allocator.add_window(&window);
        }
        if let Some(end_ns) = end_ns {
            let tail = self.windows.tail(self.start_ns, end_ns, |lane| !self.is_steady(lane));
            self.allocator.add_window(&tail);
        }
    }
}

fn lane_of_call(call: u32) -> Option<Lane> {
    let calls = [libc::SYS_brk, libc::SYS_mmap, libc::SYS_munmap, libc::SYS_madvise];
    let lanes = [Lane::Brk, Lane::Mmap, Lane::Munmap, Lane::Madvise];
    calls.iter().position(|number| *number == libc::c_long::from(call)).map(|at| lanes[at])
}
