//! The locks that were waited for.

use super::classify::{Found, Identity, Waiter};
use super::wake::Waker;
use crate::capture::{Cause, HolderWait, Lock, LockId, LockKind, ProcessId, ThreadId};
use crate::observation::Place;
use rustc_hash::FxHashMap;

/// Past this many, further locks are merged by kind.
pub const MOST_LOCKS: usize = 20_000;
const BUCKETS: usize = 20;

#[derive(Clone, Copy, Default)]
pub struct Durations {
    /// An epoch may take back a wait that an earlier one counted.
    histogram: [f64; BUCKETS],
    max_ns: u64,
}

impl Durations {
    pub fn add(&mut self, bucket: u8, count: f64, max_ns: u64) {
        self.histogram[usize::from(bucket).min(BUCKETS - 1)] += count;
        self.max_ns = self.max_ns.max(max_ns);
    }

    pub fn merge(&mut self, other: &Durations) {
        for (bucket, count) in (0..).zip(other.histogram) {
            self.add(bucket, count, other.max_ns);
        }
    }
}

#[derive(Clone)]
struct Entry {
    lock: Lock,
    owner_at: Option<u64>,
    /// One lock, and not a class of them.
    single: bool,
    posted: bool,
    /// For a lock that is known by its site: the function that takes it there.
    taker: Option<Place>,
    /// Itself, or another site of the same lock.
    same_as: LockId,
}

#[derive(Clone, Default)]
pub struct Locks {
    entries: Vec<Entry>,
    ids: FxHashMap<(ProcessId, Identity), LockId>,
    /// The site at which each thread last waited.
    last_sites: FxHashMap<ThreadId, LockId>,
}

impl Locks {
    fn entry(&self, lock: LockId) -> &Entry {
        &self.entries[lock.0 as usize]
    }

    fn entry_mut(&mut self, lock: LockId) -> &mut Entry {
        &mut self.entries[lock.0 as usize]
    }

    pub fn intern(&mut self, mut found: Found, waiter: &Waiter) -> LockId {
        let process = if found.shared { waiter.family } else { waiter.process };
        if self.entries.len() >= MOST_LOCKS
            && !self.ids.contains_key(&(process, found.identity.clone()))
        {
            let name = format!("other {} locks", found.kind.name());
            found = Found::named(found.kind, name, false, found.shared);
        }
        let (Found { kind, identity, name, owner_at, .. }, next) =
            (found, LockId(self.entries.len() as u32));
        let id = *self.ids.entry((process, identity.clone())).or_insert(next);
        let (address, taker) = match identity {
            Identity::Address(address) => (Some(address), None),
            Identity::Site(place) => {
                let function =
                    waiter.functions(waiter.stack).into_iter().find(|f| f.place() == Some(place));
                (None, function.and_then(|function| function.function_start()))
            }
            _ => (None, None),
        };
        let lock = Lock { name, kind, process, address, ..Lock::default() };
        if id == next {
            let single = !matches!(identity, Identity::Class(_));
            self.entries.push(Entry { lock, owner_at, single, posted: false, taker, same_as: id });
        } else if self.kind(id) == LockKind::Futex || owner_at.is_some() {
            // It was first seen without a stack that tells its kind.
            let entry = self.entry_mut(id);
            (entry.lock, entry.owner_at) = (lock, owner_at);
        }
        id
    }

    pub fn has_merged(&self) -> bool {
        self.entries.len() > MOST_LOCKS
    }

    pub fn canonical(&self, mut lock: LockId) -> LockId {
        while self.entry(lock).same_as != lock {
            lock = self.entry(lock).same_as;
        }
        lock
    }

    pub fn of(&self, cause: Cause) -> Option<LockId> {
        if let Cause::Lock(lock) = cause { Some(self.canonical(lock)) } else { None }
    }

    pub fn kind(&self, lock: LockId) -> LockKind {
        self.entry(lock).lock.kind
    }

    pub fn describe(&self, lock: LockId) -> String {
        let Lock { name, address, kind, .. } = &self.entry(lock).lock;
        let name = name.clone().or(address.map(|address| format!("{address:#x}")));
        format!("{} ({})", name.as_deref().unwrap_or("a lock"), kind.name())
    }

    pub fn is_single(&self, lock: LockId) -> bool {
        self.entry(lock).single
    }

    /// Threads wait for work on these kinds too.
    pub fn may_be_idle(&self, lock: LockId) -> bool {
        matches!(self.kind(lock), LockKind::Semaphore | LockKind::Futex)
    }

    /// Whether a cause is a lock that is known by its address, and so no other address's.
    pub fn has_address(&self, cause: Cause) -> bool {
        matches!(cause, Cause::Lock(lock) if self.entry(lock).lock.address.is_some())
    }

    /// The cause of a wait on one futex, by a `sample` from another. A lock that is known by its
    /// address stays itself, and takes only the sample's kind if no stack has told its own.
    pub fn liken(&mut self, own: Cause, sample: Cause) -> Cause {
        let (Cause::Lock(lock), Cause::Lock(other)) = (own, sample) else { return sample };
        if !self.has_address(sample) {
            return sample;
        }
        if self.kind(lock) == LockKind::Futex {
            self.entry_mut(lock).lock.kind = self.kind(other);
        }
        own
    }

    pub fn was_posted(&self, lock: LockId) -> bool {
        self.entry(lock).posted
    }

    pub fn owner_at(&self, lock: LockId) -> Option<u64> {
        self.entry(lock).owner_at
    }

    pub fn add_holder_wait(&mut self, lock: LockId, wait: HolderWait) {
        self.entry_mut(lock).lock.holder_waits.push(wait);
    }

    /// A thread that waited at one site, and then from that same function wakes a waiter at
    /// another, shows that both sites take one lock. A function with two sites may take two.
    pub fn note_wake(&mut self, lock: LockId, waiter: &Waiter, waker: Waker) {
        self.entry_mut(lock).posted |= waker.thread.is_some();
        if self.entry(lock).taker.is_none() {
            return;
        }
        self.last_sites.insert(waiter.thread, lock);
        let Some(&own) = waker.thread.and_then(|thread| self.last_sites.get(&thread)) else {
            return;
        };
        let (ours, theirs, taker) =
            (self.canonical(lock), self.canonical(own), self.entry(own).taker);
        if ours == theirs || self.kind(ours) != self.kind(theirs) {
            return;
        }
        let mut functions = waiter.functions(waker.stack).into_iter();
        let releaser = functions.find(|f| {
            f.name() != "syscall" && !f.name().contains("parking_lot") && !waiter.is_lock_code(f)
        });
        let only_site = self.entries.iter().filter(|entry| entry.taker == taker).count() == 1;
        if only_site && releaser.and_then(|function| function.function_start()) == taker {
            self.entry_mut(ours.max(theirs)).same_as = ours.min(theirs);
        }
    }

    /// The capture's list of the locks that were `waited` for, and each old id's new one.
    pub fn list(
        &self,
        waited: impl Iterator<Item = LockId>,
        by_lock: &FxHashMap<LockId, Durations>,
    ) -> (Vec<Lock>, Vec<Option<LockId>>) {
        // A semaphore that nobody posts is a place to idle in.
        let is_lock = |id: &LockId| self.kind(*id) != LockKind::Semaphore || self.was_posted(*id);
        let mut kept: Vec<LockId> = waited.filter(is_lock).collect();
        kept.sort_unstable();
        let new_id =
            |old| kept.binary_search(&self.canonical(LockId(old))).ok().map(|at| LockId(at as u32));
        let new_ids: Vec<Option<LockId>> = (0..self.entries.len() as u32).map(new_id).collect();
        let mut durations = vec![Durations::default(); kept.len()];
        for (old, part) in by_lock {
            new_ids[old.0 as usize].iter().for_each(|new| durations[new.0 as usize].merge(part));
        }
        let finish = |(old, Durations { histogram, max_ns }): (&LockId, Durations)| {
            let counts = histogram.map(|count| count.round() as u64);
            let used = counts.iter().rposition(|count| *count > 0).map_or(0, |last| last + 1);
            let histogram = counts[..used].to_vec();
            Lock { max_wait_ns: max_ns, histogram, ..self.entry(*old).lock.clone() }
        };
        (kept.iter().zip(durations).map(finish).collect(), new_ids)
    }
}
