//! The waits that have not ended at a snapshot, and who may own their locks.

use super::mutex_owners::OWNER_OFFSET;
use super::refusal::refused_mutex;
use super::sleeping_stacks::Sleep;
use super::waiters::Waiters;
use crate::collect::context::Context;
use crate::observation::{OffCpu, OpenWait, Owner};
use crate::process::{Process, Serial, Tracker, memory, procfs};
use rustc_hash::FxHashMap;
use stalltrace_common::records::{Thread, WaitClass, Who};

/// A thread that was found asleep this soon after the start was asleep at the start.
const FOUND_WITHIN_NS: u64 = 100_000_000;
/// glibc's mutex and rwlock keep their owner within this many words of those that threads sleep on.
const OWNER_WORDS: usize = 7;

/// For each process in another pid namespace: from its own ids of its threads to ours.
type ForeignIds = FxHashMap<Serial, Option<FxHashMap<u32, u32>>>;

/// The threads that are off the CPU.
pub fn waiting_threads(cx: &Context) -> std::io::Result<Vec<Thread>> {
    let mut threads = cx.maps.threads()?;
    threads.retain(|thread| cx.options.kinds.wait && thread.since_ns != 0);
    Ok(threads)
}

/// The possible owners of the lock that a thread waits for, by the thread and the start of its wait.
pub type Owners = FxHashMap<(u32, u64), Vec<(u64, Owner)>>;

fn is_blocked(thread: &Thread) -> bool {
    thread.woken_ns < thread.since_ns && !thread.class.has(WaitClass::PREEMPTED)
}

fn sleep_of(thread: &Thread, waiting: &[Thread], waiters: &Waiters, cx: &Context) -> Option<Sleep> {
    let mut sleep = waiters.stacks.sleep(thread);
    let refused =
        refused_mutex(thread, waiting, cx.tracker.process(thread.who)?, &cx.tracker.modules);
    sleep.class.object = refused.unwrap_or(sleep.class.object);
    Some(sleep)
}

/// Call it before the waits are read: an owner counts only for a wait that lasted through its
/// reading. Read later, it may be the waiter itself, which has got its lock and is in no deadlock.
pub fn read_owners(waiters: &Waiters, cx: &mut Context) -> std::io::Result<Owners> {
    let (waiting, mut foreign_ids) = (waiting_threads(cx)?, ForeignIds::default());
    let read = |thread: &Thread| {
        let class = sleep_of(thread, &waiting, waiters, cx)?.class;
        class.has(WaitClass::FUTEX).then_some(())?;
        Some(((thread.who.tid, thread.since_ns), owners(thread.who, class, &mut foreign_ids, cx)?))
    };
    Ok(waiting.iter().filter(|thread| is_blocked(thread)).filter_map(read).collect())
}

/// The waits of these threads, cut off at `end_ns`.
pub fn waits(
    waiting: &[Thread],
    end_ns: u64,
    mut owners: Owners,
    waiters: &mut Waiters,
    cx: &mut Context,
) -> Vec<OpenWait> {
    let open = |thread: &Thread| {
        let (Thread { who, since_ns, .. }, sleep) =
            (*thread, sleep_of(thread, waiting, waiters, cx)?);
        cx.statements.weigh_open_wait(sleep.request, end_ns - since_ns, &mut cx.out);
        let (waiter, blocked) = (waiters.waiter(who, sleep, cx)?, is_blocked(thread));
        let owners = owners.remove(&(who.tid, since_ns)).filter(|_| blocked).unwrap_or_default();
        let slept_before = thread.last_switch_ns == 0 && since_ns < cx.start_ns + FOUND_WITHIN_NS;
        let since_ns = if slept_before { cx.start_ns } else { since_ns };
        let woken_ns = if blocked { end_ns } else { thread.woken_ns.clamp(since_ns, end_ns) };
        let interval = OffCpu { since_ns, woken_ns, running_ns: end_ns, throttled_ns: 0 };
        Some(OpenWait { waiter, interval, owners })
    };
    waiting.iter().filter(|thread| thread.since_ns < end_ns).filter_map(open).collect()
}

/// Only what a word means as a thread's id is kept, so none of the target's data is.
fn owners(
    who: Who,
    class: WaitClass,
    foreign_ids: &mut ForeignIds,
    cx: &mut Context,
) -> Option<Vec<(u64, Owner)>> {
    let process = cx.tracker.process(who)?;
    let foreign = foreign_ids.entry(process.serial).or_insert_with(|| {
        let ids = process.live_threads.iter().map(|tid| (procfs::own_id(*tid), *tid));
        (procfs::own_id(who.tid) != who.tid).then(|| ids.collect())
    });
    // A lock that processes share may have its owner anywhere.
    let is_private_lock = class.has(WaitClass::LOCKED_VALUE) && !class.has(WaitClass::SHARED);
    let owner = |(address, word): (u64, u32)| {
        let is_owner = is_private_lock && word != 0 && address == class.object + OWNER_OFFSET;
        match foreign.as_ref().map_or(process.live_threads.get(&word), |ids| ids.get(&word)) {
            Some(tid) => Some((address, Owner::Thread(cx.out.thread(process, *tid, u64::MAX)))),
            None => is_owner.then(|| (address, absent_owner(process, word, &cx.tracker))),
        }
    };
    let words = memory::read::<[u32; OWNER_WORDS]>(who.tid, class.object).unwrap_or_default();
    Some((class.object..).step_by(size_of::<u32>()).zip(words).filter_map(owner).collect())
}

/// Who an owner is that is none of its process's threads.
fn absent_owner(process: &Process, own_id: u32, tracker: &Tracker) -> Owner {
    let parent = procfs::stat(process.pid).map(|stat| stat.parent);
    let is_in_parent =
        parent.into_iter().flat_map(procfs::tids).any(|tid| procfs::own_id(tid) == own_id);
    // The owner may have ended since the fork. A child that has made no threads had none to lose.
    let was_forked =
        parent.and_then(|pid| tracker.current(pid)).is_some_and(|p| p.family == process.family);
    match is_in_parent || (was_forked && process.thread_names.len() == 1) {
        true => Owner::InParent,
        false => Owner::Exited,
    }
}
