//! The real-time thread that carries out the budget's decisions. On busy CPUs an ordinary thread
//! would disarm milliseconds late.

mod arming;
mod arming_loop;

use super::hooks::Hook;
use super::maps::Maps;
use super::samplers::Samplers;
use super::uprobes::Definition;
use super::watchdog::Watchdog;
use crate::budget::{Budget, Costs, Settings, TrapCosts, Window};
use arming::Arming;
use arming_loop::ArmingLoop;
use rustix::event::{EventfdFlags, eventfd};
use stalltrace_common::control::{PROBES, Probe};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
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
    Add(Vec<Definition>),
    Remove(Probe),
    /// Removes the definitions with these ids.
    Forget(Vec<u32>),
    /// Disarms all for good.
    Withdraw,
    Scope(Scope),
    CpuPeriodNs(u64),
    /// Something new has been running since this time, and is to have a window.
    FollowBurst(u64),
    /// This share of a CPU is not to be planned with.
    Reserve(f64),
    /// Sample densely for a while, as far as savings allow.
    Lift,
    /// Whether the allocator's returns are to be armed, to learn the addresses of blocks.
    SeekBlocks(bool),
    /// Nothing is armed or sampled from the one to the other.
    Pause,
    Resume,
    /// Answered once all earlier orders are carried out.
    Confirm(mpsc::Sender<()>),
}

pub enum Notice {
    Window(Window),
    /// The probe is no longer steady.
    Windowed(Probe),
    /// No probe was armed for some time, because the tracer was stopped or starved.
    Interrupted,
    /// All probes were withdrawn, since a debugger has attached to this process.
    Debugged(u32),
    NotArmed(String),
    Warning(String),
    /// The costs since the last of these, and what follows from them.
    Accounted(Box<(Costs, Settings, TrapsNs)>),
}

/// For each probe, the cost of a trap at its entry and at its exit.
pub type TrapsNs = [[u32; 2]; PROBES];

pub struct Driver {
    orders: mpsc::Sender<Order>,
    pub notices: mpsc::Receiver<Notice>,
    /// Written to when a window of paired calls closes.
    pub closed_windows: Arc<OwnedFd>,
    watchdog_pid: Arc<AtomicU32>,
    /// Not an order, since that would wake the thread.
    sleepers_ns: Arc<AtomicU64>,
    thread: Option<JoinHandle<()>>,
}

impl Driver {
    pub fn start(
        maps: Arc<Maps>,
        watchdog: Watchdog,
        samplers: Samplers,
        switches: Option<Hook>,
        budget: Budget,
        traps: TrapCosts,
    ) -> std::io::Result<Driver> {
        let ((orders, inbox), (outbox, notices)) = (mpsc::channel(), mpsc::channel());
        let watchdog_pid = Arc::new(AtomicU32::new(watchdog.pid()));
        let closed_windows = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let arming = Arming::new(watchdog, watchdog_pid.clone(), outbox, closed_windows.clone());
        let sleepers_ns = Arc::new(AtomicU64::new(0));
        let arming_loop =
            ArmingLoop::new(maps, arming, samplers, switches, budget, traps, sleepers_ns.clone());
        Ok(Driver {
            orders,
            notices,
            closed_windows,
            watchdog_pid,
            sleepers_ns,
            thread: Some(thread::spawn(move || arming_loop.run(&inbox))),
        })
    }

    pub fn order(&self, order: Order) {
        // The thread ends only when told to.
        let _ = self.orders.send(order);
    }

    /// Books CPU time that the tracer spent on long waits.
    pub fn charge_sleepers(&self, cost_ns: u64) {
        self.sleepers_ns.fetch_add(cost_ns, Relaxed);
    }

    /// Waits until all orders have been carried out.
    pub fn settle(&self) {
        let (done, confirmed) = mpsc::channel();
        self.order(Order::Confirm(done));
        let _ = confirmed.recv();
    }

    pub fn watchdog_pid(&self) -> u32 {
        self.watchdog_pid.load(Relaxed)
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
