//! How often the recorder wakes. Beside a busy target each wake-up finds the caches cold, and
//! costs a hundred microseconds or more.

use super::THINNEST;
use super::bucket::Bucket;

/// The finest slice of a capture, and so the least time between two drains of the kernel's sums.
pub const FIRST_SLICE_NS: u64 = 250_000_000;

/// Sleepers without a stack must be looked for this often, if no long wait is to be missed.
pub(super) const TICK_NS: u64 = 42_000_000;
/// How far apart drains may be: in any recording, and in one that holds [`FEWEST_DRAINS`] of those.
const LONGEST_DRAIN_NS: [u64; 2] = [4 * FIRST_SLICE_NS, 16 * FIRST_SLICE_NS];
const FEWEST_DRAINS: u64 = 6;
/// Each thread has sums of its own in each drain, so many threads call for fewer drains.
const MOST_WAIT_SUMS_PER_S: u64 = 400;
/// Forks, exits and other processes' news may wake us this often, and so many times in a row.
/// Thinning divides both.
const IDLE_NEWS_GAP_NS: u64 = 100_000_000;
const IDLE_NEWS_IN_A_ROW: u64 = 30;

pub struct Cadence {
    exact: bool,
    /// What the rates of sampling are divided by.
    pub thinning: u64,
    drain_ns: u64,
    /// Pays for wake-ups by news of processes. Once it is overdrawn, it must fill up again.
    news: Bucket,
    news_accounted_ns: u64,
    heeds_news: bool,
}

pub(super) fn tick_ns(thinning: u64) -> u64 {
    if thinning == THINNEST { FIRST_SLICE_NS / 2 } else { TICK_NS }
}

impl Cadence {
    pub fn new(exact: bool) -> Cadence {
        let drain_ns = if exact { TICK_NS } else { FIRST_SLICE_NS };
        let news = Bucket::full((IDLE_NEWS_IN_A_ROW * IDLE_NEWS_GAP_NS) as f64);
        Cadence { exact, thinning: 1, drain_ns, news, news_accounted_ns: 0, heeds_news: true }
    }

    pub fn tick_ns(&self) -> u64 {
        tick_ns(self.thinning)
    }

    /// Every stack may be new under `--exact`, and then the sums fill up fast.
    pub fn drain_ns(&self) -> u64 {
        self.drain_ns
    }

    /// The gap never shrinks again, since no slice of the capture can be finer.
    pub fn note_drain(&mut self, elapsed_ns: u64, wait_sums: usize, filled_share: f64) {
        let many = wait_sums as u64 * 1_000_000_000 > MOST_WAIT_SUMS_PER_S * self.drain_ns;
        let [early_ns, late_ns] = LONGEST_DRAIN_NS;
        let has_room = 2 * self.drain_ns <= (elapsed_ns / FEWEST_DRAINS).clamp(early_ns, late_ns);
        if many && has_room && filled_share < 0.2 && !self.exact {
            self.drain_ns *= 2;
        }
    }

    /// Whether news of processes should wake us, or wait for the next tick.
    pub fn heeds_news(&mut self, now_ns: u64) -> bool {
        let since_ns = std::mem::replace(&mut self.news_accounted_ns, now_ns);
        self.news.earn(now_ns.saturating_sub(since_ns) as f64);
        self.heeds_news |= self.news.is_full();
        self.exact || self.heeds_news
    }

    pub fn note_news(&mut self) {
        self.news.spend((IDLE_NEWS_GAP_NS * self.thinning) as f64);
        self.heeds_news &= !self.news.is_overdrawn();
    }

    /// Stacks cannot be walked through new code until we have read it, so such news is never idle.
    pub fn note_new_code(&mut self) {
        self.news.refill(1.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_of_forks_wakes_us_ten_times_a_second_until_there_is_new_code() {
        let (mut cadence, mut wakes) = (Cadence::new(false), 0);
        for now_ns in (1..=10_000).map(|ms| ms * 1_000_000) {
            if cadence.heeds_news(now_ns) {
                cadence.note_news();
                wakes += 1;
            }
        }
        assert!((100..=100 + IDLE_NEWS_IN_A_ROW).contains(&wakes), "{wakes}");
        assert!(!cadence.heeds_news(10_000_000_000));
        cadence.note_new_code();
        assert!(cadence.heeds_news(10_000_000_000));
    }

    #[test]
    fn drains_of_many_threads_grow_rarer_unless_the_sums_could_overflow() {
        let gap_ms = |seconds: u64, wait_sums, filled_share| {
            let mut cadence = Cadence::new(false);
            (0..9)
                .for_each(|_| cadence.note_drain(seconds * 1_000_000_000, wait_sums, filled_share));
            cadence.drain_ns() / 1_000_000
        };
        assert_eq!([gap_ms(60, 50, 0.01), gap_ms(60, 1000, 0.3)], [250, 250]);
        assert_eq!([5, 15, 60].map(|seconds| gap_ms(seconds, 1000, 0.05)), [1000, 2000, 4000]);
    }
}
