//! Turns the kernel programs' counters into time taken from the target.

use super::programs::Maps;
use super::uprobes::Probe;
use crate::governor::{Activity, CpuWindow, LaneCosts, Observed, TrapCosts};
use stalltrace_common::control::{Cost, CpuCosts, LANES, Lane};

/// A switch also has its wake-up, and two tracepoints to call, none of which is timed. That costs
/// about this part of a trap, by the kernel's own count and by the throughput of a ping-pong.
const TRAPS_PER_SWITCH: f64 = 0.25;
/// A timer interrupt costs about as much as this many traps, on bare metal and in guests alike.
const TRAPS_PER_INTERRUPT: f64 = 3.0;
/// The kernel takes this long to count a page fault, and as long again if it calls our program.
const TRAPS_PER_FAULT: f64 = 0.125;
/// Its records of a thread's start and end each raise an interrupt.
const TRAPS_PER_FORK: f64 = 12.0;
const LEAST_ECHOES: u64 = 100;

pub(super) struct Meter {
    pub traps: TrapCosts,
    /// For each lane, whether its entry and its exit are single-stepped.
    stepped: [[bool; 2]; LANES],
    last: Vec<CpuCosts>,
    last_activity: Activity,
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
        Meter {
            traps,
            stepped: [[false; 2]; LANES],
            last: maps.costs(),
            last_activity: Activity::default(),
        }
    }

    pub fn add(&mut self, probe: Probe) {
        self.stepped[probe.lane as usize][usize::from(probe.exit)] = probe.stepped;
    }

    pub fn trap_ns(&self, lane: Lane, exit: bool) -> f64 {
        self.traps.of(self.stepped[lane as usize][usize::from(exit)])
    }

    fn uprobe_ns(&self, lane: Lane, cost: Cost) -> f64 {
        let entries = cost.hits.saturating_sub(cost.exits) as f64;
        let traps_ns =
            entries * self.trap_ns(lane, false) + cost.exits as f64 * self.trap_ns(lane, true);
        traps_ns + cost.program_ns as f64
    }

    /// The mean cost of a switch since the last reading. Few are timed, so the CPUs are pooled:
    /// else the worst would be the one with the worst luck.
    fn switch_ns(&self, now: &[CpuCosts]) -> f64 {
        let lane = Lane::Switches as usize;
        let costs =
            now.iter().zip(&self.last).map(|(now, then)| since(now.all[lane], then.all[lane]));
        let (hits, timed_ns) = costs.fold((0, 0), |sum, c| (sum.0 + c.hits, sum.1 + c.program_ns));
        timed_ns as f64 / hits.max(1) as f64 + TRAPS_PER_SWITCH * self.traps.emulated_ns
    }

    /// Each lane's cost since the last reading, on the CPU where that was highest: the budget
    /// holds for the thread that suffers most, not for the average.
    pub fn read(&mut self, now: Vec<CpuCosts>, fault_period: u64) -> LaneCosts {
        let (mut worst, switch_ns) = ([0.0; LANES], self.switch_ns(&now));
        for (now, then) in now.iter().zip(&self.last) {
            let cost = |lane: Lane| since(now.all[lane as usize], then.all[lane as usize]);
            let mut costs: LaneCosts =
                std::array::from_fn(|i| since(now.all[i], then.all[i]).program_ns as f64);
            for lane in Lane::UPROBES {
                costs[lane as usize] = self.uprobe_ns(lane, cost(lane));
            }
            costs[Lane::Switches as usize] = cost(Lane::Switches).hits as f64 * switch_ns;
            for (lane, traps) in [
                (Lane::CpuSamples, TRAPS_PER_INTERRUPT),
                (Lane::FaultCounting, TRAPS_PER_FAULT * (fault_period + 1) as f64),
                (Lane::Forks, TRAPS_PER_FORK),
            ] {
                costs[lane as usize] += cost(lane).hits as f64 * traps * self.traps.emulated_ns;
            }
            worst
                .iter_mut()
                .zip(costs)
                .for_each(|(worst, cost): (&mut f64, _)| *worst = worst.max(cost));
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
        Lane::UPROBES.into_iter().fold((0, 0.0), |(hits, cost_ns), lane| {
            let own = since(now.windowed[lane as usize], then.windowed[lane as usize]);
            (hits + own.hits, cost_ns + self.uprobe_ns(lane, own))
        })
    }

    /// Judges the window that lay between two readings of the counters. Also gives the share of
    /// a CPU that each lane would take if it stayed armed.
    pub fn window(
        &mut self,
        before: &[CpuCosts],
        after: &[CpuCosts],
        (open_ns, close_ns): (u64, u64),
    ) -> (Vec<CpuWindow>, LaneCosts) {
        self.hear_echoes(before, after);
        let mut shares: LaneCosts = [0.0; LANES];
        let judge = |(then, now): (&CpuCosts, &CpuCosts)| {
            let (hits, probes_ns) = self.windowed(then, now);
            let (old, new) = (then.activity, now.activity);
            let running_ns = Some(new.running_since_ns).filter(|ns| *ns != 0);
            let running_ns = running_ns.map_or(0, |ns| close_ns.saturating_sub(ns.max(open_ns)));
            let busy_ns = (new.window_busy_ns - old.window_busy_ns + running_ns)
                .min(close_ns - open_ns) as f64;
            let seen = Observed {
                hits,
                probes_ns,
                busy_ns,
                sleeps: new.window_sleeps - old.window_sleeps,
            };
            let cpu = CpuWindow::new((close_ns - open_ns) as f64, seen, self.traps.emulated_ns);
            for lane in Lane::UPROBES {
                let all = since(now.all[lane as usize], then.all[lane as usize]);
                let exits_ns = if lane.is_slow_path() {
                    all.hits as f64 * self.trap_ns(lane, true)
                } else {
                    0.0
                };
                let share = (self.uprobe_ns(lane, all) + exits_ns) / cpu.free_ns;
                shares[lane as usize] = shares[lane as usize].max(share);
            }
            cpu
        };
        (before.iter().zip(after).map(judge).collect(), shares)
    }

    /// What traced threads have done since the last call.
    pub fn activity(&mut self, cpus: &[CpuCosts], now_ns: u64) -> Activity {
        let mut total = Activity { wall_ns: now_ns as f64, ..Activity::default() };
        for CpuCosts { activity, .. } in cpus {
            let since_ns = Some(activity.running_since_ns).filter(|ns| *ns != 0).unwrap_or(now_ns);
            total.busy_ns += (activity.busy_ns + now_ns.saturating_sub(since_ns)) as f64;
            total.sleeps += activity.sleeps as f64;
        }
        let last = std::mem::replace(&mut self.last_activity, total);
        Activity {
            wall_ns: total.wall_ns - last.wall_ns,
            busy_ns: total.busy_ns - last.busy_ns,
            sleeps: total.sleeps - last.sleeps,
        }
    }

    /// A trap costs the target more or less than it cost us, by what it finds in the caches.
    fn hear_echoes(&mut self, before: &[CpuCosts], after: &[CpuCosts]) {
        let heard = |part: fn(&CpuCosts) -> u64| {
            after.iter().map(part).sum::<u64>().saturating_sub(before.iter().map(part).sum())
        };
        let echoes = heard(|cpu| cpu.echoes);
        if echoes > 0 {
            let trust = echoes as f64 / (echoes + LEAST_ECHOES) as f64;
            let measured_ns = heard(|cpu| cpu.echo_ns) as f64 / echoes as f64;
            let change_ns = trust * (measured_ns - self.traps.emulated_ns);
            self.traps.emulated_ns += change_ns;
            self.traps.stepped_ns += change_ns;
        }
    }
}
