//! Turns the kernel's events and sums into observations.

use super::files::Files;
use super::requests::Requests;
use super::servers::Servers;
use super::sleepers::{Sleep, Sleepers};
use super::stacks::StackReader;
use super::system_calls;
use super::threads::ThreadTable;
use super::waiters::Objects;
use crate::capture::{Aspect, ProcessId, ThreadId};
use crate::observation::*;
use crate::probes::{Event, Tables, TrapsNs};
use crate::process::{Process, Tracker};
use stalltrace_common::control::Probe;
use stalltrace_common::events;
use stalltrace_common::records::{Sum, SumKey, Who, sum_kind};
use stalltrace_common::unwind::End;
use std::collections::BTreeSet;

pub struct Translator {
    /// In order, so that each id is announced before its use.
    pub out: Vec<Observation>,
    pub threads: ThreadTable,
    pub stacks: StackReader,
    pub servers: Servers,
    pub objects: Objects,
    pub files: Files,
    pub requests: Requests,
    /// The kernel met code in these that it did not know.
    pub stale_processes: BTreeSet<u32>,
    /// The threads that the last census found in short waits.
    pub glimpsed: Vec<u32>,
    /// The threads and starts of the waits that have been reported on their own since then.
    pub long_waits: Vec<(u32, u64)>,
    /// Some came and went while the news of that was lost.
    pub has_missed_processes: bool,
    pub steady: ProbeSet,
    pub traps_ns: TrapsNs,
}

impl Translator {
    pub fn new(stacks: StackReader, servers: Servers) -> Translator {
        let (out, objects, files, stale_processes, steady, traps_ns) = Default::default();
        Translator {
            out,
            threads: ThreadTable::new(),
            stacks,
            servers,
            objects,
            files,
            requests: Requests::default(),
            stale_processes,
            glimpsed: Vec::new(),
            long_waits: Vec::new(),
            has_missed_processes: false,
            steady,
            traps_ns,
        }
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        self.out.push(Observation::Warning(warning.into()));
    }

    /// Notes what cannot be seen of any process.
    pub fn miss(&mut self, aspect: Aspect, why: impl Into<String>) {
        self.out.push(Observation::Blind { process: None, aspect, why: why.into() });
    }

    pub fn process(&mut self, process: &Process) -> ProcessId {
        self.threads.process(process, &mut self.servers, &mut self.out)
    }

    /// For an event that comes from a thread's own record, which dates its name.
    fn thread(&mut self, tracker: &mut Tracker, who: Who) -> Option<ThreadId> {
        self.thread_at(tracker, who, who.born_ns)
    }

    fn thread_at(&mut self, tracker: &mut Tracker, who: Who, at_ns: u64) -> Option<ThreadId> {
        tracker.catch_up_past(who.born_ns);
        let process = tracker.process(who)?;
        Some(self.threads.thread(process, (who.tid, at_ns), &mut self.servers, &mut self.out))
    }

    /// An event of a process that is no longer known is dropped.
    pub fn event(
        &mut self,
        event: Event,
        tracker: &mut Tracker,
        tables: &Tables,
        sleepers: &mut Sleepers,
    ) -> Option<()> {
        let observation = match event {
            Event::StackBytes(bytes) => {
                self.stacks.add_bytes(bytes);
                return Some(());
            }
            Event::Glimpse(glimpse) => {
                self.glimpsed.push(glimpse.who.tid);
                return Some(());
            }
            Event::FileName(file) => {
                self.files.add(file, &mut self.out);
                return Some(());
            }
            Event::Request(request, text) => {
                tracker.catch_up_past(request.who.born_ns);
                return self.add_request(tracker.process(request.who)?, request, text);
            }
            Event::Stack(stack, addresses) => {
                if stack.end == End::UnknownCode as u32 {
                    tracker.catch_up_past(stack.at_ns);
                    self.stale_processes.insert(stack.who.pid);
                }
                let walk = self.stacks.read(
                    stack,
                    addresses,
                    tables.space(stack.image),
                    tracker.process(stack.who),
                )?;
                return self.stacks.announce(
                    stack.id,
                    walk,
                    &tracker.modules,
                    &mut self.servers,
                    &mut self.out,
                );
            }
            Event::LongWait(wait) => {
                let events::LongWait { who, since_ns, woken_ns, running_ns, throttled_ns, .. } =
                    *wait;
                sleepers.note_long_wait(wait.class);
                self.long_waits.push((who.tid, since_ns));
                tracker.catch_up_past(who.born_ns);
                let sleep = Sleep { class: wait.class, stack: wait.stack, request: wait.request };
                let sleep = sleepers.caught_or(who, since_ns, sleep);
                self.weigh(sleep.request, running_ns.saturating_sub(since_ns));
                let waiter = self.waiter(who, sleep, tracker)?;
                Observation::Wait(Wait {
                    waiter,
                    extent: Extent::Single(OffCpu { since_ns, woken_ns, running_ns, throttled_ns }),
                })
            }
            Event::Wake(wake) => {
                let events::Wake {
                    who, since_ns, at_ns, gap_ns, window_weight, waker_stack, ..
                } = *wake;
                let waker = self.thread_at(tracker, wake.waker, at_ns);
                tracker.catch_up_past(who.born_ns);
                let waiter = self.waiter(
                    who,
                    sleepers.caught_or(
                        who,
                        since_ns,
                        Sleep { class: wake.class, stack: wake.stack, request: wake.request },
                    ),
                    tracker,
                )?;
                Observation::Wake(Wake {
                    waiter,
                    since_ns,
                    at_ns,
                    gap_ns,
                    window_weight,
                    waker,
                    waker_stack,
                    waker_request: self.requests.get(wake.waker_request),
                })
            }
            Event::CpuSample(sample) => {
                self.weigh(sample.request, sample.period_ns);
                Observation::CpuSample(CpuSample {
                    thread: self.thread_at(tracker, sample.who, sample.at_ns)?,
                    stack: sample.stack,
                    request: self.requests.get(sample.request),
                    label: self.files.label(sample.file),
                    sleeps: sample.sleeps,
                    at_ns: sample.at_ns,
                    period_ns: sample.period_ns,
                    in_window: sample.in_window != 0,
                    slow_call: system_calls::slow_path(sample.call),
                    steady: self.steady,
                })
            }
            Event::Entry(call) => Observation::Call(self.call(call, false, tracker)?),
            Event::Exit(call) => Observation::Call(self.call(call, true, tracker)?),
        };
        self.out.push(observation);
        Some(())
    }

    fn call(&mut self, call: &events::Call, exit: bool, tracker: &mut Tracker) -> Option<Call> {
        let probe = *Probe::ALL.get(usize::from(call.probe))?;
        Some(Call {
            thread: self.thread(tracker, call.who)?,
            address_space: tracker.process(call.who)?.serial.0,
            stack: call.stack,
            request: self.requests.get(call.request),
            probe,
            exit,
            sequence: call.sequence,
            at_ns: call.at_ns,
            off_cpu_ns: call.off_cpu_ns,
            queued_ns: call.queued_ns,
            generation: call.generation,
            window: call.window,
            cpu: call.cpu,
            frame: call.frame,
            size_bytes: call.size_bytes,
            pointer: call.pointer,
            traps_ns: self.traps_ns[probe as usize],
        })
    }

    /// Takes a sum that was gathered around `at_ns`.
    pub fn sum(&mut self, key: &SumKey, sum: Sum, at_ns: u64, tracker: &mut Tracker) -> Option<()> {
        let SumKey { who, stack, class, window, cpu, bucket, .. } = *key;
        let named_ns = if key.kind == sum_kind::PAGE_FAULT { at_ns } else { who.born_ns };
        let (thread, Sum { count, value, .. }) = (self.thread_at(tracker, who, named_ns), sum);
        self.has_missed_processes |= thread.is_none() && tracker.has_lost_news;
        let thread = thread?;
        if key.kind == sum_kind::WAIT {
            self.weigh(key.request, value);
        }
        let request = self.requests.get(key.request);
        let hits = |kind| {
            let probe = *Probe::ALL.get(class.call as usize)?;
            Some(Observation::Hits(Hits {
                thread,
                stack,
                request,
                probe,
                kind,
                at_ns,
                window,
                cpu,
                count,
                value,
            }))
        };
        let observation = match key.kind {
            sum_kind::WAIT => {
                let waiter =
                    self.waiter(who, Sleep { class, stack, request: key.request }, tracker)?;
                let extent = match window {
                    0 => Extent::Summed { at_ns, bucket, sum },
                    _ => Extent::Windowed { at_ns, bucket, sum },
                };
                Observation::Wait(Wait { waiter, extent })
            }
            sum_kind::UNSEEN => Observation::Unseen(Unseen {
                thread,
                at_ns,
                sleeps: count,
                preemptions: sum.count_passed_over,
                blocked_ns: value,
                queued_ns: sum.queued_ns,
                throttled_ns: sum.throttled_ns,
            }),
            sum_kind::PAGE_FAULT => Observation::PageFaults(PageFaults {
                thread,
                stack,
                request,
                at_ns,
                samples: count,
                faults: value,
            }),
            sum_kind::ALLOCATION => hits(HitKind::Allocation(bucket))?,
            sum_kind::FREE => hits(HitKind::Free)?,
            sum_kind::REUSE => hits(HitKind::Reuse)?,
            _ => hits(HitKind::SlowPath)?,
        };
        self.out.push(observation);
        Some(())
    }
}
