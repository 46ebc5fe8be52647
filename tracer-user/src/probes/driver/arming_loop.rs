//! The driver's loop: it holds windows when the plan says, and books what everything costs.

use super::arming::Arming;
use super::{Notice, Order};
use crate::budget::{
    Budget, Costs, Counting, LONGEST_WINDOW_NS, SHORTEST_WINDOW_NS, THINNEST, TrapCosts, Window,
};
use crate::probes::hooks::Hook;
use crate::probes::maps::Maps;
use crate::probes::meter::Meter;
use crate::probes::samplers::Samplers;
use crate::probes::watchdog::{LONG_TIMEOUT_MS, SHORT_TIMEOUT_MS};
use crate::sys;
use stalltrace_common::control::{CpuCosts, Probe};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// How long a steady probe can be hot before it is disarmed.
const TICK_NS: u64 = 25_000_000;
/// Lets a thread that we displaced get back onto its CPU before the window opens.
const SETTLE_NS: u64 = 40_000;
/// A trap's cost differs between processes by up to a factor of two. So one window in this many
/// measures it in the target, with a second probe a few instructions after the first.
const WINDOWS_PER_TRAP_TIMER: u32 = 4;

pub struct ArmingLoop {
    maps: Arc<Maps>,
    budget: Budget,
    meter: Meter,
    arming: Arming,
    samplers: Samplers,
    /// Tells how busy the targets were in a window.
    switches: Option<Hook>,
    sleepers_ns: Arc<AtomicU64>,
    cpus: f64,
    is_withdrawn: bool,
    generations: u64,
    windows: u32,
    /// What windows have added to the costs since they were last booked.
    unbooked: Costs,
    recorded_ns: u64,
    accounted_ns: u64,
    own_cpu_ns: u64,
}

fn sleep_until(time_ns: u64) {
    std::thread::sleep(Duration::from_nanos(time_ns.saturating_sub(sys::now_ns())));
}

impl ArmingLoop {
    pub fn new(
        maps: Arc<Maps>,
        arming: Arming,
        samplers: Samplers,
        switches: Option<Hook>,
        budget: Budget,
        traps: TrapCosts,
        sleepers_ns: Arc<AtomicU64>,
    ) -> ArmingLoop {
        ArmingLoop {
            meter: Meter::new(&maps, traps),
            cpus: sys::online_cpu_count() as f64,
            maps,
            budget,
            arming,
            samplers,
            switches,
            sleepers_ns,
            is_withdrawn: false,
            generations: 0,
            windows: 0,
            unbooked: Costs::default(),
            recorded_ns: 0,
            accounted_ns: sys::now_ns(),
            own_cpu_ns: sys::process_cpu_ns(),
        }
    }

    pub fn run(mut self, inbox: &mpsc::Receiver<Order>) {
        sys::process::make_thread_urgent();
        let mut woke_cpu_ns = sys::thread_cpu_ns();
        loop {
            let due_ns =
                self.budget.due_ns().unwrap_or(u64::MAX).min(self.accounted_ns + self.tick_ns());
            // A real-time thread that falls behind must not take a CPU for itself to catch up.
            let (now_ns, worked_ns) = (sys::now_ns(), sys::thread_cpu_ns() - woke_cpu_ns);
            let pause_ns = due_ns.saturating_sub(now_ns).max(worked_ns.min(TICK_NS));
            let order = inbox.recv_timeout(Duration::from_nanos(pause_ns));
            woke_cpu_ns = sys::thread_cpu_ns();
            if let Some(pid) = self.maps.control.debugged().filter(|_| !self.is_withdrawn) {
                self.obey(Order::Withdraw);
                self.arming.notify(Notice::Debugged(pid));
            }
            match order {
                Ok(Order::Pause) => self.pause(inbox),
                Ok(order) => self.obey(order),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
            }
            if self.budget.plan.next_window_ns().is_some_and(|at_ns| at_ns <= sys::now_ns()) {
                self.hold_window();
            }
            if due_ns <= sys::now_ns() {
                self.account();
            }
        }
        self.account();
        self.arming.hold(&mut self.samplers.control, 0, |_| false);
    }

    /// What it costs to stop and to go on is no part of the overhead.
    fn pause(&mut self, inbox: &mpsc::Receiver<Order>) {
        self.account();
        self.obey(Order::Pause);
        self.samplers.set_paused(true);
        while !self.arming.allowed
            && let Ok(order) = inbox.recv()
        {
            match order {
                Order::Confirm(done) => _ = done.send(()),
                order => self.obey(order),
            }
        }
        let paused_ns = sys::now_ns() - self.accounted_ns;
        self.budget.skip(paused_ns);
        self.accounted_ns += paused_ns;
        self.samplers.set_paused(false);
        self.apply_settings();
        self.measure();
    }

    fn apply_settings(&mut self) {
        if let Err(error) = self.samplers.apply(&self.budget.settings()) {
            self.arming.notify(Notice::Warning(format!("some page faults are missing: {error:#}")));
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Arm | Order::Resume => self.arming.allowed = true,
            Order::Pause => self.arming.allowed = false,
            Order::Withdraw => self.withdraw(),
            Order::Add(_) if self.is_withdrawn => {}
            Order::Add(definitions) => {
                for definition in &definitions {
                    self.budget.plan.add(definition.probe);
                    self.meter.add(*definition);
                }
                self.arming.probes.extend(definitions);
            }
            Order::Remove(probe) => self.arming.probes.retain(|defined| defined.probe != probe),
            Order::Forget(ids) => self.arming.probes.retain(|defined| !ids.contains(&defined.id)),
            Order::Scope(scope) => self.arming.scope = scope,
            Order::CpuPeriodNs(period_ns) => self.budget.cpu_period_ns = period_ns,
            Order::FollowBurst(since_ns) => self.budget.plan.follow_burst(since_ns, sys::now_ns()),
            Order::Reserve(share) => self.budget.reserved = share,
            Order::Lift => self.budget.plan.thinning.lift(),
            Order::SeekBlocks(seeks) => self.budget.plan.seek_blocks(seeks, sys::now_ns()),
            Order::Confirm(done) => {
                self.account();
                let _ = done.send(());
            }
        }
        self.hold_steady();
    }

    fn withdraw(&mut self) {
        self.is_withdrawn = true;
        self.arming.probes.clear();
        self.budget.plan.clear();
        Probe::ALL.into_iter().for_each(|probe| self.samplers.control.set_generation(probe, 0));
    }

    /// A steady malloc is the probe most likely to turn hot, so it gets the short ticks and timeout of a window.
    fn has_risky_probe(&self) -> bool {
        self.budget.plan.is_steady(Probe::Malloc) || self.budget.plan.is_steady(Probe::Function)
    }

    fn tick_ns(&self) -> u64 {
        // Most targets that are too busy are so from the start.
        match self.has_risky_probe() {
            _ if self.arming.allowed && self.budget.is_opening() => TICK_NS / 10,
            _ if self.arming.allowed && self.recorded_ns < 4 * TICK_NS => TICK_NS / 5,
            true => TICK_NS,
            false if self.budget.plan.thinning() == THINNEST => 4 * TICK_NS,
            false => 2 * TICK_NS,
        }
    }

    fn timeout_ms(&self) -> u32 {
        if self.has_risky_probe() { SHORT_TIMEOUT_MS } else { LONG_TIMEOUT_MS }
    }

    /// Disarms all but the steady probes. False if the watchdog had died, and all were off.
    fn arm_steady(&mut self) -> bool {
        let (timeout_ms, plan) = (self.timeout_ms(), &self.budget.plan);
        self.arming
            .hold(&mut self.samplers.control, timeout_ms, |defined| plan.is_steady(defined.probe))
    }

    /// A probe counts as steady only while all its sites are armed.
    fn hold_steady(&mut self) {
        for probe in Probe::ALL {
            if !self.budget.plan.is_steady(probe) && self.maps.control.is_steady(probe) {
                self.samplers.control.set_generation(probe, 0);
                if self.budget.plan.is_windowed(probe) {
                    self.arming.notify(Notice::Windowed(probe));
                }
            }
        }
        let armed = self.arm_steady();
        for probe in Probe::ALL {
            if armed && self.budget.plan.is_steady(probe) && !self.maps.control.is_steady(probe) {
                self.generations += 1;
                self.samplers.control.set_generation(probe, self.generations);
            }
        }
    }

    fn hold_window(&mut self) {
        // The odd numbers are left for the second parts.
        self.windows += 2;
        let has_malloc = self.budget.plan.is_windowed(Probe::Malloc);
        // Attaching can take longer than the watchdog's short timeout.
        let is_watched = has_malloc && !self.has_risky_probe() && self.watch_switches(true);
        let (id, began_ns) = (self.windows, sys::now_ns());
        let trap_timer = id / 2 % WINDOWS_PER_TRAP_TIMER == 1 && has_malloc;
        let before = self.maps.costs();

        let (control, plan) = (&mut self.samplers.control, &self.budget.plan);
        Probe::ALL
            .into_iter()
            .for_each(|own| control.set_tight_gap(own, self.meter.tight_gap_ns(own)));
        control.set_window_armed(true);
        let mut whole =
            self.arming.hold(control, SHORT_TIMEOUT_MS, |defined| match defined.probe {
                Probe::TrapTimer => trap_timer,
                Probe::Returns => plan.pairs_calls(),
                probe => plan.is_steady(probe) || (plan.is_in_window(probe) && !defined.exit),
            });
        // The programs go by the clock, so the window's length does not depend on when we wake.
        let open_ns = sys::now_ns() + SETTLE_NS;
        let close_ns = open_ns + plan.window_ns();
        control.set_window(id, open_ns, close_ns);
        let closed_ns = self.await_close((open_ns, close_ns), &before);
        let with_blocks =
            self.budget.plan.has_part_for_blocks().then(|| (self.maps.costs(), self.seek_blocks()));
        if self.budget.plan.pairs_calls() || with_blocks.is_some() {
            self.arming.wake_reader();
        }
        whole &= self.arm_steady();
        self.samplers.control.set_window_armed(false);
        let (after, returns_share) = with_blocks.unzip();
        let after = after.unwrap_or_else(|| self.maps.costs());
        self.samplers.control.set_window(id, closed_ns, closed_ns);

        self.watch_switches(false);
        // A thread that has not switched since then would have had a CPU sample.
        let since_ns = began_ns.saturating_sub(2 * self.budget.settings().cpu_period_ns);
        let (cpus, mut steady_shares) = self.meter.window(
            &before,
            &after,
            (open_ns, closed_ns),
            is_watched.then_some(since_ns),
        );
        steady_shares[Probe::Returns as usize] += returns_share.unwrap_or(0.0);
        let period = self.budget.plan.window_held(sys::now_ns(), &steady_shares);
        if whole {
            self.unbooked.armed_ns += sys::now_ns() - began_ns;
            self.arming.notify(Notice::Window(Window { id, cpus, closed_ns, period }));
        }
    }

    /// Goes on with the returns armed too. No count comes of that. Gives the share of a CPU that it took.
    fn seek_blocks(&mut self) -> f64 {
        let (control, plan) = (&mut self.samplers.control, &self.budget.plan);
        self.arming.hold(control, SHORT_TIMEOUT_MS, |defined| match defined.probe {
            Probe::TrapTimer => false,
            probe => plan.is_steady(probe) || !defined.exit || probe == Probe::Returns,
        });
        let (before, open_ns) = (self.maps.costs(), sys::now_ns());
        let (close_ns, mut cost_ns) = (open_ns + LONGEST_WINDOW_NS, 0.0);
        control.set_window(self.windows + 1, open_ns, close_ns);
        while sys::now_ns() < close_ns && !plan.cuts_part_for_blocks(cost_ns) {
            sleep_until(sys::now_ns() + SHORTEST_WINDOW_NS / 2);
            cost_ns = self.meter.window_cost_ns(&before, &self.maps.costs());
        }
        cost_ns / (sys::now_ns() - open_ns) as f64
    }

    /// Gives the time at which the window closed. A long one is cut short if it meets a burst.
    fn await_close(&mut self, (open_ns, close_ns): (u64, u64), before: &[CpuCosts]) -> u64 {
        for check_ns in (open_ns..close_ns).step_by(2 * SHORTEST_WINDOW_NS as usize).skip(1) {
            sleep_until(check_ns);
            if self.budget.plan.cuts_window(self.meter.window_cost_ns(before, &self.maps.costs())) {
                let close_ns = close_ns.min(sys::now_ns());
                self.samplers.control.set_window(self.windows, open_ns, close_ns);
                return close_ns;
            }
        }
        sleep_until(close_ns);
        close_ns
    }

    /// False if that failed.
    fn watch_switches(&mut self, watch: bool) -> bool {
        let began_ns = sys::thread_cpu_ns();
        let is_done = self.switches.as_mut().is_some_and(|hook| hook.set_attached(watch).is_ok());
        // It is a part of the window's price, and so not of our own time.
        let cost_ns = sys::thread_cpu_ns() - began_ns;
        self.arming.cpu_ns += cost_ns;
        self.own_cpu_ns += cost_ns;
        is_done
    }

    /// The costs since the last call.
    fn measure(&mut self) -> Costs {
        let (own_cpu_ns, cpus) = (sys::process_cpu_ns(), self.maps.costs());
        let mut costs = self.meter.read(cpus, self.samplers.fault_period());
        costs.add(&std::mem::take(&mut self.unbooked));
        costs.own_ns =
            (own_cpu_ns - std::mem::replace(&mut self.own_cpu_ns, own_cpu_ns)) as f64 / self.cpus;
        // Arming takes a CPU from the target, and locks its address space for part of that time.
        costs.arming_ns =
            std::mem::take(&mut self.arming.cpu_ns) as f64 * (1.0 / self.cpus).max(0.25);
        costs
    }

    fn account(&mut self) {
        let now_ns = sys::now_ns();
        let elapsed_ns = (now_ns - std::mem::replace(&mut self.accounted_ns, now_ns)).max(1);
        let mut costs = self.measure();
        if self.maps.control.is_recording() {
            self.recorded_ns += elapsed_ns;
            let sleepers_ns = self.sleepers_ns.swap(0, Relaxed) as f64 / self.cpus;
            self.budget.account(now_ns, elapsed_ns as f64, &costs, sleepers_ns);
            let settings = self.budget.settings();
            costs.faults_estimated =
                settings.fault_counting != Counting::Always || settings.fault_spacing != 0;
            self.apply_settings();
        } else {
            // The start and the end are no overhead, but the last windows still need their measure.
            costs = Costs { armed_ns: costs.armed_ns, ..Costs::default() };
        }
        self.hold_steady();
        let traps_ns = Probe::ALL
            .map(|probe| [false, true].map(|exit| self.meter.trap_ns(probe, exit) as u32));
        self.arming.notify(Notice::Accounted(Box::new((costs, self.budget.settings(), traps_ns))));
    }
}
