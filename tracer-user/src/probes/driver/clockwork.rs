//! The driver's loop: it holds windows when the plan says, and books what everything costs.

use super::arming::Arming;
use super::{Costs, Notice, Order, Settings};
use crate::governor::{Counting, Duty, Pacer, Plan, SHORTEST_WINDOW_NS, THINNEST, Window};
use crate::probes::control::Knob;
use crate::probes::faults::Faults;
use crate::probes::meter::Meter;
use crate::probes::programs::Maps;
use crate::probes::samplers::Samplers;
use crate::probes::warden::{LONG_PATIENCE_MS, SHORT_PATIENCE_MS};
use crate::sys;
use stalltrace_common::control::{CpuCosts, Lane};
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// How long a steady probe can be hot before it is disarmed.
const TICK_NS: u64 = 25_000_000;
/// Lets a thread that we displaced get back onto its CPU before the window opens.
const SETTLE_NS: u64 = 40_000;
const WINDOWS_PER_ECHO: u32 = 4;

struct Pacers {
    wait_stacks: Pacer,
    waker_stacks: Pacer,
    page_faults: Pacer,
    fault_counting: Duty,
}

impl Pacers {
    fn new(budget: f64) -> Pacers {
        Pacers {
            wait_stacks: Pacer::new(0.08 * budget, (100_000, 32_000_000_000)),
            waker_stacks: Pacer::new(0.06 * budget, (100_000, 8_000_000_000)),
            page_faults: Pacer::new(0.04 * budget, (4, 1 << 16)),
            fault_counting: Duty::new(budget, fastrand::u64(..)),
        }
    }
}

pub struct Clockwork {
    maps: Arc<Maps>,
    plan: Plan,
    /// `None` without a budget.
    pacers: Option<Pacers>,
    meter: Meter,
    arming: Arming,
    samplers: Samplers,
    cpus: f64,
    spells: u64,
    windows: u32,
    costs: Costs,
    recorded_ns: u64,
    accounted_ns: u64,
    own_cpu_ns: u64,
}

fn sleep_until(time_ns: u64) {
    std::thread::sleep(Duration::from_nanos(time_ns.saturating_sub(sys::now_ns())));
}

impl Clockwork {
    pub fn new(
        maps: Arc<Maps>,
        arming: Arming,
        samplers: Samplers,
        settings: &Settings,
    ) -> Clockwork {
        let budget = settings.budget.unwrap_or(f64::INFINITY);
        Clockwork {
            plan: Plan::new(budget, settings.pair_calls, fastrand::u64(..)),
            pacers: settings.budget.map(Pacers::new),
            meter: Meter::new(&maps, settings.traps),
            cpus: aya::util::online_cpus().map_or(1, |cpus| cpus.len()) as f64,
            maps,
            arming,
            samplers,
            spells: 0,
            windows: 0,
            costs: Costs::default(),
            recorded_ns: 0,
            accounted_ns: sys::now_ns(),
            own_cpu_ns: sys::process_cpu_ns(),
        }
    }

    pub fn run(mut self, inbox: &mpsc::Receiver<Order>) {
        sys::process::make_thread_urgent();
        let mut woke_cpu_ns = sys::thread_cpu_ns();
        loop {
            let spell_ns = self.pacers.as_ref().and_then(|pacers| pacers.fault_counting.due_ns());
            let due = [self.plan.next_window_ns(), self.plan.period_end_ns(), spell_ns];
            let due_ns =
                due.into_iter().flatten().fold(self.accounted_ns + self.tick_ns(), u64::min);
            // A real-time thread that falls behind must not take a CPU for itself to catch up.
            let (now_ns, worked_ns) = (sys::now_ns(), sys::thread_cpu_ns() - woke_cpu_ns);
            let pause_ns = due_ns.saturating_sub(now_ns).max(worked_ns.min(TICK_NS));
            let order = inbox.recv_timeout(Duration::from_nanos(pause_ns));
            woke_cpu_ns = sys::thread_cpu_ns();
            match order {
                Ok(order) => self.obey(order),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
            }
            if self.plan.next_window_ns().is_some_and(|at_ns| at_ns <= sys::now_ns()) {
                self.hold_window();
            }
            if due_ns <= sys::now_ns() {
                self.account();
            }
        }
        self.account();
        self.arming.hold(0, |_| false);
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Arm => self.arming.allowed = true,
            Order::Add(probes) => {
                for probe in &probes {
                    self.plan.add(probe.lane);
                    self.meter.add(*probe);
                }
                self.arming.probes.extend(probes);
            }
            Order::Remove(lane) => self.arming.probes.retain(|probe| probe.lane != lane),
            Order::Scope(scope) => self.arming.scope = scope,
            Order::CpuPeriodNs(period_ns) => self.samplers.cpu_period_ns = period_ns,
            Order::Confirm(done) => {
                self.account();
                let _ = done.send(());
            }
        }
        self.hold_steady();
    }

    /// A steady malloc is the probe most likely to turn hot, so it is watched as a window is.
    fn is_wary(&self) -> bool {
        self.plan.is_steady(Lane::Malloc) || self.plan.is_steady(Lane::Function)
    }

    fn tick_ns(&self) -> u64 {
        // Most targets that are too busy are so from the start.
        match self.is_wary() {
            _ if self.arming.allowed && self.pacers.is_some() && self.plan.is_opening() => {
                TICK_NS / 10
            }
            _ if self.arming.allowed && self.recorded_ns < 4 * TICK_NS => TICK_NS / 5,
            true => TICK_NS,
            false if self.plan.thinning() == THINNEST => 4 * TICK_NS,
            false => 2 * TICK_NS,
        }
    }

    fn patience_ms(&self) -> u32 {
        if self.is_wary() { SHORT_PATIENCE_MS } else { LONG_PATIENCE_MS }
    }

    /// A lane counts as steady only while all its probes are armed.
    fn hold_steady(&mut self) {
        let knobs = &self.maps.knobs;
        for lane in Lane::UPROBES.into_iter().filter(|lane| self.plan.is_windowed(*lane)) {
            if knobs.get(Knob::steady(lane)) != 0 {
                knobs.set(Knob::steady(lane), 0u64);
                self.arming.notify(Notice::Windowed(lane));
            }
        }
        if self.arming.hold(self.patience_ms(), |probe| self.plan.is_steady(probe.lane)) {
            for lane in Lane::UPROBES.into_iter().filter(|lane| self.plan.is_steady(*lane)) {
                if knobs.get(Knob::steady(lane)) == 0 {
                    self.spells += 1;
                    knobs.set(Knob::steady(lane), self.spells);
                }
            }
        }
    }

    fn hold_window(&mut self) {
        self.windows += 1;
        let echo = self.windows % WINDOWS_PER_ECHO == 1 && self.plan.is_windowed(Lane::Malloc);
        let (maps, began_ns) = (self.maps.clone(), sys::now_ns());
        let before = maps.costs();
        self.note_activity(&before);
        maps.knobs.set(Knob::WINDOW_ARMED, true);
        let mut whole = self.arming.hold(SHORT_PATIENCE_MS, |probe| match probe.lane {
            Lane::Echo => echo,
            lane => self.plan.is_steady(lane) || !probe.exit || lane == Lane::Returns,
        });
        // The programs go by the clock, so the window's length does not depend on when we wake.
        let open_ns = sys::now_ns() + SETTLE_NS;
        maps.knobs.set(Knob::WINDOW_OPEN_NS, open_ns);
        maps.knobs.set(Knob::WINDOW, self.windows);
        maps.knobs.set(Knob::WINDOW_CLOSE_NS, open_ns + self.plan.window_ns());
        let closed_ns = self.await_close(open_ns, &before);
        whole &= self.arming.hold(self.patience_ms(), |probe| self.plan.is_steady(probe.lane));
        maps.knobs.set(Knob::WINDOW_ARMED, false);

        let after = maps.costs();
        maps.knobs.set(Knob::WINDOW_OPEN_NS, closed_ns);
        self.meter.activity(&after, sys::now_ns());
        let (cpus, steady_shares) = self.meter.window(&before, &after, (open_ns, closed_ns));
        let (lanes, until_ns) = self.plan.window_held(sys::now_ns(), &steady_shares);
        if whole {
            self.costs.armed_ns += sys::now_ns() - began_ns;
            self.arming.notify(Notice::Window(Window {
                id: self.windows,
                cpus,
                lanes,
                closed_ns,
                until_ns,
            }));
        }
    }

    /// Gives the time at which the window closed. A long one is cut short if it meets a burst.
    fn await_close(&mut self, open_ns: u64, before: &[CpuCosts]) -> u64 {
        let close_ns = self.maps.knobs.get(Knob::WINDOW_CLOSE_NS);
        for look_ns in (open_ns..close_ns).step_by(2 * SHORTEST_WINDOW_NS as usize).skip(1) {
            sleep_until(look_ns);
            if self.plan.cuts_window(self.meter.window_cost_ns(before, &self.maps.costs())) {
                let close_ns = close_ns.min(sys::now_ns());
                self.maps.knobs.set(Knob::WINDOW_CLOSE_NS, close_ns);
                return close_ns;
            }
        }
        sleep_until(close_ns);
        close_ns
    }

    fn note_activity(&mut self, cpus: &[CpuCosts]) {
        let (new, sum) =
            (self.meter.activity(cpus, sys::now_ns()), &mut self.costs.between_windows);
        if self.plan.is_windowed(Lane::Malloc) {
            sum.wall_ns += new.wall_ns;
            sum.busy_ns += new.busy_ns;
            sum.sleeps += new.sleeps;
        }
    }

    fn steer_faults(&mut self, counting: Counting, spacing: u64) {
        let Some(faults) = &mut self.samplers.faults else { return };
        self.costs.faults_estimated |= counting != Counting::Always || spacing != 0;
        if let Err(error) = faults.steer(&self.maps.knobs, counting, spacing) {
            self.arming.notify(Notice::Warning(format!("some page faults are missing: {error:#}")));
        }
    }

    fn account(&mut self) {
        let (now_ns, own_cpu_ns) = (sys::now_ns(), sys::process_cpu_ns());
        let elapsed_ns = (now_ns - std::mem::replace(&mut self.accounted_ns, now_ns)).max(1) as f64;
        let own_ns =
            (own_cpu_ns - std::mem::replace(&mut self.own_cpu_ns, own_cpu_ns)) as f64 / self.cpus;
        // Arming takes a CPU from the target, and locks its address space for part of that time.
        let arming_ns =
            std::mem::take(&mut self.arming.cpu_ns) as f64 * (1.0 / self.cpus).max(0.25);
        let cpus = self.maps.costs();
        self.note_activity(&cpus);
        let costs = self.meter.read(cpus, self.samplers.faults.as_ref().map_or(1, Faults::period));
        if self.maps.knobs.get(Knob::RECORDING) != 0 {
            let cost = |lane: Lane| costs[lane as usize];
            let total_ns = costs.iter().sum::<f64>() + own_ns;
            let uprobes_ns: f64 = Lane::UPROBES.into_iter().map(cost).sum();
            self.costs.overhead_ns += total_ns + arming_ns;
            self.recorded_ns += elapsed_ns as u64;
            self.costs.own_ns += own_ns;
            self.costs.arming_ns += arming_ns;
            self.costs.lanes_ns.iter_mut().zip(costs).for_each(|(sum, cost_ns)| *sum += cost_ns);
            if let Some(pacers) = &mut self.pacers {
                self.plan.charge_arming(arming_ns);
                let thinning = self.plan.thinning();
                self.costs.thinning = thinning;
                self.samplers.thin_cpu_samples(&self.maps, thinning);
                self.plan.account(now_ns, elapsed_ns, &costs, total_ns - uprobes_ns);
                let (knobs, spacing) = (&self.maps.knobs, |p: &mut Pacer, lane| {
                    p.account(elapsed_ns / thinning as f64, cost(lane))
                });
                knobs.set(Knob::STACK_GAP_NS, spacing(&mut pacers.wait_stacks, Lane::WaitStacks));
                knobs.set(Knob::WAKE_GAP_NS, spacing(&mut pacers.waker_stacks, Lane::WakerStacks));
                let fault_spacing = spacing(&mut pacers.page_faults, Lane::PageFaults);
                let counting_ns = cost(Lane::FaultCounting);
                let counting =
                    pacers.fault_counting.account(now_ns, elapsed_ns, counting_ns, thinning);
                self.steer_faults(counting, fault_spacing);
            }
        }
        self.hold_steady();
        for lane in Lane::UPROBES {
            self.costs.traps_ns[lane as usize] =
                [false, true].map(|exit| self.meter.trap_ns(lane, exit) as u32);
        }
        self.arming.notify(Notice::Costs(Box::new(self.costs)));
    }
}
