//! Waits that were timed but had no stack taken. Each class of them is shared out over the
//! stacks that were taken for like waits, so totals stay exact and shares are unbiased.

use super::classify::Waiter;
use super::locks::{Durations, Locks};
use super::shares::{Examples, Row, Share, deal, shares};
use crate::capture::{Cause, StackId, ThreadId};
use crate::recorder::ledger::{Key, Ledger};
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

/// Long waits are a class of their own, since they are sampled differently.
type ClassKey = (Serial, WaitClass, bool);
/// A class, in one thread or in all.
type Lender = (StackId, Option<ThreadId>);

#[derive(Clone, Default)]
pub struct Stackless {
    pub off_cpu: Ledger,
    pub run_queue: Ledger,
    classes: FxHashMap<ClassKey, Class>,
    examples: FxHashMap<Lender, Examples>,
}

fn class_key(waiter: &Waiter, long: bool) -> ClassKey {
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

    /// The examples that are nearest to a thread's waits of one class.
    fn lender(&self, key: &ClassKey, id: StackId, thread: ThreadId) -> Option<Lender> {
        let twin = self.classes.get(&(key.0, key.1, !key.2)).map_or(id, |twin| twin.id);
        let nearest = [(id, Some(thread)), (twin, Some(thread)), (id, None), (twin, None)];
        nearest.into_iter().find(|lender| self.examples.contains_key(lender))
    }

    /// Moves all the weight here into the ledgers proper.
    pub fn share_out(&self, off_cpu: &mut Ledger, run_queue: &mut Ledger, locks: &mut Locks) {
        let by_id: FxHashMap<StackId, _> =
            self.classes.iter().map(|(key, class)| (class.id, (key, class))).collect();
        for (from, into, blocked) in
            [(&self.off_cpu, off_cpu, true), (&self.run_queue, run_queue, false)]
        {
            into.match_slices(from.slice_ns());
            let mut borrowers: FxHashMap<_, Vec<Row>> = FxHashMap::default();
            for row @ (key, ..) in from.rows() {
                if let Some(&(class_key, class)) = by_id.get(&key.stack) {
                    let lender = self.lender(class_key, class.id, key.thread);
                    borrowers.entry((class.id, lender)).or_default().push(row);
                }
            }
            for ((id, lender), rows) in borrowers {
                let alone =
                    Share { stack: NOT_SAMPLED, cause: by_id[&id].1.cause, value: 1.0, count: 1.0 };
                let mut shares =
                    lender.map_or(vec![alone], |lender| shares(&self.examples[&lender]));
                if !blocked {
                    shares.iter_mut().for_each(|share| share.value = share.count);
                }
                deal(&rows, &shares, |(key, at_ns, _), share, weight| {
                    let cause = if blocked { share.cause } else { key.cause };
                    into.add(Key { thread: key.thread, stack: share.stack, cause }, *at_ns, weight);
                });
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
