//! What a trap costs the target after it is over. It evicts the target's code from the caches and the
//! predictors, and no clock of ours sees the time that this takes. The constants fit SQLite, RocksDB, Redis
//! and MariaDB, in units of the tracer's own `malloc` and `free`.

/// What a loop loses, and what a large program loses more at once.
const LOOP_COST: f64 = 6.0;
const PROGRAM_COST: f64 = 28.0;
/// It then runs slower by this share, until it has lost so much more.
const LINGERING_SHARE: f64 = 0.07;
const LINGERING_COST: f64 = 110.0;
/// Of the time from one call to the next.
const MOST_SHARE: f64 = 0.6;
/// A program is large if this share of its CPU time lies outside its hottest calls.
const LARGE_SPREAD: f64 = 0.4;

#[derive(Clone, Copy, Default)]
pub struct ColdCost {
    /// The tracer's own time for a `malloc` and `free`.
    pub pair_ns: f64,
    /// The share of the target's CPU time that lies outside its hottest calls.
    pub spread: f64,
}

impl ColdCost {
    /// The part of some time under the probes that they cost in this way, if it had so many calls.
    pub fn lost_ns(self, busy_ns: f64, calls: u64) -> f64 {
        let lingering_ns =
            (LINGERING_SHARE * busy_ns).min(calls as f64 * LINGERING_COST * self.pair_ns);
        let [loop_ns, program_ns] =
            [LOOP_COST, PROGRAM_COST].map(|own| calls as f64 * own * self.pair_ns);
        let size = (self.spread / LARGE_SPREAD).min(1.0);
        (loop_ns + size * (program_ns + lingering_ns)).min(MOST_SHARE * busy_ns)
    }
}
