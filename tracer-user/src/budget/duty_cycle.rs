//! The one way in which work that is too costly to run all the time is rationed: it runs for a short
//! window, the window's cost is counted, and the next waits until the allowance has paid for it.
//!
//! The uprobes, the scheduler's hooks and the counting of page faults each have a [`DutyCycle`].

use super::bucket::Bucket;
use std::ops::Range;

/// The plain mean of the first values, and then a moving one over about `most` of them.
pub struct Mean {
    value: f64,
    count: f64,
    most: f64,
}

impl Mean {
    pub fn of_last(most: u32) -> Mean {
        Mean { value: 0.0, count: 0.0, most: most.into() }
    }

    pub fn add(&mut self, value: f64) {
        self.count = (self.count + 1.0).min(self.most);
        self.value += (value - self.value) / self.count;
    }

    pub fn get(&self) -> f64 {
        self.value
    }

    pub fn clear(&mut self) {
        (self.value, self.count) = (0.0, 0.0);
    }
}

/// How fast a debt is paid back, and savings are spent: over so many windows, or within so long if
/// that is sooner. All at once would leave a long gap after each costly window.
#[derive(Clone, Copy)]
pub struct Repayment {
    pub windows: f64,
    pub within_ns: f64,
}

impl Repayment {
    /// Each window pays only for itself.
    pub const NEVER: Repayment = Repayment { windows: f64::INFINITY, within_ns: f64::INFINITY };
}

pub struct DutyCycle {
    pub credit: Bucket,
    /// What a window costs.
    pub mean_cost_ns: Mean,
    /// What the present one has cost so far.
    cost_ns: f64,
    repayment: Repayment,
    window_at_ns: Option<u64>,
    pub random: fastrand::Rng,
}

impl DutyCycle {
    pub fn new(credit: Bucket, mean_cost_ns: Mean, repayment: Repayment, seed: u64) -> DutyCycle {
        let random = fastrand::Rng::with_seed(seed);
        DutyCycle { credit, mean_cost_ns, cost_ns: 0.0, repayment, window_at_ns: None, random }
    }

    /// Places the next window at one of the times in `starts_ns` that are `step_ns` apart. The choice
    /// is random, so that windows are a fair sample and do not fall into step with the target.
    pub fn schedule(&mut self, starts_ns: Range<u64>, step_ns: u64) {
        let steps = (starts_ns.end.saturating_sub(starts_ns.start) / step_ns).max(1);
        self.window_at_ns = Some(starts_ns.start + self.random.u64(..steps) * step_ns);
    }

    /// `None` from the opening of one window until the next is scheduled.
    pub fn window_at_ns(&self) -> Option<u64> {
        self.window_at_ns
    }

    /// Opens the window if its time has come.
    pub fn open(&mut self, now_ns: u64) -> bool {
        self.window_at_ns.take_if(|at_ns| *at_ns <= now_ns).is_some()
    }

    /// Takes the window off the schedule, whatever the time.
    pub fn unschedule(&mut self) {
        self.window_at_ns = None;
    }

    /// Books a cost of the present window.
    pub fn charge(&mut self, cost_ns: f64) {
        self.credit.spend(cost_ns);
        self.cost_ns += cost_ns;
    }

    /// Later costs are those of the next window.
    pub fn close(&mut self) {
        self.mean_cost_ns.add(std::mem::take(&mut self.cost_ns));
    }

    /// How long `share` of a CPU takes to pay for the next window, and for its part of any debt.
    pub fn time_to_pay_ns(&self, share: f64) -> f64 {
        let (cost_ns, Repayment { windows, within_ns }) = (self.mean_cost_ns.get(), self.repayment);
        let windows = (within_ns * share / cost_ns).max(1.0).min(windows);
        (cost_ns - self.credit.level_ns() / windows).max(0.0) / share
    }

    /// Lets the work run all the time again, which a debt would end at once.
    pub fn forgive_debt(&mut self) {
        if self.credit.is_overdrawn() {
            self.credit.refill(0.0);
        }
    }

    /// Leaves out a time in which the tracer was paused.
    pub fn skip(&mut self, paused_ns: u64) {
        self.window_at_ns = self.window_at_ns.map(|at_ns| at_ns + paused_ns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After one window that cost 1000 ns, with no savings.
    fn in_debt(repayment: Repayment) -> DutyCycle {
        let mut cycle = DutyCycle::new(Bucket::full(0.0), Mean::of_last(4), repayment, 1);
        cycle.charge(1000.0);
        cycle.close();
        cycle
    }

    #[test]
    fn a_pause_pays_for_one_window_and_a_part_of_the_debt() {
        let pause_ns = |repayment| in_debt(repayment).time_to_pay_ns(0.5);
        assert_eq!(pause_ns(Repayment::NEVER), 2000.0);
        assert_eq!(pause_ns(Repayment { windows: 4.0, within_ns: 1e9 }), 2500.0);
        assert_eq!(pause_ns(Repayment { windows: 4.0, within_ns: 4000.0 }), 3000.0);
    }

    #[test]
    fn a_window_opens_once_and_a_pause_of_the_tracer_delays_it() {
        let mut cycle = in_debt(Repayment::NEVER);
        cycle.schedule(100..100, 1);
        cycle.skip(50);
        assert_eq!([149, 150, 151].map(|now_ns| cycle.open(now_ns)), [false, true, false]);
    }
}
