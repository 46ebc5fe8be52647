//! Turns the kernel programs' counters into time taken from the target.

use super::maps::Maps;
use super::uprobes::Definition;
use crate::budget::{Costs, CpuWindow, Observed, ProbeCosts, TrapCosts};
use stalltrace_common::control::{Cost, CpuCosts, PROBES, Probe, Work};

/// Calling a hook of the scheduler's, for any process, costs about this part of a trap: by the
/// kernel's own count on a database, and by the throughput of a ping-pong.
const TRAPS_PER_HOOK: f64 = 0.125;
/// A timer interrupt costs about as much as this many traps, on bare metal and in guests alike.
const TRAPS_PER_INTERRUPT: f64 = 3.0;
/// The kernel takes this long to count a page fault, and as long again if it calls our program.
const TRAPS_PER_FAULT: f64 = 0.125;
/// Its records of a thread's start and end each raise an interrupt.
const TRAPS_PER_FORK: f64 = 12.0;
const TRAPS_PER_TIGHT_GAP: f64 = 0.33;
const LEAST_TIMED_TRAPS: u64 = 100;

pub(super) struct Meter {
    pub traps: TrapCosts,
    /// For each probe, whether its entry and its exit are single-stepped.
    stepped: [[bool; 2]; PROBES],
    last: Vec<CpuCosts>,
}

/// All that the scheduler's hooks have cost one CPU, but for the stacks that they took.
pub(super) fn hooks_ns(cpu: &CpuCosts, traps: TrapCosts) -> f64 {
    cpu.hook_calls as f64 * TRAPS_PER_HOOK * traps.emulated_ns
        + cpu.work[Work::Switches as usize].program_ns as f64
}

fn since(now: Cost, then: Cost) -> Cost {
    Cost {
        hits: now.hits.saturating_sub(then.hits),
        exits: now.exits.saturating_sub(then.exits),
        program_ns: now.program_ns.saturating_sub(then.program_ns),
    }
}

impl Meter {
    pub fn new(maps: &Maps, traps: TrapCosts) -> Meter {
        Meter { traps, stepped: [[false; 2]; PROBES], last: maps.costs() }
    }

    pub fn add(&mut self, Definition { probe, exit, stepped, .. }: Definition) {
        self.stepped[probe as usize][usize::from(exit)] = stepped;
    }

    pub fn trap_ns(&self, probe: Probe, exit: bool) -> f64 {
        self.traps.of(self.stepped[probe as usize][usize::from(exit)])
    }

    /// What a trap leaves behind in the caches and predictors hides a gap that is shorter than this.
    pub fn tight_gap_ns(&self, probe: Probe) -> u64 {
        (self.trap_ns(probe, false) + TRAPS_PER_TIGHT_GAP * self.traps.emulated_ns) as u64
    }

    fn uprobe_ns(&self, probe: Probe, cost: Cost) -> f64 {
        let entries = cost.hits.saturating_sub(cost.exits) as f64;
        let traps_ns =
            entries * self.trap_ns(probe, false) + cost.exits as f64 * self.trap_ns(probe, true);
        traps_ns + cost.program_ns as f64
    }

    /// Each cost since the last reading, on the CPU where that was highest.
    pub fn read(&mut self, now: Vec<CpuCosts>, fault_period: u64) -> Costs {
        let mut worst = Costs::default();
        let raise = |worst: &mut f64, cost_ns: f64| *worst = worst.max(cost_ns);
        for (now, then) in now.iter().zip(&self.last) {
            for probe in Probe::ALL {
                let cost = since(now.all[probe as usize], then.all[probe as usize]);
                raise(&mut worst.probes_ns[probe as usize], self.uprobe_ns(probe, cost));
            }
            let cost = |work: Work| since(now.work[work as usize], then.work[work as usize]);
            raise(
                &mut worst.work_ns[Work::Switches as usize],
                hooks_ns(now, self.traps) - hooks_ns(then, self.traps),
            );
            for (work, traps) in [
                (Work::WaitStacks, 0.0),
                (Work::WakerStacks, 0.0),
                (Work::CpuSamples, TRAPS_PER_INTERRUPT),
                (Work::PageFaults, 0.0),
                (Work::FaultCounting, TRAPS_PER_FAULT * (fault_period + 1) as f64),
                (Work::Forks, TRAPS_PER_FORK),
            ] {
                let untimed_ns = cost(work).hits as f64 * traps * self.traps.emulated_ns;
                raise(&mut worst.work_ns[work as usize], cost(work).program_ns as f64 + untimed_ns);
            }
        }
        self.last = now;
        worst
    }

    /// What windowed hits have cost the worst CPU between two readings.
    pub fn window_cost_ns(&self, before: &[CpuCosts], after: &[CpuCosts]) -> f64 {
        before.iter().zip(after).map(|(then, now)| self.windowed(then, now).1).fold(0.0, f64::max)
    }

    /// The hits that counted for a window, and their cost.
    fn windowed(&self, then: &CpuCosts, now: &CpuCosts) -> (u64, f64) {
        Probe::ALL.into_iter().fold((0, 0.0), |(hits, cost_ns), probe| {
            let own = since(now.windowed[probe as usize], then.windowed[probe as usize]);
            (hits + own.hits, cost_ns + self.uprobe_ns(probe, own))
        })
    }

    /// Judges the window that lay between two readings of the counters. Also gives the share of
    /// a CPU that each probe would take if it stayed armed. `running_since_ns` is how recently a
    /// traced thread must have been seen on a CPU to be taken for running still, or `None` if
    /// switches were not watched.
    pub fn window(
        &mut self,
        before: &[CpuCosts],
        after: &[CpuCosts],
        (open_ns, close_ns): (u64, u64),
        running_since_ns: Option<u64>,
    ) -> (Vec<CpuWindow>, ProbeCosts) {
        self.adjust_trap_costs(before, after);
        let mut shares: ProbeCosts = [0.0; PROBES];
        let judge = |(then, now): (&CpuCosts, &CpuCosts)| {
            let (hits, probes_ns) = self.windowed(then, now);
            let (old, new) = (then.activity, now.activity);
            let busy_ns = running_since_ns.map_or(u64::MAX, |since_ns| {
                let is_running = new.traced_ns != 0 && new.traced_ns >= since_ns;
                let last_run_ns = close_ns.saturating_sub(new.switched_ns.max(open_ns));
                new.window_busy_ns - old.window_busy_ns + u64::from(is_running) * last_run_ns
            });
            let busy_ns = busy_ns.min(close_ns - open_ns) as f64;
            let seen = Observed {
                hits,
                probes_ns,
                busy_ns,
                sleeps: new.window_sleeps - old.window_sleeps,
                io_calls: new.window_io_calls - old.window_io_calls,
            };
            let cpu = CpuWindow::new((close_ns - open_ns) as f64, seen, self.traps.emulated_ns);
            for probe in Probe::ALL {
                let all = since(now.all[probe as usize], then.all[probe as usize]);
                let exits_ns = if probe.is_slow_path() {
                    all.hits as f64 * self.trap_ns(probe, true)
                } else {
                    0.0
                };
                let share = (self.uprobe_ns(probe, all) + exits_ns) / cpu.free_ns;
                shares[probe as usize] = shares[probe as usize].max(share);
            }
            cpu
        };
        (before.iter().zip(after).map(judge).collect(), shares)
    }

    /// A trap costs the target more or less than it cost us, by what it finds in the caches.
    fn adjust_trap_costs(&mut self, before: &[CpuCosts], after: &[CpuCosts]) {
        let added = |part: fn(&CpuCosts) -> u64| {
            after.iter().map(part).sum::<u64>().saturating_sub(before.iter().map(part).sum())
        };
        let timed_traps = added(|cpu| cpu.timed_traps);
        if timed_traps > 0 {
            let trust = timed_traps as f64 / (timed_traps + LEAST_TIMED_TRAPS) as f64;
            let measured_ns = added(|cpu| cpu.timed_traps_ns) as f64 / timed_traps as f64;
            let change_ns = trust * (measured_ns - self.traps.emulated_ns);
            self.traps.emulated_ns += change_ns;
            self.traps.stepped_ns += change_ns;
        }
    }
}
