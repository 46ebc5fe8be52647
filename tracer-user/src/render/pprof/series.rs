//! Bounds the sets of labels that a store is sent.
//!
//! Pyroscope makes a series of each set in each view. By default it takes 5,000 that were sent in the
//! last 10 minutes, and it forgets older ones once a minute.

use rustc_hash::FxHashMap;

const ACTIVE_NS: u64 = 11 * 60 * 1_000_000_000;
/// For all 16 views, that is 4,800 series, and one for each without a label.
const MOST_ACTIVE: usize = 300;
/// The last third of that is kept for sets with this share of their profile.
const HEAVY_SHARE: f64 = 0.05;
const MOST_IN_A_PROFILE: usize = 50;

/// A process, a cause and a statement.
pub type Labels<'a> = [&'a str; 3];

/// The sets that were sent lately for one view, each with the last time.
#[derive(Default)]
pub struct Series {
    active: FxHashMap<[String; 3], u64>,
    now_ns: u64,
}

impl Series {
    pub fn advance(&mut self, now_ns: u64) {
        self.active.retain(|_, sent_ns| *sent_ns + ACTIVE_NS > now_ns);
        self.now_ns = now_ns;
    }

    /// Of sets with their shares of a profile, the heaviest that there is room for.
    pub(super) fn admit<'a>(&mut self, mut sets: Vec<(Labels<'a>, f64)>) -> Vec<Labels<'a>> {
        sets.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        sets.truncate(MOST_IN_A_PROFILE);
        sets.retain(|(labels, share)| {
            let room = if *share >= HEAVY_SHARE { MOST_ACTIVE } else { MOST_ACTIVE * 2 / 3 };
            let key = labels.map(str::to_owned);
            let fits = self.active.len() < room || self.active.contains_key(&key);
            self.active.extend(fits.then_some((key, self.now_ns)));
            fits
        });
        sets.into_iter().map(|(labels, _)| labels).collect()
    }
}
