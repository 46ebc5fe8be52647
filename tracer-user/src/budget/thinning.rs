//! How far all sampling gives way when the work besides uprobes takes too much. Some of that cannot
//! be sampled, such as following forks, so the rest is halved until the whole fits.

use super::bucket::Bucket;
use super::parts::PLANNED;

/// At this factor the recorder also wakes less often, and uprobes give up part of their floor.
pub const THINNEST: u64 = 4;
/// Costs are averaged over about this long.
const MEMORY_NS: f64 = 500e6;

/// An episode is sampled densely for this long at a time, for a tenth of all time, from savings of up
/// to this long.
const LIFT_NS: f64 = 3e9;
const LIFTED_SHARE: f64 = 0.1;
const SAVED_LIFT_NS: f64 = 30e9;

pub struct Thinning {
    saved_lift: Bucket,
    lifted_ns: f64,
    budget: f64,
    factor: u64,
    other_share: f64,
    unchanged_ns: f64,
}

impl Thinning {
    pub fn new(budget: f64) -> Thinning {
        let saved_lift = Bucket::full(SAVED_LIFT_NS);
        Thinning {
            saved_lift,
            lifted_ns: 0.0,
            budget,
            factor: 1,
            other_share: 0.0,
            unchanged_ns: 0.0,
        }
    }

    /// What to divide the rates of sampling by.
    pub fn factor(&self) -> u64 {
        if self.is_lifted() { 1 } else { self.factor }
    }

    pub fn is_lifted(&self) -> bool {
        self.lifted_ns > 0.0
    }

    pub fn lift(&mut self) {
        self.lifted_ns = self.saved_lift.level_ns().min(LIFT_NS);
    }

    /// Takes the cost of all work but uprobes.
    pub fn account(&mut self, elapsed_ns: f64, other_ns: f64) {
        self.saved_lift.earn(LIFTED_SHARE * elapsed_ns);
        if self.is_lifted() {
            self.lifted_ns -= elapsed_ns;
            return self.saved_lift.spend(elapsed_ns);
        }
        let fresh = (elapsed_ns / MEMORY_NS).min(1.0);
        // One burst, such as a checkpoint, says little about the time after it.
        let share = (other_ns / elapsed_ns).min(4.0 * PLANNED * self.budget);
        self.other_share += fresh * (share - self.other_share);
        self.unchanged_ns += elapsed_ns;
        let taken = self.other_share / (PLANNED * self.budget);
        let factor = match self.factor {
            old if taken > 1.0 && self.unchanged_ns > MEMORY_NS / 2.0 => (2 * old).min(THINNEST),
            // It would still fit if samples doubled.
            old if taken < 0.5 && self.unchanged_ns > 2.0 * MEMORY_NS => (old / 2).max(1),
            old => old,
        };
        if std::mem::replace(&mut self.factor, factor) != factor {
            self.unchanged_ns = 0.0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The factor after 5 s in which fixed work and unthinned samples take these shares of a CPU.
    fn settle(thinning: &mut Thinning, fixed: f64, samples: f64) -> u64 {
        for _ in 0..100 {
            thinning.account(50e6, (fixed + samples / thinning.factor() as f64) * 50e6);
        }
        thinning.factor()
    }

    #[test]
    fn samples_give_way_as_far_as_needed_and_come_back() {
        let mut thinning = Thinning::new(0.015 / PLANNED);
        assert_eq!(settle(&mut thinning, 0.002, 0.01), 1);
        assert_eq!(settle(&mut thinning, 0.008, 0.01), 2);
        assert_eq!(settle(&mut thinning, 0.015, 0.01), THINNEST);
        assert_eq!(settle(&mut thinning, 0.001, 0.008), 1);
    }

    #[test]
    fn an_episode_without_end_is_sampled_densely_only_as_far_as_savings_go() {
        let mut thinning = Thinning::new(0.005);
        assert_eq!(settle(&mut thinning, 0.005, 0.001), THINNEST);
        let turn = |_: &u32| {
            thinning.lift();
            thinning.account(1e9, 5e6);
            thinning.factor() == 1
        };
        assert!((25..=40).contains(&(0..600).take_while(turn).count()));
    }

    #[test]
    fn one_burst_changes_nothing() {
        let mut thinning = Thinning::new(0.015 / PLANNED);
        settle(&mut thinning, 0.001, 0.005);
        thinning.account(50e6, 25e6);
        assert_eq!(thinning.factor(), 1);
    }
}
