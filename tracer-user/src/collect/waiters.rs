//! Finds out what a wait's registers point at: a variable, a file, a server's event, a lock's owner.

use super::refusal::refused_mutex;
use super::sleepers::{Sleep, Sleepers};
use super::system_calls;
use super::translate::Translator;

use crate::observation::{Object, OffCpu, OpenWait, Owner, Waiter};
use crate::process::{Process, Serial, Tracker, memory, procfs};
use rustc_hash::FxHashMap;
use stalltrace_common::records::{DESCRIPTOR_MASK, Thread, WaitClass, Who};
use std::sync::Arc;

const MOST_OBJECTS_CACHED: usize = 100_000;
/// A thread that was found asleep this soon after the start was asleep at the start.
const FOUND_WITHIN_NS: u64 = 100_000_000;
/// glibc's mutex and rwlock keep their owner within this many words of those that threads sleep on.
const OWNER_WORDS: usize = 7;
const MUTEX_OWNER_OFFSET: u64 = 8;

pub type Objects = FxHashMap<(Serial, WaitClass), Option<Arc<Object>>>;

/// For each process in another pid namespace: from its own ids of its threads to ours.
type ForeignIds = FxHashMap<Serial, Option<FxHashMap<u32, u32>>>;

impl Translator {
    pub fn waiter(
        &mut self,
        who: Who,
        Sleep { class, stack, request }: Sleep,
        tracker: &Tracker,
    ) -> Option<Waiter> {
        let process = tracker.process(who)?;
        Some(Waiter {
            thread: self.threads.thread(
                process,
                (who.tid, who.born_ns),
                &mut self.servers,
                &mut self.out,
            ),
            stack,
            request: self.requests.get(request),
            label: self.files.label(class.object).filter(|_| class.has(WaitClass::FILE)),
            class,
            call_reason: system_calls::wait_reason(class.call),
            object: self.object(process, who.tid, class),
        })
    }

    fn object(&mut self, process: &Process, tid: u32, class: WaitClass) -> Option<Arc<Object>> {
        if class.has(WaitClass::PREEMPTED | WaitClass::UNINTERRUPTIBLE) {
            return None;
        }
        if self.objects.len() >= MOST_OBJECTS_CACHED {
            self.objects.clear();
        }
        let mut find = || {
            if class.has(WaitClass::WAIT_EVENT) {
                self.servers.describe(process, class.object as u32).map(Object::Event)
            } else if class.has(WaitClass::FUTEX) {
                let (name, offset) = process.variable_at(class.object)?;
                Some(Object::Variable { name: name.to_owned(), offset })
            } else if system_calls::locks_file(class.call) {
                let path = std::fs::read_link(format!(
                    "/proc/{tid}/fd/{}",
                    class.object & DESCRIPTOR_MASK
                ));
                self.files.path(class.object & !DESCRIPTOR_MASK, path.ok()).map(Object::File)
            } else {
                None
            }
        };
        self.objects.entry((process.serial, class)).or_insert_with(|| find().map(Arc::new)).clone()
    }

    /// The waits of these threads, cut off at `end_ns`.
    pub fn open_waits(
        &mut self,
        waiting: &[Thread],
        (start_ns, end_ns): (u64, u64),
        tracker: &Tracker,
        sleepers: &Sleepers,
    ) -> Vec<OpenWait> {
        let mut foreign_ids = ForeignIds::default();
        let open = |thread: &Thread| {
            let Thread { who, since_ns, .. } = *thread;
            let mut sleep = sleepers.sleep(thread);
            if let Some(mutex) =
                refused_mutex(thread, waiting, tracker.process(who)?, &tracker.modules)
            {
                sleep.class.object = mutex;
            }
            self.weigh_open_wait(sleep.request, end_ns - since_ns);
            let waiter = self.waiter(who, sleep, tracker)?;
            let blocked = thread.woken_ns < since_ns && !thread.class.has(WaitClass::PREEMPTED);
            let slept_before = thread.last_switch_ns == 0 && since_ns < start_ns + FOUND_WITHIN_NS;
            let since_ns = if slept_before { start_ns } else { since_ns };
            let woken_ns = if blocked { end_ns } else { thread.woken_ns.clamp(since_ns, end_ns) };
            let owners = match blocked && waiter.class.has(WaitClass::FUTEX) {
                true => self.owners(
                    tracker.process(who)?,
                    who.tid,
                    waiter.class,
                    tracker,
                    &mut foreign_ids,
                ),
                false => Vec::new(),
            };
            let interval = OffCpu { since_ns, woken_ns, running_ns: end_ns, throttled_ns: 0 };
            Some(OpenWait { waiter, interval, owners })
        };
        waiting.iter().filter(|thread| thread.since_ns < end_ns).filter_map(open).collect()
    }

    /// Only what a word means as a thread's id is kept, so none of the target's data is.
    fn owners(
        &mut self,
        process: &Process,
        tid: u32,
        class: WaitClass,
        tracker: &Tracker,
        foreign_ids: &mut ForeignIds,
    ) -> Vec<(u64, Owner)> {
        let foreign = foreign_ids.entry(process.serial).or_insert_with(|| {
            let ids = process.live_threads.iter().map(|tid| (procfs::own_id(*tid), *tid));
            (procfs::own_id(tid) != tid).then(|| ids.collect())
        });
        // A lock that processes share may have its owner anywhere.
        let is_private_lock = class.has(WaitClass::LOCKED_VALUE) && !class.has(WaitClass::SHARED);
        let owner = |(address, word): (u64, u32)| {
            let tid = match foreign {
                Some(ids) => ids.get(&word),
                None => process.live_threads.get(&word),
            };
            let owner = match tid {
                Some(tid) => Owner::Thread(self.threads.thread(
                    process,
                    (*tid, u64::MAX),
                    &mut self.servers,
                    &mut self.out,
                )),
                None if address == class.object + MUTEX_OWNER_OFFSET
                    && word != 0
                    && is_private_lock =>
                {
                    stranger(process, word, tracker)
                }
                None => return None,
            };
            Some((address, owner))
        };
        let words = memory::read::<[u32; OWNER_WORDS]>(tid, class.object).unwrap_or_default();
        (class.object..).step_by(size_of::<u32>()).zip(words).filter_map(owner).collect()
    }
}

/// Who an owner is that is none of its process's threads.
fn stranger(process: &Process, own_id: u32, tracker: &Tracker) -> Owner {
    let parent = procfs::stat(process.pid).map(|stat| stat.parent);
    let is_in_parent =
        parent.into_iter().flat_map(procfs::tids).any(|tid| procfs::own_id(tid) == own_id);
    // The owner may have ended since the fork. A child that has made no threads had none to lose.
    let was_forked =
        parent.and_then(|pid| tracker.current(pid)).is_some_and(|p| p.family == process.family);
    if is_in_parent || (was_forked && process.thread_names.len() == 1) {
        Owner::InParent
    } else {
        Owner::Exited
    }
}
