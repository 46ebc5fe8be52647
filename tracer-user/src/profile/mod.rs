//! Observations into epochs, and epochs into a capture. Nothing here does I/O or reads a clock, so
//! the same observations always give the same capture.
//!
//! What must outlast an epoch, such as the stacks and who last released each lock, is kept beside
//! the epochs. All that adds up is kept in them.

mod allocator;
mod assemble;
mod blindness;
mod blockers;
mod calls;
mod epoch;
mod hits;
mod longest;
mod memory;
mod recent;
mod requests;
mod runs;
mod samples;
mod stacks;
mod stops;
#[cfg(test)]
pub mod tests;
mod threads;
mod timeline;
mod unseen;
mod waiting;
mod waits;
mod weights;

pub use assemble::Unsymbolized;
pub use recent::{Recent, Settled};

use crate::capture::{CallReport, Label, MemoryReading, Stop};
use crate::observation::{Observation, Place, Snapshot, Start, Unseen};
use allocator::Allocator;
use blindness::Blindness;
use calls::{Calls, Context};
use epoch::Epochs;
use memory::Memories;
use requests::Requests;
use runs::Runs;
use stacks::Stacks;
use stops::Stops;
use threads::Threads;
use timeline::Timeline;
use unseen::UnseenTime;
use waits::Waits;

const MOST_WARNINGS: usize = 40;

#[derive(Default)]
pub struct Profile {
    start: Start,
    threads: Threads,
    stacks: Stacks,
    labels: Vec<Label>,
    requests: Requests,
    /// As of the latest look.
    roots: blockers::Roots,
    waits: Waits,
    stops: Stops,
    unseen: UnseenTime,
    allocator: Allocator,
    memories: Memories,
    runs: Runs,
    calls: Option<Calls>,
    timeline: Timeline,
    epochs: Epochs,
    warnings: Vec<String>,
    blindness: Blindness,
    sample_counts: SampleCounts,
    snapshot: Snapshot,
    /// The sums up to the first of these times have been observed, and nothing after the second.
    drained_ns: (u64, u64),
    stopped: bool,
}

/// CPU samples, and those of them in a slow path that no probe was timing.
#[derive(Clone, Copy, Default)]
pub struct SampleCounts {
    pub all: u32,
    pub slow: u32,
}

impl Profile {
    pub fn observe(&mut self, observation: Observation) {
        match observation {
            Observation::Start(start) => self.begin(*start),
            Observation::Process { id, family, process } => {
                self.threads.set_process(id, family, process)
            }
            Observation::Thread(id, thread) => self.threads.set_thread(id, thread),
            Observation::Location(location) => self.stacks.add_location(location),
            Observation::Function(location, function) => {
                self.stacks.set_function(location, function)
            }
            Observation::Stack(stack) => self.stacks.add(stack),
            Observation::Label(label) => self.labels.push(label),
            Observation::Statement(shape) => self.requests.statements.push(shape),
            Observation::Displaced(id) => self.requests.displace(id),
            Observation::Session(id, session) => self.requests.set_session(id, session),

            Observation::Wait(wait) => self.add_wait(&wait),
            Observation::Wake(wake) => self.add_wake(&wake),
            Observation::Queues(queues) => {
                let at_ns = self.since_start(queues.at_ns);
                self.roots = self.epochs.current.blockers.add(&queues, at_ns);
            }
            Observation::TargetStop(stop) => {
                let [from_ns, to_ns] = [stop.from_ns, stop.to_ns].map(|ns| self.since_start(ns));
                self.stops.add(Stop { from_ns, to_ns, ..stop })
            }
            Observation::Unseen(unseen) => {
                self.unseen.add(Unseen { at_ns: self.since_start(unseen.at_ns), ..unseen })
            }
            Observation::Glimpse(glimpse) => self.add_glimpse(&glimpse),
            Observation::Census => self.unseen.note_census(),
            Observation::HookWindow { length_ns } => self.unseen.note_window(length_ns),
            Observation::CpuSample(sample) => self.add_cpu_sample(sample),
            Observation::PageFaults(faults) => self.add_page_faults(faults),
            Observation::Hits(hits) => self.add_hits(hits),
            Observation::Call(call) => self.add_call(&call),
            Observation::Gauge { name, subject, at_ns, value } => {
                let reading = (self.since_start(at_ns), value);
                self.epochs.current.gauges.entry((name, subject)).or_default().push(reading);
            }

            Observation::Memory(process, reading) => {
                let at_ns = self.since_start(reading.at_ns);
                self.memories.add_reading(process, MemoryReading { at_ns, ..reading });
            }
            Observation::Survey(survey) => self.memories.add_survey(*survey, self.start.at_ns),
            Observation::Pairing { at_ns, is_on } => {
                self.allocator.survivors.set_pairing(self.since_start(at_ns), is_on)
            }
            Observation::Looks { at_ns, blocks } => {
                self.allocator.survivors.add_looks(self.since_start(at_ns), &blocks)
            }

            Observation::Window(window) => self.allocator.windows.add_window(window),
            Observation::Windowed(probe) => self.note_windowed(probe),
            Observation::MissedCalls => {
                self.epochs.current.allocator.note_missed_calls();
                self.allocator.survivors.note_unseen_releases();
            }
            Observation::Disarmed { at_ns, functions } => {
                let at_ns = self.since_start(at_ns);
                let disarm = |calls: &mut Calls, context: &mut Context| {
                    calls.disarm(&functions, at_ns, context)
                };
                if let Some(names) = self.with_calls(disarm) {
                    self.warn(format!("{names} broke the budget, so its later calls are missing"));
                }
            }
            Observation::Costs(costs) => self.epochs.current.costs.add(&costs),
            Observation::Drained { until_ns } => {
                self.settle_windows(until_ns, None);
                // A set of sums is drained once the next one is full.
                let drained_ns = self.since_start(until_ns);
                self.drained_ns = (drained_ns, (2 * drained_ns).saturating_sub(self.drained_ns.0));
                if self.epochs.begin_next(self.since_start(until_ns)) {
                    self.close_epoch();
                    self.unseen.fade(&self.threads);
                }
            }
            Observation::Warning(warning) => self.warn(warning),

            Observation::Blind { process, aspect, why } => {
                if process.is_none() && self.blindness.reasons().all(|known| *known != why) {
                    self.with_calls(|calls, _| calls.note(&why));
                }
                self.blindness.add(process, aspect, why);
            }
            Observation::Stop { at_ns, steady } => {
                self.stopped = true;
                self.settle_windows(at_ns, Some(steady));
            }
            Observation::Snapshot(snapshot) => self.note_snapshot(*snapshot),
        }
    }

    fn begin(&mut self, mut start: Start) {
        self.allocator.lifetimes.keep_live = start.budget.is_none();
        self.threads.without_tables = start.without_tables;
        self.epochs.keep_ns = start.keep_ns;
        self.timeline = Timeline::new(start.timeline);
        self.calls = start.calls.take().map(Calls::new);
        self.start = start;
    }

    fn close_epoch(&mut self) {
        let tables = (&mut self.waits, &mut self.epochs.current.waits);
        self.unseen.share_out(tables, &self.threads, &self.stacks);
        let now_ns = self.drained_ns.1.max(self.since_start(self.snapshot.at_ns));
        self.epochs.close(now_ns);
        if let Some(keep_ns) = self.start.keep_ns {
            self.memories.forget_before(now_ns.saturating_sub(keep_ns));
        }
    }

    fn note_snapshot(&mut self, snapshot: Snapshot) {
        if self.stopped {
            snapshot.open_waits.iter().for_each(|open| self.show_open_wait(open));
            self.with_calls(Calls::finish);
        }
        self.snapshot = snapshot;
    }

    fn since_start(&self, time_ns: u64) -> u64 {
        time_ns.saturating_sub(self.start.at_ns)
    }

    fn warn(&mut self, warning: String) {
        if self.warnings.len() < MOST_WARNINGS && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// Runs `work` if calls are being traced.
    fn with_calls<T>(&mut self, work: impl FnOnce(&mut Calls, &mut Context) -> T) -> Option<T> {
        let Profile { calls, stacks, threads, requests, timeline, .. } = self;
        Some(work(calls.as_mut()?, &mut Context { stacks, threads, requests, timeline }))
    }

    pub fn warnings(&self) -> Vec<String> {
        self.blindness.reasons().chain(&self.warnings).cloned().collect()
    }

    pub fn stack_count(&self) -> usize {
        self.stacks.count()
    }

    /// Those since the last call, which the budget sets their period by.
    pub fn take_sample_counts(&mut self) -> SampleCounts {
        std::mem::take(&mut self.sample_counts)
    }

    /// What each function of `stalltrace calls` has cost since the last call.
    pub fn take_function_costs(&mut self) -> Vec<(Place, f64)> {
        self.calls.as_mut().map(Calls::take_costs).unwrap_or_default()
    }

    pub fn take_call_reports(&mut self) -> Vec<CallReport> {
        self.calls.as_mut().map(Calls::take_reports).unwrap_or_default()
    }
}
