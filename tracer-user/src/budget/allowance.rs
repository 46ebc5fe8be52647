//! A share of the budget for work that the tracer does when it can, and not when events come.

use super::bucket::Bucket;

/// The most that is done in one go, during which the ring is not read.
pub const TURN_NS: u64 = 2_000_000;

pub struct Allowance {
    share: f64,
    credit: Bucket,
    accounted_ns: u64,
}

impl Allowance {
    /// `share` is of one CPU, and at most `saved_ns` is saved up.
    pub fn new(share: f64, saved_ns: u64) -> Allowance {
        Allowance { share, credit: Bucket::full(saved_ns as f64), accounted_ns: 0 }
    }

    /// The time that may be spent now.
    pub fn available_ns(&mut self, now_ns: u64) -> u64 {
        let since_ns = std::mem::replace(&mut self.accounted_ns, now_ns);
        self.credit.earn(self.share * now_ns.saturating_sub(since_ns) as f64);
        self.credit.level_ns() as u64
    }

    pub fn spend(&mut self, cost_ns: u64) {
        self.credit.spend(cost_ns as f64);
    }
}
