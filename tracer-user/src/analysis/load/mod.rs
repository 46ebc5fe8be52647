//! The load: all time of threads that had work. `docs/findings.md` states the rules.

mod flushes;
mod homes;
mod lock_groups;
mod paths;
mod topics;

pub use lock_groups::LockGroup;
pub use topics::{DiskUse, Topic};

use super::profile::heaviest_first;
use super::{Analysis, Site, View, share, shorten};
use crate::capture::{Cause, LockId, Sample, StackId, Table, ThreadId, WaitReason};
use flushes::Flushes;
use homes::Homes;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Class {
    Cpu,
    Allocator,
    RunQueue,
    Lock,
    Disk,
    Network,
    Memory,
    Wait,
    Unexplained,
}

impl Class {
    pub const ALL: [Class; 9] = {
        use Class::*;
        [Cpu, Allocator, RunQueue, Lock, Disk, Network, Memory, Wait, Unexplained]
    };

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Allocator => "allocator",
            Self::RunQueue => "run-queue",
            Self::Lock => "lock",
            Self::Disk => "disk",
            Self::Network => "network",
            Self::Memory => "memory",
            Self::Wait => "wait",
            Self::Unexplained => "unexplained",
        }
    }
}

/// The time that went into one thing.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    pub(super) topic: Topic,
    pub class: Class,
    /// Such as a lock's name, `flush`, or the function that waits.
    pub name: String,
    pub ns: u64,
    pub share: f64,
}

impl Part {
    pub fn holds_up(&self) -> bool {
        self.topic.holds_up()
    }

    /// `lock: cache_lock`
    pub fn title(&self) -> String {
        format!("{}: {}", self.class.name(), shorten(&self.name))
    }
}

/// Where a thread was.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Running,
    Queued,
    Blocked,
}

/// A sample of one of the capture's tables that is part of the load.
#[derive(Clone, Copy)]
pub(super) struct Item<'a> {
    pub sample: &'a Sample,
    pub phase: Phase,
    pub topic: Topic,
}

pub(super) struct Load {
    /// For each phase, the topic of each sample of its table. Idle time has none.
    topics: [Vec<Option<Topic>>; 3],
    pub total_ns: u64,
    pub lock_groups: Vec<LockGroup>,
    /// For each lock that is not a place to idle in, its group.
    pub groups_of_locks: FxHashMap<LockId, u32>,
    pub homes: Homes,
    pub flushes: Flushes,
}

fn samples_of(table: &Option<Table>) -> &[Sample] {
    table.as_ref().map_or(&[], |table| &table.samples)
}

impl<'a> Analysis<'a> {
    fn phases(&self) -> [(Phase, &'a [Sample]); 3] {
        let tables = &self.capture.tables;
        [
            (Phase::Running, &tables.cpu),
            (Phase::Queued, &tables.run_queue),
            (Phase::Blocked, &tables.off_cpu),
        ]
        .map(|(phase, table)| (phase, samples_of(table)))
    }

    pub(super) fn load(&self) -> &Load {
        self.load.get_or_init(|| {
            let locks = self.locks();
            let (lock_groups, groups_of_locks) = lock_groups::of(self, &locks);
            let homes = Homes::find(self, &groups_of_locks);
            let mut load = Load {
                topics: Default::default(),
                total_ns: 0,
                lock_groups,
                groups_of_locks,
                homes,
                flushes: Flushes::find(self),
            };
            for (phase, samples) in self.phases() {
                // Samples come in order of their stacks, and differ mostly in their slices.
                let is_like = |a: &Sample, b: &Sample| {
                    (a.stack, a.cause, a.label, a.thread) == (b.stack, b.cause, b.label, b.thread)
                };
                for like in samples.chunk_by(is_like) {
                    let topic = self.topic(&load, phase, &like[0]);
                    load.total_ns +=
                        like.iter().filter(|_| topic.is_some()).map(|s| s.value).sum::<u64>();
                    load.topics[phase as usize].extend(like.iter().map(|_| topic));
                }
            }
            load
        })
    }

    pub(super) fn load_items(&self) -> impl Iterator<Item = Item<'a>> {
        self.phases().into_iter().zip(&self.load().topics).flat_map(|((phase, samples), topics)| {
            let items = samples.iter().zip(topics).filter(|(sample, _)| sample.value > 0);
            items.filter_map(move |(sample, topic)| Some(Item { sample, phase, topic: (*topic)? }))
        })
    }

    pub(super) fn items_of(&self, topic: Topic) -> impl Iterator<Item = Item<'a>> {
        self.load_items().filter(move |item| item.topic == topic)
    }

    /// The topic of a wait that is known only by its cause and its stack, or `None` if it is idle.
    pub(super) fn topic_of_wait(
        &self,
        thread: ThreadId,
        stack: StackId,
        cause: Cause,
    ) -> Option<Topic> {
        self.topic(
            self.load(),
            Phase::Blocked,
            &Sample { thread, stack, cause, ..Sample::default() },
        )
    }

    /// The class of each sample of [`View::Load`], in their order.
    pub fn load_classes(&self) -> impl Iterator<Item = Class> {
        self.load_items().map(|item| item.topic.class())
    }

    /// The mean number of threads that had work.
    pub fn busy_threads(&self) -> f64 {
        share(self.load().total_ns, self.capture.duration_ns)
    }

    /// The parts of the load, heaviest first.
    pub fn load_parts(&self) -> Vec<Part> {
        self.parts_where(|_| true)
    }

    /// The parts of the load of some samples, as shares of that.
    pub fn parts_where(&self, is_wanted: impl Fn(&Sample) -> bool) -> Vec<Part> {
        let items = self.load_items().filter(|item| is_wanted(item.sample));
        self.parts_of(heaviest_first(items.map(|item| (item.topic, item.sample.value))))
    }

    pub(super) fn parts_of(&self, sums: Vec<(Topic, u64)>) -> Vec<Part> {
        let total_ns = sums.iter().map(|(_, ns)| ns).sum();
        let part = |(topic, ns): (Topic, u64)| Part {
            topic,
            class: topic.class(),
            name: self.part_name(topic),
            ns,
            share: share(ns, total_ns),
        };
        sums.into_iter().map(part).collect()
    }

    /// The samples behind a part.
    pub fn part_samples(&self, part: &Part) -> impl Iterator<Item = &'a Sample> {
        self.items_of(part.topic).map(|item| item.sample)
    }

    /// The function that most of a part's time lies in or under, if any of it has a stack.
    pub fn part_site(&self, part: &Part) -> Option<Site<'a>> {
        self.main_site(self.part_samples(part))
    }

    pub(super) fn main_site(&self, samples: impl Iterator<Item = &'a Sample>) -> Option<Site<'a>> {
        let known = samples.filter(|sample| !self.capture[sample.stack].frames.is_empty());
        self.sites_of(View::OffCpu, known.map(|s| (s.stack, s.value, false)), 1).pop()
    }

    fn part_name(&self, topic: Topic) -> String {
        match topic {
            Topic::Cpu => "running".into(),
            Topic::Allocator => "allocating".into(),
            Topic::Queue => "waiting for a CPU".into(),
            Topic::Throttled => "throttled".into(),
            Topic::Lock(group) => self.load().lock_groups[group as usize].name.clone(),
            Topic::Disk(used) => used.name().into(),
            Topic::Faults => "page faults".into(),
            Topic::Reclaim => "reclaim".into(),
            Topic::Stopped => "stopped".into(),
            Topic::Wait(site, _) | Topic::Unexplained(site) => {
                site.map_or("no stack".into(), |frame| self.capture[frame].name.clone())
            }
        }
    }

    /// Completes "they spent it" or "they were blocked".
    pub(super) fn phrase(&self, topic: Topic) -> String {
        let place = || {
            let place = self.place_of(self.items_of(topic).map(|item| item.sample));
            place.map_or(String::new(), |place| format!(" in {place}"))
        };
        match topic {
            Topic::Cpu => "on the CPU".into(),
            Topic::Allocator => "in the allocator".into(),
            Topic::Queue => "waiting for a CPU".into(),
            Topic::Throttled => "on the cgroup's CPU quota".into(),
            Topic::Lock(group) => {
                format!("on {}", self.load().lock_groups[group as usize].title())
            }
            Topic::Disk(used) => format!("on {}", used.phrase()),
            Topic::Faults => "on page faults".into(),
            Topic::Reclaim => "on reclaiming memory".into(),
            Topic::Stopped => "on a stop from outside".into(),
            Topic::Wait(_, WaitReason::Poll) => format!("on an answer{}", place()),
            Topic::Wait(_, reason) => format!("on {}{}", reason.awaited(), place()),
            Topic::Unexplained(_) => format!("asleep{}", place()),
        }
    }

    /// The threads that were blocked on a topic for all of the recording.
    pub(super) fn blocked_throughout(&self, topic: Topic) -> u64 {
        const THROUGHOUT: f64 = 0.98;
        let blocked = self.items_of(topic).filter(|item| item.phase == Phase::Blocked);
        let by_thread = heaviest_first(blocked.map(|item| (item.sample.thread, item.sample.value)));
        by_thread
            .iter()
            .filter(|(_, ns)| share(*ns, self.capture.duration_ns) >= THROUGHOUT)
            .count() as u64
    }
}
