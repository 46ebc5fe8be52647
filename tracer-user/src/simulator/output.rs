//! The ring buffer and the two sets of sums, which reach the profile as `collect/kernel/sums.rs` has them.

use super::script::{Action, Script, Span};
use crate::budget::Costs;
use crate::capture::{Request, ThreadId, WaitReason};
use crate::observation::*;
use crate::profile::tests::{START_NS, Script as Recording};
use stalltrace_common::control::Probe;
use stalltrace_common::records::{Sum, WaitClass};
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Wait { step: usize, has_stack: bool, bucket: u8, is_windowed: bool },
    Unattributed,
    Hits { step: usize, window: u32 },
}

#[derive(Default)]
pub struct Set {
    sums: BTreeMap<(usize, Key), Sum>,
    /// What censuses found, which waits for the sums of the same time.
    pub deferred: Vec<Observation>,
}

pub struct Output {
    pub recording: Recording,
    /// For each step, its stack and what a wait in it looks like.
    steps: Vec<Waiter>,
    /// For each step, the stack of its own function.
    pub sites: Vec<StackKey>,
    pub interrupt: StackKey,
    /// Each with the time at which it was sent.
    pub ring: Vec<(u64, Observation)>,
    pub active: Set,
    idle: (Set, u64, u64),
    /// Those that have yet to be observed.
    pub costs: Costs,
}

impl Output {
    pub fn new(script: &Script, budget: Option<f64>) -> Output {
        let cpus = script.loops.len() as u32;
        let mut recording = Recording::of(
            cpus,
            None,
            Start { budget, cpus, allocation_ns: 5.0, ..Start::default() },
        );
        let (mut steps, mut sites) = (Vec::new(), Vec::new());
        let mut keys = BTreeMap::new();
        let mut announce =
            |folded: String| *keys.entry(folded).or_insert_with_key(|new| recording.stack(new));
        for step in &script.steps {
            let (mut class, mut call_reason, mut object) = (WaitClass::default(), None, None);
            let inner = match step.action {
                Action::Run | Action::Allocate { .. } => "malloc",
                Action::Wait(reason) => {
                    (class.call, call_reason) = (1 + reason as u32, Some(reason));
                    class.flags =
                        u32::from(reason == WaitReason::Disk) * WaitClass::UNINTERRUPTIBLE;
                    "schedule_[k]"
                }
                Action::Lock(name) => {
                    let first = script.steps.iter().position(|other| other.action == step.action);
                    class.object = 0x1000 + 64 * first.unwrap() as u64;
                    class.flags = WaitClass::FUTEX | WaitClass::LOCKED_VALUE;
                    object = Some(Arc::new(Object::Variable { name: name.into(), offset: 0 }));
                    "pthread_mutex_lock;futex_wait_[k]"
                }
                Action::Unlock(_) => "pthread_mutex_unlock;futex_wake_[k]",
            };
            sites.push(announce(format!("main;{}", step.site)));
            let stack = announce(format!("main;{};{inner}", step.site));
            let (thread, request, label) = Default::default();
            steps.push(Waiter { thread, stack, request, label, class, call_reason, object });
        }
        let interrupt = recording.stack("hrtimer_interrupt_[k]");
        let (ring, active, costs) = Default::default();
        let idle = (Set::default(), START_NS, START_NS);
        Output { recording, steps, sites, interrupt, ring, active, idle, costs }
    }

    pub fn stack(&self, step: usize) -> StackKey {
        self.steps[step].stack
    }

    pub fn class(&self, span: &Span) -> WaitClass {
        self.steps[span.step].class
    }

    pub fn waiter(&self, thread: usize, step: usize, has_stack: bool) -> Waiter {
        let stack = if has_stack { self.stack(step) } else { NO_STACK };
        Waiter { thread: ThreadId(thread as u32), stack, ..self.steps[step].clone() }
    }

    pub fn add(&mut self, thread: usize, key: Key, count: u64, value: u64) -> &mut Sum {
        let sum = self.active.sums.entry((thread, key)).or_default();
        (sum.count, sum.value) = (sum.count + count, sum.value + value);
        sum
    }

    /// Observes the ring and the idle set, and makes the active set the idle one.
    pub fn drain(&mut self, now_ns: u64) {
        self.ring.sort_by_key(|(at_ns, _)| *at_ns);
        self.ring.drain(..).for_each(|(_, event)| self.recording.observe(event));
        let filled = (std::mem::take(&mut self.active), self.idle.2, now_ns);
        let (Set { sums, deferred }, from_ns, until_ns) = std::mem::replace(&mut self.idle, filled);
        for (key, sum) in sums {
            self.recording.observe(self.translate(key, sum, from_ns.midpoint(until_ns)));
        }
        let costs = Observation::Costs(Box::new(std::mem::take(&mut self.costs)));
        let rest = deferred.into_iter().chain([costs, Observation::Drained { until_ns }]);
        rest.for_each(|observation| self.recording.observe(observation));
    }

    fn translate(&self, (index, key): (usize, Key), sum: Sum, at_ns: u64) -> Observation {
        let (thread, Sum { count, value, .. }) = (ThreadId(index as u32), sum);
        match key {
            Key::Wait { step, has_stack, bucket, is_windowed } => {
                let extent = match is_windowed {
                    true => Extent::Windowed { at_ns, bucket, sum },
                    false => Extent::Summed { at_ns, bucket, sum },
                };
                Observation::Wait(Wait { waiter: self.waiter(index, step, has_stack), extent })
            }
            Key::Unattributed => {
                let (sleeps, blocked_ns) = (count, value);
                Observation::Unattributed(Unattributed {
                    thread,
                    at_ns,
                    sleeps,
                    blocked_ns,
                    ..Unattributed::default()
                })
            }
            Key::Hits { step, window } => Observation::Hits(Hits {
                thread,
                stack: self.stack(step),
                request: Request::default(),
                probe: Probe::Malloc,
                kind: HitKind::Allocation((value / count).next_power_of_two().ilog2() as u8),
                at_ns,
                window,
                cpu: if window == 0 { 0 } else { index as u16 },
                count,
                value,
                tight: 0,
            }),
        }
    }
}
