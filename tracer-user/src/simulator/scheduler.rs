//! What the scheduler's hooks and the census make of waits. It follows `sched.rs`, `off_cpu.rs` and
//! `census.rs` of the kernel programs, and `collect/waits/census.rs`.

use super::output::{Key, Output};
use super::script::{Action, Span};
use crate::budget::{Hooked, Settings};
use crate::capture::{Request, ThreadId};
use crate::observation::*;
use rustc_hash::FxHashSet;
use stalltrace_common::records::{
    LONG_WAIT_NS, WIDEST_LOCK_GAP_NS, WaitClass, YOUNG_WAIT_NS, wait_bucket,
};

/// What is known of a wait that has begun.
#[derive(Clone, Copy)]
struct Known {
    span: Span,
    /// Against its stack being taken by the hook, or 0 if no hook saw its start.
    odds: u64,
    is_taken: bool,
    /// The hook took its stack, or userspace has read it since.
    has_stack: bool,
    /// Its age at the last census.
    seen_for_ns: Option<u64>,
    censuses: u32,
}

#[derive(Clone, Default)]
struct Record {
    open: Option<Known>,
    /// The wait that the last census found open, if it has ended since.
    ended: Option<Known>,
    /// The count and the time of the waits that have ended since then without the hooks.
    unhooked: (u64, u64),
    usual_wait_ns: u64,
    last_switch_ns: u64,
    mean_switch_gap_ns: u64,
}

pub struct Scheduler {
    hooked: Hooked,
    turned_ns: u64,
    /// The hook on wake-ups is attached for the end of a stall.
    pub is_watching: bool,
    records: Vec<Record>,
    /// The classes of which the hook has taken a stack, and those of which a census has.
    known_classes: [FxHashSet<(usize, WaitClass)>; 2],
    /// The stacks taken of waits and of wakers, since these were last reset.
    pub stacks: [u64; 2],
    random: fastrand::Rng,
}

fn off_cpu(since_ns: u64, woken_ns: u64) -> OffCpu {
    OffCpu { since_ns, woken_ns, running_ns: woken_ns, throttled_ns: 0 }
}

impl Known {
    fn waiter(&self, out: &Output) -> Waiter {
        out.waiter(self.span.thread, self.span.step, self.has_stack)
    }

    fn report_alone(&self, length_ns: u64, now_ns: u64, out: &mut Output) {
        let extent = Extent::Single(off_cpu(self.span.from_ns, self.span.from_ns + length_ns));
        out.ring.push((now_ns, Observation::Wait(Wait { waiter: self.waiter(out), extent })));
    }
}

impl Scheduler {
    pub fn new(threads: usize, turned_ns: u64, random: fastrand::Rng) -> Scheduler {
        let (hooked, records) = (Hooked::Always, vec![Record::default(); threads]);
        let (is_watching, known_classes, stacks) = Default::default();
        Scheduler { hooked, turned_ns, is_watching, records, known_classes, stacks, random }
    }

    pub fn begin_wait(&mut self, span: Span, settings: &Settings, out: &Output) {
        let (record, mut odds, mut is_taken) = (&mut self.records[span.thread], 0, false);
        if self.hooked != Hooked::Off {
            let gap_ns = (span.from_ns - record.last_switch_ns).min(16 * settings.stack_gap_ns);
            record.last_switch_ns = span.from_ns;
            record.mean_switch_gap_ns = (7 * record.mean_switch_gap_ns + gap_ns) / 8;
            odds = settings.stack_gap_ns / (record.mean_switch_gap_ns | 1) + 1;
            is_taken = self.random.u64(..odds) == 0;
            if !is_taken && self.known_classes[0].insert((span.thread, out.class(&span))) {
                (odds, is_taken) = (1, true);
            }
            self.stacks[0] += u64::from(is_taken);
        }
        let (has_stack, seen_for_ns, censuses) = (is_taken, None, 0);
        record.open = Some(Known { span, odds, is_taken, has_stack, seen_for_ns, censuses });
    }

    pub fn end_wait(&mut self, thread: usize, settings: &Settings, out: &mut Output) {
        let wait = self.records[thread].open.take().unwrap();
        let (span, length_ns) = (wait.span, wait.span.to_ns - wait.span.from_ns);
        if self.hooked != Hooked::Off || (self.is_watching && wait.seen_for_ns.is_some()) {
            self.wake(&wait, settings, out);
        }
        let record = &mut self.records[thread];
        if self.hooked == Hooked::Off {
            record.unhooked = (record.unhooked.0 + 1, record.unhooked.1 + length_ns);
        } else if length_ns >= LONG_WAIT_NS {
            return wait.report_alone(length_ns, span.to_ns, out);
        } else if wait.odds == 0 {
            out.add(thread, Key::Unattributed, 1, length_ns);
        } else {
            let is_windowed = self.hooked != Hooked::Always;
            let has_bucket = is_windowed || out.class(&span).may_be_lock();
            let bucket = if has_bucket { wait_bucket(length_ns) } else { 0 };
            let key = Key::Wait { step: span.step, has_stack: wait.is_taken, bucket, is_windowed };
            let sum = out.add(thread, key, 1, length_ns);
            sum.max = sum.max.max(length_ns);
            sum.count_passed_over += wait.odds - 1;
            sum.value_passed_over += (wait.odds - 1) * length_ns;
        }
        if wait.seen_for_ns.is_some() {
            record.ended = Some(wait);
        }
    }

    fn wake(&mut self, wait: &Known, settings: &Settings, out: &mut Output) {
        let Span { from_ns: since_ns, to_ns: at_ns, holder, .. } = wait.span;
        let (length_ns, is_census_time) = (at_ns - since_ns, self.hooked != Hooked::Always);
        let gap_ns = match settings.wake_gap_ns | 1 {
            _ if is_census_time && length_ns >= LONG_WAIT_NS => 1,
            _ if self.hooked == Hooked::Off => u64::MAX,
            gap_ns if out.class(&wait.span).may_be_lock() || length_ns > WIDEST_LOCK_GAP_NS => {
                gap_ns.min(WIDEST_LOCK_GAP_NS)
            }
            gap_ns => gap_ns,
        };
        if at_ns % gap_ns < length_ns || (is_census_time && length_ns >= LONG_WAIT_NS / 2) {
            self.stacks[1] += 1;
            let wake = Wake {
                waiter: wait.waiter(out),
                since_ns,
                at_ns,
                gap_ns,
                window_weight: self.hooked.weight(),
                waker: holder.map(|(thread, _)| ThreadId(thread as u32)),
                waker_stack: holder.map_or(out.interrupt, |(_, release)| out.stack(release)),
                waker_request: Request::default(),
            };
            out.ring.push((at_ns, Observation::Wake(wake)));
        }
    }

    /// Takes a census if the hooks come, go or are away, and reads the stacks of long sleepers. True
    /// if one of those waits for a lock.
    pub fn turn(
        &mut self,
        now_ns: u64,
        next: Hooked,
        settings: &Settings,
        out: &mut Output,
    ) -> bool {
        let length_ns = now_ns - std::mem::replace(&mut self.turned_ns, now_ns);
        let was = std::mem::replace(&mut self.hooked, next);
        let window_ns = if was.weight() == 0 { 0 } else { length_ns };
        out.active.deferred.extend(match was {
            Hooked::Always => None,
            Hooked::Window { .. } => Some(Observation::HookWindow { length_ns }),
            Hooked::Off => Some(Observation::Census),
        });
        for (thread, record) in self.records.iter_mut().enumerate() {
            if was == Hooked::Off {
                record.book_unattributed(thread, self.is_watching, now_ns, out);
            }
            if let Some(wait) = record.ended.take().filter(|wait| wait.censuses > 0) {
                let (waiter, censuses) = (wait.waiter(out), wait.censuses);
                let age_ns = wait.seen_for_ns.unwrap();
                let sample = WaitSample { waiter, censuses, age_ns, window_ns };
                out.active.deferred.push(Observation::WaitSample(sample));
            }
        }
        let mut open: Vec<_> = self.records.iter_mut().flat_map(|r| &mut r.open).collect();
        self.random.shuffle(&mut open);
        let (mut stacks_read, mut is_stalled) = (0, false);
        for wait in open {
            let age_ns = now_ns - wait.span.from_ns;
            wait.seen_for_ns = Some(age_ns);
            if was == Hooked::Off && (YOUNG_WAIT_NS..LONG_WAIT_NS).contains(&age_ns) {
                wait.censuses += 1;
                // One stack at random, and two more if their classes are new.
                if !wait.has_stack && stacks_read < 3 {
                    let class = (wait.span.thread, out.class(&wait.span));
                    wait.has_stack = self.known_classes[1].insert(class) || stacks_read == 0;
                    stacks_read += u32::from(wait.has_stack);
                }
            }
            if age_ns >= settings.sleeper_age_ns {
                wait.has_stack = true;
                is_stalled |= matches!(wait.span.action, Action::Lock(_));
            }
        }
        is_stalled
    }

    pub fn open_waits(&self, end_ns: u64, out: &Output) -> Vec<OpenWait> {
        const MUTEX_OWNER_OFFSET: u64 = 8;
        let open = |Known { span, .. }: Known| {
            let owner_at = out.class(&span).object + MUTEX_OWNER_OFFSET;
            let owner = |(thread, _)| (owner_at, Owner::Thread(ThreadId(thread as u32)));
            OpenWait {
                waiter: out.waiter(span.thread, span.step, true),
                interval: off_cpu(span.from_ns, end_ns),
                owners: span.holder.map(owner).into_iter().collect(),
            }
        };
        self.records.iter().filter_map(|record| record.open.map(open)).collect()
    }
}

impl Record {
    /// The counters give only a total, so the length of the wait that was open is a guess, unless
    /// the hook on wake-ups saw its end.
    fn book_unattributed(
        &mut self,
        thread: usize,
        was_watched: bool,
        now_ns: u64,
        out: &mut Output,
    ) {
        let (mut sleeps, mut blocked_ns) = std::mem::take(&mut self.unhooked);
        let first_ns = self.ended.map_or(0, |Known { span, seen_for_ns, .. }| {
            let (seen_for_ns, usual_ns) = (seen_for_ns.unwrap(), self.usual_wait_ns);
            let stands_out = usual_ns != 0 && seen_for_ns >= 100 * usual_ns;
            if was_watched {
                span.to_ns - span.from_ns
            } else if sleeps > 1 && !stands_out && seen_for_ns < LONG_WAIT_NS {
                seen_for_ns
            } else {
                blocked_ns.saturating_sub((sleeps - 1) * usual_ns).max(seen_for_ns)
            }
        });
        if let Some(first) = self.ended.take_if(|_| first_ns >= LONG_WAIT_NS) {
            first.report_alone(first_ns, now_ns, out);
            (sleeps, blocked_ns) = (sleeps - 1, blocked_ns - first_ns);
        } else if let Some(mean_ns) = blocked_ns.checked_div(sleeps) {
            self.usual_wait_ns = mean_ns;
        }
        if blocked_ns > 0 {
            out.add(thread, Key::Unattributed, sleeps, blocked_ns);
        }
    }
}
