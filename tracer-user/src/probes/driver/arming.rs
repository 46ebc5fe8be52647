//! Which breakpoints are set, and where.

use super::{Notice, Scope};
use crate::probes::control::Knob;
use crate::probes::programs::Maps;
use crate::probes::uprobes::Probe;
use crate::probes::warden::{Armed, Warden};
use crate::sys;
use stalltrace_common::control::Lane;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

const MOST_RESTARTS: u32 = 50;

pub struct Arming {
    pub probes: Vec<Probe>,
    pub scope: Scope,
    /// Nothing is armed until this is set.
    pub allowed: bool,
    /// The warden's CPU time since this was last taken.
    pub cpu_ns: u64,
    maps: Arc<Maps>,
    warden: Warden,
    warden_pid: Arc<AtomicU32>,
    held: Vec<Armed>,
    /// When the warden last heard from us, and how long it was to wait then.
    promised: (u64, u32),
    restarts: u32,
    outbox: mpsc::Sender<Notice>,
}

impl Arming {
    pub fn new(
        maps: Arc<Maps>,
        warden: Warden,
        warden_pid: Arc<AtomicU32>,
        outbox: mpsc::Sender<Notice>,
    ) -> Arming {
        let (probes, scope, held) = (Vec::new(), Scope::Tasks(Vec::new()), Vec::new());
        Arming {
            probes,
            scope,
            allowed: false,
            cpu_ns: 0,
            maps,
            warden,
            warden_pid,
            held,
            promised: (0, 0),
            restarts: 0,
            outbox,
        }
    }

    pub fn notify(&self, notice: Notice) {
        // Nobody listens once the recording has failed.
        let _ = self.outbox.send(notice);
    }

    /// Arms the wanted probes and no others. False if the warden had died, and all were off.
    pub fn hold(&mut self, patience_ms: u32, wanted: impl Fn(&Probe) -> bool) -> bool {
        let tasks = match &self.scope {
            Scope::Tasks(tasks) => tasks.as_slice(),
            Scope::Host => &[0],
        };
        // The hottest lanes come first, and are to trap no longer than they must.
        let probes = self.probes.iter().rev().filter(|probe| self.allowed && wanted(probe));
        let wanted: Vec<Armed> = probes
            .flat_map(|probe| tasks.iter().map(|&task| Armed { probe: probe.id, task }))
            .collect();
        // Each word wakes the warden, so it gets one only when a third of its patience is gone.
        let (now_ns, promised) = (sys::now_ns(), self.promised);
        let is_due = promised.1 != patience_ms
            || now_ns - promised.0 > u64::from(patience_ms) * 1_000_000 / 3;
        let alive = match wanted == self.held {
            true if self.held.is_empty() || !is_due => return true,
            true => self.warden.heartbeat(patience_ms).is_ok(),
            false => self.change(wanted, patience_ms).is_ok(),
        };
        self.promised = (now_ns, patience_ms);
        if !alive {
            self.replace_warden();
        }
        alive
    }

    fn change(&mut self, wanted: Vec<Armed>, patience_ms: u32) -> std::io::Result<()> {
        self.maps.knobs.set(Knob::PATCHING, true);
        let reply = self.warden.hold(&wanted, patience_ms);
        self.maps.knobs.set(Knob::PATCHING, false);
        self.held = wanted;
        let reply = reply?;
        self.cpu_ns += reply.cpu_ns;
        if reply.error != 0 {
            let error = std::io::Error::from_raw_os_error(reply.error as i32);
            self.notify(Notice::Warning(format!("a probe could not be armed: {error}")));
        }
        Ok(())
    }

    fn replace_warden(&mut self) {
        self.notify(Notice::Interrupted);
        self.held.clear();
        for lane in Lane::UPROBES {
            self.maps.knobs.set(Knob::steady(lane), 0u64);
        }
        self.restarts += 1;
        let restarted = match self.restarts {
            ..=MOST_RESTARTS => self.warden.restart(),
            _ => Err(anyhow::anyhow!("the tracer was stopped or starved {MOST_RESTARTS} times")),
        };
        match restarted {
            Ok(()) => self.warden_pid.store(self.warden.pid(), Relaxed),
            Err(error) => {
                self.probes.clear();
                self.notify(Notice::Warning(format!(
                    "allocations are no longer traced: {error:#}"
                )));
            }
        }
    }
}
