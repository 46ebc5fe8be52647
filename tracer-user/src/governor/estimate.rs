//! From the hits of one window to the events that it stands for.

use stalltrace_common::control::Lane;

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

/// One CPU's part of a window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuWindow {
    /// The time that the probes left to the target: how long its hits would have taken untraced.
    pub free_ns: f64,
    /// So little was left that it cannot be told from the error of the trap's cost.
    pub dense: bool,
}

impl CpuWindow {
    /// `probes_ns` is the cost of all the hits: their traps and our programs.
    pub fn new(length_ns: f64, hits: u64, probes_ns: f64, trap_ns: f64) -> CpuWindow {
        let (hits, left_ns) = (hits as f64, length_ns - probes_ns);
        let least_ns = hits * (trap_ns / 8.0).max(50.0);
        CpuWindow { free_ns: left_ns.max(least_ns), dense: left_ns < hits * trap_ns / 4.0 }
    }
}

#[derive(Clone, Debug)]
pub struct Window {
    pub id: u32,
    pub cpus: Vec<CpuWindow>,
    /// The lanes that it armed, each with the time from which it stands for that lane.
    pub lanes: Vec<(Lane, u64)>,
    pub closed_ns: u64,
    /// The end of the period in which it was placed at random.
    pub until_ns: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_comes_out_as_it_was_untraced() {
        // A call every 3 µs, slowed by 2 µs each, fits 400 times into 2 ms.
        let cpu = CpuWindow::new(2e6, 400, 400.0 * 2000.0, 1400.0);
        assert_eq!((cpu.free_ns / 400.0, cpu.dense), (3000.0, false));
    }

    #[test]
    fn a_tight_loop_is_dense_and_never_infinite() {
        let cpu = CpuWindow::new(2e6, 1000, 2.1e6, 1600.0);
        assert_eq!((cpu.free_ns / 1000.0, cpu.dense), (200.0, true));
    }
}
