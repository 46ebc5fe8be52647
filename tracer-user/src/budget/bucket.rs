//! The token bucket behind every allowance. Its tokens are nanoseconds that may be spent.

#[derive(Clone, Copy)]
pub struct Bucket {
    level_ns: f64,
    capacity_ns: f64,
}

impl Bucket {
    pub fn full(capacity_ns: f64) -> Bucket {
        Bucket { level_ns: capacity_ns, capacity_ns }
    }

    /// With this share of its capacity.
    pub fn filled(share: f64, capacity_ns: f64) -> Bucket {
        Bucket { level_ns: share * capacity_ns, capacity_ns }
    }

    /// Negative once more has been spent than was earned.
    pub fn level_ns(&self) -> f64 {
        self.level_ns
    }

    pub fn is_overdrawn(&self) -> bool {
        self.level_ns < 0.0
    }

    pub fn is_full(&self) -> bool {
        self.level_ns >= self.capacity_ns
    }

    /// Gives what did not fit.
    pub fn earn(&mut self, earned_ns: f64) -> f64 {
        let total_ns = self.level_ns + earned_ns;
        self.level_ns = total_ns.min(self.capacity_ns);
        (total_ns - self.capacity_ns).max(0.0)
    }

    pub fn spend(&mut self, cost_ns: f64) {
        self.level_ns -= cost_ns;
    }

    /// Gives up what is saved beyond a share of the capacity.
    pub fn limit(&mut self, share: f64) {
        self.level_ns = self.level_ns.min(self.capacity_ns * share);
    }

    /// Sets the level to a share of the capacity, whatever was owed or saved.
    pub fn refill(&mut self, share: f64) {
        self.level_ns = self.capacity_ns * share;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn savings_stop_at_the_capacity_and_debts_do_not() {
        let mut bucket = Bucket::full(100.0);
        bucket.spend(30.0);
        assert_eq!((bucket.earn(50.0), bucket.is_full()), (20.0, true));
        bucket.spend(500.0);
        assert_eq!((bucket.earn(50.0), bucket.level_ns()), (0.0, -350.0));
        assert!(bucket.is_overdrawn());
    }
}
