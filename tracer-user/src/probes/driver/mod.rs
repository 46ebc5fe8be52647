//! The real-time thread that carries out the governor's plan.

mod arming;
mod clockwork;

use super::programs::Maps;
use super::samplers::Samplers;
use super::uprobes::Probe;
use super::warden::Warden;
use crate::governor::{Activity, LaneCosts, TrapCosts, Window};
use arming::Arming;
use clockwork::Clockwork;
use stalltrace_common::control::{LANES, Lane};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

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
    Costs(Box<Costs>),
}

#[derive(Clone, Copy, Default)]
pub struct Costs {
    /// Time taken from the target since the start.
    pub overhead_ns: f64,
    /// Its parts: the tracer's own CPU time, arming, and each lane.
    pub own_ns: f64,
    pub arming_ns: f64,
    pub lanes_ns: LaneCosts,
    /// What the rates of sampling are divided by; 0 without a budget.
    pub thinning: u64,
    /// Some page faults went by without a stack of their own.
    pub faults_estimated: bool,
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
        let arming = Arming::new(maps.clone(), warden, warden_pid.clone(), outbox);
        let clockwork = Clockwork::new(maps, arming, samplers, &settings);
        Driver {
            orders,
            notices,
            warden_pid,
            thread: Some(thread::spawn(move || clockwork.run(&inbox))),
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
