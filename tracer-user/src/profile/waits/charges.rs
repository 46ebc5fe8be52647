//! Splits the time that was waited for each lock over its holders, and over what those were doing.

use super::locks::Locks;
use super::wake::{Blocked, Interval};
use crate::capture::{Cause, Dependency, HolderWait, LockId, LockKind, StackId, ThreadId};
use crate::profile::estimate::{Weight, split, split_each};
use crate::profile::stacks::HOLDER_UNKNOWN;
use crate::profile::weights::{Key, Weights, add_all};
use rustc_hash::FxHashMap;
use stalltrace_common::records::WIDEST_LOCK_GAP_NS;
use std::collections::BTreeMap;

const MOST_DEPENDENCIES: usize = 20_000;
/// Samples are too few for their slices if they account for less than this share of what is usual.
const THIN_SHARE: f64 = 0.5;
/// A lock that was waited for less than this many sampling gaps may well have had no sample.
const MISSABLE_GAPS: f64 = 8.0;

/// One time for which a lock was held.
#[derive(Clone)]
pub struct Hold {
    pub holder: Key,
    pub overlaps: Vec<Overlap>,
}

/// A holder's own waits of one kind during a hold.
#[derive(Clone, Copy)]
pub struct Overlap {
    pub blocked: Blocked,
    /// Their share of the hold, and the same divided by their chance of being reported.
    pub share: f64,
    pub sampled: f64,
}

/// A lock, and the stack that releases it.
type Site = (Cause, StackId);
/// A lock, and the start of a slice.
type Slice = (LockId, u64);

/// An epoch's part: the waiting that each holder caused, and what it was itself blocked on.
#[derive(Clone, Default)]
pub struct Charges {
    widest_gap_ns: u64,
    /// For short and for long waits, which have different chances of being reported.
    caused: [Weights; 2],
    /// The exact time of each lock's long waits.
    long_waits: Weights,
    /// The waiting during which a holder was seen blocked, and what that stands for.
    seen_blocked_ns: FxHashMap<(Site, Blocked), f64>,
    sampled_blocked: FxHashMap<(Site, Blocked), Weight>,
    /// For other waits than a lock's: by the waiter's stack, the waker's, and what that was blocked on.
    dependencies: FxHashMap<(StackId, StackId, Blocked), f64>,
}

impl Charges {
    pub fn merge(&mut self, other: &Charges) {
        self.note_gap(other.widest_gap_ns);
        self.caused.iter_mut().zip(&other.caused).for_each(|(sum, part)| sum.merge(part));
        self.long_waits.merge(&other.long_waits);
        add_all(&mut self.seen_blocked_ns, &other.seen_blocked_ns, usize::MAX);
        add_all(&mut self.sampled_blocked, &other.sampled_blocked, usize::MAX);
        add_all(&mut self.dependencies, &other.dependencies, MOST_DEPENDENCIES);
    }

    /// Wake-ups were sampled this far apart.
    pub fn note_gap(&mut self, gap_ns: u64) {
        self.widest_gap_ns = self.widest_gap_ns.max(gap_ns).min(WIDEST_LOCK_GAP_NS);
    }

    pub fn note_long_wait(&mut self, cause: Cause, span_ns: (u64, u64)) {
        if let Cause::Lock(_) = cause {
            let key = Key::plain(ThreadId(0), HOLDER_UNKNOWN).because(cause);
            self.long_waits.spread(key, span_ns, Weight::time(span_ns.1 - span_ns.0));
        }
    }

    pub fn add_dependency(&mut self, key: (StackId, StackId, Blocked), wait_ns: f64) {
        add_all(&mut self.dependencies, [(&key, &wait_ns)], MOST_DEPENDENCIES);
    }

    pub fn add_piece(&mut self, hold: &Hold, piece: Interval) {
        self.add(hold, piece, piece.weight_ns());
    }

    pub fn add(&mut self, Hold { holder, overlaps }: &Hold, during: Interval, waited_ns: u64) {
        if waited_ns > 0 {
            let waited = during.weigh(waited_ns);
            self.caused[usize::from(during.is_long)].spread(*holder, during.span_ns(), waited);
            for Overlap { blocked, share, sampled } in overlaps {
                let key = ((holder.cause, holder.stack), *blocked);
                *self.seen_blocked_ns.entry(key).or_default() += share * waited.value;
                *self.sampled_blocked.entry(key).or_default() += waited.times(*sampled);
            }
        }
    }

    pub fn dependencies(&self) -> Vec<Dependency> {
        let mut all: Vec<_> = self.dependencies.iter().filter(|(_, ns)| **ns >= 1.0).collect();
        all.sort_by_key(|(key, _)| **key);
        let dependency = |(&(waiter, waker, (cause, stack)), ns): (_, &f64)| Dependency {
            waiter,
            waker,
            blocked: HolderWait { cause, stack, wait_ns: *ns as u64 },
        };
        all.into_iter().map(dependency).collect()
    }

    /// The table of holders, in which each lock has in each slice the time that was waited for it.
    /// That of its short waits and that of its long ones are each split over the holders of such
    /// waits, in the nearest slice that has any.
    pub fn holders(&self, off_cpu: &Weights, locks: &Locks, waited_ns: &LockTimes) -> Weights {
        let mut holders = Weights::default();
        let tables = self.caused.iter().chain([off_cpu, &self.long_waits]);
        tables.for_each(|table| holders.coarsen(table.slice_ns()));
        let slice_ns = holders.slice_ns();
        let by_slice = |table: &Weights, place: &dyn Fn(Slice) -> Option<Slice>| {
            let mut slices = BTreeMap::<Slice, Vec<(Key, Weight)>>::new();
            for (key, at_ns, weight) in table.rows() {
                let slice =
                    locks.of(key.cause).and_then(|id| place((id, at_ns - at_ns % slice_ns)));
                slice.into_iter().for_each(|at| slices.entry(at).or_default().push((key, weight)));
            }
            slices
        };
        let [waited, long_waits] = [off_cpu, &self.long_waits].map(|table| by_slice(table, &Some));
        // Waits may be booked a slice later than their releases.
        let caused = self.caused.each_ref().map(|own| by_slice(own, &|at| nearest(&waited, at)));
        let sum = |rows: &[(Key, Weight)]| Weight::sum(rows.iter().map(|(_, weight)| *weight));
        let mut totals = BTreeMap::<(usize, Slice), (Vec<u64>, Vec<Weight>)>::new();
        for (slice, rows) in waited {
            let all = Weight { count: 0.0, ..sum(&rows) };
            let long = long_waits.get(&slice).map_or(0.0, |rows| sum(rows).value / all.value);
            let long = Weight { variance: 0.0, ..all.share(long.min(1.0)) };
            for (kind, total) in [(0, Weight { value: all.value - long.value, ..all }), (1, long)] {
                let source = |kind: usize| Some((kind, nearest(&caused[kind], slice)?));
                if let Some(source) = source(kind).or_else(|| source(1 - kind)) {
                    totals.entry(source).or_default().extend([(slice.1, total)]);
                }
            }
        }
        let group = |((kind, source), (times_ns, totals)): ((usize, Slice), _)| {
            ((kind, source.0), Group { times_ns, totals, rows: caused[kind][&source].clone() })
        };
        let mut groups = BTreeMap::<_, Vec<Group>>::new();
        totals.into_iter().map(group).for_each(|(id, own)| groups.entry(id).or_default().push(own));
        for Group { times_ns, totals, mut rows } in groups.into_values().flat_map(join_thin) {
            // Threads at one stack err together, so the stacks are the samples.
            rows.sort_by_key(|(key, _)| key.stack);
            let stacks: Vec<_> = rows.chunk_by(|a, b| a.0.stack == b.0.stack).collect();
            let samples: Vec<_> = stacks.iter().map(|rows| sum(rows)).collect();
            split_each(&totals, &samples, |at, by, part| {
                for (key, own) in stacks[by] {
                    holders.add(*key, times_ns[at], part.share(own.value / samples[by].value));
                }
            });
        }
        let missable_ns = MISSABLE_GAPS * self.widest_gap_ns as f64;
        let is_unknown = |lock: LockId| {
            let has_holder = caused.iter().any(|slices| nearest(slices, (lock, 0)).is_some());
            !has_holder && waited_ns[&lock] > missable_ns && locks.kind(lock) != LockKind::Semaphore
        };
        for (key, at_ns, weight) in off_cpu.rows() {
            if locks.of(key.cause).is_some_and(is_unknown) {
                let unknown = Key::plain(key.thread, HOLDER_UNKNOWN).because(key.cause);
                holders.add(unknown, at_ns, Weight { count: 0.0, ..weight });
            }
        }
        holders.estimated = self.widest_gap_ns > 1;
        if !holders.estimated {
            holders.update(|_, weight| Weight { inferred: 0.0, variance: 0.0, ..weight });
        }
        holders
    }

    /// For each lock, the least waiting during which its holders were blocked, heaviest first.
    ///
    /// Most of a holder's own waits go unreported. But while it is not blocked, it can cause no more
    /// waiting than that time for each of the lock's waiters, and `awake_ns` gives that time for the
    /// whole recording. What this proves beyond the reported waits is split over those.
    pub fn holder_waits(
        &self,
        (holders, off_cpu): (&Weights, &Weights),
        locks: &Locks,
        awake_ns: impl Fn(ThreadId) -> f64,
    ) -> Vec<(LockId, HolderWait)> {
        let mut waiters = FxHashMap::<Option<LockId>, f64>::default();
        for (lock, _) in off_cpu.totals(|key| Some((locks.of(key.cause)?, key.thread))).into_keys()
        {
            *waiters.entry(Some(lock)).or_default() += 1.0;
        }
        // Which thread of a site has how much is too uncertain, so they are taken together.
        let mut caused = FxHashMap::<Site, (f64, f64)>::default();
        for ((site, thread), ns) in holders.totals(|key| Some(((key.cause, key.stack), key.thread)))
        {
            let (all_ns, proven_ns) = caused.entry(site).or_default();
            *all_ns += ns;
            *proven_ns += ns - awake_ns(thread) * waiters[&locks.of(site.0)];
        }
        let charged =
            self.caused.each_ref().map(|own| own.totals(|key| Some((key.cause, key.stack))));
        let mut samples: Vec<_> =
            self.sampled_blocked.iter().map(|(key, own)| (*key, *own)).collect();
        samples.sort_by_key(|(key, _)| *key);
        let mut waits_ns = BTreeMap::<(LockId, Blocked), f64>::new();
        for samples in samples.chunk_by(|a, b| a.0.0 == b.0.0) {
            let site = samples[0].0.0;
            let Some((lock, (all_ns, proven_ns))) = locks.of(site.0).zip(caused.get(&site)) else {
                continue;
            };
            let scale = all_ns / charged.iter().filter_map(|own| own.get(&site)).sum::<f64>();
            let seen_ns = samples.iter().map(|(key, _)| scale * self.seen_blocked_ns[key]);
            let value = (proven_ns - seen_ns.clone().sum::<f64>()).max(0.0);
            let weights: Vec<_> = samples.iter().map(|(_, weight)| *weight).collect();
            let parts = seen_ns.zip(split(Weight { value, ..Weight::default() }, &weights));
            for (&((_, blocked), _), (seen_ns, part)) in samples.iter().zip(parts) {
                // A wait for this very lock came before the hold.
                if locks.of(blocked.0) != Some(lock) {
                    *waits_ns.entry((lock, blocked)).or_default() += seen_ns + part.value;
                }
            }
        }
        let wait = |((lock, (cause, stack)), ns): (_, f64)| {
            (lock, HolderWait { cause, stack, wait_ns: ns.round() as u64 })
        };
        let mut waits: Vec<_> = waits_ns.into_iter().map(wait).collect();
        waits.sort_by_key(|(_, wait)| std::cmp::Reverse(wait.wait_ns));
        waits
    }
}

/// Some slices of one lock, each with its start and its waiting, and the holders that stand for those.
#[derive(Default)]
struct Group {
    times_ns: Vec<u64>,
    totals: Vec<Weight>,
    rows: Vec<(Key, Weight)>,
}

impl Group {
    fn sampled_ns(&self) -> f64 {
        self.rows.iter().map(|(_, weight)| weight.value).sum()
    }

    fn waited_ns(&self) -> f64 {
        self.totals.iter().map(|total| total.value).sum()
    }

    fn append(&mut self, mut later: Group) {
        self.times_ns.append(&mut later.times_ns);
        self.totals.append(&mut later.totals);
        self.rows.append(&mut later.rows);
    }
}

/// Samples that are too few for their slices have most likely missed the main holder. So such a
/// group is joined with those that follow it, and the last with those before.
fn join_thin(groups: Vec<Group>) -> Vec<Group> {
    let sum = |of: fn(&Group) -> f64| groups.iter().map(of).sum::<f64>();
    let least = THIN_SHARE * sum(Group::sampled_ns) / sum(Group::waited_ns);
    let is_thin = |group: &Group| group.sampled_ns() < least * group.waited_ns();
    let mut joined: Vec<Group> = Vec::new();
    for group in groups {
        match joined.last_mut().filter(|last| is_thin(last)) {
            Some(last) => last.append(group),
            None => joined.push(group),
        }
    }
    while let [.., before, last] = &mut joined[..]
        && is_thin(last)
    {
        before.append(std::mem::take(last));
        joined.pop();
    }
    joined
}

/// The time that was waited for each lock.
pub type LockTimes = FxHashMap<LockId, f64>;

/// The same lock's slice that is nearest in time.
fn nearest<T>(slices: &BTreeMap<Slice, T>, (lock, at_ns): Slice) -> Option<Slice> {
    let before = slices.range((lock, 0)..(lock, at_ns)).next_back();
    let after = slices.range((lock, at_ns)..=(lock, u64::MAX)).next();
    after
        .into_iter()
        .chain(before)
        .map(|(slice, _)| *slice)
        .min_by_key(|(_, ns)| ns.abs_diff(at_ns))
}
