//! From the hits of one window to the events that it stands for.

use serde::{Deserialize, Serialize};
use stalltrace_common::control::Probe;

/// What a uprobe's hit costs the target outside our program.
#[derive(Clone, Copy, Debug)]
pub struct TrapCosts {
    pub emulated_ns: f64,
    pub stepped_ns: f64,
}

impl TrapCosts {
    pub fn of(&self, stepped: bool) -> f64 {
        if stepped { self.stepped_ns } else { self.emulated_ns }
    }
}

/// What traced threads did over some time.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    pub wall_ns: f64,
    pub busy_ns: f64,
    pub sleeps: f64,
}

impl Activity {
    pub fn add(&mut self, other: Activity) {
        self.wall_ns += other.wall_ns;
        self.busy_ns += other.busy_ns;
        self.sleeps += other.sleeps;
    }

    pub fn since(self, earlier: Activity) -> Activity {
        Activity {
            wall_ns: self.wall_ns - earlier.wall_ns,
            busy_ns: self.busy_ns - earlier.busy_ns,
            sleeps: self.sleeps - earlier.sleeps,
        }
    }
}

/// What traced threads did on one CPU during a window.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observed {
    pub hits: u64,
    /// The cost of all the hits: their traps and our programs.
    pub probes_ns: f64,
    /// Their time on the CPU, that cost included.
    pub busy_ns: f64,
    pub sleeps: u64,
    /// Their reads and writes between the first hit and the last.
    pub io_calls: u64,
}

/// One CPU's part of a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CpuWindow {
    pub length_ns: f64,
    /// The time that the probes left: how long the window's events would have taken untraced.
    pub free_ns: f64,
    /// The part of it that traced threads ran for.
    pub busy_ns: f64,
    /// That is so little that it cannot be told from the error of the trap's cost.
    pub crowded: bool,
    pub hits: u64,
    pub sleeps: u64,
    #[serde(default)]
    pub io_calls: u64,
}

impl CpuWindow {
    pub fn new(length_ns: f64, seen: Observed, trap_ns: f64) -> CpuWindow {
        let Observed { hits, probes_ns, busy_ns, sleeps, io_calls } = seen;
        let least_ns = hits as f64 * (trap_ns / 8.0).max(50.0);
        CpuWindow {
            length_ns,
            free_ns: (length_ns - probes_ns).max(least_ns),
            busy_ns: (busy_ns - probes_ns).max(least_ns),
            crowded: busy_ns - probes_ns < hits as f64 * trap_ns / 4.0,
            hits,
            sleeps,
            io_calls,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Window {
    pub id: u32,
    pub cpus: Vec<CpuWindow>,
    pub closed_ns: u64,
    #[serde(flatten)]
    pub period: Period,
}

/// The time that a window stands for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Period {
    /// The probes that it armed, each with the time from which it stands for that probe.
    pub probes: Vec<(Probe, u64)>,
    pub until_ns: u64,
    /// A burst began at this time. What came before is the earlier windows' to stand for, and no more.
    pub cut_ns: Option<u64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy(hits: u64, probes_ns: f64) -> Observed {
        Observed { hits, probes_ns, busy_ns: 2e6, ..Observed::default() }
    }

    #[test]
    fn the_rate_comes_out_as_it_was_untraced() {
        // A call every 3 µs, slowed by 2 µs each, fits 400 times into 2 ms.
        let cpu = CpuWindow::new(2e6, busy(400, 400.0 * 2000.0), 1400.0);
        assert_eq!((cpu.free_ns / 400.0, cpu.crowded), (3000.0, false));
    }

    #[test]
    fn a_tight_loop_is_crowded_and_never_infinite() {
        let cpu = CpuWindow::new(2e6, busy(1000, 2.1e6), 1600.0);
        assert_eq!((cpu.free_ns / 1000.0, cpu.crowded), (200.0, true));
    }

    #[test]
    fn it_is_crowded_too_if_it_had_only_part_of_the_cpu() {
        assert!(CpuWindow::new(2e6, Observed { busy_ns: 1e6, ..busy(500, 1e6) }, 1600.0).crowded);
    }
}
