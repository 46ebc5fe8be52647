//! The episodes of a whole recording.

use super::{Detection, Detector, SHORTEST_NS, Slice, Waits, length};
use crate::analysis::{Analysis, Code, Part, Topic, share};
use crate::capture::Sample;
use std::ops::Range;

/// A run queue comes and goes with all that the host does, so it must last longer to count.
const SHORTEST_QUEUE_NS: u64 = 1_000_000_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Episode {
    pub from_ns: u64,
    pub to_ns: u64,
    pub freeze: Option<Freeze>,
    pub topic: Topic,
    /// The time that threads lost.
    pub cost_ns: u64,
}

/// Where an event loop froze.
#[derive(Clone, Debug, PartialEq)]
pub struct Freeze {
    pub command: Option<String>,
    pub code: Code,
}

impl Episode {
    pub(in crate::analysis) fn of_freeze(
        topic: Topic,
        span_ns: Range<u64>,
        freeze: Freeze,
    ) -> Episode {
        let (from_ns, to_ns, cost_ns) = (span_ns.start, span_ns.end, length(&span_ns));
        Episode { from_ns, to_ns, freeze: Some(freeze), topic, cost_ns }
    }

    /// How many threads were held up on average, and at least 1.
    pub fn threads(&self) -> f64 {
        share(self.cost_ns, self.to_ns - self.from_ns).round().max(1.0)
    }
}

impl Analysis<'_> {
    /// Those of waiting. An event loop's freezes are found with their finding. Each part of the load
    /// is followed by itself, since each gets a finding of its own.
    pub(in crate::analysis) fn episodes(&self) -> Vec<Episode> {
        let loads_ns = self.by_slice(self.load_items().map(|item| item.sample));
        let parts = self.load_parts();
        let delaying = parts.iter().filter(|part| part.holds_up() && part.ns >= SHORTEST_NS);
        let mut episodes: Vec<_> =
            delaying.flat_map(|part| self.episodes_of(part, &loads_ns)).collect();
        episodes.sort_by_key(|episode| (episode.from_ns, episode.topic));
        episodes
    }

    /// `loads_ns` is the whole load of each slice.
    fn episodes_of(&self, part: &Part, loads_ns: &[u64]) -> Vec<Episode> {
        let (capture, topic, slice_ns) = (self.capture, part.topic, self.capture.slice_ns.max(1));
        let least_ns = if topic == Topic::Queue { SHORTEST_QUEUE_NS } else { SHORTEST_NS };
        let mut waits = Waits::new(part.title(), self.by_slice(self.part_samples(part)), least_ns);
        let own = capture.long_waits.iter().filter(|wait| {
            wait.stack.and_then(|stack| self.topic_of_wait(wait.thread, stack, wait.cause))
                == Some(topic)
        });
        waits.longest_ns.extend(own.map(|wait| wait.start_ns..wait.start_ns + wait.duration_ns));

        let mut detector =
            Detector::<()>::with_usual(&waits.name, share(median(&waits.slices_ns), slice_ns));
        let mut found = Vec::new();
        for (index, load_ns) in loads_ns.iter().enumerate() {
            let from_ns = index as u64 * slice_ns;
            let span_ns = from_ns..from_ns.saturating_add(slice_ns).min(capture.duration_ns);
            found.extend(detector.add(&Slice::new(index, span_ns, [&waits], *load_ns)));
        }
        found.extend(detector.close());

        let episode = |(own, _): (Detection, _)| {
            let Range { start: from_ns, end: to_ns } =
                waits.whole_of(&own.span_ns).unwrap_or(&own.span_ns).clone();
            Episode { from_ns, to_ns, freeze: None, topic, cost_ns: own.cost_ns() }
        };
        found.into_iter().map(episode).collect()
    }

    fn by_slice<'s>(&self, samples: impl Iterator<Item = &'s Sample>) -> Vec<u64> {
        let slices =
            self.capture.duration_ns.div_ceil(self.capture.slice_ns.max(1)).max(1) as usize;
        let mut sums = vec![0; slices];
        samples.for_each(|sample| sums[(sample.slice as usize).min(slices - 1)] += sample.value);
        sums
    }
}

/// The lower one, if there are two.
fn median(values: &[u64]) -> u64 {
    *values.to_vec().select_nth_unstable((values.len() - 1) / 2).1
}
