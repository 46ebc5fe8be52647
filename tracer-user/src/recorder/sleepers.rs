//! Takes the stacks of threads that have been asleep for a while without one. A sleeping stack
//! does not change, so it can be read from here, and the thread notices nothing.

use super::cadence::{Cadence, TICK_NS};
use super::stacks::{Intake, Stacks};
use crate::capture::StackId;
use crate::governor::Pacer;
use crate::probes::{Knob, Maps};
use crate::sys;
use crate::target::memory::{self, Sleeping};
use crate::target::{Tracker, procfs};
use rustc_hash::FxHashMap;
use stalltrace_common::records::{CLIENT_READ, NO_STACK, Thread, WaitClass, Who};

/// With a look every tick, this catches every wait that is reported on its own.
const YOUNGEST_NS: u64 = 12_000_000;
/// A sum is booked to the time at which its waits ended, so none may be much longer than a slice.
const LONGEST_SUMMED_NS: u64 = 500_000_000;
const SHARE_OF_BUDGET: f64 = 0.1;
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
        let (now_ns, cpu_ns) = (sys::now_ns(), sys::thread_cpu_ns());
        let mut caught_some = false;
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

    /// Takes the stack of a thread that is off the CPU, unless it has one.
    pub fn catch(&mut self, thread: &Thread, maps: &Maps, workshop: &mut Workshop) {
        let Thread { who, since_ns, mut class, .. } = *thread;
        if since_ns == 0 || thread.stack != NO_STACK || self.caught(who, since_ns).is_some() {
            return;
        }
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
        // The kernel could not read this for a thread that slept before the attach, and may have
        // guessed it.
        if !class.has(WaitClass::PREEMPTED | WaitClass::UNINTERRUPTIBLE)
            && (!class.has(WaitClass::POSTGRES) || class.object == u64::from(CLIENT_READ))
            && let Some(pointer) = process.wait_event_pointer()
            && let Some(event) =
                memory::read(who.tid, pointer).and_then(|at| memory::read::<u32>(who.tid, at))
            && event != 0
        {
            (class.object, class.flags) = (event.into(), WaitClass::POSTGRES);
        }
        if maps.thread(who.tid).is_some_and(|now| now.since_ns == since_ns) {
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
