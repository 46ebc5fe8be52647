//! When page faults are counted at all. The kernel's counting costs the same however few of them
//! are sampled, so past its share it runs for one window in each cycle, at a random place.

use super::bucket::Bucket;
use super::duty_cycle::{DutyCycle, Mean, Repayment};
use super::parts;

/// As long as the finest slice of a capture, so that each has its window.
const CYCLE_NS: u64 = 250_000_000;
const MOST_CYCLE_PER_WINDOW: f64 = 32.0;
/// A burst is counted whole until it has taken the entire budget of this long.
const SAVED_NS: f64 = 400e6;
/// Costs are the mean of about this many cycles.
const AVERAGED: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Counting {
    Always,
    /// Each fault until then stands for this many.
    Window {
        until_ns: u64,
        weight: u64,
    },
    Paused,
}

pub struct FaultCounting {
    budget: f64,
    /// While counting never stops, each whole cycle is booked as one window.
    cycle: DutyCycle,
    /// How long a window counts for, and the present one has so far.
    mean_length_ns: Mean,
    length_ns: f64,
    counting: Counting,
    /// The time that the next window will stand for begins here.
    covered_ns: u64,
    /// The next window's weight, or 1 if counting is to go on for good.
    weight: u64,
}

impl FaultCounting {
    pub fn new(budget: f64, seed: u64) -> FaultCounting {
        let credit = Bucket::full(budget * SAVED_NS);
        FaultCounting {
            budget,
            cycle: DutyCycle::new(credit, Mean::of_last(AVERAGED), Repayment::NEVER, seed),
            mean_length_ns: Mean::of_last(AVERAGED),
            length_ns: 0.0,
            counting: Counting::Always,
            covered_ns: 0,
            weight: 1,
        }
    }

    /// When [`FaultCounting::account`] must next be called.
    pub fn due_ns(&self) -> Option<u64> {
        match self.counting {
            Counting::Window { until_ns, .. } => Some(until_ns),
            _ => self.cycle.window_at_ns(),
        }
    }

    pub fn skip(&mut self, paused_ns: u64) -> Counting {
        self.cycle.skip(paused_ns);
        self.covered_ns += paused_ns;
        if let Counting::Window { until_ns, .. } = &mut self.counting {
            *until_ns += paused_ns;
        }
        self.counting
    }

    /// Books what counting has cost in the last `elapsed_ns`, and says how to go on.
    pub fn account(
        &mut self,
        now_ns: u64,
        elapsed_ns: f64,
        cost_ns: f64,
        thinning: u64,
    ) -> Counting {
        let share = parts::FAULT_COUNTING * self.budget / thinning as f64;
        self.cycle.charge(cost_ns);
        self.cycle.credit.earn(share * elapsed_ns);
        self.length_ns += if self.counting == Counting::Paused { 0.0 } else { elapsed_ns };
        match self.counting {
            Counting::Always if self.cycle.credit.is_overdrawn() => {
                self.covered_ns = now_ns;
                self.pause(share, 2.0);
                // The quiet time before a storm says nothing of what its windows will cost.
                self.cycle.mean_cost_ns.clear();
                self.mean_length_ns.clear();
            }
            Counting::Always if self.length_ns >= CYCLE_NS as f64 => self.close(),
            Counting::Window { until_ns, .. } if until_ns <= now_ns => self.pause(share, 1.0),
            Counting::Paused if self.cycle.open(now_ns) => self.resume(now_ns),
            _ => {}
        }
        self.counting
    }

    fn close(&mut self) {
        self.cycle.close();
        self.mean_length_ns.add(std::mem::take(&mut self.length_ns));
    }

    /// The cycle is fixed, so the window shrinks until one cycle pays for it. Its weight is fixed
    /// before it is placed, so that it is a fair sample.
    fn pause(&mut self, share: f64, least_weight: f64) {
        self.close();
        let weight = self.cycle.time_to_pay_ns(share) / self.mean_length_ns.get().max(1.0);
        self.weight = weight.ceil().clamp(least_weight, MOST_CYCLE_PER_WINDOW) as u64;
        self.cycle.schedule(self.covered_ns..self.covered_ns + CYCLE_NS, CYCLE_NS / self.weight);
        self.cycle.forgive_debt();
        self.counting = Counting::Paused;
    }

    fn resume(&mut self, now_ns: u64) {
        if self.weight == 1 {
            self.counting = Counting::Always;
            return;
        }
        // One that comes late stands for the cycles that were missed, too.
        let cycles = 1 + (now_ns - self.covered_ns) / CYCLE_NS;
        self.covered_ns += cycles * CYCLE_NS;
        // The target is slower in a window, by what the counting takes.
        let slowdown = self.cycle.mean_cost_ns.get() / self.mean_length_ns.get().max(1.0);
        let length_ns = (CYCLE_NS / self.weight) as f64 / (1.0 - slowdown.min(0.25));
        let until_ns = now_ns + length_ns as u64;
        self.counting = Counting::Window { until_ns, weight: cycles * self.weight };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP_NS: u64 = 100_000;
    const FAULT_NS: f64 = 200.0;

    /// Runs 20 s. Gives the estimate as a ratio to the truth, the overhead, and the last state.
    fn simulate(seed: u64, faults_per_s: impl Fn(u64) -> f64) -> (f64, f64, Counting) {
        let (mut policy, mut counting) = (FaultCounting::new(0.02, seed), Counting::Always);
        let (mut truth, mut estimate, mut spent_ns) = (0.0, 0.0, 0.0);
        for now_ns in (1..=200_000).map(|step| step * STEP_NS) {
            let weight = match counting {
                Counting::Always => 1.0,
                Counting::Window { weight, .. } => weight as f64,
                Counting::Paused => 0.0,
            };
            let per_ns = faults_per_s(now_ns / 1_000_000) / 1e9;
            let fault_ns = FAULT_NS * f64::min(weight, 1.0);
            let faults = STEP_NS as f64 * per_ns / (1.0 + per_ns * fault_ns);
            (truth, estimate) = (truth + faults, estimate + faults * weight);
            spent_ns += faults * fault_ns;
            counting = policy.account(now_ns, STEP_NS as f64, faults * fault_ns, 1);
        }
        (estimate / truth, spent_ns / 20e9, counting)
    }

    #[test]
    fn a_low_rate_and_a_short_burst_are_counted_whole() {
        let rate = |ms| if (5000..5050).contains(&ms) { 500e3 } else { 10e3 };
        assert_eq!(simulate(1, rate).0, 1.0);
    }

    #[test]
    fn a_storm_keeps_to_its_share_and_the_estimate_allows_for_the_slowdown() {
        let (ratio, overhead, _) = simulate(1, |_| 500e3);
        assert!((0.98..1.02).contains(&ratio), "{ratio}");
        assert!((0.003..0.005).contains(&overhead), "{overhead}");
    }

    #[test]
    fn bursts_in_step_with_the_cycle_are_estimated_without_bias() {
        let rate = |ms| if ms % 250 < 50 { 300e3 } else { 0.0 };
        let mean = (0..20).map(|seed| simulate(seed, rate).0).sum::<f64>() / 20.0;
        assert!((0.9..1.1).contains(&mean), "{mean}");
    }

    #[test]
    fn counting_goes_on_for_good_once_the_storm_is_over() {
        let (ratio, _, last) = simulate(1, |ms| if ms < 10_000 { 100e3 } else { 100.0 });
        assert!((0.95..1.05).contains(&ratio), "{ratio}");
        assert_eq!(last, Counting::Always);
    }
}
