//! Follows a sample of blocks, to tell those that stay. `docs/memory.md` has the method.
//!
//! Between windows no release is seen. So a block is read when its window closes, and then at
//! growing intervals, and counts as gone once its bytes differ, unless nothing else explains the growth.

use crate::capture::{StackId, ThreadId};
use crate::observation::{Block, BlockState};
use crate::profile::estimate::Weight;
use crate::profile::stacks::LOST;
use crate::profile::weights::{Key, Weights};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

const MOST_BLOCKS: usize = 8192;
/// By this age a block has been filled.
const SETTLED_NS: u64 = 250_000_000;
/// A block that goes after this age was no temporary.
const OLD_NS: u64 = 1_000_000_000;
/// A stack that loses more of its old blocks than this fills a cache.
const MOST_TURNOVER: f64 = 0.25;
/// A queue falls behind if its oldest block is this much older than an earlier one became.
const LAG_FACTOR: f64 = 1.2;
/// It takes so many blocks to show an order, of which one may be out of it.
const FEWEST_IN_ORDER: f64 = 20.0;

/// A block as its allocation returns.
#[derive(Clone, Copy)]
pub struct Born {
    pub key: Key,
    pub size_bytes: u64,
    pub at_ns: u64,
    /// 0 while the probes on returns are steady.
    pub window: u32,
    /// It took the place of a smaller one, as a buffer does that is still being filled.
    pub is_resized: bool,
}

struct Followed {
    born: Born,
    /// How many blocks it stands for, by our own thinning.
    spacing: f64,
    /// `None` while steady probes would see its release.
    due_ns: Option<u64>,
    /// The last time at which it was known to be there.
    seen_ns: u64,
    hash: Option<u32>,
    changed_early: bool,
    /// Its bytes changed after it had been filled: it is written to, or another has taken its place.
    changed_late: bool,
}

/// What became of the blocks of one stack.
#[derive(Clone, Copy, Default)]
struct Fates {
    /// One was freed for certain.
    some_freed: bool,
    /// How many went when they were old.
    gone_old: f64,
    /// Of those: the most that the shortest life can have lasted, and the latest birth.
    shortest_life_ns: Option<u64>,
    last_born_ns: u64,
}

/// What is taken to show that a block is still there.
#[derive(Clone, Copy, PartialEq)]
pub enum Proof {
    /// Its bytes are unchanged, and its stack keeps most of its blocks.
    Unchanged,
    /// No block of its stack was seen freed.
    NeverFreed,
    /// Its bytes are unchanged, and its stack's blocks go in order of age, later and later.
    Queued,
}

/// The blocks that are still there.
pub struct Stayed {
    pub blocks: Vec<(Key, Weight)>,
    /// On how many independent occasions they were seen.
    pub occasions: usize,
    /// For those that are queued: how long the first lived at most, and how old the oldest is.
    pub lag_ns: Option<[u64; 2]>,
}

pub struct Survivors {
    blocks: FxHashMap<Block, Followed>,
    fates: FxHashMap<StackId, Fates>,
    /// The times in which blocks were reported. The last has no end while that goes on.
    spans: Vec<Range<u64>>,
    /// The blocks that were reported: those of steady probes as the count, and the others as the value.
    births: Weights,
    /// The probe on `free` is steady.
    pub sees_releases: bool,
    /// One block in this many is followed.
    spacing: u32,
    next_due_ns: u64,
    random: fastrand::Rng,
}

impl Default for Survivors {
    fn default() -> Survivors {
        let (blocks, fates, spans, births, sees_releases, next_due_ns) = Default::default();
        let random = fastrand::Rng::with_seed(0);
        Survivors { blocks, fates, spans, births, sees_releases, spacing: 1, next_due_ns, random }
    }
}

impl Fates {
    fn note_gone_old(&mut self, followed: &Followed, at_ns: u64) {
        let life_ns = at_ns.saturating_sub(followed.born.at_ns);
        self.gone_old += followed.spacing;
        self.shortest_life_ns = Some(self.shortest_life_ns.map_or(life_ns, |ns| ns.min(life_ns)));
        self.last_born_ns = self.last_born_ns.max(followed.born.at_ns);
    }
}

impl Followed {
    fn is_old(&self) -> bool {
        self.seen_ns >= self.born.at_ns + OLD_NS
    }

    /// With the allocator's own header and rounding, roughly.
    fn footprint_bytes(&self) -> u64 {
        self.born.size_bytes.saturating_add(8).min(1 << 47).next_multiple_of(16)
    }
}

impl Survivors {
    pub fn set_pairing(&mut self, at_ns: u64, is_on: bool) {
        if is_on {
            self.spans.push(at_ns..u64::MAX);
        } else if let Some(span) = self.spans.last_mut() {
            span.end = at_ns;
            self.note_missed_releases();
        }
    }

    /// From now on, only reading it can tell whether a block is still there.
    pub fn note_missed_releases(&mut self) {
        self.blocks.values_mut().for_each(|followed| _ = followed.due_ns.get_or_insert(0));
        (self.next_due_ns, self.sees_releases) = (0, false);
    }

    pub fn add(&mut self, block: Block, born: Born) {
        // Whatever had this address was freed.
        self.release(block, born.at_ns, true);
        if self.spans.last().is_none_or(|span| span.end != u64::MAX) {
            return;
        }
        let birth = Weight::seen((born.window == 0).into(), (born.window != 0).into());
        self.births.add(Key::plain(born.key.thread, LOST), born.at_ns, birth);
        if self.random.u32(..self.spacing) != 0 {
            return;
        }
        let (spacing, seen_ns, due_ns) =
            (self.spacing.into(), born.at_ns, (!self.sees_releases).then_some(0));
        self.next_due_ns = due_ns.unwrap_or(self.next_due_ns);
        let followed = Followed {
            born,
            spacing,
            due_ns,
            seen_ns,
            hash: None,
            changed_early: false,
            changed_late: false,
        };
        self.blocks.insert(block, followed);
        if self.blocks.len() >= MOST_BLOCKS {
            self.spacing = self.spacing.saturating_mul(2);
            self.blocks.retain(|_, _| self.random.bool());
            self.blocks.values_mut().for_each(|followed| followed.spacing *= 2.0);
        }
    }

    /// `is_freed` is false if its bytes may live on, in place or moved.
    pub fn release(&mut self, block: Block, at_ns: u64, is_freed: bool) {
        let Some(mut followed) = self.blocks.remove(&block) else { return };
        if followed.due_ns.is_none() {
            followed.seen_ns = at_ns;
        }
        let fates = self.fates.entry(followed.born.key.stack).or_default();
        fates.some_freed |= is_freed && !followed.born.is_resized;
        if followed.is_old() && !followed.changed_late {
            fates.note_gone_old(&followed, at_ns);
        }
    }

    pub fn due(&self, at_ns: u64) -> Vec<(Block, u64)> {
        let blocks = self.blocks.iter().take_while(|_| at_ns >= self.next_due_ns);
        let due = blocks.filter(|(_, followed)| followed.due_ns.is_some_and(|ns| ns <= at_ns));
        due.map(|(block, followed)| (*block, followed.born.size_bytes)).collect()
    }

    pub fn add_reads(&mut self, at_ns: u64, reads: &[(Block, BlockState)]) {
        for &(block, state) in reads {
            let Some(followed) = self.blocks.get_mut(&block) else { continue };
            let is_settled = followed.seen_ns >= followed.born.at_ns + SETTLED_NS;
            let age_ns = at_ns.saturating_sub(followed.born.at_ns);
            let next_age_ns = [SETTLED_NS, OLD_NS]
                .into_iter()
                .find(|ns| *ns > age_ns)
                .unwrap_or(age_ns + age_ns / 3);
            followed.due_ns = Some(followed.born.at_ns + next_age_ns);
            match state {
                BlockState::Unread => {}
                BlockState::Freed => self.release(block, at_ns, true),
                BlockState::Holds(hash) => {
                    let has_changed = followed.hash.replace(hash).is_some_and(|old| old != hash);
                    let fates = self.fates.entry(followed.born.key.stack).or_default();
                    if !(has_changed && is_settled) {
                        followed.changed_early |= has_changed;
                        followed.seen_ns = at_ns;
                    } else if fates.some_freed {
                        self.release(block, at_ns, false);
                    } else {
                        if !std::mem::replace(&mut followed.changed_late, true) && followed.is_old()
                        {
                            fates.note_gone_old(followed, at_ns);
                        }
                        followed.seen_ns = at_ns;
                    }
                }
            }
        }
        self.next_due_ns =
            self.blocks.values().filter_map(|followed| followed.due_ns).min().unwrap_or(u64::MAX);
    }

    /// The time in which blocks were reported, or `only_old` its earlier two thirds, since younger ones
    /// prove little.
    pub fn spans(
        &self,
        Range { start: start_ns, end: end_ns }: Range<u64>,
        only_old: bool,
    ) -> Vec<Range<u64>> {
        let first = self.spans.iter().find(|span| span.end > start_ns);
        let first_ns = first.map_or(0, |span| span.start.max(start_ns));
        let young_ns = u64::from(only_old) * end_ns.saturating_sub(first_ns) / 3;
        let until_ns = end_ns.saturating_sub(young_ns.max(OLD_NS));
        let until_ns = until_ns - until_ns % self.births.slice_ns();
        let spans = self.spans.iter().map(|span| span.start.max(first_ns)..span.end.min(until_ns));
        spans.filter(|span| !span.is_empty()).collect()
    }

    /// The blocks of some threads from a span of time that are still there. The sampled ones are
    /// scaled up to the `calls` that those threads made meanwhile.
    pub fn stayed(
        &self,
        is_own: impl Fn(ThreadId) -> bool,
        span_ns: Range<u64>,
        calls: f64,
        proof: Proof,
    ) -> Stayed {
        let births = self.births.rows().filter(|(key, at_ns, _)| {
            is_own(key.thread)
                && *at_ns < span_ns.end
                && at_ns + self.births.slice_ns() > span_ns.start
        });
        let Weight { count: steady, value: sampled, .. } = Weight::sum(births.map(|row| row.2));
        let factor = ((calls - steady) / sampled).max(1.0);
        let is_watched = |followed: &Followed| followed.due_ns.is_none();
        let old = self.blocks.values().filter(|followed| is_own(followed.born.key.thread));
        let old = old.filter(|followed| span_ns.contains(&followed.born.at_ns));
        let old = old.filter(|followed| followed.is_old() || is_watched(followed));
        let old = old.filter(|followed| proof == Proof::NeverFreed || !followed.changed_late);
        let lags = if proof == Proof::Queued { self.lags() } else { Default::default() };
        let (mut left, mut hashes) =
            (FxHashMap::<StackId, f64>::default(), FxHashMap::<_, u32>::default());
        for followed in old.clone() {
            *left.entry(followed.born.key.stack).or_default() += followed.spacing;
            *hashes.entry(followed.hash).or_default() += 1;
        }
        let stays = |followed: &&Followed| {
            let stack = followed.born.key.stack;
            let Fates { some_freed, gone_old, .. } =
                self.fates.get(&stack).copied().unwrap_or_default();
            // Where blocks do get freed, another may have taken this one's place: before the second
            // read, or with the same bytes.
            let is_itself = is_watched(followed)
                || !some_freed
                || (!followed.changed_early && hashes[&followed.hash] == 1);
            match proof {
                Proof::Unchanged => {
                    is_itself && gone_old <= MOST_TURNOVER * (gone_old + left[&stack])
                }
                Proof::NeverFreed => !some_freed,
                Proof::Queued => lags.contains_key(&stack),
            }
        };
        let weighed = |followed: &Followed| {
            let count = followed.spacing * if followed.born.window == 0 { 1.0 } else { factor };
            let block = Weight::seen(1, followed.footprint_bytes());
            (followed.born.key, block.sampled(1.0 / count))
        };
        // Where two stacks fill their blocks alike, one's may have taken the other's places.
        let mut fillers = FxHashMap::default();
        for followed in old.clone().filter(stays) {
            let stack = Some(followed.born.key.stack);
            let only = fillers.entry(followed.hash).or_insert(stack);
            only.take_if(|only| Some(*only) != stack);
        }
        let is_told_apart = |followed: &&Followed| {
            proof != Proof::Unchanged || is_watched(followed) || fillers[&followed.hash].is_some()
        };
        let stayed = old.filter(stays).filter(is_told_apart);
        let occasion = |Born { window, at_ns, .. }| (window, if window == 0 { at_ns } else { 0 });
        let occasions: FxHashSet<_> =
            stayed.clone().map(|followed| occasion(followed.born)).collect();
        let heaviest =
            left.iter().filter(|own| lags.contains_key(own.0)).max_by(|a, b| a.1.total_cmp(b.1));
        let lag_ns = heaviest.map(|(stack, _)| lags[stack]);
        Stayed { blocks: stayed.map(weighed).collect(), occasions: occasions.len(), lag_ns }
    }

    /// The stacks whose blocks go in order of age, later and later, each with [`Stayed::lag_ns`]. In a cache
    /// they go in no order, or all at one age.
    fn lags(&self) -> FxHashMap<StackId, [u64; 2]> {
        let newest_ns = self.blocks.values().map(|own| own.born.at_ns).max().unwrap_or(0);
        let mut stacks = FxHashMap::<StackId, (u64, f64)>::default();
        for followed in self.blocks.values().filter(|followed| !followed.changed_late) {
            let Born { key, at_ns, .. } = followed.born;
            let Some(fates) = self.fates.get(&key.stack) else { continue };
            let (oldest_ns, passed_over) = stacks.entry(key.stack).or_default();
            if at_ns > fates.last_born_ns {
                let seen_ns = if followed.due_ns.is_none() { newest_ns } else { followed.seen_ns };
                *oldest_ns = (seen_ns - at_ns).max(*oldest_ns);
            } else {
                *passed_over += followed.spacing;
            }
        }
        let lag = |(stack, (oldest_ns, passed_over)): (StackId, (u64, f64))| {
            let Fates { gone_old, shortest_life_ns, .. } = self.fates[&stack];
            let is_in_order =
                gone_old >= FEWEST_IN_ORDER && passed_over <= gone_old / FEWEST_IN_ORDER;
            let first_ns = shortest_life_ns.filter(|_| is_in_order)?;
            (oldest_ns as f64 >= LAG_FACTOR * first_ns as f64)
                .then_some((stack, [first_ns, oldest_ns]))
        };
        stacks.into_iter().filter_map(lag).collect()
    }

    /// Whether a block of a stack is known to have been freed.
    pub fn frees(&self, stack: StackId) -> bool {
        self.fates.get(&stack).is_some_and(|fates| fates.some_freed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;
    const LEAK: StackId = StackId(5);
    const OTHER: StackId = StackId(6);

    /// Follows 20 blocks of each stack for 10 s. `state` has a block's stack and number, and the second.
    fn staying(state: impl Fn(StackId, u32, u64) -> BlockState) -> [usize; 2] {
        staying_by(Proof::Unchanged, state)
    }

    fn staying_by(proof: Proof, state: impl Fn(StackId, u32, u64) -> BlockState) -> [usize; 2] {
        let mut survivors = Survivors::default();
        survivors.set_pairing(0, true);
        let stack = |address: u64| if address < 20 { LEAK } else { OTHER };
        for address in 0..40 {
            let key = Key::plain(ThreadId(0), stack(address));
            let born = Born { key, size_bytes: 100, at_ns: 0, window: 3, is_resized: false };
            survivors.add(Block { address_space: 0, address }, born);
        }
        for at_ns in (0..=40).map(|quarter| quarter * SECOND / 4) {
            let due = survivors.due(at_ns).into_iter().map(|(block, _)| block);
            let reads = due.map(|block| {
                (block, state(stack(block.address), block.address as u32, at_ns / SECOND))
            });
            survivors.add_reads(at_ns, &reads.collect::<Vec<_>>());
        }
        let blocks = survivors.stayed(|_| true, 0..SECOND, 4000.0, proof).blocks;
        assert!(blocks.iter().all(|(_, weight)| weight.count == 100.0));
        [LEAK, OTHER].map(|stack| blocks.iter().filter(|(key, _)| key.stack == stack).count())
    }

    #[test]
    fn a_slow_cache_is_no_leak_although_half_of_its_blocks_are_left() {
        let is_replaced =
            |stack, number: u32, second| stack == OTHER && number.is_multiple_of(2) && second >= 4;
        let state = |stack, number, second| {
            BlockState::Holds(number + 100 * u32::from(is_replaced(stack, number, second)))
        };
        assert_eq!(staying(state), [20, 0]);
    }

    #[test]
    fn equal_bytes_prove_nothing_until_one_stack_is_seen_to_free() {
        assert_eq!(staying(|_, _, _| BlockState::Holds(0)), [0, 0]);
        assert_eq!(
            staying(|_, number, _| if number == 30 {
                BlockState::Freed
            } else {
                BlockState::Holds(0)
            }),
            [20, 0]
        );
    }

    #[test]
    fn blocks_that_are_written_to_stay_if_their_stack_is_never_seen_to_free() {
        let state = |_, number, second: u64| match (number, second) {
            (30, 3..) => BlockState::Freed,
            _ => BlockState::Holds(number + 100 * second as u32),
        };
        assert_eq!(
            [Proof::Unchanged, Proof::NeverFreed].map(|by| staying_by(by, state)),
            [[0, 0], [20, 0]]
        );
    }

    /// The lag in seconds, of a block born each 100 ms for 20 s, whose life follows from its birth.
    fn lag(life_ns: impl Fn(u64) -> u64) -> Option<[u64; 2]> {
        let mut survivors = Survivors::default();
        survivors.set_pairing(0, true);
        for at_ns in (1..=200).map(|tenth| tenth * SECOND / 10) {
            let born = Born {
                key: Key::plain(ThreadId(0), LEAK),
                size_bytes: 9,
                at_ns,
                window: 3,
                is_resized: false,
            };
            survivors.add(Block { address_space: 0, address: at_ns }, born);
            let state = |born_ns| {
                if at_ns < born_ns + life_ns(born_ns) {
                    BlockState::Holds(1)
                } else {
                    BlockState::Freed
                }
            };
            let due =
                survivors.due(if at_ns == 20 * SECOND { u64::MAX } else { at_ns }).into_iter();
            survivors.add_reads(
                at_ns,
                &due.map(|(block, _)| (block, state(block.address))).collect::<Vec<_>>(),
            );
        }
        let lag_ns = survivors.stayed(|_| true, 0..20 * SECOND, 200.0, Proof::Queued).lag_ns;
        lag_ns.map(|ends| ends.map(|ns| ns / SECOND))
    }

    #[test]
    fn only_a_queue_that_falls_behind_has_a_lag() {
        assert_eq!(lag(|born_ns| 2 * SECOND + born_ns), Some([2, 10]));
        assert_eq!(lag(|_| 6 * SECOND), None);
        assert_eq!(lag(|born_ns| SECOND + born_ns / 100_000_000 * 7919 % 31 * SECOND), None);
    }

    #[test]
    fn a_block_in_swap_keeps_its_standing() {
        let state = |_, number, second| {
            if second >= 2 { BlockState::Unread } else { BlockState::Holds(number) }
        };
        assert_eq!(staying(state), [20, 20]);
    }
}
