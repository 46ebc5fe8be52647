//! Waits that were timed but had no stack taken. Each class of them is shared out over the
//! stacks that were taken for like waits, so totals stay exact and shares are unbiased.

use super::classify::Waiter;
use super::locks::{Durations, Locks};
use crate::capture::{Cause, StackId, ThreadId};
use crate::recorder::ledger::{Key, Ledger, Weight};
use crate::recorder::stacks::{LOST, NOT_SAMPLED};
use crate::target::Serial;
use rustc_hash::FxHashMap;
use stalltrace_common::records::{Sum, WaitClass};

const MOST_CLASSES: usize = 100_000;
const MOST_THREAD_EXAMPLES: usize = 50_000;

#[derive(Clone)]
pub struct Class {
    /// Its number, which takes the place of a stack in the ledgers here.
    pub id: StackId,
    pub durations: Durations,
    /// The cause of its latest example, or failing that what the registers alone suggest.
    cause: Cause,
}

/// How much an example stands for: by the odds against which it was taken, and on its own.
#[derive(Clone, Copy, Default)]
struct Claim {
    value: [f64; 2],
    count: [f64; 2],
}

type Examples = FxHashMap<(StackId, Cause), Claim>;

#[derive(Clone, Default)]
pub struct Stackless {
    pub off_cpu: Ledger,
    pub run_queue: Ledger,
    /// Long waits are a class of their own, since they are sampled differently.
    classes: FxHashMap<(Serial, WaitClass, bool), Class>,
    /// By class, for one thread and for all.
    examples: FxHashMap<(StackId, Option<ThreadId>), Examples>,
}

fn class_key(waiter: &Waiter, long: bool) -> (Serial, WaitClass, bool) {
    let class = waiter.class;
    (if class.is_common() { waiter.process.family } else { waiter.process.serial }, class, long)
}

impl Stackless {
    pub fn usual_cause(&self, waiter: &Waiter) -> Option<Cause> {
        let cause = |long| {
            let class = self.classes.get(&class_key(waiter, long))?;
            self.examples.contains_key(&(class.id, None)).then_some(class.cause)
        };
        cause(false).or_else(|| cause(true))
    }

    pub fn class(&mut self, waiter: &Waiter, long: bool, cause: Cause) -> &mut Class {
        let mut key = class_key(waiter, long);
        if self.classes.len() >= MOST_CLASSES && !self.classes.contains_key(&key) {
            key = (Serial(u32::MAX), WaitClass { object: 0, ..key.1 }, long);
        }
        let id = StackId(self.classes.len() as u32);
        self.classes.entry(key).or_insert(Class { id, durations: Durations::default(), cause })
    }

    pub fn add_example(&mut self, waiter: &Waiter, long: bool, key: Key, sum: &Sum) {
        if key.stack == LOST {
            return;
        }
        let class = self.class(waiter, long, key.cause);
        class.cause = key.cause;
        let id = class.id;
        for thread in [None, Some(key.thread)] {
            if thread.is_some()
                && self.examples.len() >= MOST_THREAD_EXAMPLES
                && !self.examples.contains_key(&(id, thread))
            {
                continue;
            }
            let claim = self
                .examples
                .entry((id, thread))
                .or_default()
                .entry((key.stack, key.cause))
                .or_default();
            let add =
                |to: &mut [f64; 2], parts: [u64; 2]| (0..2).for_each(|i| to[i] += parts[i] as f64);
            add(&mut claim.value, [sum.value_passed_over, sum.value]);
            add(&mut claim.count, [sum.count_passed_over, sum.count]);
        }
    }

    /// Moves all the weight here into the ledgers proper.
    pub fn share_out(&self, off_cpu: &mut Ledger, run_queue: &mut Ledger, locks: &mut Locks) {
        let by_id: FxHashMap<StackId, _> =
            self.classes.iter().map(|(key, class)| (class.id, (key, class))).collect();
        let mut known_shares: FxHashMap<(StackId, ThreadId), Vec<Share>> = FxHashMap::default();
        for (from, into, blocked) in
            [(&self.off_cpu, off_cpu, true), (&self.run_queue, run_queue, false)]
        {
            into.match_slices(from.slice_ns());
            for (key, at_ns, weight) in from.rows() {
                let Some(&(&(process, wait, long), class)) = by_id.get(&key.stack) else {
                    continue;
                };
                let shares = known_shares.entry((class.id, key.thread)).or_insert_with(|| {
                    let twin =
                        self.classes.get(&(process, wait, !long)).map_or(class.id, |twin| twin.id);
                    let nearest = [
                        (class.id, Some(key.thread)),
                        (twin, Some(key.thread)),
                        (class.id, None),
                        (twin, None),
                    ];
                    let alone = || {
                        vec![Share {
                            stack: NOT_SAMPLED,
                            cause: class.cause,
                            value: 1.0,
                            count: 1.0,
                        }]
                    };
                    nearest.iter().find_map(|key| self.examples.get(key)).map_or_else(alone, shares)
                });
                for share in &*shares {
                    let (cause, part) =
                        if blocked { (share.cause, share.value) } else { (key.cause, share.count) };
                    let weight = Weight {
                        count: weight.count * share.count,
                        value: weight.value * part,
                        ..Weight::default()
                    };
                    into.add(Key { thread: key.thread, stack: share.stack, cause }, at_ns, weight);
                }
            }
        }
        for class in self.classes.values() {
            let all = self.examples.get(&(class.id, None)).map(shares).unwrap_or_default();
            let likeliest = all.iter().max_by(|a, b| a.count.total_cmp(&b.count));
            locks.merge_durations(
                likeliest.map_or(class.cause, |share| share.cause),
                &class.durations,
            );
        }
    }
}

struct Share {
    stack: StackId,
    cause: Cause,
    value: f64,
    count: f64,
}

/// An example that was sure to be taken stands for nothing else, unless there is no other.
fn shares(examples: &Examples) -> Vec<Share> {
    let which = usize::from(examples.values().all(|claim| claim.count[0] == 0.0));
    let counts: f64 = examples.values().map(|claim| claim.count[which]).sum();
    let values: f64 = examples.values().map(|claim| claim.value[which]).sum();
    let share = |(&(stack, cause), claim): (_, &Claim)| {
        let count = claim.count[which] / counts;
        Share {
            stack,
            cause,
            count,
            value: if values > 0.0 { claim.value[which] / values } else { count },
        }
    };
    examples.iter().map(share).filter(|share| share.count > 0.0).collect()
}
