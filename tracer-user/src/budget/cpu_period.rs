//! How far apart CPU samples are, before thinning.

use super::DEFAULT_BUDGET;

/// Odd periods, so as not to fall into step with the target's timers.
const USUAL_NS: u64 = 5_030_000;
const FINEST_NS: u64 = 1_130_000;
const COARSEST_NS: u64 = 101_000_000;
const ENOUGH_SAMPLES: u32 = 40;

pub struct CpuPeriod {
    usual_ns: u64,
    period_ns: u64,
    /// Samples lately, and those of them in a slow path that no probe was timing.
    samples: u32,
    slow_samples: u32,
}

impl CpuPeriod {
    /// Samples take about a tenth of the budget, or half of it if they are the `main_source`.
    pub fn new(budget: Option<f64>, main_source: bool) -> CpuPeriod {
        let budget = budget.unwrap_or(1.0) * if main_source { 5.0 } else { 1.0 };
        let usual_ns =
            ((USUAL_NS as f64 * DEFAULT_BUDGET / budget) as u64).clamp(FINEST_NS, COARSEST_NS);
        CpuPeriod { usual_ns, period_ns: usual_ns, samples: 0, slow_samples: 0 }
    }

    pub fn period_ns(&self) -> u64 {
        self.period_ns
    }

    /// Takes new samples, and gives the period if it is to change. Where short calls of a slow
    /// path take a fifth of the CPU time, only finer samples tell a long call from a run of them.
    pub fn adapt(&mut self, samples: u32, slow_samples: u32) -> Option<u64> {
        self.samples += samples;
        self.slow_samples += slow_samples;
        if self.samples < ENOUGH_SAMPLES {
            return None;
        }
        let is_dense =
            std::mem::take(&mut self.slow_samples) * 5 > std::mem::take(&mut self.samples);
        let period_ns = if is_dense { (self.usual_ns / 3).max(FINEST_NS) } else { self.usual_ns };
        (std::mem::replace(&mut self.period_ns, period_ns) != period_ns).then_some(period_ns)
    }
}
