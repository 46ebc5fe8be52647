//! The longest few of many events, for each stack.

use crate::capture::StackId;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

const MOST_FOR_A_STACK: usize = 32;
const MOST_STACKS: usize = 2000;

/// Each event has its length beside it.
#[derive(Clone)]
pub struct Longest<T>(FxHashMap<StackId, Vec<(u64, T)>>);

impl<T> Default for Longest<T> {
    fn default() -> Self {
        Longest(FxHashMap::default())
    }
}

impl<T: Copy> Longest<T> {
    pub fn add(&mut self, stack: StackId, length_ns: u64, event: T) {
        if self.0.len() >= MOST_STACKS && !self.0.contains_key(&stack) {
            // Half of the stacks go at once, so that this is rare.
            let mut lengths_ns: Vec<u64> = self.0.values().map(|events| events[0].0).collect();
            let median_ns = *lengths_ns.select_nth_unstable(MOST_STACKS / 2).1;
            self.0.retain(|_, events| events[0].0 > median_ns);
        }
        let events = self.0.entry(stack).or_default();
        let place = events.partition_point(|(own_ns, _)| *own_ns >= length_ns);
        events.insert(place, (length_ns, event));
        events.truncate(MOST_FOR_A_STACK);
    }

    pub fn merge(&mut self, other: &Longest<T>) {
        for (stack, events) in &other.0 {
            events.iter().for_each(|(length_ns, event)| self.add(*stack, *length_ns, *event));
        }
    }

    /// The longest first.
    pub fn list(&self) -> Vec<T> {
        let all = self
            .0
            .iter()
            .flat_map(|(stack, events)| events.iter().map(move |event| (stack, event)));
        let mut all: Vec<_> = all.collect();
        all.sort_by_key(|(stack, (length_ns, _))| (Reverse(*length_ns), *stack));
        all.into_iter().map(|(_, (_, event))| *event).collect()
    }
}
