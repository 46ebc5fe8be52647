//! The places at which threads wait. Threads that wait at the same place have one *role*.

use crate::analysis::stacks::Stacks;
use crate::capture::{Awaits, Cause, FrameId, Sample, StackId, ThreadId, WaitReason};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;

/// A loop has turned if its threads waited this often each.
const RECURRING: u64 = 4;

/// What tells the waits at one stack apart.
pub type Sort = (WaitReason, Option<Awaits>);

/// All waiting of one sort at one path.
pub struct Place {
    /// The application's, outermost first.
    pub frames: Vec<FrameId>,
    pub reason: WaitReason,
    pub awaits: Option<Awaits>,
    /// The first thread of its role.
    pub role: ThreadId,
    pub threads: FxHashSet<ThreadId>,
    pub stacks: FxHashSet<StackId>,
    pub waits: u64,
    pub wait_ns: u64,
}

impl Place {
    pub fn recurs(&self) -> bool {
        self.waits >= RECURRING * self.threads.len() as u64
    }
}

/// A lock that is only a place to sleep in counts as a condition.
pub fn reason_of(cause: Cause) -> WaitReason {
    if let Cause::Wait(reason) = cause { reason } else { WaitReason::Condition }
}

/// To wait for a peer that holds a request on purpose is to wait for the next one.
pub fn sort_of(stacks: &Stacks, sample: &Sample) -> Sort {
    let awaits = stacks.end_of(sample).map(|(endpoint, awaits)| match awaits {
        Awaits::Answer if stacks.at_rest[endpoint] => Awaits::Request,
        _ => awaits,
    });
    (reason_of(sample.cause), awaits)
}

/// Heaviest first. Also gives each thread's role.
pub fn gather<'a>(
    stacks: &Stacks,
    waits: impl Iterator<Item = &'a Sample>,
) -> (Vec<Place>, Vec<ThreadId>) {
    let (mut places, mut by_path, mut by_stack) =
        (Vec::new(), FxHashMap::default(), FxHashMap::default());
    for sample in waits {
        let sort @ (reason, awaits) = sort_of(stacks, sample);
        let index = *by_stack.entry((sample.stack, sort)).or_insert_with(|| {
            let frames: Vec<_> = stacks.application_frames(sample.stack).collect();
            *by_path.entry((frames.clone(), sort)).or_insert_with(|| {
                let (role, threads, stacks) = Default::default();
                places.push(Place {
                    frames,
                    reason,
                    awaits,
                    role,
                    threads,
                    stacks,
                    waits: 0,
                    wait_ns: 0,
                });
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
    let roles = roles(stacks.capture.threads.len(), &places);
    for place in &mut places {
        place.role =
            place.threads.iter().map(|thread| roles[thread.0 as usize]).min().unwrap_or_default();
    }
    (places, roles)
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
    for place in places.iter().filter(|place| !place.frames.is_empty()) {
        let own: Vec<usize> =
            place.threads.iter().map(|thread| first_of(&mut firsts, thread.0 as usize)).collect();
        let first = own.iter().copied().min().unwrap_or(0);
        own.into_iter().for_each(|thread| firsts[thread] = first);
    }
    (0..threads).map(|thread| ThreadId(first_of(&mut firsts, thread) as u32)).collect()
}
