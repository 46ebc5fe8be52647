//! Takes the stacks of threads that have been asleep for a while without one. A sleeping stack
//! does not change, so it can be read from here, and the thread notices nothing.

use super::cadence::{Cadence, TICK_NS};
use super::stacks::{Intake, NOT_SAMPLED, Stacks};
use crate::capture::StackId;
use crate::governor::Pacer;
use crate::probes::{Knob, Maps};
use crate::sys;
use crate::target::memory::{self, Sleeping};
use crate::target::{Process, Tracker, procfs};
use rustc_hash::FxHashMap;
use stalltrace_common::records::{CLIENT_READ, NO_STACK, Thread, WaitClass, Who};

/// With a look every tick, this catches every wait that is reported on its own.
const YOUNGEST_NS: u64 = 12_000_000;
/// A sum is booked to the time at which its waits ended, so none may be much longer than a slice.
const LONGEST_SUMMED_NS: u64 = 500_000_000;
const SHARE_OF_BUDGET: f64 = 0.1;
/// Of a crowd, this many are caught at once for each 1% of budget. Most of a busy server's other
/// threads wake before they are this old, and then borrow their stacks.
const AT_ONCE_PER_PERCENT: f64 = 16.0;
pub const PATIENCE_NS: u64 = 250_000_000;
const MOST_REMEMBERED: usize = 200_000;

#[derive(Clone, Copy)]
struct Caught {
    since_ns: u64,
    class: WaitClass,
    stack: StackId,
}

pub struct Sleepers {
    caught: FxHashMap<u32, Caught>,
    /// Where too many sleep long, only the longer sleeps are taken.
    pacer: Pacer,
    at_once: usize,
    /// The waits of a crowd that were too young, by thread and start.
    put_off: Vec<(u32, u64)>,
    extra_age_ns: u64,
    reported_ns: u64,
    last_look_ns: u64,
}

pub struct Workshop<'a> {
    pub tracker: &'a Tracker,
    pub intake: &'a mut Intake,
    pub stacks: &'a mut Stacks,
}

impl Sleepers {
    pub fn new(budget: Option<f64>) -> Sleepers {
        Sleepers {
            caught: FxHashMap::default(),
            pacer: Pacer::new(SHARE_OF_BUDGET * budget.unwrap_or(1.0), (10_000_000, 2_000_000_000)),
            at_once: budget
                .map_or(usize::MAX, |budget| (AT_ONCE_PER_PERCENT * 100.0 * budget) as usize),
            put_off: Vec::new(),
            extra_age_ns: 0,
            reported_ns: 0,
            last_look_ns: sys::now_ns(),
        }
    }

    /// The class and the stack of a wait, if we took them.
    pub fn caught(&self, who: Who, since_ns: u64) -> Option<(WaitClass, StackId)> {
        self.caught
            .get(&who.tid)
            .filter(|caught| caught.since_ns == since_ns)
            .map(|c| (c.class, c.stack))
    }

    /// A wait that is reported on its own costs about as much as this, in the kernel and here.
    pub fn note_long_wait(&mut self) {
        self.reported_ns += 10_000;
    }

    pub fn look(&mut self, maps: &Maps, cadence: &Cadence, workshop: &mut Workshop) {
        let now_ns = sys::now_ns();
        let ripe = self.put_off.extract_if(.., |(_, since_ns)| *since_ns + PATIENCE_NS <= now_ns);
        let asleep: Vec<Thread> = ripe
            .filter_map(|(tid, since_ns)| maps.thread(tid).filter(|now| now.since_ns == since_ns))
            .collect();
        asleep.iter().for_each(|thread| self.catch(thread, maps, workshop));

        let (cpu_ns, mut caught_some) = (sys::thread_cpu_ns(), false);
        for tid in maps.take_sleepers(now_ns.saturating_sub(YOUNGEST_NS + self.extra_age_ns)) {
            maps.thread(tid).into_iter().for_each(|thread| self.catch(&thread, maps, workshop));
            caught_some = true;
        }
        let catching_ns = if caught_some { sys::thread_cpu_ns() - cpu_ns } else { 0 };
        let cost_ns = catching_ns + std::mem::take(&mut self.reported_ns);
        let elapsed_ns = now_ns - std::mem::replace(&mut self.last_look_ns, now_ns);
        self.extra_age_ns =
            self.pacer.account((elapsed_ns / cadence.thinning) as f64, cost_ns as f64);
        let late_ns = cadence.tick_ns() - TICK_NS;
        maps.knobs.set(Knob::LONGER_WAIT_NS, (self.extra_age_ns + late_ns).min(LONGEST_SUMMED_NS));
        if self.caught.len() > MOST_REMEMBERED {
            self.caught.retain(|tid, _| maps.thread(*tid).is_some());
        }
    }

    /// Takes the stacks that these threads lack, those of locks first. Of a crowd, the waits that
    /// are younger than `patience_ns` are put off.
    pub fn catch_all(
        &mut self,
        mut threads: Vec<Thread>,
        patience_ns: u64,
        maps: &Maps,
        workshop: &mut Workshop,
    ) {
        threads.retain(|thread| self.lacks_stack(thread));
        threads.sort_by_key(|thread| !thread.class.may_be_lock());
        self.put_off.clear();
        let now_ns = sys::now_ns();
        for (place, thread) in threads.iter().enumerate() {
            if place < self.at_once || thread.since_ns + patience_ns <= now_ns {
                self.catch(thread, maps, workshop);
                continue;
            }
            self.put_off.push((thread.who.tid, thread.since_ns));
            // It can borrow a stack only from waits of its own class.
            if !thread.class.has(WaitClass::POSTGRES)
                && let Some(class) = workshop
                    .tracker
                    .process(thread.who)
                    .and_then(|process| postgres_class(thread, process))
                && is_still_asleep(thread, maps)
            {
                let caught = Caught { since_ns: thread.since_ns, class, stack: NOT_SAMPLED };
                self.caught.insert(thread.who.tid, caught);
            }
        }
    }

    fn lacks_stack(&self, Thread { who, since_ns, stack, .. }: &Thread) -> bool {
        let caught = self.caught(*who, *since_ns);
        *since_ns != 0 && *stack == NO_STACK && caught.is_none_or(|(_, stack)| stack == NOT_SAMPLED)
    }

    /// Takes the stack of a thread that is off the CPU, unless it has one.
    fn catch(&mut self, thread: &Thread, maps: &Maps, workshop: &mut Workshop) {
        if !self.lacks_stack(thread) {
            return;
        }
        let Thread { who, since_ns, .. } = *thread;
        let Some(process) = workshop.tracker.process(who) else { return };
        let mut places = Vec::new();
        let end = memory::walk(
            &process.space,
            u64::MAX,
            thread.registers,
            &mut Sleeping::new(who.tid),
            &mut places,
        );
        let kernel = procfs::kernel_frames(who.tid);
        let class = postgres_class(thread, process).unwrap_or(thread.class);
        if is_still_asleep(thread, maps) {
            let stack = workshop.intake.add_walked(
                (&places, end),
                &kernel,
                workshop.stacks,
                &workshop.tracker.modules,
            );
            self.caught.insert(who.tid, Caught { since_ns, class, stack });
        }
    }
}

fn is_still_asleep(thread: &Thread, maps: &Maps) -> bool {
    maps.thread(thread.who.tid).is_some_and(|now| now.since_ns == thread.since_ns)
}

/// The wait event, which the kernel could not read for a thread that slept before the attach, and
/// may have guessed.
fn postgres_class(Thread { who, class, .. }: &Thread, process: &Process) -> Option<WaitClass> {
    if class.has(WaitClass::PREEMPTED | WaitClass::UNINTERRUPTIBLE)
        || (class.has(WaitClass::POSTGRES) && class.object != u64::from(CLIENT_READ))
    {
        return None;
    }
    let at = memory::read(who.tid, process.wait_event_pointer()?)?;
    let event = memory::read::<u32>(who.tid, at).filter(|event| *event != 0)?;
    Some(WaitClass { object: event.into(), flags: WaitClass::POSTGRES, ..*class })
}
