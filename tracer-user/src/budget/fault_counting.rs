//! When page faults are counted at all. The kernel's counting costs the same however few of them
//! are sampled, so past its share it runs for one window in each cycle, at a random place.

use super::bucket::Bucket;
use super::parts;

/// As long as the finest slice of a capture, so that each has its window.
const CYCLE_NS: u64 = 250_000_000;
const MOST_CYCLE_PER_WINDOW: f64 = 32.0;
/// A burst is counted whole until it has taken the entire budget of this long.
const SAVED_NS: f64 = 400e6;
/// Costs are averaged over about this long.
const MEMORY_NS: f64 = 1e9;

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
    allowed: f64,
    credit: Bucket,
    /// What counting has lately cost, and how long it ran for that.
    recent_ns: (f64, f64),
    counting: Counting,
    /// The time that the next window will stand for begins here.
    covered_ns: u64,
    /// The next window's weight, or 1 if counting is to go on for good.
    weight: u64,
    due_ns: Option<u64>,
    random: fastrand::Rng,
}

impl FaultCounting {
    pub fn new(budget: f64, seed: u64) -> FaultCounting {
        FaultCounting {
            budget,
            allowed: parts::FAULT_COUNTING * budget,
            credit: Bucket::full(budget * SAVED_NS),
            recent_ns: (0.0, 0.0),
            counting: Counting::Always,
            covered_ns: 0,
            weight: 1,
            due_ns: None,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// When [`FaultCounting::account`] must next be called.
    pub fn due_ns(&self) -> Option<u64> {
        self.due_ns
    }

    pub fn skip(&mut self, paused_ns: u64) -> Counting {
        self.due_ns.iter_mut().chain([&mut self.covered_ns]).for_each(|at_ns| *at_ns += paused_ns);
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
        self.allowed = parts::FAULT_COUNTING * self.budget / thinning as f64;
        self.credit.spend(cost_ns);
        self.credit.earn(self.allowed * elapsed_ns);
        let kept = 1.0 - (elapsed_ns / MEMORY_NS).min(1.0);
        let counted_ns = if self.counting == Counting::Paused { 0.0 } else { elapsed_ns };
        self.recent_ns = (self.recent_ns.0 * kept + cost_ns, self.recent_ns.1 * kept + counted_ns);
        let is_due = self.due_ns.is_some_and(|due_ns| due_ns <= now_ns);
        match self.counting {
            Counting::Always if self.credit.is_overdrawn() => {
                self.covered_ns = now_ns;
                self.pause(2.0);
                self.recent_ns = (0.0, 0.0);
            }
            Counting::Window { .. } if is_due => self.pause(1.0),
            Counting::Paused if is_due => self.resume(now_ns),
            _ => {}
        }
        self.counting
    }

    /// The share of a CPU that counting takes while it runs.
    fn share(&self) -> f64 {
        self.recent_ns.0 / self.recent_ns.1.max(1.0)
    }

    /// The weight is fixed before its window is placed, so that the window is a fair sample.
    fn pause(&mut self, least_weight: f64) {
        self.weight =
            (self.share() / self.allowed).ceil().clamp(least_weight, MOST_CYCLE_PER_WINDOW) as u64;
        let delay_ns = self.random.u64(..self.weight) * CYCLE_NS / self.weight;
        (self.counting, self.due_ns) = (Counting::Paused, Some(self.covered_ns + delay_ns));
        if self.credit.is_overdrawn() {
            self.credit.refill(0.0);
        }
    }

    fn resume(&mut self, now_ns: u64) {
        if self.weight == 1 {
            (self.counting, self.due_ns) = (Counting::Always, None);
            return;
        }
        // One that comes late stands for the cycles that were missed, too.
        let cycles = 1 + (now_ns - self.covered_ns) / CYCLE_NS;
        self.covered_ns += cycles * CYCLE_NS;
        // The target is slower in a window, by what the counting takes.
        let length_ns = (CYCLE_NS / self.weight) as f64 / (1.0 - self.share().min(0.25));
        let until_ns = now_ns + length_ns as u64;
        self.counting = Counting::Window { until_ns, weight: cycles * self.weight };
        self.due_ns = Some(until_ns);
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
