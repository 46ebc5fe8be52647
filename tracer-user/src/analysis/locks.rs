//! The table of locks: who waited, who held, and what the holder waited for.

use super::roles::{self, Role};
use super::stacks::Stacks;
use super::{Site, View, heaviest, heaviest_first, share, shorten};
use crate::capture::{Cause, Lock, LockId, LockKind, StackId, ThreadId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;
use std::cmp::Reverse;

#[derive(Clone, Debug)]
pub struct LockRow<'a> {
    pub id: LockId,
    pub lock: &'a Lock,
    /// Its own name, or else its address and the code that takes it.
    pub name: String,
    pub waits: u64,
    pub wait_ns: u64,
    /// Heaviest first, as the other lists are.
    pub waiters: Vec<LockStack>,
    pub holders: Vec<LockStack>,
    pub holder_waits: Vec<HolderWaitRow>,
    /// A semaphore or bare futex that its waiters never release: they wait for work, not a lock.
    pub idle: bool,
}

impl LockRow<'_> {
    /// Its name for a sentence or a row.
    pub fn short_name(&self) -> Cow<'_, str> {
        if self.lock.name.is_some() { shorten(&self.name) } else { self.name.as_str().into() }
    }

    /// What the holder itself waited for, and its share of the waiting, if that is a fifth or more.
    pub fn holder_blocked(&self) -> Option<(&HolderWaitRow, f64)> {
        let heaviest = self.holder_waits.first()?;
        let alike = self.holder_waits.iter().filter(|wait| wait.what == heaviest.what);
        let part = share(alike.map(|wait| wait.wait_ns).sum(), self.wait_ns).min(1.0);
        (part >= 0.2).then_some((heaviest, part))
    }
}

/// One stack of one process that waited for a lock, or held it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LockStack {
    /// The thread with the largest part in it.
    pub thread: ThreadId,
    pub stack: StackId,
    pub wait_ns: u64,
}

/// What a thread was blocked on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Awaited {
    pub cause: Cause,
    /// That of the lock or the slow path, or of the C library's function that blocked.
    pub name: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HolderWaitRow {
    pub what: Awaited,
    pub stack: Option<StackId>,
    pub wait_ns: u64,
}

impl<'a> Stacks<'a> {
    /// How the name of a lock inside the C library begins.
    pub(super) const LIBRARY_LOCK: &'static str = "the C library's lock in ";

    /// The locks that were waited for, by total wait.
    pub fn locks(&self) -> Vec<LockRow<'a>> {
        let mut waits = vec![0; self.capture.locks.len()];
        for sample in self.capture.tables.off_cpu.iter().flat_map(|table| &table.samples) {
            if let Cause::Lock(id) = sample.cause {
                waits[id.0 as usize] += sample.count;
            }
        }
        let taken_in_turns = self.taken_in_turns();
        let parties = self.parties(View::LockWait).into_iter().zip(self.parties(View::LockHolder));
        let mut rows: Vec<LockRow> = (self.capture.locks.iter().zip(parties).zip(0..))
            .map(|((lock, (waiters, holders)), id)| LockRow {
                id: LockId(id),
                lock,
                name: self.lock_name(lock, &waiters),
                waits: waits[id as usize],
                wait_ns: waiters.iter().map(|waiter| waiter.wait_ns).sum(),
                waiters,
                holders,
                holder_waits: Vec::new(),
                idle: matches!(lock.kind, LockKind::Semaphore | LockKind::Futex)
                    && !taken_in_turns.contains(&Cause::Lock(LockId(id))),
            })
            .collect();
        for index in 0..rows.len() {
            rows[index].holder_waits = self.holder_waits(rows[index].lock, &rows);
        }
        rows.retain(|row| row.wait_ns > 0);
        rows.sort_by_key(|row| Reverse(row.wait_ns));
        rows
    }

    /// The sites of a lock's waiters or holders.
    pub fn party_sites(&self, parties: &[LockStack], limit: usize) -> Vec<Site<'a>> {
        let stacks = parties.iter().map(|party| (party.stack, party.wait_ns, false));
        self.sites_of(View::LockWait, stacks, limit)
    }

    /// The locks whose waiters were mostly woken by a thread that has waited for them too.
    fn taken_in_turns(&self) -> FxHashSet<Cause> {
        let waited: FxHashSet<_> =
            self.rows(View::LockWait).map(|(s, _)| (s.cause, s.thread)).collect();
        let mut balances = FxHashMap::<Cause, i64>::default();
        for (sample, wait_ns) in self.rows(View::LockHolder).chain(self.rows(View::Wakers)) {
            // A timeout or an outside waker stays on the woken thread, without user frames.
            let outermost = self.capture[sample.stack].frames.first();
            let in_turn = outermost.is_some_and(|&frame| self.role(frame) != Role::Kernel)
                && waited.contains(&(sample.cause, sample.thread));
            *balances.entry(sample.cause).or_default() +=
                wait_ns as i64 * if in_turn { 1 } else { -1 };
        }
        balances.into_iter().filter(|&(_, balance)| balance > 0).map(|(cause, _)| cause).collect()
    }

    /// For each lock, the parties that `view` has on it.
    fn parties(&self, view: View) -> Vec<Vec<LockStack>> {
        let by_thread = self.rows(view).filter_map(|(sample, wait_ns)| match sample.cause {
            Cause::Lock(lock) => Some(((lock, sample.stack, sample.thread), wait_ns)),
            _ => None,
        });
        let mut parties = vec![Vec::<LockStack>::new(); self.capture.locks.len()];
        for ((lock, stack, thread), wait_ns) in heaviest_first(by_thread) {
            parties[lock.0 as usize].push(LockStack { thread, stack, wait_ns });
        }
        let key = |party: &LockStack| (party.stack, self.capture[party.thread].process);
        for parties in &mut parties {
            parties.sort_by_key(key);
            parties.dedup_by(|next, kept| {
                let same = key(next) == key(kept);
                kept.wait_ns += if same { next.wait_ns } else { 0 };
                same
            });
            parties.sort_by_key(|party| Reverse(party.wait_ns));
        }
        parties
    }

    pub(super) fn lock_name(&self, lock: &Lock, waiters: &[LockStack]) -> String {
        if let Some(name) = &lock.name {
            return name.clone();
        }
        if let Some(call) = waiters.first().and_then(|own| self.library_call(own.stack)) {
            return format!("{}{call}", Self::LIBRARY_LOCK);
        }
        let what = lock.address.map_or("lock".into(), |address| format!("{address:#x}"));
        let sites = waiters.iter().map(|w| (self.site(View::LockWait, w.stack), w.wait_ns));
        match heaviest(sites) {
            Some((site, _)) => format!("{what} in {}", shorten(site)),
            None => what,
        }
    }

    fn holder_waits(&self, lock: &Lock, rows: &[LockRow]) -> Vec<HolderWaitRow> {
        let waits = lock.holder_waits.iter().map(|wait| ((wait.cause, wait.stack), wait.wait_ns));
        let row = |((cause, stack), wait_ns): ((Cause, Option<StackId>), u64)| {
            let what = self.awaited(cause, stack, |other| rows[other.0 as usize].name.clone());
            HolderWaitRow { what, stack, wait_ns }
        };
        heaviest_first(waits).into_iter().map(row).collect()
    }

    pub(super) fn awaited(
        &self,
        cause: Cause,
        stack: Option<StackId>,
        lock_name: impl Fn(LockId) -> String,
    ) -> Awaited {
        let name = match cause {
            Cause::Lock(lock) => Some(lock_name(lock)),
            Cause::SlowPath(path) => Some(self.capture[path].name.clone()),
            _ => stack.and_then(|stack| self.blocking_call(stack)).map(Into::into),
        };
        Awaited { cause, name }
    }

    /// If a wait is for one of the C library's private locks: the function that the site called.
    fn library_call(&self, stack: StackId) -> Option<&'a str> {
        let is_private = self.names(stack).any(|name| name.ends_with("lll_lock_wait_private"));
        let imported = self.site_frame(View::LockWait, stack)?.calls.as_deref();
        imported
            .or_else(|| self.blocking_call(stack))
            .filter(|_| is_private && !self.in_allocator(stack))
    }

    /// The function of the C library that the site called, such as `fsync`.
    pub(super) fn blocking_call(&self, stack: StackId) -> Option<&'a str> {
        let capture = self.capture;
        let below = &capture[stack].frames[self.site_depth(View::OffCpu, stack)?..];
        let call = below.iter().find(|&&frame| self.role(frame) == Role::Libc)?;
        Some(roles::bare(&capture[*call].name).trim_start_matches("libc_"))
    }
}
