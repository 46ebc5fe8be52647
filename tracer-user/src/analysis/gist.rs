//! What the load comes down to, for a verdict or for a service that was followed.

use super::{Activity, Analysis, FewWait, View};

const MOST_PARTS: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum Gist {
    /// The first finding says it.
    Stopped,
    NotRecorded,
    NoWork,
    FewWait(FewWait, Activity),
    /// So many of all the busy threads were blocked on one thing throughout.
    Throughout {
        blocked: u64,
        busy: u64,
        on: Activity,
    },
    /// The mean number of busy threads, and the heaviest parts with their shares.
    Mixed {
        threads: f64,
        parts: Vec<(Activity, f64)>,
    },
}

impl Analysis<'_> {
    pub(super) fn gist(&self) -> Gist {
        let (parts, threads) = (self.load_parts(), self.busy_threads());
        let Some(first) = parts.first() else {
            return View::Load.table(self.capture).map_or(Gist::NotRecorded, |_| Gist::NoWork);
        };
        let (on, blocked) = (self.activity(first.topic), self.blocked_throughout(first.topic));
        if let Some(few) = self.few_wait_on(first.topic) {
            Gist::FewWait(few, on)
        } else if blocked > 0 && blocked as f64 >= 0.8 * first.share * threads && first.share >= 0.5
        {
            Gist::Throughout { blocked, busy: (threads.round() as u64).max(blocked), on }
        } else {
            let shown =
                parts.iter().take(MOST_PARTS).filter(|part| *part == first || part.share >= 0.05);
            Gist::Mixed {
                threads,
                parts: shown.map(|part| (self.activity(part.topic), part.share)).collect(),
            }
        }
    }
}
