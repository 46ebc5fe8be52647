//! Calls the sources in their order, and hands each of the kernel's events and sums to its source.

use super::allocator::{AllocatorProbes, hits};
use super::calls::Functions;
use super::context::Context;
use super::host::stops::Stops;
use super::host::{Host, resources};
use super::kernel::overhead::{self, Overhead};
use super::kernel::{processes::Processes, sums::Sums};
use super::lock_queues::LockQueues;
use super::memory::{blocks::Blocks, byte_counts::ByteCounts, sizes::Sizes};
use super::options::Options;
use super::output::Sink;
use super::schedule::{Schedule, timed};
use super::sockets::Sockets;
use super::stacks::symbolize::NewCode;
use super::survey::Survey;
use super::waits::census::{self, Census};
use super::waits::{open, sleeping_stacks::CROWD_AGE_NS, waiters::Waiters};
use super::{cpu, settings, start};
use crate::budget::{Cadence, DEFAULT_BUDGET, Hooked};
use crate::observation::{Code, Observation, Place, ProbeSet, Snapshot};
use crate::probes::{Event, Events, Order, Tables};
use crate::sys;
use anyhow::Result;
use stalltrace_common::records::{self, Sum, SumKey, sum_kind};
use std::os::fd::{AsFd, BorrowedFd};

const HOUSEKEEPING_NS: u64 = 2_000_000_000;
/// With this many threads, every turn is a long piece of work.
const MANY_THREADS: usize = 1000;
/// Between so many events we check for new code, whose table the kernel is waiting for.
const EVENTS_PER_TURN: usize = 2000;

pub struct Collector {
    pub cadence: Cadence,
    sums: Sums,
    processes: Processes,
    overhead: Overhead,
    waiters: Waiters,
    census: Census,
    lock_queues: LockQueues,
    survey: Survey,
    sockets: Sockets,
    allocator: AllocatorProbes,
    functions: Option<Functions>,
    sizes: Sizes,
    byte_counts: ByteCounts,
    blocks: Blocks,
    host: Host,
    stops: Stops,
    settings: Schedule,
    housekeeping: Schedule,
    // Late, since taking the probes down is slow. The ring is unmapped only once they are disarmed.
    cx: Context,
    ring: Events,
}

impl Collector {
    pub fn start(
        options: Options,
        command_pid: Option<u32>,
        sink: &mut dyn Sink,
    ) -> Result<Collector> {
        let (mut cx, ring, scoper, mut functions) = start::load(options, command_pid)?;
        let processes = Processes::new(Tables::new(cx.maps.clone(), cx.tracker.modules.all()));
        let mut allocator = AllocatorProbes::new(scoper, &cx);
        for module in cx.tracker.modules.all() {
            allocator.add(module, &mut cx.probes);
        }
        functions.iter_mut().try_for_each(|functions| functions.arm(&[], &mut cx))?;
        if let Some(pid) = command_pid {
            cx.maps.trace(pid, records::Process::default())?;
        }
        let mut collector = Collector {
            cadence: Cadence::new(cx.options.budget.is_none()),
            ring,
            sums: Sums::default(),
            processes,
            overhead: Overhead::new(cx.options.cpu_period().period_ns()),
            waiters: Waiters::default(),
            census: Census::new(&cx),
            lock_queues: LockQueues::default(),
            survey: Survey::default(),
            sockets: Sockets::default(),
            allocator,
            functions,
            sizes: Sizes::new(cx.options.budget.unwrap_or(DEFAULT_BUDGET)),
            byte_counts: ByteCounts::default(),
            blocks: Blocks::default(),
            host: Host::new(&cx.tracker),
            stops: Stops::default(),
            settings: Schedule::default(),
            housekeeping: Schedule { last_ns: 0, gap_ns: HOUSEKEEPING_NS },
            cx,
        };
        collector.arm();
        collector.begin(sink)?;
        Ok(collector)
    }

    fn arm(&mut self) {
        sys::trim_heap();
        // The second turn finds children that were forked before the first had told the kernel.
        self.follow();
        self.follow();
        self.choose_priority(false);
        self.cx.probes.driver.order(Order::Arm);
        self.cx.probes.driver.settle();
        self.overhead.read_notices(&mut self.allocator, &mut self.cadence, &mut self.cx);
    }

    fn begin(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let (cx, start_ns) = (&mut self.cx, sys::now_ns());
        cx.tracker.catch_up(start_ns);
        cx.tracker.forget_earlier_names();
        cx.maps.control.set_recording(true);
        (cx.start_ns, self.housekeeping.last_ns) = (start_ns, start_ns);
        (self.sums.idle_ns, self.overhead.activity.wall_ns) = ([start_ns; 2], start_ns as f64);
        (self.census, self.sockets) = (Census::new(cx), Sockets::new(start_ns));
        cx.probes.hooks.iter_mut().for_each(|hooks| _ = hooks.take_cost_ns(cx.probes.traps));
        let start = start::describe(self.host.neighbours.cpus.len(), self.functions.as_ref(), cx);
        sink.take(Observation::Start(Box::new(start)));
        self.find_waits(sink)?;
        let cx = &mut self.cx;
        self.stops.begin(cx);
        self.byte_counts = ByteCounts::read(cx);
        self.sizes.read_due(cx);
        self.blocks.pair_if_growing(&self.allocator, cx, sink);
        self.host.read(start_ns, &mut cx.out);
        self.survey.count_if_due(start_ns, cx);
        cx.out.flush(sink);
        Ok(())
    }

    pub fn start_ns(&self) -> u64 {
        self.cx.start_ns
    }

    pub fn since_start(&self, time_ns: u64) -> u64 {
        time_ns.saturating_sub(self.cx.start_ns)
    }

    /// The time taken from the target so far.
    pub fn overhead_ns(&self) -> u64 {
        self.overhead.total_ns as u64
    }

    /// The pids and names of the targets, first those that were asked for.
    pub fn processes(&self) -> Vec<(u32, String)> {
        let mut all: Vec<_> = self.cx.tracker.known().filter(|own| own.is_target()).collect();
        all.sort_by_key(|process| (!process.is_top, process.pid));
        all.into_iter().map(|process| (process.pid, process.name.clone())).collect()
    }

    /// Sets this thread's priority, for a long piece of work or for the usual turns.
    pub fn choose_priority(&self, is_long: bool) {
        match is_long || self.cx.tracker.live_thread_count() >= MANY_THREADS {
            true => resources::be_fair(),
            false => resources::be_prompt(),
        }
    }

    /// No target is left, and none is to come.
    pub fn is_deserted(&self) -> bool {
        self.cx.tracker.is_deserted()
    }

    /// These become readable when the ring is filling up, or holds what cannot wait.
    pub fn events_fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.ring.fd(), self.cx.probes.driver.closed_windows.as_fd()]
    }

    /// These become readable when any process forks, exits or maps code.
    pub fn news_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.cx.tracker.fds()
    }

    pub fn take_log(&mut self) -> Vec<String> {
        self.ring.take_log()
    }

    /// While the hooks stand, no census is due, and the ticks are regular.
    pub fn next_tick_ns(&self, now_ns: u64) -> u64 {
        let turn_ns = self.census.policy.due_ns().unwrap_or(now_ns + self.cadence.tick_ns());
        turn_ns.min(self.sums.due_ns(&self.cadence, &self.cx))
    }

    pub fn set_cpu_period(&self, period_ns: u64) {
        self.cx.probes.driver.order(Order::CpuPeriodNs(period_ns));
    }

    pub fn follow_burst(&self, since_ns: u64) {
        self.cx.probes.driver.order(Order::FollowBurst(since_ns));
    }

    /// Leaves this share of the budget's time to the start and the stop.
    pub fn reserve(&self, share: f64) {
        self.cx.probes.driver.order(Order::Reserve(share));
    }

    pub fn sample_densely(&self) {
        self.cx.probes.driver.order(Order::Lift);
    }

    /// The locations from the `known`th on, and the modules that they lie in.
    pub fn new_code(&self, known: usize) -> NewCode {
        self.with_modules(self.cx.stacks.locations[known..].to_vec())
    }

    pub fn with_modules(&self, locations: Vec<Code>) -> NewCode {
        let modules = self.cx.tracker.modules.all().to_vec();
        NewCode { locations, modules, recognised: self.cx.servers.recognised() }
    }

    pub fn note_wake(&mut self) {
        self.census.woke_ns = sys::now_ns();
    }

    fn steady(&self) -> ProbeSet {
        ProbeSet::of(|probe| self.cx.maps.control.is_steady(probe))
    }

    /// Catches up with the targets' forks, exits and new code.
    fn follow(&mut self) {
        let now_ns = sys::now_ns();
        self.cx.tracker.catch_up(now_ns);
        if self.cx.tracker.has_new_code() {
            self.cadence.note_new_code();
            self.allocator.check_real_time(&mut self.cx);
        }
        self.processes.update(now_ns, &mut self.allocator, &mut self.cx);
    }

    /// Reads the ring, up to what it held at the start if the kernel fills it faster.
    pub fn read_events(&mut self, sink: &mut dyn Sink) {
        for _ in 0..=self.cx.maps.capacity.ring_bytes as usize / 64 / EVENTS_PER_TURN {
            if self.cx.end_ns.is_none() {
                self.allocator.check_debugger(&mut self.cx);
                self.follow();
            }
            if self.read_ring(sink) {
                break;
            }
            self.sums.drain_if_due(&mut self.cadence, &mut self.cx);
        }
        self.blocks.read_due(&self.sizes, &self.cx, sink);
        self.overhead.read_notices(&mut self.allocator, &mut self.cadence, &mut self.cx);
        if let Some(until_ns) = self.sums.drained_until_ns.take() {
            for (key, sum, at_ns) in std::mem::take(&mut self.sums.drained) {
                self.add_sum(&key, sum, at_ns);
                self.cx.out.flush(sink);
            }
            let out = &mut self.cx.out;
            self.census.release_until(until_ns, out);
            if self.host.schedule.is_due(until_ns) {
                self.host.read(until_ns, out);
            }
            self.overhead.report(out);
            out.push(Observation::Drained { until_ns });
        }
        self.cx.out.flush(sink);
    }

    /// True if the ring is empty now. An event of a process that is no longer known is dropped.
    fn read_ring(&mut self, sink: &mut dyn Sink) -> bool {
        let (steady, cx, traps_ns) = (self.steady(), &mut self.cx, &self.overhead.traps_ns);
        self.ring.read(EVENTS_PER_TURN, |event| {
            let mut observed = None;
            match event {
                Event::StackBytes(bytes) => cx.stacks.add_bytes(bytes),
                Event::Stack(stack, addresses) => self.processes.add_stack(stack, addresses, cx),
                Event::FileName(file) => cx.files.add(file, &mut cx.out),
                Event::Request(request, text) => cx.add_request(request, text),
                Event::WaitSample(open) => self.census.found.push(open.who.tid),
                Event::LongWait(wait) => {
                    self.census.note_long_wait(wait.who.tid, wait.since_ns);
                    observed = self.waiters.long_wait(wait, cx);
                }
                Event::Wake(wake) => observed = self.waiters.wake(wake, cx),
                Event::CpuSample(sample) => observed = cpu::sample(sample, steady, cx),
                Event::Entry(call) => observed = hits::call(call, false, traps_ns, cx),
                Event::Exit(call) => observed = hits::call(call, true, traps_ns, cx),
            }
            cx.out.pending.extend(observed);
            cx.out.flush(sink);
        })
    }

    /// Takes a sum that was gathered around `at_ns`.
    fn add_sum(&mut self, key: &SumKey, sum: Sum, at_ns: u64) {
        if key.kind == sum_kind::NEIGHBOUR {
            return self.host.neighbours.add(key, sum);
        }
        // The others come from the thread's own record, which dates its name.
        let named_ns = if key.kind == sum_kind::PAGE_FAULT { at_ns } else { key.who.born_ns };
        let Some(thread) = self.cx.thread(key.who, named_ns) else {
            self.processes.has_missed_some |= self.cx.tracker.has_lost_changes;
            return;
        };
        let observed = match key.kind {
            sum_kind::WAIT => self.waiters.short_waits(key, sum, at_ns, &mut self.cx),
            sum_kind::UNATTRIBUTED => Some(census::unhooked_time(thread, sum, at_ns)),
            _ => hits::summed(thread, key, sum, at_ns, &mut self.cx),
        };
        self.cx.out.pending.extend(observed);
    }

    /// Reads the threads that are off the CPU, if that is due.
    pub fn take_turn(&mut self, now_ns: u64, sink: &mut dyn Sink) -> Result<()> {
        if !self.census.is_due(now_ns, &self.cx) {
            return Ok(());
        }
        let began_ns = sys::thread_cpu_ns();
        let hooked = self.census.decide(now_ns, &self.overhead.settings, &mut self.cx);
        // The allocator's windows are compared with all that the targets do, which a census counts.
        let wants_activity = self.allocator.has_windows(&self.cx.maps)
            && now_ns >= self.sums.due_ns(&self.cadence, &self.cx);
        if hooked != [Hooked::Always; 2] || wants_activity {
            self.take_census(sink)?;
        }
        // Reading sleeping stacks has a part of the budget to itself.
        let census_ns = sys::thread_cpu_ns() - began_ns;
        if self.cx.options.kinds.wait {
            self.waiters.stacks.read_due(self.overhead.settings.sleeper_age_ns, &mut self.cx);
        }
        if self.cx.probes.descriptors.is_some() && self.sockets.schedule.is_due(now_ns) {
            self.sockets.take_census(
                (now_ns, self.cadence.thinning),
                &mut self.waiters.stacks,
                &mut self.cx,
            );
        }
        let (watched, watching_ns) = timed(|| self.watch_stalls(sink));
        watched?;
        self.census.charge(hooked, census_ns, watching_ns);
        if self.lock_queues.schedule.is_due(now_ns) {
            self.lock_queues.read(&mut self.waiters, &mut self.cx, sink)?;
        }
        if self.sockets.review(&mut self.cx) {
            // Reading a new program's tables is a long piece of work.
            self.choose_priority(true);
            self.follow();
            self.choose_priority(false);
            self.find_waits(sink)?;
        }
        Ok(())
    }

    fn take_census(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let Some(now_ns) = self.census.take(&mut self.cx)? else { return Ok(()) };
        let has_windows = self.allocator.has_windows(&self.cx.maps);
        self.overhead.add_activity(now_ns, has_windows, self.cadence.drain_ns(), &self.cx.maps);
        self.read_events(sink);
        self.census.close_samples(&mut self.waiters, &mut self.cx);
        self.census.open_samples(&mut self.waiters.stacks, &mut self.cx);
        Ok(())
    }

    /// Tells the sources of the waits that have lasted a while.
    fn watch_stalls(&mut self, sink: &mut dyn Sink) -> Result<()> {
        for thread in std::mem::take(&mut self.waiters.stacks.lasting) {
            self.stops.note(&thread);
            if let Some(kind) = self.waiters.awaited_lock(&thread, &mut self.cx, sink) {
                self.census.stalled.insert(thread.who.tid, thread.since_ns);
                self.lock_queues.is_wanted |= kind.is_transactional();
            }
        }
        self.census.watch_stalls(&mut self.cx)
    }

    /// Begins a wait for each thread that was asleep before it was traced.
    fn find_waits(&mut self, sink: &mut dyn Sink) -> Result<()> {
        if self.cx.tracker.live().next().is_some() {
            self.read_open_waits(CROWD_AGE_NS, sink)?;
        }
        Ok(())
    }

    /// Reads the stacks of the open waits, but for a crowd of those younger than `crowd_age_ns`.
    fn read_open_waits(&mut self, crowd_age_ns: u64, sink: &mut dyn Sink) -> Result<()> {
        self.take_census(sink)?;
        let threads = open::waiting_threads(&self.cx)?;
        // A thread's earlier wait must have found its stack before that is replaced.
        self.read_events(sink);
        self.waiters.stacks.read_all(threads, crowd_age_ns, &mut self.cx);
        Ok(())
    }

    /// Does the work that is not done at every tick. True if the sums were drained.
    pub fn tend(&mut self, now_ns: u64, sink: &mut dyn Sink) -> Result<bool> {
        let cx = &mut self.cx;
        self.allocator.release_doomed_files(cx);
        self.stops.check_if_due(now_ns, cx);
        self.survey.count_if_due(now_ns, cx);
        let drain_gap_ns = self.sums.drain_if_due(&mut self.cadence, cx);
        if let Some(gap_ns) = drain_gap_ns {
            self.sizes.read_due(cx);
            self.blocks.pair_if_growing(&self.allocator, cx, sink);
            self.allocator.review_scope(gap_ns, cx);
            if cx.tracker.adopt_newcomers(&cx.options.selector) {
                self.follow();
                self.find_waits(sink)?;
            }
        }
        if self.housekeeping.is_due(now_ns) {
            self.housekeeping.restart(now_ns);
            self.host.review(&mut self.cx);
            settings::read_if_due(&mut self.settings, now_ns, &mut self.cx);
            self.allocator.check_real_time(&mut self.cx);
            self.choose_priority(false);
            self.cx.tracker.forget_old(now_ns);
            self.processes.tables.retire_unused()?;
        }
        Ok(drain_gap_ns.is_some())
    }

    pub fn disarm_functions(
        &mut self,
        functions: Vec<Place>,
        at_ns: u64,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let Some(traced) = &mut self.functions else { return Ok(()) };
        traced.arm(&functions, &mut self.cx)?;
        self.cx.probes.driver.settle();
        self.read_events(sink);
        sink.take(Observation::Disarmed { at_ns, functions });
        Ok(())
    }

    /// Has nothing attached until `wait` returns, and gives the length of that. No schedule or
    /// budget counts that time.
    pub fn pause(
        &mut self,
        sink: &mut dyn Sink,
        wait: impl FnOnce() -> std::io::Result<()>,
    ) -> Result<u64> {
        let began_ns = sys::now_ns();
        self.cx.probes.driver.order(Order::Pause);
        self.cx.probes.driver.settle();
        let waited = self.census.without_hooks(&mut self.cx, wait)?;
        // The waits that are still open would have been given their stacks meanwhile.
        self.read_open_waits(CROWD_AGE_NS, sink)?;
        self.cx.probes.driver.order(Order::Resume);
        self.cx.probes.driver.settle();
        let paused_ns = sys::now_ns() - began_ns;
        self.census.policy.skip(paused_ns);
        self.sockets.schedule.last_ns += paused_ns;
        self.sums.idle_ns = self.sums.idle_ns.map(|ns| ns + paused_ns);
        self.cx.start_ns += paused_ns;
        self.housekeeping.last_ns += paused_ns;
        Ok(waited.map(|()| paused_ns)?)
    }

    /// Does nothing once the recording has stopped, whose last snapshot holds.
    pub fn snapshot(&mut self, sink: &mut dyn Sink) -> Result<()> {
        if self.cx.end_ns.is_none() {
            let owners = self.prepare_snapshot(sink)?;
            // Without the hooks, only a census tells whether those waits have lasted.
            if owners.values().any(|found| !found.is_empty()) {
                self.take_census(sink)?;
            }
            self.survey.read_holds_if_due(sys::now_ns(), &mut self.cx);
            self.read_events(sink);
            self.report_snapshot(owners, sink);
        }
        Ok(())
    }

    /// Stops the programs, disarms the probes, and reads all that is left.
    pub fn stop(&mut self, sink: &mut dyn Sink) {
        // Once the programs have stopped, nothing tells whether a thread is still asleep.
        let mut owners = open::Owners::default();
        let prepared = self.prepare_snapshot(sink).and_then(|found| {
            owners = found;
            self.take_census(sink)
        });
        if self.cx.probes.descriptors.is_some() {
            self.sockets.take_census((sys::now_ns(), 1), &mut self.waiters.stacks, &mut self.cx);
        }
        self.cx.maps.control.set_recording(false);
        let end_ns = sys::now_ns();
        self.follow();
        self.byte_counts.report(end_ns, &mut self.cx);
        self.host.neighbours.check_cpus(&mut self.cx.out);
        self.cx.probes.hooks = None;
        self.cx.probes.driver.stop();
        self.follow();
        self.cx.end_ns = Some(end_ns);
        if let Err(error) = self.read_last_sums(end_ns, sink).and(prepared) {
            self.cx.out.warn(format!("the last events could not be read: {error:#}"));
        }
        self.census.release_until(u64::MAX, &mut self.cx.out);
        self.choose_priority(true);
        settings::read(&mut self.cx);
        self.survey.read_all(end_ns, &mut self.cx);
        self.sizes.read_all(&mut self.cx);
        self.cx.out.push(Observation::Stop { at_ns: end_ns, steady: self.steady() });
        self.report_snapshot(owners, sink);
    }

    /// Once the programs have stopped: both sets, and what threads had yet to add to them.
    fn read_last_sums(&mut self, end_ns: u64, sink: &mut dyn Sink) -> Result<()> {
        self.sums.drain(end_ns, &mut self.cx);
        self.sums.drain(end_ns, &mut self.cx);
        self.read_events(sink);
        for thread in self.cx.maps.threads()? {
            for run in thread.unsummed.iter().filter(|run| run.count > 0) {
                let mut sum = Sum::default();
                run.add_to(&mut sum);
                self.add_sum(&run.key(thread.who), sum, thread.last_switch_ns);
            }
        }
        Ok(())
    }

    /// In a crowd, only the waits that fill a tenth of the recording are sure of their stacks.
    fn prepare_snapshot(&mut self, sink: &mut dyn Sink) -> Result<open::Owners> {
        self.read_open_waits(CROWD_AGE_NS.min(self.since_start(sys::now_ns()) / 10), sink)?;
        self.lock_queues.read(&mut self.waiters, &mut self.cx, sink)?;
        Ok(open::read_owners(&self.waiters, &mut self.cx)?)
    }

    /// Called after the events have been read, so that no wait is both among them and still open.
    fn report_snapshot(&mut self, owners: open::Owners, sink: &mut dyn Sink) {
        let cx = &mut self.cx;
        let waiting = open::waiting_threads(cx).unwrap_or_else(|error| {
            cx.out.warn(format!("the open waits could not be read: {error:#}"));
            Vec::new()
        });
        let at_ns = cx.end_ns.unwrap_or_else(sys::now_ns);
        let open_waits = open::waits(&waiting, at_ns, owners, &mut self.waiters, cx);
        self.processes.report_warnings(cx);
        self.waiters.stacks.lasting.iter().for_each(|thread| self.stops.note(thread));
        self.stops.confirm(at_ns, cx);
        self.host.neighbours.check_cpus(&mut cx.out);
        self.processes.report_failures(cx);
        let losses = overhead::losses(cx);
        self.overhead.report(&mut cx.out);
        if let Some(end_ns) = cx.end_ns {
            self.host.read(end_ns, &mut cx.out);
        }
        let (drain_gap_ns, slow_paths) = (self.cadence.drain_ns(), self.allocator.slow_paths(cx));
        let holds = self.survey.holds.clone();
        let snapshot = Snapshot { at_ns, drain_gap_ns, open_waits, holds, slow_paths, losses };
        cx.out.push(Observation::Snapshot(Box::new(snapshot)));
        cx.out.flush(sink);
    }
}
