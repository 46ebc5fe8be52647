//! What every finding weighs its evidence against, and the phrases that they share.

use super::MS;
use super::chains::{self, Cost};
use crate::analysis::load::{Phase, Topic};
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{self, Trust, counted, percent};
use crate::analysis::waits::RunQueue;
use crate::analysis::{Analysis, Episode, LockRow, View, share};
use crate::capture::{Gauge, LockId, LockKind, Process, ProcessId, Sample};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// CPUs that are used for this share of the time are full. Samples miss the tracer and interrupts.
pub const FULL: f64 = 0.8;

pub struct Judge<'a> {
    pub analysis: &'a Analysis<'a>,
    pub duration_ns: u64,
    /// The CPU time of the targets. Without CPU samples, that of one busy thread.
    pub work_ns: u64,
    pub load_ns: u64,
    pub run_queue: RunQueue,
    pub locks: FxHashMap<LockId, LockRow<'a>>,
    /// The CPU time of other processes, by name, heaviest first.
    pub neighbours: Vec<(&'a str, u64)>,
    /// One for each topic at which chains end, heaviest first.
    pub costs: Vec<Cost>,
}

impl<'a> Judge<'a> {
    pub fn new(analysis: &'a Analysis<'a>, episodes: &[Episode]) -> Self {
        let capture = analysis.capture;
        let duration_ns = capture.duration_ns.max(1);
        let sampled = capture.tables.cpu.is_some();
        // Unexplained threads may well be idle, and must not hide what holds the others back.
        let explained =
            analysis.load_items().filter(|item| !matches!(item.topic, Topic::Unexplained(_)));
        let explained_ns: u64 = explained.map(|item| item.sample.value).sum();
        let work_ns = if sampled { analysis.total(View::Cpu) } else { duration_ns };
        let neighbours =
            capture.gauges.iter().filter(|gauge| gauge.name == Gauge::NEIGHBOUR_CPU_NS);
        let mut judge = Self {
            analysis,
            duration_ns,
            work_ns,
            load_ns: explained_ns + if sampled { 0 } else { work_ns },
            run_queue: analysis.run_queue(),
            locks: analysis.locks().into_iter().map(|row| (row.id, row)).collect(),
            neighbours: heaviest_first(
                neighbours.map(|gauge| (gauge.subject.as_str(), gauge.growth())),
            ),
            costs: Vec::new(),
        };
        judge.costs = chains::follow(&judge, episodes);
        judge.costs.sort_by_key(|cost| (Reverse(cost.total_ns()), cost.topic));
        judge
    }

    pub fn cost(&self, topic: Topic) -> Option<&Cost> {
        self.costs.iter().find(|cost| cost.topic == topic)
    }

    /// The locks of a group, heaviest first.
    pub fn group(&self, group: u32) -> Vec<&LockRow<'a>> {
        let locks = &self.analysis.load().lock_groups[group as usize].locks;
        locks.iter().map(|lock| &self.locks[lock]).collect()
    }

    pub fn neighbours_ns(&self) -> u64 {
        self.neighbours.iter().map(|(_, cpu_ns)| *cpu_ns).fold(0, u64::saturating_add)
    }

    /// A server's clients run on its CPUs too, and take about as much as it does.
    pub fn is_crowded_out(&self) -> bool {
        self.neighbours_ns() / 2 > self.work_ns && self.cpus_used().is_some_and(|used| used >= 0.7)
    }

    /// The share of the targets' CPUs that anyone used.
    pub fn cpus_used(&self) -> Option<f64> {
        let capacity_ns = self.duration_ns.saturating_mul(self.analysis.capture.cpus.into());
        (capacity_ns > 0)
            .then(|| share(self.work_ns.saturating_add(self.neighbours_ns()), capacity_ns))
    }

    /// Whether a part of the load deserves a finding.
    pub fn is_large(&self, cost: &Cost) -> bool {
        let locks =
            if let Topic::Lock(group) = cost.topic { self.group(group) } else { Vec::new() };
        // An allocator's lock and reclaim also burn CPU time, so the run queue is partly theirs.
        let is_arena = locks.iter().any(|row| row.lock.kind == LockKind::MallocArena);
        let (least_ns, least_threads) = match cost.topic {
            _ if is_arena => (self.load_ns.saturating_sub(self.run_queue.waiting_ns) / 25, 0.02),
            Topic::Reclaim => (self.load_ns.saturating_sub(self.run_queue.waiting_ns) / 25, 0.05),
            // A server that is well has the disk to wait for too.
            Topic::Disk(_) => (self.least_wait_ns(), 0.15),
            _ => (self.least_wait_ns(), 0.05),
        };
        let is_heavy = cost.direct_ns() >= least_ns.max(50 * MS)
            && share(cost.direct_ns(), self.duration_ns) >= least_threads;
        is_heavy || cost.is_episode || locks.iter().any(|row| row.lock.max_wait_ns >= 1000 * MS)
    }

    /// While the CPUs are full, to end a small wait would only lengthen the queue for them.
    fn least_wait_ns(&self) -> u64 {
        let is_full = self.cpus_used().is_some_and(|used| used >= FULL)
            && self.run_queue.waiting_ns >= self.work_ns;
        self.load_ns / if is_full { 5 } else { 10 }
    }

    /// Whether `cost_ns` reaches both a share of the capture's length and a share of the work.
    pub fn matters(&self, cost_ns: u64, of_duration: f64, of_work: f64) -> bool {
        share(cost_ns, self.duration_ns) >= of_duration
            && cost_ns as f64 >= of_work * self.work_ns as f64
    }

    /// A time that `view` measured, as in "about 1.20 s".
    pub fn time(&self, view: View, ns: u64) -> String {
        Trust::new(self.analysis.estimated(view), false).say(quantity::time(ns as f64))
    }

    pub fn duration(&self) -> String {
        quantity::time(self.duration_ns as f64)
    }

    /// "31% of the load"
    pub fn of_load(&self, ns: u64) -> String {
        format!("{} of the load", percent(share(ns, self.analysis.load().total_ns).min(1.0)))
    }

    /// "7 threads were blocked throughout", and no sum of times that is longer than the recording.
    pub fn blocked(&self, topic: Topic, ns: u64) -> String {
        let (stuck, threads) =
            (self.analysis.blocked_throughout(topic), share(ns, self.duration_ns));
        let within = self.within(self.process_of(topic));
        match stuck {
            1.. if stuck as f64 >= 0.8 * threads => {
                let verb = if stuck == 1 { "was" } else { "were" };
                format!("{}{within} {verb} blocked throughout", counted(stuck, "thread"))
            }
            _ if threads >= 1.0 => format!("{threads:.1} threads{within} were blocked on average"),
            _ => format!(
                "Threads{within} were blocked for {} in {}",
                self.time(View::OffCpu, ns),
                self.duration()
            ),
        }
    }

    /// The sentence on a cost's share, with what was added to its own time.
    pub fn share_of(&self, cost: &Cost) -> String {
        let is_worth_saying = |ns: u64| ns > cost.total_ns() / 20;
        let behind = cost.followers.first().filter(|_| is_worth_saying(cost.behind_ns()));
        let behind = behind.map(|&(topic, _)| match topic {
            Topic::Wait(..) if matches!(cost.topic, Topic::Lock(_)) => {
                "its holder's own wait".into()
            }
            Topic::Lock(_) | Topic::Wait(..) | Topic::Unexplained(_) => {
                format!("those who queue behind it {}", self.analysis.phrase(topic))
            }
            _ => format!("the time {}", self.analysis.phrase(topic)),
        });
        let queued =
            is_worth_saying(cost.queued_ns).then(|| "the wait for a CPU after each".into());
        let added: Vec<String> = behind.into_iter().chain(queued).collect();
        match &added[..] {
            [] => format!("That is {}.", self.of_load(cost.total_ns())),
            _ => {
                format!("With {}, that is {}.", added.join(" and "), self.of_load(cost.total_ns()))
            }
        }
    }

    /// The samples of the time that threads were blocked on a topic.
    pub fn waits_of(&self, topic: Topic) -> impl Iterator<Item = &'a Sample> {
        self.analysis
            .items_of(topic)
            .filter(|item| item.phase == Phase::Blocked)
            .map(|item| item.sample)
    }

    /// The process with most of a topic's time.
    pub fn process_of(&self, topic: Topic) -> ProcessId {
        let capture = self.analysis.capture;
        let weights = self
            .analysis
            .items_of(topic)
            .map(|item| (capture[item.sample.thread].process, item.sample.value));
        heaviest_first(weights).first().map_or(ProcessId(0), |(process, _)| *process)
    }

    /// " in NAME", where the capture holds several programs.
    pub fn within(&self, process: ProcessId) -> String {
        let capture = self.analysis.capture;
        let Process { name, server, .. } = &capture[process];
        let is_same =
            |other: &Process| other.name == *name || (server.is_some() && other.server == *server);
        let alone = capture.processes.iter().all(is_same);
        if alone { String::new() } else { format!(" in {name}") }
    }
}
