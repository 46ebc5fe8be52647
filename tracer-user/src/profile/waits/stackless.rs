//! Waits that were timed but had no stack taken. Each class of them is shared out over the
//! stacks that were taken for like waits, so totals stay exact and shares are unbiased.

use super::WaitSums;
use super::classify::Waiter;
use super::locks::{Durations, Locks};
use super::shares::{Claim, Example, Examples, Row, Share, deal, shares};
use crate::capture::{Cause, ProcessId, Request, StackId, ThreadId};
use crate::profile::stacks::{LOST, NOT_SAMPLED};
use crate::profile::weights::{Key, Weights};

use rustc_hash::FxHashMap;
use stalltrace_common::records::{Sum, WaitClass};

const MOST_CLASSES: usize = 100_000;
const MOST_THREAD_EXAMPLES: usize = 50_000;

#[derive(Clone)]
struct Class {
    /// Its number, which takes the place of a stack in [`StacklessSums`].
    id: StackId,
    /// The cause of its latest example, or failing that what the registers alone suggest.
    cause: Cause,
    /// The stack of its latest example.
    example: Option<StackId>,
}

/// Long waits are a class of their own, since they are sampled differently.
type ClassKey = (ProcessId, WaitClass, bool);

/// A class, in one thread or in all.
type Lender = (StackId, Option<ThreadId>);

#[derive(Clone, Default)]
pub struct Stackless {
    classes: FxHashMap<ClassKey, Class>,
}

/// An epoch's part.
#[derive(Clone, Default)]
pub struct StacklessSums {
    pub off_cpu: Weights,
    pub run_queue: Weights,
    pub durations: FxHashMap<StackId, Durations>,
    examples: FxHashMap<Lender, Examples>,
}

impl StacklessSums {
    pub fn merge(&mut self, other: &StacklessSums) {
        self.off_cpu.merge(&other.off_cpu, 1.0);
        self.run_queue.merge(&other.run_queue, 1.0);
        for (class, durations) in &other.durations {
            self.durations.entry(*class).or_default().merge(durations);
        }
        for (lender, examples) in &other.examples {
            examples.iter().for_each(|(example, claim)| self.claim(*lender, *example, claim));
        }
    }

    fn claim(&mut self, lender: Lender, example: Example, claim: &Claim) {
        let has_room = lender.1.is_none() || self.examples.len() < MOST_THREAD_EXAMPLES;
        if has_room || self.examples.contains_key(&lender) {
            let sum = self.examples.entry(lender).or_default().entry(example).or_default();
            for which in 0..2 {
                sum.value[which] += claim.value[which];
                sum.count[which] += claim.count[which];
            }
        }
    }
}

fn class_key(waiter: &Waiter, long: bool) -> ClassKey {
    (if waiter.class.is_common() { waiter.family } else { waiter.process }, waiter.class, long)
}

/// The class of the like waits on any futex. Among thousands of small locks most never have a stack
/// taken, but the same code takes them all.
fn on_any_futex(&(process, class, long): &ClassKey) -> Option<ClassKey> {
    class.has(WaitClass::FUTEX).then_some((process, WaitClass { object: 0, ..class }, long))
}

impl Stackless {
    /// A class that has an example: this one, or else its twin of the other length.
    fn exemplified(&self, key: ClassKey) -> Option<&Class> {
        [key, (key.0, key.1, !key.2)]
            .iter()
            .filter_map(|key| self.classes.get(key))
            .find(|class| class.example.is_some())
    }

    pub fn usual_cause(&self, waiter: &Waiter, locks: &Locks) -> Option<Cause> {
        let key = class_key(waiter, false);
        let of_any = || {
            Some(self.exemplified(on_any_futex(&key)?)?.cause)
                .filter(|cause| !locks.has_address(*cause))
        };
        self.exemplified(key).map(|class| class.cause).or_else(of_any)
    }

    pub fn usual_stack(&self, waiter: &Waiter) -> Option<StackId> {
        self.exemplified(class_key(waiter, false))?.example
    }

    fn class(&mut self, mut key: ClassKey, cause: Cause) -> &mut Class {
        if self.classes.len() >= MOST_CLASSES && !self.classes.contains_key(&key) {
            key = (ProcessId(u32::MAX), WaitClass { object: 0, ..key.1 }, key.2);
        }
        let id = StackId(self.classes.len() as u32);
        self.classes.entry(key).or_insert(Class { id, cause, example: None })
    }

    /// Where a wait without a stack is kept until it is shared out.
    pub fn key(&mut self, waiter: &Waiter, long: bool, cause: Cause) -> Key {
        Key { stack: self.class(class_key(waiter, long), cause).id, ..waiter.key(Cause::None) }
    }

    pub fn add_example(
        &mut self,
        sums: &mut StacklessSums,
        waiter: &Waiter,
        long: bool,
        cause: Cause,
        sum: &Sum,
    ) {
        if waiter.stack == LOST {
            return;
        }

        let claim = Claim {
            value: [sum.value_passed_over as f64, sum.value as f64],
            count: [sum.count_passed_over as f64, sum.count as f64],
        };
        let key = class_key(waiter, long);
        for key in std::iter::once(key).chain(on_any_futex(&key)) {
            let class = self.class(key, cause);
            (class.cause, class.example) = (cause, Some(waiter.stack));
            // The locks of all addresses are one example, or each would take a share of the others' waits.
            let first = sums.examples.get(&(class.id, None)).and_then(|examples| {
                examples.keys().find(|(stack, ..)| {
                    key.1.has(WaitClass::FUTEX) && key.1.object == 0 && *stack == waiter.stack
                })
            });
            let cause = first.map_or(cause, |(_, cause, _)| *cause);
            let own = waiter.key(cause).request;
            for (thread, request) in [(None, own.without_session()), (Some(waiter.thread), own)] {
                sums.claim((class.id, thread), (waiter.stack, cause, request), &claim);
            }
        }
    }

    /// The examples that are nearest to a thread's waits of one class.
    fn lender(&self, sums: &StacklessSums, key: &ClassKey, thread: ThreadId) -> Option<Lender> {
        std::iter::once(*key).chain(on_any_futex(key)).find_map(|key| {
            let ids = [key, (key.0, key.1, !key.2)]
                .map(|key| self.classes.get(&key).map(|class| class.id));
            let mut nearest = [Some(thread), None]
                .into_iter()
                .flat_map(|thread| ids.into_iter().flatten().map(move |id| (id, thread)));
            nearest.find(|lender| sums.examples.contains_key(lender))
        })
    }

    /// Moves all the weight without a stack into the tables proper.
    pub fn share_out(&self, all: &mut WaitSums, locks: &mut Locks) {
        let sums = std::mem::take(&mut all.stackless);
        let by_id: FxHashMap<StackId, _> =
            self.classes.iter().map(|(key, class)| (class.id, (key, class))).collect();
        for (from, into, blocked) in
            [(&sums.off_cpu, &mut all.off_cpu, true), (&sums.run_queue, &mut all.run_queue, false)]
        {
            into.match_slices(from.slice_ns());
            let mut borrowers: FxHashMap<_, Vec<Row>> = FxHashMap::default();
            for row @ (key, ..) in from.rows() {
                if let Some(&(class_key, class)) = by_id.get(&key.stack) {
                    let lender = self.lender(&sums, class_key, key.thread);
                    borrowers.entry((class.id, lender)).or_default().push(row);
                }
            }
            for ((id, lender), rows) in borrowers {
                let alone = Share {
                    stack: NOT_SAMPLED,
                    cause: by_id[&id].1.cause,
                    request: Request::default(),
                    value: 1.0,
                    count: 1.0,
                };
                let mut shares =
                    lender.map_or(vec![alone], |lender| shares(&sums.examples[&lender]));
                // Another futex lends its stack and its kind, but the lock is this one.
                let own = by_id[&id].1.cause;
                let is_borrowed = lender.is_some_and(|(id, _)| by_id[&id].0.1.object == 0);
                for share in &mut shares {
                    if let (Cause::Lock(own), Cause::Lock(other)) = (own, share.cause)
                        && is_borrowed
                        && locks.has_address(share.cause)
                    {
                        locks.liken(own, other);
                        share.cause = Cause::Lock(own);
                    }
                    if !blocked {
                        share.value = share.count;
                    }
                }
                deal(&rows, &shares, |(key, at_ns, _), share, weight| {
                    let cause = if blocked { share.cause } else { key.cause };
                    into.add(
                        Key { stack: share.stack, cause, request: share.request, ..*key },
                        *at_ns,
                        weight,
                    );
                });
            }
        }
        for (id, durations) in &sums.durations {
            let examples = sums.examples.get(&(*id, None)).map(shares).unwrap_or_default();
            let likeliest = examples.iter().max_by(|a, b| a.count.total_cmp(&b.count));
            let cause = likeliest.map_or(by_id[id].1.cause, |share| share.cause);
            all.durations_of(cause).into_iter().for_each(|sum| sum.merge(durations));
        }
    }
}
