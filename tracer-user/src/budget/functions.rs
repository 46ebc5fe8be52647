//! The budget of `stalltrace calls`. Half of a tree of calls is worth nothing, so a function that
//! costs too much is disarmed for good, and gets no windows.

use super::bucket::Bucket;
use std::collections::BTreeMap;

/// A function may spend this long's budget at once, so that a short burst is seen whole.
const SAVED_NS: f64 = 10e9;

/// `F` tells the functions apart.
pub struct FunctionBudget<F> {
    share: f64,
    credit: Bucket,
    recent_costs_ns: BTreeMap<F, f64>,
    accounted_ns: u64,
}

impl<F: Ord> FunctionBudget<F> {
    pub fn new(share: Option<f64>) -> Self {
        let share = share.unwrap_or(f64::INFINITY);
        let credit = Bucket::full(share * SAVED_NS);
        FunctionBudget { share, credit, recent_costs_ns: BTreeMap::new(), accounted_ns: 0 }
    }

    /// Books the costs up to `now_ns`. If they break the budget, gives the costliest functions.
    pub fn account(&mut self, now_ns: u64, costs_ns: impl IntoIterator<Item = (F, f64)>) -> Vec<F> {
        for (function, cost_ns) in costs_ns {
            self.credit.spend(cost_ns);
            *self.recent_costs_ns.entry(function).or_default() += cost_ns;
        }
        let elapsed_ns =
            now_ns.saturating_sub(std::mem::replace(&mut self.accounted_ns, now_ns)) as f64;
        self.credit.earn(self.share * elapsed_ns.max(1.0));
        let mut costly = Vec::new();
        if self.credit.is_overdrawn() {
            let worst_ns = self.recent_costs_ns.values().copied().fold(0.0, f64::max);
            let taken =
                self.recent_costs_ns.extract_if(.., |_, cost_ns| *cost_ns >= worst_ns / 2.0);
            costly.extend(taken.map(|(function, _)| function));
            self.credit.refill(0.25);
        }
        let kept = (1.0 - elapsed_ns / SAVED_NS).max(0.0);
        self.recent_costs_ns.values_mut().for_each(|cost_ns| *cost_ns *= kept);
        costly
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_paid_from_savings_and_then_only_the_costliest_goes() {
        let mut budget = FunctionBudget::new(Some(0.02));
        let mut tenth =
            |tenths: u64| budget.account(tenths * 100_000_000, [("hot", 90e6), ("rare", 1e6)]);
        assert_eq!([tenth(1), tenth(2), tenth(3)], [vec![], vec![], vec!["hot"]]);
    }
}
