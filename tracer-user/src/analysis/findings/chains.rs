//! Those who queue behind a waiter are not the cause. Each part of the load is added to the part at
//! which its chain of waiting ends.

use super::{Judge, memory};
use crate::analysis::load::{DiskUse, Phase, Topic};
use crate::analysis::profile::heaviest_first;
use crate::analysis::{Episode, share};
use crate::capture::{Cause, Dependency, HolderWait, ThreadId, WaitReason};
use rustc_hash::{FxHashMap, FxHashSet};

/// A part that waits for another for this share of its time is that one's symptom.
const MOSTLY: f64 = 0.5;
/// Chains are followed only from the heaviest parts, to bound the time.
const MOST_FOLLOWED: usize = 32;
const FLUSH: Topic = Topic::Disk(DiskUse::Flush);

pub struct Cost {
    pub topic: Topic,
    pub own_ns: u64,
    /// The parts whose chains end here, heaviest first.
    pub followers: Vec<(Topic, u64)>,
    /// Waiting for a CPU on waking from these waits.
    pub queued_ns: u64,
    pub is_episode: bool,
}

impl Cost {
    pub fn behind_ns(&self) -> u64 {
        self.followers.iter().map(|(_, ns)| ns).sum()
    }

    pub fn direct_ns(&self) -> u64 {
        self.own_ns + self.behind_ns()
    }

    pub fn total_ns(&self) -> u64 {
        self.direct_ns() + self.queued_ns
    }
}

pub fn follow(judge: &Judge, episodes: &[Episode]) -> Vec<Cost> {
    let analysis = judge.analysis;
    let steps = steps(judge);
    let mut costs = FxHashMap::<Topic, Cost>::default();
    let mut by_stack = FxHashMap::default();
    // The run queue comes last, when the waits that it follows are known.
    let items = |queued: bool| {
        analysis.load_items().filter(move |item| (item.phase == Phase::Queued) == queued)
    };
    for item in items(false).chain(items(true)) {
        let sample = item.sample;
        let is_behind_flush = || {
            let is_server = analysis.tables(analysis.capture[sample.thread].process).is_server();
            matches!(item.topic, Topic::Lock(_))
                && is_server
                && analysis.load().flushes.hold_up(analysis, sample)
        };
        let woke_from = by_stack.get(&(sample.thread, sample.stack)).copied();
        let root = match woke_from.filter(|_| item.topic == Topic::Queue && !judge.is_crowded_out())
        {
            Some(root) => root,
            None if is_behind_flush() => FLUSH,
            None => end_of_chain(&steps, item.topic),
        };
        if item.phase == Phase::Blocked {
            by_stack.insert((sample.thread, sample.stack), root);
        }
        let new = || Cost {
            topic: root,
            own_ns: 0,
            followers: Vec::new(),
            queued_ns: 0,
            is_episode: false,
        };
        let cost = costs.entry(root).or_insert_with(new);
        match item.topic {
            topic if topic == root => cost.own_ns += sample.value,
            Topic::Queue => cost.queued_ns += sample.value,
            topic => cost.followers.push((topic, sample.value)),
        }
        cost.is_episode |= episodes.iter().any(|episode| episode.holds(item.topic, sample));
    }
    costs
        .into_values()
        .map(|cost| Cost { followers: heaviest_first(cost.followers), ..cost })
        .collect()
}

/// Parts that wait for each other in a circle each stay their own.
fn end_of_chain(steps: &FxHashMap<Topic, Topic>, start: Topic) -> Topic {
    let chain = std::iter::successors(Some(start), |topic| steps.get(topic).copied());
    let end = chain.take(steps.len() + 2).last().unwrap_or(start);
    if steps.contains_key(&end) { start } else { end }
}

/// For each part that is another's symptom, that other.
fn steps(judge: &Judge) -> FxHashMap<Topic, Topic> {
    let analysis = judge.analysis;
    let sums = heaviest_first(analysis.load_items().map(|item| (item.topic, item.sample.value)));
    let mut steps = FxHashMap::default();
    if memory::is_thrashing(judge) {
        steps.extend(
            [Topic::Disk(DiskUse::Read), Topic::Faults].map(|topic| (topic, Topic::Reclaim)),
        );
    }
    for &(topic, ns) in sums.iter().take(MOST_FOLLOWED) {
        let Some(thread) = judge.waits_of(topic).next().map(|sample| sample.thread) else {
            continue;
        };
        let is_server = analysis.tables(analysis.capture[thread].process).is_server();
        let awaited = awaited(judge, topic, thread);
        let main = awaited.first().filter(|(_, awaited_ns)| share(*awaited_ns, ns) >= MOSTLY);
        let flushing = awaited.first().filter(|(root, own_ns)| {
            *root == FLUSH
                && share(*own_ns, ns) >= MOSTLY / 2.0
                && analysis.load().flushes.can_explain(analysis, ns)
        });
        let root = match (topic, main.or(flushing).map(|(topic, _)| *topic)) {
            (_, Some(Topic::Stopped)) => Some(Topic::Stopped),
            (Topic::Lock(_), Some(inner @ Topic::Lock(_))) => Some(inner),
            // In the reader's own code, holding the lock meanwhile is the fault to mend.
            (Topic::Lock(_), _) if !is_server => None,
            (_, Some(root @ (Topic::Disk(_) | Topic::Reclaim))) => Some(root),
            // Threads that wait for one that is short of a CPU are in the run queue in all but name.
            (Topic::Wait(_, WaitReason::Condition), None) if is_short_of_cpu(judge, topic, ns) => {
                Some(Topic::Queue)
            }
            _ => None,
        };
        steps.extend(root.map(|root| (topic, root)));
        // A lock's finding says what its holder waited for, so that wait needs none of its own.
        let holders_wait =
            main.filter(|(wait, _)| matches!((topic, wait), (Topic::Lock(_), Topic::Wait(..))));
        if let Some(&(wait, _)) = holders_wait
            .filter(|(wait, _)| sums.iter().any(|own| own.0 == *wait && own.1 <= 2 * ns))
        {
            steps.entry(wait).or_insert(topic);
        }
    }
    steps
}

fn is_short_of_cpu(judge: &Judge, topic: Topic, wait_ns: u64) -> bool {
    let runnable =
        dependencies(judge, topic).filter(|dependency| dependency.blocked.cause == Cause::None);
    let runnable_ns =
        runnable.map(|dependency| dependency.blocked.wait_ns).fold(0, u64::saturating_add);
    let all_ns = dependencies(judge, topic)
        .map(|dependency| dependency.blocked.wait_ns)
        .fold(0, u64::saturating_add);
    share(runnable_ns, all_ns) >= MOSTLY
        && share(judge.run_queue.waiting_ns, wait_ns.max(judge.work_ns)) >= MOSTLY
}

/// Who ended a topic's waits, where that was a traced thread.
pub fn dependencies<'a>(judge: &Judge<'a>, topic: Topic) -> impl Iterator<Item = &'a Dependency> {
    let stacks: FxHashSet<_> = judge.waits_of(topic).map(|sample| sample.stack).collect();
    judge
        .analysis
        .capture
        .dependencies
        .iter()
        .filter(move |dependency| stacks.contains(&dependency.waiter))
}

/// What those who ended a topic's waits were themselves blocked on, heaviest first.
pub fn awaited(judge: &Judge, topic: Topic, thread: ThreadId) -> Vec<(Topic, u64)> {
    let analysis = judge.analysis;
    let waits: Vec<&HolderWait> = match topic {
        Topic::Lock(group) => {
            judge.group(group).iter().flat_map(|row| &row.lock.holder_waits).collect()
        }
        Topic::Wait(..) | Topic::Unexplained(_) => {
            dependencies(judge, topic).map(|d| &d.blocked).collect()
        }
        _ => Vec::new(),
    };
    let topic_of = |wait: &HolderWait| {
        let topic = match (wait.cause, wait.stack) {
            (Cause::Lock(lock), _) => Topic::Lock(*analysis.load().groups_of_locks.get(&lock)?),
            // Others wait for it, so it is not in the background.
            (Cause::Wait(WaitReason::Disk), Some(stack)) => Topic::Disk(analysis.disk_use(stack)),
            (Cause::Wait(_), Some(stack)) => analysis.topic_of_wait(thread, stack, wait.cause)?,
            _ => return None,
        };
        Some((topic, wait.wait_ns))
    };
    heaviest_first(waits.into_iter().filter_map(topic_of).filter(|(other, _)| *other != topic))
}
