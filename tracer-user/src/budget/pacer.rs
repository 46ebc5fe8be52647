//! Holds one kind of sampling to its share of the budget.

use super::bucket::Bucket;

/// How long a quiet time may be saved up for a burst.
const SAVED_NS: f64 = 400e6;
/// How long a burst may take to be paid back.
const OWED_NS: f64 = 2e9;

/// Finds a spacing between samples: it grows at once on debt, and shrinks slowly on savings.
pub struct Pacer {
    share: f64,
    credit: Bucket,
    /// What bursts have overdrawn. The spacing does not shrink until that is paid back.
    owed_ns: f64,
    spacing: u64,
    /// What has been spent and what was allowed, lately and at this spacing.
    recent_ns: (f64, f64),
    /// The least spacing above "every event", and the greatest.
    range: (u64, u64),
}

impl Pacer {
    pub fn new(share: f64, range: (u64, u64)) -> Pacer {
        Pacer {
            share,
            credit: Bucket::full(share * SAVED_NS),
            owed_ns: 0.0,
            spacing: 0,
            recent_ns: (0.0, 0.0),
            range,
        }
    }

    /// The spacing from now on, or 0 for every event.
    pub fn account(&mut self, elapsed_ns: f64, cost_ns: f64) -> u64 {
        let allowed_ns = self.share * elapsed_ns;
        let kept = 1.0 - (elapsed_ns / SAVED_NS).min(1.0);
        self.recent_ns = (self.recent_ns.0 * kept + cost_ns, self.recent_ns.1 * kept + allowed_ns);
        self.credit.spend(cost_ns);
        let surplus_ns = self.credit.earn(allowed_ns);
        if self.credit.is_overdrawn() {
            let (spent_ns, allowed_ns) = std::mem::take(&mut self.recent_ns);
            let factor = (spent_ns / allowed_ns / 2.0).clamp(2.0, 32.0) as u64;
            self.spacing = (self.spacing * factor).clamp(self.range.0, self.range.1);
            self.owed_ns = (self.owed_ns - self.credit.level_ns()).min(self.share * OWED_NS);
            self.credit.refill(0.125);
        } else if surplus_ns > 0.0 && self.owed_ns > 0.0 {
            self.owed_ns -= surplus_ns;
        } else if surplus_ns > 0.0 {
            self.spacing = Some(self.spacing * 2 / 3).filter(|s| *s >= self.range.0).unwrap_or(0);
            self.credit.refill(if self.spacing == 0 { 1.0 } else { 0.6 });
        }
        self.spacing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 10 s that goes to samples of 4 µs, and the last spacing.
    fn run(events_per_s: f64) -> (f64, u64) {
        let (mut pacer, mut spacing, mut spent_ns) = (Pacer::new(0.003, (50_000, 1 << 30)), 0, 0.0);
        for _ in 0..1000 {
            let cost_ns = 4000.0 * (events_per_s / 100.0).min(1e7 / spacing as f64);
            spent_ns += cost_ns;
            spacing = pacer.account(1e7, cost_ns);
        }
        (spent_ns / 1e10, spacing)
    }

    #[test]
    fn rare_events_are_all_taken() {
        assert_eq!(run(500.0), (0.002, 0));
    }

    #[test]
    fn samples_that_come_in_bursts_keep_to_their_share() {
        let (mut pacer, mut spacing, mut spent_ns) =
            (Pacer::new(0.001, (1 << 20, 1 << 32)), 0, 0.0);
        for now_ns in (1..=6000).map(|tick| tick * 10_000_000) {
            let is_instant = spacing == 0 || now_ns / spacing != (now_ns - 10_000_000) / spacing;
            let cost_ns = if is_instant { 1.5e6 } else { 0.0 };
            spent_ns += cost_ns;
            spacing = pacer.account(1e7, cost_ns);
        }
        assert!((0.0005..0.0015).contains(&(spent_ns / 60e9)), "{}", spent_ns / 60e9);
    }

    #[test]
    fn frequent_events_use_about_their_share() {
        let (share, _) = run(100_000.0);
        assert!((0.0025..0.004).contains(&share), "{share}");
    }
}
