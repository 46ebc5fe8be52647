//! Where a wait lies in its threads' loop, by the shape of their stacks over time. No name counts.

use super::places::Place;
use crate::analysis::roles::Role;
use crate::analysis::share;
use crate::analysis::stacks::Stacks;
use crate::capture::{FrameId, Sample, ThreadId, WaitReason};
use crate::programs::Meaning;
use rustc_hash::{FxHashMap, FxHashSet};

/// Only so many of the heaviest waits are held against another, to bound the time.
const MOST_COMPARED: usize = 64;
/// A wait for input that comes this much oftener than the idle wait is an inner loop's idle wait, as the read
/// of the next request is under the wait for the next connection.
const INNER_LOOP_RATIO: u64 = 8;
/// Less work than this tells nothing of where a loop is.
const LEAST_WORK_NS: u64 = 50_000_000;
/// A wait that lies no more calls below its thread's function is in the outer loop.
const SHALLOW: usize = 2;
/// As the sign of a deep stack, this many frames without names count for one with a name.
const NAMELESS_PER_NAMED: usize = 3;

/// A role's root has the number of its first thread.
type Node = u32;

pub struct Loops<'a> {
    stacks: &'a Stacks<'a>,
    places: &'a [Place],
    by_role: FxHashMap<ThreadId, Vec<&'a Place>>,
    /// A tree of each role's functions, as far as its waits lie under them: from a parent and a
    /// function to a node, and each node's work.
    children: FxHashMap<(Node, FrameId), Node>,
    work_ns: FxHashMap<Node, u64>,
    /// Calls that start different functions in different roles.
    launchers: FxHashSet<FrameId>,
}

impl<'a> Loops<'a> {
    pub fn gather<'s>(
        stacks: &'a Stacks<'a>,
        (places, roles): (&'a [Place], &[ThreadId]),
        work: impl Iterator<Item = &'s Sample>,
    ) -> Self {
        let (by_role, children, work_ns, launchers) = Default::default();
        let mut loops = Loops { stacks, places, by_role, children, work_ns, launchers };
        let (mut callees, mut waiting) = (FxHashMap::default(), FxHashSet::default());
        for place @ Place { role, frames, .. } in places {
            loops.by_role.entry(*role).or_default().push(place);
            waiting.insert(frames.iter().fold(role.0, |parent, frame| {
                let next = (roles.len() + loops.children.len()) as Node;
                *loops.children.entry((parent, stacks.namesake(*frame))).or_insert(next)
            }));
            for pair in frames.windows(2) {
                let (first_role, callee) =
                    *callees.entry(pair[0]).or_insert((*role, stacks.namesake(pair[1])));
                if first_role != *role && callee != stacks.namesake(pair[1]) {
                    loops.launchers.insert(pair[0]);
                }
            }
        }
        for sample in work {
            let frames = stacks.functions(sample.stack);
            let mut nodes = vec![roles[sample.thread.0 as usize].0];
            while let Some(child) = (frames.get(nodes.len() - 1))
                .and_then(|frame| loops.children.get(&(nodes[nodes.len() - 1], *frame)))
            {
                nodes.push(*child);
            }
            // What a function that waits spends in the kernel or on locks is the price of its waiting.
            let roles =
                stacks.capture[sample.stack].frames.iter().rev().map(|frame| stacks.role(*frame));
            let mut below =
                roles.take_while(|role| !matches!(role, Role::Application | Role::Nameless));
            let is_waiting = nodes.len() > frames.len()
                && waiting.contains(&nodes[frames.len()])
                && below.any(|role| matches!(role, Role::Kernel | Role::Wrapper));
            for node in nodes.into_iter().filter(|_| !is_waiting) {
                *loops.work_ns.entry(node).or_default() += sample.value;
            }
        }
        loops
    }

    /// The role's work under the first `depth` frames of a wait.
    fn work_under(&self, place: &Place, depth: usize) -> u64 {
        let node = place.frames.get(..depth).and_then(|frames| {
            frames.iter().try_fold(place.role.0, |parent, frame| {
                self.children.get(&(parent, self.stacks.namesake(*frame))).copied()
            })
        });
        node.and_then(|node| self.work_ns.get(&node)).copied().unwrap_or(0)
    }

    /// The role with the most work, which may have no place to wait at.
    pub fn busiest_role(&self) -> Option<ThreadId> {
        let roots = self
            .work_ns
            .iter()
            .filter(|(node, _)| (**node as usize) < self.stacks.capture.threads.len());
        roots.map(|(node, ns)| (*ns, ThreadId(*node))).max().map(|(_, role)| role)
    }

    pub fn is_inside_work(&self, place: &Place) -> bool {
        let mut own_role = self.by_role[&place.role].iter().take(MOST_COMPARED);
        own_role.any(|outer| self.is_below(place, outer)) || self.is_amid_work(place)
    }

    /// It is near its thread's function, or its threads work elsewhere and keep coming back to it.
    pub fn is_in_outer_loop(&self, place: &Place) -> bool {
        let is_known = !place.frames.is_empty()
            || place.stacks.iter().all(|stack| self.stacks.capture[*stack].incomplete.is_none());
        let mut own_role = self.by_role[&place.role].iter().take(MOST_COMPARED);
        let is_outermost =
            own_role.all(|other| other.frames.len() >= place.frames.len() || !other.recurs());
        let turns = place.recurs() && is_outermost && self.work_under(place, 0) >= LEAST_WORK_NS;
        let deepest = match place.reason {
            WaitReason::Poll => 2 * SHALLOW,
            _ if place.recurs() || place.reason == WaitReason::Sleep => SHALLOW,
            _ => SHALLOW / 2,
        };
        // The depth of an interpreter's frames says nothing.
        let tables = self.stacks.tables(self.stacks.capture[place.role].process);
        let mut meanings = place
            .frames
            .iter()
            .flat_map(|frame| tables.meanings(&self.stacks.capture[*frame].name));
        let is_timer = matches!(place.reason, WaitReason::Sleep | WaitReason::Poll);
        let is_pause =
            meanings.any(|own| own == Meaning::Pause || (own == Meaning::Runtime && is_timer));
        (turns || is_pause || self.depth(place) <= deepest)
            && (is_known || place.reason == WaitReason::Poll)
    }

    /// How far a wait lies below its thread's function.
    fn depth(&self, Place { frames, .. }: &Place) -> usize {
        let named = frames.iter().filter(|frame| self.stacks.is_named(**frame));
        // The C library's way in has the name that the language gives it.
        let is_launcher = |frame: &&FrameId| {
            self.launchers.contains(*frame) || self.stacks.capture[**frame].name == "main"
        };
        match named.clone().next() {
            Some(_) => named.skip_while(is_launcher).skip(1).count(),
            None => frames.len().saturating_sub(1) / NAMELESS_PER_NAMED,
        }
    }

    /// The same threads also wait further out, and this wait lies where they go from there: under
    /// the frames that have their work, or deeper than a wait that they keep coming back to.
    fn is_below(&self, place: &Place, outer: &Place) -> bool {
        let common = self.stacks.common(&place.frames, &outer.frames);
        let (ours, theirs) = (&place.frames[common..], &outer.frames[common..]);
        let is_input =
            matches!(place.reason, WaitReason::Poll | WaitReason::Network | WaitReason::Pipe);
        let is_inner_loop =
            place.waits > INNER_LOOP_RATIO * outer.waits && (is_input || !outer.recurs());
        let [our_ns, their_ns] = [place, outer].map(|own| self.work_under(own, common + 1));
        let is_plainly_past = outer.recurs()
            && ours.len() > theirs.len()
            && (theirs.is_empty() || our_ns > their_ns)
            && ours.iter().any(|frame| self.stacks.is_named(*frame));
        !is_inner_loop && (share(our_ns, self.work_under(place, 0)) > 0.5 || is_plainly_past)
    }

    /// A function above it works, and its threads work outside that too, so it is not their loop.
    fn is_amid_work(&self, place: &Place) -> bool {
        let all_ns = self.work_under(place, 0);
        let least_ns = (all_ns / 10).max(LEAST_WORK_NS);
        let mut inner = (1..=place.frames.len()).rev().take(SHALLOW);
        place.reason != WaitReason::Poll
            && inner.any(|depth| {
                let inside_ns = self.work_under(place, depth);
                self.stacks.is_named(place.frames[depth - 1])
                    && inside_ns >= least_ns
                    && all_ns - inside_ns >= least_ns
            })
    }

    /// Other threads idle in a function that these have left by another call, and gone far
    /// from. That tells threads which were frozen throughout.
    pub fn has_left_its_siblings(&self, place: &Place, is_idle: impl Fn(usize) -> bool) -> bool {
        self.places.iter().enumerate().take(MOST_COMPARED).any(|(index, outer)| {
            let common = self.stacks.common(&place.frames, &outer.frames);
            let forks_inside = common > 0 && place.frames[common - 1] != outer.frames[common - 1];
            let theirs = outer.frames.len() - common;
            forks_inside
                && !self.launchers.contains(&place.frames[common - 1])
                && (theirs == 0 || (theirs <= SHALLOW && is_idle(index)))
                && place.frames.len() - common >= (theirs + SHALLOW).max(SHALLOW + 1)
        })
    }
}
