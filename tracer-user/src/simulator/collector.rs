//! Records a script: tells the real budget what tracing would cost, and samples as that decides. The
//! probes follow `probes/driver/arming_loop.rs`.

use super::output::{Key, Output};
use super::scheduler::Scheduler;
use super::script::{Action, Script, Span, Truth};
use crate::budget::*;
use crate::capture::{Capture, ThreadId};
use crate::observation::{CpuSample, Observation, ProbeSet, Snapshot};
use crate::profile::tests::{MS, START_NS};
use stalltrace_common::control::{PROBES, Probe, Work};

const TRAP_NS: f64 = 1400.0;
/// A trap and our program.
/// The part of a hit that the target loses after the trap, which no clock of ours sees.
const COLD_NS: u64 = 30;
const HIT_NS: u64 = 2000;
const ARMING_NS: f64 = 150e3;
/// The two hooks, for one switch.
const SWITCH_NS: f64 = 350.0;
const STACK_NS: f64 = 4000.0;
const CENSUS_NS: f64 = 80e3;
const ATTACHING_NS: f64 = 60e3;
/// What the target itself spends in `malloc`.
const MALLOC_NS: u64 = 40;

#[derive(Clone, Copy, Debug)]
pub struct Host {
    budget: Option<f64>,
    /// Those of other processes, on one CPU.
    switches_per_s: f64,
}

pub const EXACT: Host = Host { budget: None, switches_per_s: 0.0 };
/// The hooks stand, and stacks are taken for a sample.
pub const QUIET: Host = Host { budget: Some(DEFAULT_BUDGET), switches_per_s: 1000.0 };
/// Censuses and windows stand in for the hooks.
pub const BUSY: Host = Host { budget: Some(DEFAULT_BUDGET), switches_per_s: 100_000.0 };

/// A thread, with its CPU.
struct Thread<'a> {
    /// From the present one on.
    spans: &'a [Span],
    sleeps: u64,
    next_sample_ns: u64,
}

struct Collector<'a> {
    host: Host,
    end_ns: u64,
    threads: Vec<Thread<'a>>,
    scheduler: Scheduler,
    out: Output,
    budget: Budget,
    hooking: Hooking,
    hook_costs: HookCosts,
    /// Those since `accounted_ns`.
    costs: Costs,
    accounted_ns: u64,
    /// The latest window of the probes, and when it closed.
    window: (u32, u64),
    random: fastrand::Rng,
}

pub fn record(script: &Script, host: Host, seed: u64) -> (Capture, Truth) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (spans, truth) = script.play(&mut random);
    let period_ns = CpuPeriod::new(host.budget, false).period_ns();
    let threads = spans.iter().map(|spans| Thread {
        spans,
        sleeps: 0,
        next_sample_ns: START_NS + random.u64(..period_ns),
    });
    let collector = Collector {
        host,
        end_ns: script.end_ns,
        threads: threads.collect(),
        scheduler: Scheduler::new(spans.len(), START_NS, random.fork()),
        out: Output::new(script, host.budget),
        budget: Budget::new(host.budget, false, period_ns, random.u64(..)),
        hooking: Hooking::new(host.budget, START_NS, random.u64(..)),
        hook_costs: HookCosts::default(),
        costs: Costs::default(),
        accounted_ns: START_NS,
        window: (0, 0),
        random,
    };
    (collector.run(), truth)
}

impl Collector<'_> {
    fn run(mut self) -> Capture {
        self.budget.plan.add(Probe::Malloc);
        let cadence = Cadence::new(self.host.budget.is_none());
        let (drain_gap_ns, tick_ns) = (cadence.drain_ns(), cadence.tick_ns());
        let [mut now_ns, mut drain_ns, mut turn_ns, mut drive_ns] =
            [0, drain_gap_ns, tick_ns, MS].map(|ns| START_NS + ns);
        while now_ns < self.end_ns {
            if now_ns == drain_ns {
                self.out.drain(now_ns);
                drain_ns += drain_gap_ns;
            }
            if now_ns == turn_ns {
                self.take_turn(now_ns);
                turn_ns = self.hooking.due_ns().unwrap_or(now_ns + tick_ns);
            }
            if now_ns == drive_ns {
                drive_ns = self.drive(now_ns);
            }
            let next_ns = drain_ns.min(turn_ns).min(drive_ns).min(self.end_ns);
            self.advance(std::mem::replace(&mut now_ns, next_ns), next_ns);
        }
        let (hooked, settings, steady) =
            (self.hooking.hooked(), self.budget.settings(), self.steady());
        self.scheduler.turn(now_ns, hooked, &settings, &mut self.out);
        self.out.costs.add(&self.costs);
        (0..2).for_each(|_| self.out.drain(now_ns));
        let open_waits = self.scheduler.open_waits(now_ns, &self.out);
        let snapshot = Snapshot { at_ns: now_ns, drain_gap_ns, open_waits, ..Snapshot::default() };
        self.out.recording.stop(steady, snapshot)
    }

    fn steady(&self) -> ProbeSet {
        ProbeSet::of(|probe| self.budget.plan.is_steady(probe))
    }

    /// Lets time pass in which nothing is attached or detached.
    fn advance(&mut self, from_ns: u64, to_ns: u64) {
        let (settings, steady) = (self.budget.settings(), self.steady());
        let (is_steady, in_window) = (steady.has(Probe::Malloc), from_ns < self.window.1);
        let (out, period_ns) = (&mut self.out, settings.cpu_period_ns);
        let (mut busy_ns, mut sleeps, mut most_hits) = (0, 0, 0);
        for thread in &mut self.threads {
            let mut hits = 0;
            while let Some(span) = thread.spans.first().filter(|span| span.from_ns < to_ns) {
                let until_ns = span.to_ns.min(to_ns);
                if !span.is_wait() {
                    busy_ns += until_ns - span.from_ns.max(from_ns);
                } else if span.from_ns >= from_ns {
                    (sleeps, thread.sleeps) = (sleeps + 1, thread.sleeps + 1);
                    self.scheduler.begin_wait(*span, &settings, out);
                }
                if is_steady && let (calls @ 1.., bytes) = span.allocations(from_ns, to_ns) {
                    out.add(span.thread, Key::Hits { step: span.step, window: 0 }, calls, bytes);
                    hits += calls;
                }
                while thread.next_sample_ns < until_ns {
                    let at_ns = thread.next_sample_ns;
                    thread.next_sample_ns += period_ns;
                    let stack = match span.action {
                        Action::Wait(_) | Action::Lock(_) => continue,
                        Action::Allocate { gap_ns, .. }
                            if self.random.u64(..gap_ns) < MALLOC_NS =>
                        {
                            out.stack(span.step)
                        }
                        _ => out.sites[span.step],
                    };
                    let (thread, sleeps) = (ThreadId(span.thread as u32), thread.sleeps);
                    let sample = CpuSample {
                        thread,
                        stack,
                        at_ns,
                        period_ns,
                        in_window,
                        sleeps,
                        steady,
                        ..CpuSample::default()
                    };
                    out.ring.push((at_ns, Observation::CpuSample(sample)));
                }
                if span.to_ns > to_ns {
                    break;
                } else if span.is_wait() {
                    self.scheduler.end_wait(span.thread, &settings, out);
                }
                thread.spans = &thread.spans[1..];
            }
            most_hits = most_hits.max(hits);
        }
        let [wall_ns, busy_ns, sleeps] = [to_ns - from_ns, busy_ns, sleeps].map(|n| n as f64);
        // A window adds what the threads did in it, which the probes have changed.
        if !is_steady && !in_window {
            out.costs.activity.add(Activity { wall_ns, busy_ns, sleeps });
        }
        let switches = self.host.switches_per_s * wall_ns / 1e9 + 2.0 * sleeps;
        let hooks_ns = match self.hooking.hooked() {
            Hooked::Off => switches * SWITCH_NS * f64::from(self.scheduler.is_watching) / 2.0,
            _ => switches * SWITCH_NS,
        };
        self.hook_costs.hooks_ns += hooks_ns;
        self.costs.work_ns[Work::Switches as usize] += hooks_ns;
        self.costs.probes_ns[Probe::Malloc as usize] += (most_hits * HIT_NS) as f64;
    }

    fn take_turn(&mut self, now_ns: u64) {
        let (was, settings) = (self.hooking.hooked(), self.budget.settings());
        let own = 2.0 * self.threads.iter().map(|thread| thread.sleeps).sum::<u64>() as f64;
        let others = self.host.switches_per_s * (now_ns - START_NS) as f64 / 1e9;
        let costs = HookCosts { targets_share: own / (own + others).max(1.0), ..self.hook_costs };
        let next = self.hooking.turn(now_ns, costs, &settings);
        let is_stalled = self.scheduler.turn(now_ns, next, &settings, &mut self.out);
        self.scheduler.is_watching = is_stalled && self.hooking.may_watch();
        let turn_ns = CENSUS_NS * f64::from(was != Hooked::Always || next != Hooked::Always)
            + ATTACHING_NS * f64::from((was == Hooked::Off) != (next == Hooked::Off));
        self.hook_costs = HookCosts { turn_ns, ..HookCosts::default() };
        self.costs.own_ns += turn_ns;
    }

    /// Holds a window or books the costs, and gives the time at which the next of those is due.
    fn drive(&mut self, now_ns: u64) -> u64 {
        if self.budget.plan.next_window_ns().is_some_and(|at_ns| at_ns <= now_ns) {
            return self.hold_window(now_ns);
        }
        let mut costs = std::mem::take(&mut self.costs);
        [costs.work_ns[Work::WaitStacks as usize], costs.work_ns[Work::WakerStacks as usize]] =
            std::mem::take(&mut self.scheduler.stacks).map(|stacks| stacks as f64 * STACK_NS);
        let elapsed_ns = now_ns - std::mem::replace(&mut self.accounted_ns, now_ns);
        let was_steady = self.steady().has(Probe::Malloc);
        self.budget.account(now_ns, elapsed_ns as f64, &costs, 0.0);
        self.out.costs.add(&costs);
        let is_steady = self.steady().has(Probe::Malloc);
        if was_steady && !is_steady {
            self.out.ring.push((now_ns, Observation::Windowed(Probe::Malloc)));
        }
        let tick_ns = match is_steady {
            _ if self.budget.is_opening() => 5 * MS / 2,
            _ if now_ns < START_NS + 100 * MS => 5 * MS,
            true => 25 * MS,
            false => 50 * MS,
        };
        self.budget.due_ns().unwrap_or(u64::MAX).clamp(now_ns + 1, now_ns + tick_ns)
    }

    /// Gives the time at which it closes.
    fn hold_window(&mut self, open_ns: u64) -> u64 {
        let (plan, threads) = (&mut self.budget.plan, &self.threads);
        let cost_ns = |length_ns| {
            let cost_ns = |thread: &Thread| thread.probed(open_ns, length_ns, |_, _| ()).probes_ns;
            threads.iter().map(cost_ns).fold(0.0, f64::max)
        };
        let planned_ns = plan.window_ns();
        let mut checks_ns = (0..planned_ns).step_by(2 * SHORTEST_WINDOW_NS as usize).skip(1);
        let length_ns = checks_ns.find(|ns| plan.cuts_window(cost_ns(*ns))).unwrap_or(planned_ns);
        let (id, closed_ns) = (self.window.0 + 1, open_ns + length_ns);
        if closed_ns > self.end_ns {
            return closed_ns;
        }
        let (out, mut cpus, mut shares) = (&mut self.out, Vec::new(), [0.0; PROBES]);
        out.costs.activity.wall_ns += length_ns as f64;
        for thread in threads {
            let seen = thread.probed(open_ns, length_ns, |span, (calls, bytes)| {
                out.add(span.thread, Key::Hits { step: span.step, window: id }, calls, bytes);
            });
            let (cpu, share) = (
                CpuWindow::new(length_ns as f64, seen, TRAP_NS),
                &mut shares[Probe::Malloc as usize],
            );
            *share = f64::max(*share, seen.probes_ns / cpu.free_ns);
            let (busy_ns, sleeps) = (seen.busy_ns, seen.sleeps as f64);
            out.costs.activity.add(Activity { wall_ns: 0.0, busy_ns, sleeps });
            cpus.push(cpu);
        }
        self.costs.probes_ns[Probe::Malloc as usize] += cost_ns(length_ns);
        self.costs.add(&Costs { arming_ns: ARMING_NS, armed_ns: length_ns, ..Costs::default() });
        let period = plan.window_held(closed_ns, &shares);
        let window = Window { id, cpus, closed_ns, period };
        out.ring.push((closed_ns, Observation::Window(window)));
        self.window = (id, closed_ns);
        closed_ns
    }
}

impl Thread<'_> {
    /// What it gets done in a window, in which each call of `malloc` takes [`HIT_NS`] longer.
    fn probed(
        &self,
        open_ns: u64,
        length_ns: u64,
        mut hit: impl FnMut(&Span, (u64, u64)),
    ) -> Observed {
        let (mut seen, mut left_ns) = (Observed::default(), length_ns);
        for span in self.spans {
            let from_ns = span.from_ns.max(open_ns);
            let own_ns = (span.to_ns - from_ns).min(match span.action {
                Action::Allocate { gap_ns, .. } => left_ns * gap_ns / (gap_ns + HIT_NS),
                _ => left_ns,
            });
            let (calls, bytes) = span.allocations(from_ns, from_ns + own_ns);
            if calls > 0 {
                hit(span, (calls, bytes));
            }
            let spent_ns = left_ns.min(own_ns + calls * HIT_NS);
            seen.hits += calls;
            seen.busy_ns += if span.is_wait() { 0.0 } else { spent_ns as f64 };
            seen.sleeps += u64::from(span.is_wait() && span.from_ns >= open_ns);
            left_ns -= spent_ns;
            if from_ns + own_ns < span.to_ns {
                break;
            }
        }
        Observed { probes_ns: (seen.hits * (HIT_NS - COLD_NS)) as f64, ..seen }
    }
}
