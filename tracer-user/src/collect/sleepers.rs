//! Takes the stacks of threads that have been asleep for a while without one. A sleeping stack
//! does not change, so it can be read from here, and the thread notices nothing. That gives every
//! long wait its stack, and serves threads that slept before the attach.

use super::translate::Translator;
use crate::observation::StackKey;
use crate::probes::Maps;
use crate::process::memory::{self, Sleeping};
use crate::process::{Process, Tracker, procfs};
use crate::sys;
use rustc_hash::FxHashMap;
use stalltrace_common::records::{NO_STACK, Thread, WaitClass, Who};
use stalltrace_common::requests::NO_REQUEST;
use std::sync::Arc;

/// At the attach and at a snapshot, hundreds may be asleep without a stack. This many of such a
/// crowd are read at once for each 1% of budget, and the rest when they have slept long enough.
/// Most of a busy server's threads wake before that, and then share the stacks of like waits.
const AT_ONCE_PER_PERCENT: f64 = 16.0;
pub const CROWD_AGE_NS: u64 = 250_000_000;
/// A wait that is reported on its own costs about this much, in the kernel and here.
const LONG_WAIT_COST_NS: u64 = 10_000;
const MOST_REMEMBERED: usize = 200_000;

/// What is known of a wait.
#[derive(Clone, Copy)]
pub struct Sleep {
    pub class: WaitClass,
    pub stack: StackKey,
    pub request: u64,
}

pub struct Sleepers {
    maps: Arc<Maps>,
    /// By thread, each with its start.
    caught: FxHashMap<u32, (u64, Sleep)>,
    at_once: usize,
    /// The waits of a crowd that were too young, by thread and start.
    put_off: Vec<(u32, u64)>,
    long_waits_ns: u64,
    /// Those that were found asleep for a while, with their stacks, since this was last taken.
    pub lasting: Vec<Thread>,
}

impl Sleepers {
    pub fn new(maps: Arc<Maps>, budget: Option<f64>) -> Sleepers {
        let at_once =
            budget.map_or(usize::MAX, |share| (AT_ONCE_PER_PERCENT * 100.0 * share) as usize);
        Sleepers {
            maps,
            caught: FxHashMap::default(),
            at_once,
            put_off: Vec::new(),
            long_waits_ns: 0,
            lasting: Vec::new(),
        }
    }

    /// A wait as we caught it, or else as the kernel did.
    pub fn caught_or(&self, who: Who, since_ns: u64, kernels: Sleep) -> Sleep {
        let caught = self.caught.get(&who.tid).filter(|caught| caught.0 == since_ns);
        caught.map_or(kernels, |caught| caught.1)
    }

    /// The wait that a thread is in.
    pub fn sleep(&self, thread: &Thread) -> Sleep {
        let Thread { who, since_ns, class, stack, .. } = *thread;
        self.caught_or(who, since_ns, Sleep { class, stack, request: thread.request() })
    }

    /// Waits for locks are reported whatever that costs, so only the others count.
    pub fn note_long_wait(&mut self, class: WaitClass) {
        self.long_waits_ns += if class.may_be_lock() { 0 } else { LONG_WAIT_COST_NS };
    }

    /// Takes the stacks of those that have slept for `age_ns`. Gives what long waits have cost
    /// since the last look.
    pub fn look(&mut self, age_ns: u64, tracker: &Tracker, translator: &mut Translator) -> u64 {
        let (maps, now_ns) = (self.maps.clone(), sys::now_ns());
        let ripe = self.put_off.extract_if(.., |(_, since_ns)| *since_ns + CROWD_AGE_NS <= now_ns);
        let asleep: Vec<Thread> = ripe
            .filter_map(|(tid, since_ns)| maps.thread(tid).filter(|now| now.since_ns == since_ns))
            .collect();
        asleep.iter().for_each(|thread| self.catch(thread, tracker, translator));
        self.lasting.extend(asleep);

        let (cpu_ns, mut caught_some) = (sys::thread_cpu_ns(), false);
        for tid in maps.take_sleepers(now_ns.saturating_sub(age_ns)) {
            if let Some(thread) = maps.thread(tid).filter(|thread| thread.since_ns != 0) {
                self.catch(&thread, tracker, translator);
                self.lasting.push(thread);
            }
            caught_some = true;
        }
        let catching_ns = if caught_some { sys::thread_cpu_ns() - cpu_ns } else { 0 };
        if self.caught.len() > MOST_REMEMBERED {
            self.caught.retain(|tid, _| maps.thread(*tid).is_some());
        }
        catching_ns + std::mem::take(&mut self.long_waits_ns)
    }

    /// Takes the stacks that these threads lack, those of locks first. Of a crowd, the waits that
    /// are younger than `crowd_age_ns` are put off.
    pub fn catch_all(
        &mut self,
        mut threads: Vec<Thread>,
        crowd_age_ns: u64,
        tracker: &Tracker,
        translator: &mut Translator,
    ) {
        threads.retain(|thread| self.lacks_stack(thread));
        self.lasting.extend(&threads);
        threads.sort_by_key(|thread| !thread.class.may_be_lock());
        self.put_off.clear();
        let now_ns = sys::now_ns();
        for (place, thread) in threads.iter().enumerate() {
            let Thread { who, since_ns, .. } = *thread;
            if place < self.at_once || since_ns + crowd_age_ns <= now_ns {
                self.catch(thread, tracker, translator);
                continue;
            }
            self.put_off.push((who.tid, since_ns));
            // It can share only the stacks of its own class, so that must be right.
            self.classify(thread, tracker, translator);
        }
    }

    /// Finds the class of a wait whose server's event the kernel has not read.
    pub fn classify(&mut self, thread: &Thread, tracker: &Tracker, translator: &mut Translator) {
        let Thread { who, since_ns, stack, .. } = *thread;
        if self.caught.get(&who.tid).is_none_or(|caught| caught.0 != since_ns)
            && let Some(process) = tracker.process(who)
            && let Some(class) = published_class(thread, process, translator)
        {
            self.caught
                .insert(who.tid, (since_ns, Sleep { class, stack, request: thread.request() }));
        }
    }

    pub fn lacks_stack(&self, thread: &Thread) -> bool {
        thread.since_ns != 0 && thread.stack == NO_STACK && self.sleep(thread).stack == NO_STACK
    }

    /// Takes the stack of a thread that is off the CPU, unless it has one.
    pub fn catch(&mut self, thread: &Thread, tracker: &Tracker, translator: &mut Translator) {
        let Thread { who, since_ns, .. } = *thread;
        let Some(process) = tracker.process(who).filter(|_| self.lacks_stack(thread)) else {
            return;
        };
        let (mut places, mut memory) = (Vec::new(), Sleeping::new(who.tid));
        let end =
            memory::walk(&process.space, u64::MAX, thread.registers, &mut memory, &mut places);
        let mut kernel = procfs::kernel_frames(who.tid);
        if thread.class.has(WaitClass::UNINTERRUPTIBLE)
            && (thread.last_switch_ns == 0 || thread.unhooked != 0)
            && let Some(name) = translator.stacks.kernel_name(thread.hidden_function)
        {
            kernel.insert(0, name.to_string());
        }
        let class = published_class(thread, process, translator).unwrap_or(thread.class);
        let seen = translator.see(process, thread);
        if self.is_still_asleep(thread) {
            let request =
                seen.map_or(NO_REQUEST, |seen| translator.add_seen(process, who.tid, seen));
            let Translator { stacks, servers, out, .. } = translator;
            let walk = stacks.walked(places, end, &kernel);
            let stack = walk.key();
            stacks.announce(stack, walk, &tracker.modules, servers, out);
            self.caught.insert(who.tid, (since_ns, Sleep { class, stack, request }));
        }
    }

    pub fn is_still_asleep(&self, thread: &Thread) -> bool {
        let tid = thread.who.tid;
        // Without the hooks, its record is only as new as the last census.
        self.maps.thread(tid).is_some_and(|now| {
            now.since_ns == thread.since_ns
                && (now.unhooked == 0 || procfs::arrivals(tid) == Some(now.counters.arrivals))
        })
    }
}

/// The class by the server's wait event, which the kernel can read only as the thread falls asleep.
fn published_class(
    &Thread { who, class, .. }: &Thread,
    process: &Process,
    translator: &mut Translator,
) -> Option<WaitClass> {
    if class.has(WaitClass::WAIT_EVENT | WaitClass::PREEMPTED | WaitClass::UNINTERRUPTIBLE) {
        return None;
    }
    let events = translator.servers.wait_events(process)?;
    let at = memory::read::<u64>(who.tid, events.pointer)?.wrapping_add(events.offset.into());
    let event = memory::read::<u32>(who.tid, at).filter(|event| *event != 0)?;
    Some(class.with_event(event, events.lock_classes.into()))
}
