//! The kernel refuses the lock of a priority-inheritance mutex that would close a cycle. glibc then
//! sleeps for ever on a word of its own stack, so the registers no longer tell which mutex that was.

use super::sleeping_stacks::user_frames;
use crate::binary::ElfAddress;
use crate::process::memory;
use crate::process::{Modules, Process, procfs};
use itertools::Itertools;
use stalltrace_common::records::{Thread, WaitClass};

/// The frames of the lock's functions and of their callers.
const STACK_WORDS: usize = 32;
const FRAMES: usize = 4;
/// Mutexes that are taken together mostly lie this close to each other.
const NEAR_BYTES: u64 = 16 << 10;
const INHERITS_PRIORITY: u32 = 32;
const OWNER_BITS: u32 = (1 << 30) - 1;
const HAS_WAITERS: u32 = 1 << 31;

/// The owner of the mutex at an address, if it is of that kind, and whether the kernel was asked for it.
fn owner(tid: u32, address: u64) -> Option<(u32, bool)> {
    let [word, _, owner, _, kind] = memory::read::<[u32; 5]>(tid, address)?;
    (kind & INHERITS_PRIORITY != 0 && owner != 0 && word & OWNER_BITS == owner)
        .then_some((owner, word & HAS_WAITERS != 0))
}

fn was_refused(thread: &Thread, process: &Process, modules: &Modules) -> bool {
    let is_on_own_word =
        thread.class.object.wrapping_sub(thread.registers.sp) < 8 * STACK_WORDS as u64;
    if !thread.class.has(WaitClass::FUTEX) || !is_on_own_word {
        return false;
    }
    let (places, _) = user_frames(thread, process);
    let mut names = places.iter().take(FRAMES).filter_map(|place| {
        modules.get(place.module).binary()?.function_at(ElfAddress(place.address))?.name
    });
    names.any(|name| name.contains("pthread_mutex_lock"))
}

/// `None` unless just one mutex fits.
pub fn refused_mutex(
    thread: &Thread,
    waiting: &[Thread],
    process: &Process,
    modules: &Modules,
) -> Option<u64> {
    was_refused(thread, process, modules).then_some(())?;
    let is_sibling = |other: &&Thread| other.who.pid == thread.who.pid && other.who != thread.who;
    let siblings: Vec<&Thread> = waiting.iter().filter(is_sibling).collect();
    // Threads that close a cycle at the same moment may all be refused.
    let also_refused =
        siblings.iter().copied().filter(|other| was_refused(other, process, modules));
    wanted_mutex(thread, [], &siblings).or_else(|| wanted_mutex(thread, also_refused, &siblings))
}

/// It is held by one of `peers`, or by a thread that waits for them or for this one, and nobody sleeps
/// on it although it was asked for. If there is no such thread, this one has locked a mutex twice.
fn wanted_mutex<'a>(
    thread: &'a Thread,
    peers: impl IntoIterator<Item = &'a Thread>,
    siblings: &[&'a Thread],
) -> Option<u64> {
    let (tid, own_id) = (thread.who.tid, procfs::own_id(thread.who.tid));
    let sleepers: Vec<_> = siblings
        .iter()
        .filter_map(|other| Some((*other, owner(tid, other.class.object)?.0)))
        .collect();
    let peers = peers.into_iter().map(|peer| (peer, procfs::own_id(peer.who.tid)));
    let (mut behind, mut next) = (Vec::from_iter([(thread, own_id)].into_iter().chain(peers)), 0);
    while let Some(&(_, id)) = behind.get(next).filter(|_| next <= siblings.len()) {
        let waiters = sleepers.iter().filter(|(_, owner)| *owner == id);
        behind.extend(waiters.map(|(waiter, _)| (*waiter, procfs::own_id(waiter.who.tid))));
        next += 1;
    }

    let stack =
        |(thread, _): &(&Thread, u32)| memory::read::<[u64; STACK_WORDS]>(tid, thread.registers.sp);
    let near = |(waiter, _): &(&Thread, u32)| {
        (waiter.class.object.saturating_sub(NEAR_BYTES)..waiter.class.object + NEAR_BYTES)
            .step_by(8)
    };
    let fits = |address: &u64| {
        owner(tid, *address).is_some_and(|(owner, was_asked_for)| match &behind[1..] {
            [] => owner == own_id && !was_asked_for,
            others => was_asked_for && others.iter().any(|(_, id)| *id == owner),
        }) && sleepers.iter().all(|(other, _)| other.class.object != *address)
    };
    let candidates =
        behind.iter().filter_map(stack).flatten().chain(behind[1..].iter().take(4).flat_map(near));
    candidates.filter(fits).all_equal_value().ok()
}
