//! The profile on made-up observations. `tests/journals` has real ones.

mod allocator;
mod calls;
mod epochs;
mod holders;
mod rolling;
mod unattributed;
mod wait_classes;

use super::state::Profile;
use crate::capture::{self, Capture, Cause, Frame, ProcessId, StackId, Table, ThreadId};
use crate::observation::*;
use crate::programs::CLibrary;
use stalltrace_common::control::Probe;
use stalltrace_common::records::{NO_CALL, Sum, WaitClass, wait_bucket};
use std::collections::BTreeMap;

pub const MS: u64 = 1_000_000;
/// Times in the tests count from here.
pub const START_NS: u64 = 1000 * MS;

const WORKER: ThreadId = ThreadId(0);
const OTHER: ThreadId = ThreadId(1);
const THIRD: ThreadId = ThreadId(2);

/// A recording of one process.
pub struct Script {
    profile: Profile,
    locations: Vec<String>,
    stacks: u64,
    open_waits: Vec<OpenWait>,
}

impl Script {
    fn new() -> Script {
        Script::keeping(None)
    }

    fn keeping(keep_ns: Option<u64>) -> Script {
        Script::of(3, Some("MariaDB"), Start { budget: Some(0.02), keep_ns, ..Start::default() })
    }

    /// Records all kinds of event from [`START_NS`] on, and is otherwise as `start` says.
    pub fn of(threads: u32, server: Option<&str>, start: Start) -> Script {
        let (profile, locations, open_waits) = Default::default();
        let mut script = Script { profile, locations, stacks: 1, open_waits };
        let [allocations, page_faults, waits, cpu] = [const { Source::Recorded }; 4];
        let start = Start { at_ns: START_NS, allocations, page_faults, waits, cpu, ..start };
        script.observe(Observation::Start(Box::new(start)));
        let (id, allocator) = (ProcessId(0), Some("glibc 2.36".into()));
        let server = server.map(String::from);
        let process = capture::Process { pid: 100, allocator, server, ..Default::default() };
        script.observe(Observation::Process { id, family: id, process });
        for thread in (0..threads).map(ThreadId) {
            let listed = capture::Thread { tid: 100 + thread.0, ..Default::default() };
            script.observe(Observation::Thread(thread, listed));
        }
        script
    }

    pub fn observe(&mut self, observation: Observation) {
        self.profile.observe(observation);
    }

    /// Announces `outer;inner;kernel_[k]`. A function with a probe's name has that probe.
    pub fn stack(&mut self, folded: &str) -> StackKey {
        let locations = folded.split(';').map(|name| self.location(name)).collect();
        self.stacks += 1;
        self.observe(Observation::Stack(Stack { key: self.stacks, locations, incomplete: None }));
        self.stacks
    }

    fn location(&mut self, name: &str) -> LocationId {
        if let Some(id) = self.locations.iter().position(|known| known == name) {
            return id as LocationId;
        }
        let id = self.locations.len() as LocationId;
        self.locations.push(name.into());
        let probe = Probe::ALL.into_iter().find(|probe| probe.name() == name);
        let (code, mark) = match name.strip_suffix("_[k]") {
            Some(name @ "hrtimer_interrupt") => (Code::Kernel(name.into()), Mark::Interrupt),
            Some(name @ "handle_swbp") => (Code::Kernel(name.into()), Mark::Uprobe),
            Some(name) => (Code::Kernel(name.into()), Mark::Plain),
            None => (
                Code::User(Place { module: 0, address: id.into() }),
                probe.map_or(Mark::Plain, Mark::Probed),
            ),
        };
        let entry =
            probe.filter(|probe| probe.is_slow_path() || *probe <= Probe::Delete).map(|_| id);
        self.observe(Observation::Location(Location {
            code,
            mark,
            entry,
            trigger: None,
            is_after_atomic: false,
        }));
        let function =
            Function { start: Some(id.into()), name: name.into(), library: Some(CLibrary::Glibc) };
        self.observe(Observation::Function(id, function));
        id
    }

    fn waiter(&mut self, thread: ThreadId, stack: &str, flags: u32, object: u64) -> Waiter {
        let (stack, class) = (self.stack(stack), WaitClass { object, call: NO_CALL, flags });
        let (request, label, call_reason, object) = Default::default();
        Waiter { thread, stack, request, label, class, call_reason, object }
    }

    fn on_mutex(&mut self, thread: ThreadId, site: &str, address: u64) -> Waiter {
        let flags = WaitClass::FUTEX | WaitClass::LOCKED_VALUE;
        self.waiter(thread, &format!("{site};pthread_mutex_lock"), flags, address)
    }

    fn wait(&mut self, waiter: &Waiter, from_ms: u64, to_ms: u64) {
        let extent = Extent::Single(interval(from_ms, to_ms));
        self.observe(Observation::Wait(Wait { waiter: waiter.clone(), extent }));
    }

    /// The end of a wait, as a grid of `gap_ns` reports it.
    fn wake(&mut self, waiter: &Waiter, span_ms: (u64, u64), by: (ThreadId, &str), gap_ns: u64) {
        let (waiter, waker, waker_stack) = (waiter.clone(), Some(by.0), self.stack(by.1));
        let OffCpu { since_ns, woken_ns: at_ns, .. } = interval(span_ms.0, span_ms.1);
        let (window_weight, waker_request) = Default::default();
        let wake = Wake {
            waiter,
            since_ns,
            at_ns,
            gap_ns,
            window_weight,
            waker,
            waker_stack,
            waker_request,
        };
        self.observe(Observation::Wake(wake));
    }

    /// A wait, and the wake-up that ends it.
    fn woken(&mut self, waiter: &Waiter, span_ms: (u64, u64), by: ThreadId, stack: &str) {
        self.wake(waiter, span_ms, (by, stack), 1);
        self.wait(waiter, span_ms.0, span_ms.1);
    }

    /// Short waits of one length, which ended at about `at_ms`.
    fn summed(&mut self, waiter: &Waiter, at_ms: u64, count: u64, each_ns: u64, odds_against: u64) {
        let sum = Sum {
            count,
            value: count * each_ns,
            count_passed_over: count * odds_against,
            ..Sum::default()
        };
        let extent =
            Extent::Summed { at_ns: START_NS + at_ms * MS, bucket: wait_bucket(each_ns), sum };
        self.observe(Observation::Wait(Wait { waiter: waiter.clone(), extent }));
    }

    fn finish(mut self, end_ms: u64) -> Capture {
        let (at_ns, open_waits) = (START_NS + end_ms * MS, std::mem::take(&mut self.open_waits));
        self.stop(ProbeSet::default(), Snapshot { at_ns, open_waits, ..Snapshot::default() })
    }

    pub fn stop(mut self, steady: ProbeSet, snapshot: Snapshot) -> Capture {
        self.observe(Observation::Stop { at_ns: snapshot.at_ns, steady });
        self.observe(Observation::Snapshot(Box::new(snapshot)));
        let frame = |name: &String| Frame {
            name: name.trim_end_matches("_[k]").into(),
            named: true,
            kernel: name.ends_with("_[k]"),
            ..Frame::default()
        };
        self.profile.capture().symbolize(&Symbols {
            modules: Vec::new(),
            frames: self.locations.iter().map(frame).collect(),
            locations: (0..self.locations.len() as u32).map(|id| id..id + 1).collect(),
        })
    }
}

fn interval(from_ms: u64, to_ms: u64) -> OffCpu {
    let [since_ns, woken_ns] = [from_ms, to_ms].map(|ms| START_NS + ms * MS);
    OffCpu { since_ns, woken_ns, running_ns: woken_ns, throttled_ns: 0 }
}

/// A stack's outermost function, or why it has none.
fn root(capture: &Capture, stack: StackId) -> &str {
    let stack = &capture[stack];
    let outermost = stack.frames.first().map(|frame| capture[*frame].name.as_str());
    outermost.or(stack.incomplete.as_deref()).unwrap()
}

/// A table's counts and values, by the outermost functions of its stacks.
fn totals<'a>(capture: &'a Capture, table: &Option<Table>) -> Vec<(&'a str, u64, u64)> {
    let mut sums = BTreeMap::<&str, (u64, u64)>::new();
    for sample in &table.as_ref().unwrap().samples {
        let sum = sums.entry(root(capture, sample.stack)).or_default();
        *sum = (sum.0 + sample.count, sum.1 + sample.value);
    }
    sums.into_iter().map(|(root, (count, value))| (root, count, value)).collect()
}

/// The cause of a capture's only wait: a reason, or a lock's kind and its name or address.
fn cause(capture: &Capture) -> String {
    match capture.tables.off_cpu.as_ref().unwrap().samples[0].cause {
        Cause::Wait(reason) => reason.name().into(),
        Cause::Lock(id) => {
            let lock = &capture[id];
            let name = lock.name.clone().unwrap_or_else(|| format!("{:#x}", lock.address.unwrap()));
            format!("{} {name}", lock.kind.name())
        }
        other => panic!("{other:?}"),
    }
}
