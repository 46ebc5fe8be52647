//! Hands each observation to the part that it concerns.

use super::calls::Calls;
use super::state::Profile;
use super::threads::set;
use super::timeline::Timeline;
use super::weights::Key;
use crate::capture::{MemoryReading, Standing, Stop, Traffic};
use crate::observation::{EndSample, Observation, Snapshot, Start, Unattributed};

impl Profile {
    pub fn observe(&mut self, observation: Observation) {
        match observation {
            Observation::Start(start) => self.begin(*start),
            Observation::Process { id, family, mut process } => {
                if let Standing::Followed { from_ns, .. } = &mut process.standing {
                    *from_ns = self.since_start(*from_ns);
                }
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
            Observation::Endpoint(id, endpoint) => set(&mut self.endpoints, id, endpoint),
            Observation::Traffic(id, reading) => {
                let reading = Traffic { to_ns: self.since_start(reading.to_ns), ..reading };
                self.epochs.current.endpoints.add_reading(id, reading);
            }
            Observation::EndSample(EndSample { thread, stack, label, weight_ns }) => {
                let key = Key { label, ..Key::plain(thread, self.stacks.id(stack)) };
                self.epochs.current.endpoints.add_end(key, weight_ns.max(1), &self.stacks);
            }
            Observation::TargetStop(stop) => {
                let [from_ns, to_ns] = [stop.from_ns, stop.to_ns].map(|ns| self.since_start(ns));
                self.stops.add(Stop { from_ns, to_ns, ..stop })
            }
            Observation::Unattributed(unseen) => self
                .wait_samples
                .add_total(Unattributed { at_ns: self.since_start(unseen.at_ns), ..unseen }),
            Observation::WaitSample(glimpse) => self.add_wait_sample(&glimpse),
            Observation::Census => self.wait_samples.note_census(),
            Observation::HookWindow { length_ns } => self.wait_samples.note_window(length_ns),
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
            Observation::BlockReads { at_ns, blocks } => {
                self.allocator.survivors.add_reads(self.since_start(at_ns), &blocks)
            }

            Observation::Window(window) => self.allocator.windows.add_window(window),
            Observation::Windowed(probe) => self.note_windowed(probe),
            Observation::MissedCalls => {
                self.epochs.current.allocator.note_missed_calls();
                self.allocator.survivors.note_missed_releases();
            }
            Observation::Interrupted => {
                self.observe(Observation::MissedCalls);
                self.with_calls(|calls, _| calls.note_interruption());
                self.warn(
                    "the tracer was stopped or starved for a while, and missed the allocator's \
                     calls meanwhile"
                        .to_owned(),
                );
            }
            Observation::Disarmed { at_ns, functions } => {
                let at_ns = self.since_start(at_ns);
                if let Some(names) =
                    self.with_calls(|c, context| c.disarm(&functions, at_ns, context))
                {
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
                    self.wait_samples.decay(&self.threads);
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

    fn note_snapshot(&mut self, snapshot: Snapshot) {
        if self.stopped {
            snapshot.open_waits.iter().for_each(|open| self.show_open_wait(open));
            self.with_calls(Calls::finish);
        }
        self.snapshot = snapshot;
    }
}
