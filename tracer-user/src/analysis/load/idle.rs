//! Tells waiting for work from waiting inside it, in any program.
//!
//! A thread waits for work in its outer loop: that is its idle wait. Threads that wait at the same
//! place have one *role*, and pool their evidence. A wait that the evidence does not settle is
//! unexplained, and never taken for idle.

use super::paths::Path;
use crate::analysis::stacks::Stacks;
use crate::analysis::{View, heaviest_first, share};
use crate::capture::{Cause, Dependency, FrameId, LockId, Sample, StackId, ThreadId, WaitReason};
use crate::programs::Meaning;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;

/// A loop has turned if its threads waited this often each.
const RECURRING: u64 = 4;
/// Only so many of the heaviest waits are held against another, to bound the time.
const MOST_COMPARED: usize = 64;
/// A wait for input that comes this much oftener than the idle wait is an inner loop's idle wait, as the read
/// of the next request is under the wait for the next connection.
const INNER_LOOP_RATIO: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Idle,
    Busy,
    Unexplained,
}

/// All waiting at one path.
struct Place {
    path: Path,
    reason: WaitReason,
    threads: FxHashSet<ThreadId>,
    stacks: FxHashSet<StackId>,
    waits: u64,
    wait_ns: u64,
}

impl Place {
    fn recurs(&self) -> bool {
        self.waits >= RECURRING * self.threads.len() as u64
    }

    /// Its own frames past the first `common`.
    fn past(&self, common: usize) -> &[FrameId] {
        self.path.frames.get(common..self.path.own).unwrap_or_default()
    }
}

#[derive(Default)]
pub struct IdleWaits {
    purposes: FxHashMap<(StackId, WaitReason), Purpose>,
    /// Threads that a timer alone sets to work, beside others that have work.
    by_the_clock: FxHashSet<ThreadId>,
}

/// A lock that is only a place to sleep in counts as a condition.
pub fn reason_of(cause: Cause) -> WaitReason {
    if let Cause::Wait(reason) = cause { reason } else { WaitReason::Condition }
}

impl IdleWaits {
    pub fn purpose(&self, stacks: &Stacks, sample: &Sample) -> Purpose {
        let by_method = || self.purposes.get(&(sample.stack, reason_of(sample.cause))).copied();
        by_tables(stacks, sample).or_else(by_method).unwrap_or(Purpose::Unexplained)
    }

    pub fn works_by_the_clock(&self, thread: ThreadId) -> bool {
        self.by_the_clock.contains(&thread)
    }

    /// `locks` has the locks that are not places to idle in.
    pub fn find(stacks: &Stacks, locks: &FxHashMap<LockId, u32>) -> IdleWaits {
        let is_work = |sample: &Sample| match sample.cause {
            Cause::Lock(lock) => locks.contains_key(&lock),
            Cause::Wait(reason) => {
                matches!(reason, WaitReason::Disk | WaitReason::PageFault | WaitReason::Tracer)
            }
            _ => false,
        };
        // A stop may strike anywhere, so its place is no evidence.
        let waits = || {
            let all = stacks.rows(View::OffCpu).map(|(sample, _)| sample);
            all.filter(|sample| sample.cause != Cause::Wait(WaitReason::Stopped))
        };
        let places =
            places(stacks, waits().filter(|s| !is_work(s) && by_tables(stacks, s).is_none()));
        let work = || {
            stacks.rows(View::Cpu).map(|(sample, _)| sample).chain(waits().filter(|s| is_work(s)))
        };
        let loops = Loops::gather(stacks, &places, work());

        let mut found = IdleWaits::default();
        let mut idle_otherwise = FxHashSet::default();
        let mut purposes: Vec<_> = places.iter().map(|place| loops.judge(place, locks)).collect();
        spread_along_wakers(stacks, &places, &mut purposes);
        for (place, purpose) in places.iter().zip(purposes) {
            found
                .purposes
                .extend(place.stacks.iter().map(|stack| ((*stack, place.reason), purpose)));
            if purpose == Purpose::Idle {
                let threads = if place.reason == WaitReason::Sleep {
                    &mut found.by_the_clock
                } else {
                    &mut idle_otherwise
                };
                threads.extend(&place.threads);
            }
        }
        found.by_the_clock.retain(|thread| !idle_otherwise.contains(thread));
        if work().all(|sample| found.by_the_clock.contains(&sample.thread)) {
            found.by_the_clock.clear();
        }
        found
    }
}

/// A thread is not idle while those who are at work wait for it. A wait for input is left out: it
/// stays that thread's way to get any work, whoever waits for the next.
fn spread_along_wakers(stacks: &Stacks, places: &[Place], purposes: &mut [Purpose]) {
    let indices =
        places.iter().zip(0..).flat_map(|(own, at)| own.stacks.iter().map(move |s| (*s, at)));
    let indices: FxHashMap<StackId, usize> = indices.collect();
    let link = |own: &Dependency| {
        Some((*indices.get(&own.waiter)?, *indices.get(&own.blocked.stack?)?, own.blocked.wait_ns))
    };
    let links: Vec<_> = stacks.capture.dependencies.iter().filter_map(link).collect();
    loop {
        let open = links.iter().filter(|(waiter, waker, _)| {
            purposes[*waiter] == Purpose::Busy
                && purposes[*waker] != Purpose::Busy
                && matches!(places[*waker].reason, WaitReason::Condition | WaitReason::Sleep)
        });
        let mut awaited = heaviest_first(open.map(|(_, waker, ns)| (*waker, *ns)));
        awaited.retain(|(waker, ns)| share(*ns, places[*waker].wait_ns) >= 0.5);
        if awaited.is_empty() {
            return;
        }
        awaited.into_iter().for_each(|(waker, _)| purposes[waker] = Purpose::Busy);
    }
}

fn by_tables(stacks: &Stacks, sample: &Sample) -> Option<Purpose> {
    match stacks.purpose(sample.thread, sample.stack) {
        Some(Meaning::Work) => Some(Purpose::Busy),
        Some(_) => Some(Purpose::Idle),
        // Nearly all of a server's other waits are for its clients, and these have no stack to say more.
        None if stacks.capture[sample.stack].frames.is_empty() => {
            let is_server = stacks.is_server(sample.thread);
            let is_input =
                matches!(reason_of(sample.cause), WaitReason::Poll | WaitReason::Network);
            (is_server && is_input).then_some(Purpose::Idle)
        }
        None => None,
    }
}

/// Heaviest first.
fn places<'a>(stacks: &Stacks, waits: impl Iterator<Item = &'a Sample>) -> Vec<Place> {
    let (mut places, mut by_path, mut by_stack) =
        (Vec::new(), FxHashMap::default(), FxHashMap::default());
    for sample in waits {
        let reason = reason_of(sample.cause);
        let index = *by_stack.entry((sample.stack, reason)).or_insert_with(|| {
            let path = stacks.path(sample.stack);
            *by_path.entry((path.clone(), reason)).or_insert_with(|| {
                let (threads, stacks) = Default::default();
                places.push(Place { path, reason, threads, stacks, waits: 0, wait_ns: 0 });
                places.len() - 1
            })
        });
        let place = &mut places[index];
        place.threads.insert(sample.thread);
        place.stacks.insert(sample.stack);
        place.waits += sample.count;
        place.wait_ns += sample.value;
    }
    places.sort_by_key(|place| Reverse(place.wait_ns));
    places
}

struct Loops<'a> {
    stacks: &'a Stacks<'a>,
    places: &'a [Place],
    /// For each thread, the first thread of its role.
    roles: Vec<ThreadId>,
    by_role: FxHashMap<ThreadId, Vec<&'a Place>>,
    /// A tree of each role's functions, as far as its waits lie under them: from a parent and a
    /// function to a node, and each node's work.
    children: FxHashMap<(Node, FrameId), Node>,
    work_ns: FxHashMap<Node, u64>,
    /// Calls that start different functions in different roles.
    launchers: FxHashSet<FrameId>,
}

/// A role's root has the number of its first thread.
type Node = u32;

impl<'a> Loops<'a> {
    fn gather<'s>(
        stacks: &'a Stacks<'a>,
        places: &'a [Place],
        work: impl Iterator<Item = &'s Sample>,
    ) -> Self {
        let roles = roles(stacks.capture.threads.len(), places);
        let (by_role, children, work_ns, launchers) = Default::default();
        let mut loops = Loops { stacks, places, roles, by_role, children, work_ns, launchers };
        let mut callees = FxHashMap::default();
        for place in places {
            let (role, frames) = (loops.role(place), &place.path.frames);
            loops.by_role.entry(role).or_default().push(place);
            frames.iter().fold(role.0, |parent, frame| {
                let next = (loops.roles.len() + loops.children.len()) as Node;
                *loops.children.entry((parent, stacks.namesake(*frame))).or_insert(next)
            });
            for pair in frames.windows(2) {
                let (first_role, callee) =
                    *callees.entry(pair[0]).or_insert((role, stacks.namesake(pair[1])));
                if first_role != role && callee != stacks.namesake(pair[1]) {
                    loops.launchers.insert(pair[0]);
                }
            }
        }
        for sample in work {
            let root = loops.roles[sample.thread.0 as usize].0;
            let mut frames =
                stacks.application_frames(sample.stack).map(|frame| stacks.namesake(frame));
            let nodes = std::iter::successors(Some(root), |parent| {
                loops.children.get(&(*parent, frames.next()?)).copied()
            });
            nodes.for_each(|node| *loops.work_ns.entry(node).or_default() += sample.value);
        }
        loops
    }

    fn role(&self, place: &Place) -> ThreadId {
        place.threads.iter().next().map_or(ThreadId(0), |thread| self.roles[thread.0 as usize])
    }

    /// The role's work under the first `depth` frames of a wait, less what the waiting itself takes.
    fn work_under(&self, place: &Place, depth: usize) -> u64 {
        let all_under = |depth: usize| {
            let mut frames = place.path.frames.get(..depth)?.iter();
            let node = frames.try_fold(self.role(place).0, |parent, frame| {
                self.children.get(&(parent, self.stacks.namesake(*frame))).copied()
            })?;
            self.work_ns.get(&node).copied()
        };
        all_under(depth).unwrap_or(0).saturating_sub(all_under(place.path.own + 1).unwrap_or(0))
    }

    fn judge(&self, place: &Place, locks: &FxHashMap<LockId, u32>) -> Purpose {
        if self.holds_a_lock(place, locks) {
            return Purpose::Busy;
        }
        let kernel_frames =
            place.stacks.iter().flat_map(|stack| self.stacks.names(*stack).rev().take(8));
        let takes_input = |name: &str| {
            ["accept", "sigtimedwait", "sigsuspend", "pause"]
                .iter()
                .any(|call| name.ends_with(call) || name.ends_with(&format!("{call}4")))
        };
        // Those that it joins count for themselves.
        if place.reason == WaitReason::Join
            || place.path.asks_for_work
            || kernel_frames.into_iter().any(takes_input)
        {
            return Purpose::Idle;
        }
        let own_role = &self.by_role[&self.role(place)];
        if own_role.iter().take(MOST_COMPARED).any(|outer| self.is_below_idle_wait(place, outer))
            || self.is_amid_work(place)
        {
            return Purpose::Busy;
        }
        // With no other evidence, a wait near its thread's function is in the outer loop. The less
        // its kind is used inside work, and the more its loop is seen to turn, the deeper it may lie.
        let deepest = match place.reason {
            WaitReason::Poll => 2,
            WaitReason::Sleep => 1,
            _ => usize::from(place.recurs()),
        };
        let is_known = !place.path.frames.is_empty()
            || place.stacks.iter().all(|stack| self.stacks.capture[*stack].incomplete.is_none());
        if self.stacks.depth(&place.path, |frame| self.launchers.contains(&frame)) <= deepest
            && (is_known || place.reason == WaitReason::Poll)
        {
            Purpose::Idle
        } else if self
            .places
            .iter()
            .take(MOST_COMPARED)
            .any(|outer| self.is_below_siblings_idle_wait(place, outer))
            || self.is_taken_in_turns(place)
            // A program's main thread may run all of it under such a name, and a handler may read on.
            || (place.path.serves && place.threads.len() > 1 && place.reason == WaitReason::Condition)
        {
            Purpose::Busy
        } else {
            Purpose::Unexplained
        }
    }

    /// Others wait for a lock while its holder waits here.
    fn holds_a_lock(&self, place: &Place, locks: &FxHashMap<LockId, u32>) -> bool {
        let holder_waits = locks.keys().flat_map(|lock| &self.stacks.capture[*lock].holder_waits);
        let here = holder_waits
            .filter(|wait| wait.stack.is_some_and(|stack| place.stacks.contains(&stack)));
        share(here.map(|wait| wait.wait_ns).fold(0, u64::saturating_add), place.wait_ns) >= 0.25
    }

    /// The same threads also wait further out, and this wait lies where they go from there: under
    /// the frames that have their work, or past a wait that they keep coming back to.
    fn is_below_idle_wait(&self, place: &Place, outer: &Place) -> bool {
        let common = self.stacks.common(&place.path.frames, &outer.path.frames);
        let (ours, theirs) = (place.past(common), outer.past(common));
        let is_input =
            matches!(place.reason, WaitReason::Poll | WaitReason::Network | WaitReason::Pipe);
        let is_inner_loop =
            place.waits > INNER_LOOP_RATIO * outer.waits && (is_input || !outer.recurs());
        let has_the_work =
            share(self.work_under(place, common + 1), self.work_under(place, 0)) > 0.5;
        let is_plainly_past = outer.recurs()
            && theirs.is_empty()
            && ours.iter().any(|frame| self.stacks.is_named(*frame));
        ours.len() > theirs.len() && !is_inner_loop && (has_the_work || is_plainly_past)
    }

    /// The function that waits also works, and its threads work outside it too, so it is not their loop.
    fn is_amid_work(&self, place: &Place) -> bool {
        const LEAST_WORK_NS: u64 = 50_000_000;
        let (inside_ns, all_ns) =
            (self.work_under(place, place.path.own), self.work_under(place, 0));
        let least_ns = (all_ns / 10).max(LEAST_WORK_NS);
        let is_named = place.past(0).last().is_some_and(|frame| self.stacks.is_named(*frame));
        is_named
            && place.reason != WaitReason::Poll
            && inside_ns >= least_ns
            && all_ns - inside_ns >= least_ns
    }

    /// Other threads idle in a function that these have left by another call, and gone far
    /// from. That tells threads which were frozen throughout.
    fn is_below_siblings_idle_wait(&self, place: &Place, outer: &Place) -> bool {
        let common = self.stacks.common(&place.path.frames, &outer.path.frames);
        let forks_inside =
            common > 0 && place.path.frames[common - 1] != outer.path.frames[common - 1];
        forks_inside && outer.past(common).is_empty() && place.past(common).len() >= 3
    }

    /// Those who end the wait come through the function that waits, as with a pool of connections.
    fn is_taken_in_turns(&self, place: &Place) -> bool {
        let own =
            self.stacks.capture.dependencies.iter().filter(|d| place.stacks.contains(&d.waiter));
        let in_turn = own.filter(|dependency| {
            let waker: Vec<_> = self.stacks.application_frames(dependency.waker).collect();
            self.stacks.common(&place.path.frames, &waker) + 1 >= place.path.own.max(3)
        });
        share(in_turn.map(|dependency| dependency.blocked.wait_ns).sum(), place.wait_ns) > 0.5
    }
}

/// Joins the threads that wait at one place, and gives each the first of those it is joined to.
fn roles(threads: usize, places: &[Place]) -> Vec<ThreadId> {
    let mut firsts: Vec<usize> = (0..threads).collect();
    let first_of = |firsts: &mut [usize], mut thread: usize| {
        while firsts[thread] != thread {
            firsts[thread] = firsts[firsts[thread]];
            thread = firsts[thread];
        }
        thread
    };
    // Waits without a stack say nothing of their threads' roles.
    for place in places.iter().filter(|place| !place.path.frames.is_empty()) {
        let own: Vec<usize> =
            place.threads.iter().map(|thread| first_of(&mut firsts, thread.0 as usize)).collect();
        let first = own.iter().copied().min().unwrap_or(0);
        own.into_iter().for_each(|thread| firsts[thread] = first);
    }
    (0..threads).map(|thread| ThreadId(first_of(&mut firsts, thread) as u32)).collect()
}
