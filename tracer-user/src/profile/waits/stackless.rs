//! Waits that were timed but had no stack taken. The time of each class of them is split over the
//! stacks that were taken of the most similar waits.

use super::classify::Waiter;
use super::locks::Locks;
use crate::capture::{Cause, ProcessId, Request, StackId, ThreadId};
use crate::profile::estimate::{Weight, split_each};
use crate::profile::stacks::NOT_SAMPLED;
use crate::profile::weights::{Key, Weights, add_all};
use rustc_hash::FxHashMap;
use stalltrace_common::records::{NO_CALL, WaitClass};

const MOST_CLASSES: usize = 100_000;
/// Past this many, a sample no longer keeps its thread.
const MOST_SAMPLES: usize = 200_000;
const ANY_THREAD: ThreadId = ThreadId(u32::MAX);
/// The class of blocked time of which nothing is known but its thread.
pub const UNKNOWN_CLASS: WaitClass = WaitClass { object: 0, call: NO_CALL, flags: 0 };

/// How a wait came to have its stack taken.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Taken {
    ByChance,
    /// It had no odds against it, and so stands for others only if there is no better sample.
    Surely,
    /// It was reported on its own.
    Whole,
}

type ClassKey = (ProcessId, WaitClass);

/// Waits that can stand for each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Group {
    Class(ClassKey),
    /// Among thousands of small locks most never have a stack taken, but the same code takes them all.
    AnyFutex(ClassKey),
    /// All of one thread's blocked time.
    AnyClass,
}

/// The groups of a class, narrowest first.
fn groups(key @ (process, class): ClassKey) -> impl Iterator<Item = Group> {
    let any_futex = Group::AnyFutex((process, WaitClass { object: 0, ..class }));
    [Group::Class(key)].into_iter().chain(class.has(WaitClass::FUTEX).then_some(any_futex))
}

fn class_key(waiter: &Waiter) -> ClassKey {
    (if waiter.class.is_common() { waiter.family } else { waiter.process }, waiter.class)
}

#[derive(Clone, Default)]
pub struct Classes {
    /// Each has a number, which takes the place of a stack until its time is split.
    ids: FxHashMap<ClassKey, StackId>,
    /// Each with the cause of its latest wait.
    all: Vec<(ClassKey, Cause)>,
    latest_samples: FxHashMap<Group, (Cause, StackId)>,
}

/// The times blocked and queued.
#[derive(Clone, Default)]
pub struct Times {
    pub off_cpu: Weights,
    pub run_queue: Weights,
}

impl Times {
    pub fn merge(&mut self, other: &Times) {
        self.off_cpu.merge(&other.off_cpu);
        self.run_queue.merge(&other.run_queue);
    }
}

/// An epoch's part.
#[derive(Clone, Default)]
pub struct Stackless {
    pub short: Times,
    pub whole: Times,
    /// By the number of their class: what the waits with a stack stand for.
    samples: FxHashMap<(StackId, Taken, Key), Weight>,
}

impl Stackless {
    pub fn merge(&mut self, other: &Stackless) {
        self.short.merge(&other.short);
        self.whole.merge(&other.whole);
        other.samples.iter().for_each(|(key, weight)| self.add_sample(*key, *weight));
    }

    pub fn add_sample(&mut self, mut key: (StackId, Taken, Key), weight: Weight) {
        if self.samples.len() >= MOST_SAMPLES && !self.samples.contains_key(&key) {
            (key.2.thread, key.2.request.session) = (ANY_THREAD, None);
        }
        add_all(&mut self.samples, [(&key, &weight)], usize::MAX);
    }
}

/// The samples of a group, of one thread or of all, that were taken in one way.
type PoolKey = (Group, ThreadId, Taken);
type Pool = FxHashMap<(StackId, Option<Cause>, Request), (Key, Weight)>;

impl Classes {
    /// The cause of the latest like wait that had a stack.
    pub fn usual_cause(&self, waiter: &Waiter, locks: &Locks) -> Option<Cause> {
        groups(class_key(waiter)).find_map(|group| {
            let (cause, _) = *self.latest_samples.get(&group)?;
            (matches!(group, Group::Class(_)) || !locks.has_address(cause)).then_some(cause)
        })
    }

    pub fn usual_stack(&self, waiter: &Waiter) -> Option<StackId> {
        Some(self.latest_samples.get(&Group::Class(class_key(waiter)))?.1)
    }

    /// Notes a wait, and gives the number of its class.
    pub fn note(&mut self, waiter: &Waiter, cause: Cause) -> StackId {
        let mut key = class_key(waiter);
        if self.all.len() >= MOST_CLASSES && !self.ids.contains_key(&key) {
            key = (ProcessId(u32::MAX), WaitClass { object: 0, ..key.1 });
        }
        if let Some(stack) = waiter.taken_stack() {
            self.latest_samples.extend(groups(key).map(|group| (group, (cause, stack))));
        }
        let id = *self.ids.entry(key).or_insert(StackId(self.all.len() as u32));
        self.all.resize(self.ids.len(), (key, cause));
        self.all[id.0 as usize].1 = cause;
        id
    }

    fn pools(&self, sums: &Stackless, locks: &Locks) -> FxHashMap<PoolKey, Pool> {
        let mut pools = FxHashMap::<PoolKey, Pool>::default();
        for (&(class, taken, own), weight) in &sums.samples {
            let (class, _) = self.all[class.0 as usize];
            let common = Key { thread: ANY_THREAD, ..own.serving(own.request.without_session()) };
            let all = groups(class).flat_map(|group| [(group, own), (group, common)]);
            let is_blocked = !class.1.has(WaitClass::PREEMPTED);
            for (group, key) in all.chain(is_blocked.then_some((Group::AnyClass, own))) {
                // The locks at all addresses are one sample, which each takes for its own.
                let is_any = matches!(group, Group::AnyFutex(_)) && locks.has_address(key.cause);
                let pool = pools.entry((group, key.thread, taken)).or_default();
                let entry = pool.entry((key.stack, (!is_any).then_some(key.cause), key.request));
                entry.or_insert((key, Weight::default())).1 += *weight;
            }
        }
        pools
    }

    /// The pools that can stand for a row of stackless waits, best first.
    fn candidates(&self, row: Key, ways: &[Taken]) -> impl Iterator<Item = PoolKey> {
        let (class, _) = self.all[row.stack.0 as usize];
        let any_class = (class.1 == UNKNOWN_CLASS).then_some((Group::AnyClass, row.thread));
        let like = groups(class).flat_map(move |group| [(group, row.thread), (group, ANY_THREAD)]);
        let all = any_class.into_iter().chain(like);
        all.flat_map(|(group, thread)| ways.iter().map(move |taken| (group, thread, *taken)))
    }

    /// Moves all the time without a stack into the tables proper.
    pub fn attribute(&self, sums: &Stackless, into: &mut Times, locks: &mut Locks) {
        use Taken::*;
        let pools = self.pools(sums, locks);
        let kinds =
            [(&sums.short, [ByChance, Surely, Whole]), (&sums.whole, [Whole, ByChance, Surely])];
        let tables = kinds.iter().flat_map(|(times, ways)| {
            [(&times.off_cpu, ways, true), (&times.run_queue, ways, false)]
        });
        for (from, ways, is_blocked) in tables {
            let into = if is_blocked { &mut into.off_cpu } else { &mut into.run_queue };
            into.coarsen(from.slice_ns());
            let mut by_pool = FxHashMap::<_, (Vec<_>, Vec<_>)>::default();
            for (row, at_ns, total) in from.rows() {
                let pool = self.candidates(row, ways).find(|key| pools.contains_key(key));
                by_pool.entry((row.stack, pool)).or_default().extend([((row, at_ns), total)]);
            }
            for ((class, pool), (rows, totals)) in by_pool {
                let (_, own_cause) = self.all[class.0 as usize];
                let alone =
                    (Key::plain(ANY_THREAD, NOT_SAMPLED).because(own_cause), Weight::seen(1, 0));
                let (mut keys, mut samples): (Vec<Key>, Vec<Weight>) = match pool {
                    Some(pool) => pools[&pool].values().copied().unzip(),
                    None => [alone].into_iter().unzip(),
                };
                if let Some((Group::AnyFutex(_), ..)) = pool {
                    keys.iter_mut().for_each(|key| key.cause = locks.liken(own_cause, key.cause));
                }
                // The time in a queue follows the number of waits, and not their length.
                if !is_blocked && samples.iter().any(|sample| sample.count > 0.0) {
                    samples.iter_mut().for_each(|sample| *sample = sample.without_value());
                }
                split_each(&totals, &samples, |row, sample, part| {
                    let ((row, at_ns), Key { stack, cause, request, .. }) =
                        (rows[row], keys[sample]);
                    let cause = if is_blocked { cause } else { row.cause };
                    into.add(Key { stack, cause, request, ..row }, at_ns, part);
                });
            }
        }
    }
}
