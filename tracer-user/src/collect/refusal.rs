//! The kernel refuses the lock of a priority-inheritance mutex that would close a cycle. glibc then
//! sleeps for ever on a word of its own stack, so the registers no longer tell which mutex that was.

use crate::binary::ElfAddress;
use crate::target::memory::{self, Sleeping};
use crate::target::{Modules, Process, procfs};
use stalltrace_common::records::{Thread, WaitClass};
use std::collections::BTreeSet;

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
    let (mut stack, mut places) = (Sleeping::new(thread.who.tid), Vec::new());
    memory::walk(&process.space, u64::MAX, thread.registers, &mut stack, &mut places);
    let mut names = places.iter().take(FRAMES).filter_map(|place| {
        modules.get(place.module).binary()?.function_at(ElfAddress(place.address))?.name
    });
    names.any(|name| name.contains("pthread_mutex_lock"))
}

/// It is held by a thread that waits for this one, and nobody sleeps on it although it was asked for.
/// If no thread waits for this one, it has locked a mutex twice. `None` unless just one mutex fits.
pub fn refused_mutex(
    thread: &Thread,
    waiting: &[Thread],
    process: &Process,
    modules: &Modules,
) -> Option<u64> {
    was_refused(thread, process, modules).then_some(())?;
    let (tid, own_id) = (thread.who.tid, procfs::own_id(thread.who.tid));
    let sleepers = waiting.iter().filter(|other| other.who.pid == thread.who.pid);
    let sleepers: Vec<_> =
        sleepers.filter_map(|other| Some((other, owner(tid, other.class.object)?.0))).collect();
    let (mut behind, mut next) = (vec![(thread, own_id)], 0);
    while let Some(&(_, id)) = behind.get(next).filter(|_| next <= sleepers.len()) {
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
            [] => owner == own_id,
            others => was_asked_for && others.iter().any(|(_, id)| *id == owner),
        }) && sleepers.iter().all(|(other, _)| other.class.object != *address)
    };
    let candidates =
        behind.iter().filter_map(stack).flatten().chain(behind[1..].iter().take(4).flat_map(near));
    let found: BTreeSet<u64> = candidates.filter(fits).collect();
    found.first().copied().filter(|_| found.len() == 1)
}
