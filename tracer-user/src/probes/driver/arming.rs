//! Which breakpoints are set, and where.

use super::{Notice, Scope};
use crate::probes::control::SamplingControl;
use crate::probes::uprobes::Definition;
use crate::probes::watchdog::{Armed, Watchdog};
use crate::sys;
use stalltrace_common::control::Probe;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

const MOST_RESTARTS: u32 = 50;

pub struct Arming {
    pub probes: Vec<Definition>,
    pub scope: Scope,
    /// Nothing is armed until this is set.
    pub allowed: bool,
    /// The watchdog's CPU time since this was last taken.
    pub cpu_ns: u64,

    watchdog: Watchdog,
    watchdog_pid: Arc<AtomicU32>,
    held: Vec<Armed>,
    /// When the watchdog last heard from us, and how long it was to wait then.
    promised: (u64, u32),
    restarts: u32,
    outbox: mpsc::Sender<Notice>,
    closed_windows: Arc<OwnedFd>,
}

impl Arming {
    pub fn new(
        watchdog: Watchdog,
        watchdog_pid: Arc<AtomicU32>,
        outbox: mpsc::Sender<Notice>,
        closed_windows: Arc<OwnedFd>,
    ) -> Arming {
        let (probes, scope, held) = (Vec::new(), Scope::Tasks(Vec::new()), Vec::new());
        Arming {
            probes,
            scope,
            allowed: false,
            cpu_ns: 0,
            watchdog,
            watchdog_pid,
            held,
            promised: (0, 0),
            restarts: 0,
            outbox,
            closed_windows,
        }
    }

    pub fn notify(&self, notice: Notice) {
        // Nobody listens once the recording has failed.
        let _ = self.outbox.send(notice);
    }

    /// The window's blocks must be read before their places can be given to others.
    pub fn wake_reader(&self) {
        // Its counter cannot fill up in any recording.
        let _ = rustix::io::write(&self.closed_windows, &1u64.to_ne_bytes());
    }

    /// Arms the wanted probes and no others. False if the watchdog had died, and all were off.
    pub fn hold(
        &mut self,
        control: &mut SamplingControl,
        timeout_ms: u32,
        wanted: impl Fn(&Definition) -> bool,
    ) -> bool {
        let tasks = match &self.scope {
            Scope::Tasks(tasks) => tasks.as_slice(),
            Scope::Host => &[0],
        };
        // The hottest probes come first, and are to trap no longer than they must.
        let probes = self.probes.iter().rev().filter(|probe| self.allowed && wanted(probe));
        let wanted: Vec<Armed> = probes
            .flat_map(|probe| {
                tasks.iter().map(|&task| Armed {
                    probe: probe.id,
                    task,
                    is_link: probe.anchor.is_none().into(),
                    anchor: probe.anchor.unwrap_or(0),
                })
            })
            .collect();
        // Each message wakes the watchdog, so it gets one only when a third of its timeout is gone.
        let (now_ns, promised) = (sys::now_ns(), self.promised);
        let is_due =
            promised.1 != timeout_ms || now_ns - promised.0 > u64::from(timeout_ms) * 1_000_000 / 3;
        let alive = match wanted == self.held {
            true if self.held.is_empty() || !is_due => return true,
            true => self.watchdog.heartbeat(timeout_ms).is_ok(),
            false => self.change(control, wanted, timeout_ms).is_ok(),
        };
        self.promised = (now_ns, timeout_ms);
        if !alive {
            self.replace_watchdog(control);
        }
        alive
    }

    fn change(
        &mut self,
        control: &mut SamplingControl,
        wanted: Vec<Armed>,
        timeout_ms: u32,
    ) -> std::io::Result<()> {
        control.set_patching(true);
        let reply = self.watchdog.hold(&wanted, timeout_ms);
        control.set_patching(false);
        self.held = wanted;
        let reply = reply?;
        self.cpu_ns += reply.cpu_ns;
        if reply.error != 0 {
            let error = std::io::Error::from_raw_os_error(reply.error as i32);
            self.notify(Notice::NotArmed(format!("a probe could not be armed: {error}")));
        }
        Ok(())
    }

    fn replace_watchdog(&mut self, control: &mut SamplingControl) {
        self.notify(Notice::Interrupted);
        self.held.clear();
        for probe in Probe::ALL {
            control.set_generation(probe, 0);
        }
        self.restarts += 1;
        let restarted = match self.restarts {
            ..=MOST_RESTARTS => self.watchdog.restart(),
            _ => Err(anyhow::anyhow!("the tracer was stopped or starved {MOST_RESTARTS} times")),
        };
        match restarted {
            Ok(()) => self.watchdog_pid.store(self.watchdog.pid(), Relaxed),
            Err(error) => {
                self.probes.clear();
                self.notify(Notice::NotArmed(format!(
                    "allocations are no longer traced: {error:#}"
                )));
            }
        }
    }
}
