//! Single events, for `--timeline`. When there are too many, the shortest go.

use crate::capture::Span;

const MOST_SPANS: usize = 400_000;

#[derive(Clone, Default)]
pub struct Timeline {
    /// `None` if it is not recorded.
    pub spans: Option<Vec<Span>>,
    /// Spans no longer than this have been dropped.
    pub dropped_up_to_ns: Option<u64>,
}

impl Timeline {
    pub fn new(recorded: bool) -> Timeline {
        Timeline { spans: recorded.then(Vec::new), dropped_up_to_ns: None }
    }

    pub fn add(&mut self, span: Span) {
        let Some(spans) = &mut self.spans else { return };
        if self.dropped_up_to_ns.is_none_or(|dropped_ns| span.duration_ns > dropped_ns) {
            spans.push(span);
        }
        if spans.len() >= MOST_SPANS {
            let (_, median, _) =
                spans.select_nth_unstable_by_key(MOST_SPANS / 2, |s| s.duration_ns);
            let median_ns = median.duration_ns;
            spans.retain(|span| span.duration_ns > median_ns);
            self.dropped_up_to_ns = Some(median_ns);
        }
    }
}
