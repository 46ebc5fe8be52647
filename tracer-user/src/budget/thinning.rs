//! How far all sampling gives way to the work that cannot be sampled.
//!
//! Every switch must be timed, or the totals would not be exact. So samples are taken half as often
//! once switches take about a third of the budget. They are also halved, down to [`THINNEST`], for
//! as long as all work but uprobes takes more than [`CROWDED`].

/// At this factor the recorder also wakes less often, and uprobes give up part of their floor.
pub const THINNEST: u64 = 4;
/// Costs are averaged over about this long.
const MEMORY_NS: f64 = 500e6;
/// The parts of the budget above which all work but uprobes is too much, and below which it would
/// still fit if samples doubled.
const CROWDED: f64 = 0.75;
const ROOMY: f64 = 0.4;

pub struct Thinning {
    budget: f64,
    factor: u64,
    switch_share: f64,
    other_share: f64,
    unchanged_ns: f64,
}

impl Thinning {
    pub fn new(budget: f64) -> Thinning {
        Thinning { budget, factor: 1, switch_share: 0.0, other_share: 0.0, unchanged_ns: 0.0 }
    }

    /// What to divide the rates of sampling by.
    pub fn factor(&self) -> u64 {
        self.factor
    }

    /// Takes the cost of all work but uprobes, and the part of it that timed switches.
    pub fn account(&mut self, elapsed_ns: f64, other_ns: f64, switches_ns: f64) {
        let fresh = (elapsed_ns / MEMORY_NS).min(1.0);
        self.switch_share += fresh * (switches_ns / elapsed_ns - self.switch_share);
        // One burst, such as a checkpoint, says little about the time after it.
        let share = (other_ns / elapsed_ns).min(3.0 * self.budget);
        self.other_share += fresh * (share - self.other_share);
        self.unchanged_ns += elapsed_ns;
        let [switches, other] = [self.switch_share, self.other_share].map(|s| s / self.budget);
        let factor = match self.factor {
            1 if switches > 0.35 => 2,
            old if other > CROWDED && self.unchanged_ns > MEMORY_NS / 2.0 => {
                (2 * old).min(THINNEST)
            }
            2 if switches > 0.25 => 2,
            old if other < ROOMY && self.unchanged_ns > 2.0 * MEMORY_NS => (old / 2).max(1),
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

    /// The factor after 5 s in which switches and unthinned samples take these shares of a CPU.
    fn settle(thinning: &mut Thinning, switches: f64, samples: f64) -> u64 {
        for _ in 0..100 {
            let other = switches + samples / thinning.factor() as f64;
            thinning.account(50e6, other * 50e6, switches * 50e6);
        }
        thinning.factor()
    }

    #[test]
    fn samples_give_way_as_far_as_needed_and_come_back() {
        let mut thinning = Thinning::new(0.02);
        assert_eq!(settle(&mut thinning, 0.002, 0.01), 1);
        assert_eq!(settle(&mut thinning, 0.008, 0.01), 2);
        assert_eq!(settle(&mut thinning, 0.015, 0.01), THINNEST);
        assert_eq!(settle(&mut thinning, 0.001, 0.008), 1);
    }

    #[test]
    fn one_burst_changes_nothing() {
        let mut thinning = Thinning::new(0.02);
        settle(&mut thinning, 0.001, 0.005);
        thinning.account(50e6, 25e6, 0.0);
        assert_eq!(thinning.factor(), 1);
    }
}
