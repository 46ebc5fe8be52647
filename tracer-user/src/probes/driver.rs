//! The real-time thread that carries out the governor's plan.

use super::control::Knob;
use super::meter::Meter;
use super::programs::Maps;
use super::samplers::Samplers;
use super::uprobes::Probe;
use super::warden::{Armed, Warden};
use crate::governor::{Activity, Pacer, Plan, TrapCosts, WINDOW_NS, Window};
use crate::sys;
use stalltrace_common::control::{CpuCosts, LANES, Lane};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// The longest that a steady probe can be hot before it is disarmed.
const TICK_NS: u64 = 20_000_000;
/// Lets a thread that we displaced get back onto its CPU before the window opens.
const SETTLE_NS: u64 = 40_000;
const WINDOWS_PER_ECHO: u32 = 4;

/// Whose address spaces get the breakpoints.
#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    /// Those of these threads.
    Tasks(Vec<u32>),
    /// Of all that map the file. The programs ignore the others, who still pay for the trap.
    Host,
}

pub enum Order {
    /// Nothing is armed before this.
    Arm,
    Add(Vec<Probe>),
    Remove(Lane),
    Scope(Scope),
    CpuPeriodNs(u64),
    /// Answered once all earlier orders are carried out.
    Confirm(mpsc::Sender<()>),
}

pub enum Notice {
    Window(Window),
    /// The lane is no longer steady.
    Windowed(Lane),
    /// No probe was armed for some time, because the tracer was stopped or starved.
    Interrupted,
    Warning(String),
    Costs(Costs),
}

#[derive(Clone, Copy, Default)]
pub struct Costs {
    /// Time taken from the target since the start.
    pub overhead_ns: f64,
    /// Time that windows have been armed since the start.
    pub armed_ns: u64,
    /// What the targets have done between windows, while malloc needed those.
    pub between_windows: Activity,
    /// For each lane, the cost of a trap at its entry and at its exit.
    pub traps_ns: [[u32; 2]; LANES],
}

pub struct Settings {
    /// `None` keeps everything armed.
    pub budget: Option<f64>,
    pub pair_calls: bool,
    pub traps: TrapCosts,
}

pub struct Driver {
    orders: mpsc::Sender<Order>,
    pub notices: mpsc::Receiver<Notice>,
    warden_pid: Arc<AtomicU32>,
    thread: Option<JoinHandle<()>>,
}

impl Driver {
    pub fn start(
        maps: Arc<Maps>,
        warden: Warden,
        samplers: Samplers,
        settings: Settings,
    ) -> Driver {
        let ((orders, inbox), (outbox, notices)) = (mpsc::channel(), mpsc::channel());
        let warden_pid = Arc::new(AtomicU32::new(warden.pid()));
        let budget = settings.budget.unwrap_or(f64::INFINITY);
        let state = State {
            plan: Plan::new(budget, settings.pair_calls, fastrand::u64(..)),
            pacers: settings.budget.map(Pacers::new),
            meter: Meter::new(&maps, settings.traps),
            cpus: aya::util::online_cpus().map_or(1, |cpus| cpus.len()) as f64,
            maps,
            warden,
            warden_pid: warden_pid.clone(),
            samplers,
            outbox,
            probes: Vec::new(),
            scope: Scope::Tasks(Vec::new()),
            armed: false,
            held: Vec::new(),
            spells: 0,
            windows: 0,
            costs: Costs::default(),
            last_ns: sys::now_ns(),
            own_cpu_ns: sys::process_cpu_ns(),
        };
        Driver {
            orders,
            notices,
            warden_pid,
            thread: Some(thread::spawn(move || state.run(&inbox))),
        }
    }

    pub fn order(&self, order: Order) {
        // The thread ends only when told to.
        let _ = self.orders.send(order);
    }

    /// Waits until all orders have been carried out.
    pub fn settle(&self) {
        let (done, confirmed) = mpsc::channel();
        self.order(Order::Confirm(done));
        let _ = confirmed.recv();
    }

    pub fn warden_pid(&self) -> u32 {
        self.warden_pid.load(Relaxed)
    }

    /// Disarms everything. Notices that were sent can still be read.
    pub fn stop(&mut self) {
        self.orders = mpsc::channel().0;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.stop();
    }
}

struct Pacers {
    wait_stacks: Pacer,
    waker_stacks: Pacer,
    page_faults: Pacer,
}

impl Pacers {
    fn new(budget: f64) -> Pacers {
        Pacers {
            wait_stacks: Pacer::new(0.10 * budget, (100_000, 2_000_000_000)),
            waker_stacks: Pacer::new(0.08 * budget, (100_000, 200_000_000)),
            page_faults: Pacer::new(0.04 * budget, (4, 1 << 16)),
        }
    }
}

struct State {
    maps: Arc<Maps>,
    plan: Plan,
    pacers: Option<Pacers>,
    meter: Meter,
    cpus: f64,
    warden: Warden,
    warden_pid: Arc<AtomicU32>,
    samplers: Samplers,
    outbox: mpsc::Sender<Notice>,
    probes: Vec<Probe>,
    scope: Scope,
    armed: bool,
    held: Vec<Armed>,
    spells: u64,
    windows: u32,
    costs: Costs,
    last_ns: u64,
    own_cpu_ns: u64,
}

impl State {
    fn run(mut self, inbox: &mpsc::Receiver<Order>) {
        sys::process::make_thread_urgent();
        loop {
            let due = [self.plan.next_window_ns(), self.plan.period_end_ns()].into_iter().flatten();
            let due_ns = due.fold(self.last_ns + TICK_NS, u64::min);
            match inbox.recv_timeout(Duration::from_nanos(due_ns.saturating_sub(sys::now_ns()))) {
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
        self.hold(Vec::new());
    }

    fn notify(&self, notice: Notice) {
        // Nobody listens once the recording has failed.
        let _ = self.outbox.send(notice);
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Arm => self.armed = true,
            Order::Add(probes) => {
                for probe in &probes {
                    self.plan.add(probe.lane);
                    self.meter.add(*probe);
                }
                self.probes.extend(probes);
            }
            Order::Remove(lane) => self.probes.retain(|probe| probe.lane != lane),
            Order::Scope(scope) => self.scope = scope,
            Order::CpuPeriodNs(period_ns) => self.samplers.set_cpu_period(&self.maps, period_ns),
            Order::Confirm(done) => drop(done.send(())),
        }
        self.hold_steady();
    }

    fn armed(&self, wanted: impl Fn(&Probe) -> bool) -> Vec<Armed> {
        let tasks = match &self.scope {
            Scope::Tasks(tasks) => tasks.as_slice(),
            Scope::Host => &[0],
        };
        let probes = self.probes.iter().filter(|probe| self.armed && wanted(probe));
        probes.flat_map(|probe| tasks.iter().map(|&task| Armed { probe: probe.id, task })).collect()
    }

    /// A lane counts as steady only while all its probes are armed.
    fn hold_steady(&mut self) {
        for lane in Lane::UPROBES.into_iter().filter(|lane| self.plan.is_windowed(*lane)) {
            if self.maps.knobs.get(Knob::steady(lane)) != 0 {
                self.maps.knobs.set(Knob::steady(lane), 0u64);
                self.notify(Notice::Windowed(lane));
            }
        }
        self.hold(self.armed(|probe| self.plan.is_steady(probe.lane)));
        for lane in Lane::UPROBES {
            if self.plan.is_steady(lane) && self.maps.knobs.get(Knob::steady(lane)) == 0 {
                self.spells += 1;
                self.maps.knobs.set(Knob::steady(lane), self.spells);
            }
        }
    }

    /// Makes these the armed probes. False if the warden had died.
    fn hold(&mut self, wanted: Vec<Armed>) -> bool {
        let outcome = if wanted == self.held {
            if self.held.is_empty() { Ok(()) } else { self.warden.heartbeat() }
        } else {
            self.maps.knobs.set(Knob::PATCHING, true);
            let reply = self.warden.hold(&wanted);
            self.maps.knobs.set(Knob::PATCHING, false);
            self.held = wanted;
            reply.map(|reply| {
                // It takes a CPU from the target, and locks its address space for part of that.
                let cost_ns = reply.cpu_ns as f64 * (1.0 / self.cpus).max(0.25);
                if self.maps.knobs.get(Knob::RECORDING) != 0 {
                    self.plan.charge_arming(cost_ns);
                    self.costs.overhead_ns += cost_ns;
                }
                if reply.error != 0 {
                    let error = std::io::Error::from_raw_os_error(reply.error as i32);
                    self.notify(Notice::Warning(format!("a probe could not be armed: {error}")));
                }
            })
        };
        if outcome.is_err() {
            self.replace_warden();
        }
        outcome.is_ok()
    }

    fn replace_warden(&mut self) {
        self.notify(Notice::Interrupted);
        self.held.clear();
        for lane in Lane::UPROBES {
            self.maps.knobs.set(Knob::steady(lane), 0u64);
        }
        match self.warden.restart() {
            Ok(()) => self.warden_pid.store(self.warden.pid(), Relaxed),
            Err(error) => {
                self.probes.clear();
                self.notify(Notice::Warning(format!(
                    "allocations are no longer traced: {error:#}"
                )));
            }
        }
    }

    fn hold_window(&mut self) {
        self.windows += 1;
        let echo = self.windows % WINDOWS_PER_ECHO == 1 && self.plan.is_windowed(Lane::Malloc);
        let wanted = self.armed(|probe| match probe.lane {
            Lane::Echo => echo,
            lane => self.plan.is_steady(lane) || !probe.exit || lane == Lane::Returns,
        });
        let (maps, began_ns) = (self.maps.clone(), sys::now_ns());
        let before = maps.costs();
        self.note_activity(&before);
        maps.knobs.set(Knob::WINDOW_ARMED, true);
        let mut whole = self.hold(wanted);
        // The programs go by the clock, so the window's length does not depend on when we wake.
        let open_ns = sys::now_ns() + SETTLE_NS;
        maps.knobs.set(Knob::WINDOW_OPEN_NS, open_ns);
        maps.knobs.set(Knob::WINDOW, self.windows);
        maps.knobs.set(Knob::WINDOW_CLOSE_NS, open_ns + WINDOW_NS);
        thread::sleep(Duration::from_nanos((open_ns + WINDOW_NS).saturating_sub(sys::now_ns())));
        whole &= self.hold(self.armed(|probe| self.plan.is_steady(probe.lane)));
        maps.knobs.set(Knob::WINDOW_ARMED, false);

        let after = maps.costs();
        maps.knobs.set(Knob::WINDOW_OPEN_NS, open_ns + WINDOW_NS);
        self.meter.activity(&after, sys::now_ns());
        let (cpus, steady_shares) = self.meter.window(&before, &after, open_ns);
        let (lanes, until_ns) = self.plan.window_held(sys::now_ns(), &steady_shares);
        if whole {
            self.costs.armed_ns += sys::now_ns() - began_ns;
            let (id, closed_ns) = (self.windows, open_ns + WINDOW_NS);
            self.notify(Notice::Window(Window { id, cpus, lanes, closed_ns, until_ns }));
        }
    }

    fn note_activity(&mut self, cpus: &[CpuCosts]) {
        let (new, sum) = (self.meter.activity(cpus, sys::now_ns()), &mut self.costs.between_windows);
        if self.plan.is_windowed(Lane::Malloc) {
            sum.wall_ns += new.wall_ns;
            sum.busy_ns += new.busy_ns;
            sum.sleeps += new.sleeps;
        }
    }

    fn account(&mut self) {
        let (now_ns, own_cpu_ns) = (sys::now_ns(), sys::process_cpu_ns());
        let elapsed_ns = (now_ns - std::mem::replace(&mut self.last_ns, now_ns)).max(1) as f64;
        let own_ns =
            (own_cpu_ns - std::mem::replace(&mut self.own_cpu_ns, own_cpu_ns)) as f64 / self.cpus;
        let cpus = self.maps.costs();
        self.note_activity(&cpus);
        let costs = self.meter.read(cpus);
        if self.maps.knobs.get(Knob::RECORDING) != 0 {
            let cost = |lane: Lane| costs[lane as usize];
            let total_ns = costs.iter().sum::<f64>() + own_ns;
            let uprobes_ns: f64 = Lane::UPROBES.into_iter().map(cost).sum();
            self.costs.overhead_ns += total_ns;
            if let Some(pacers) = &mut self.pacers {
                self.plan.account(now_ns, elapsed_ns, &costs, total_ns - uprobes_ns);
                let (knobs, spacing) =
                    (&self.maps.knobs, |p: &mut Pacer, lane| p.account(elapsed_ns, cost(lane)));
                knobs.set(Knob::STACK_GAP_NS, spacing(&mut pacers.wait_stacks, Lane::WaitStacks));
                knobs.set(Knob::WAKE_GAP_NS, spacing(&mut pacers.waker_stacks, Lane::WakerStacks));
                self.samplers.set_fault_spacing(spacing(&mut pacers.page_faults, Lane::PageFaults));
            }
        }
        self.hold_steady();
        for lane in Lane::UPROBES {
            self.costs.traps_ns[lane as usize] =
                [false, true].map(|exit| self.meter.trap_ns(lane, exit) as u32);
        }
        self.notify(Notice::Costs(self.costs));
    }
}
