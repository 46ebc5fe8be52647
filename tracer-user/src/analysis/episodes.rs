//! Episodes: the spans of a recording in which one thing held the work up, as it otherwise did not.

use super::load::Topic;
use super::quantity::{count, time};
use super::{Analysis, share};
use crate::capture::{Capture, Sample};
use rustc_hash::FxHashMap;
use std::ops::Range;

const SHORTEST_NS: u64 = 300_000_000;
/// A run queue comes and goes with all that the host does.
const SHORTEST_QUEUE_NS: u64 = 1_000_000_000;
/// A slice stands out if a topic has this many times its usual threads in it, and half a thread.
const USUAL_TIMES: u64 = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Episode {
    pub from_ns: u64,
    pub to_ns: u64,
    /// With its time of day, and its cause.
    pub text: String,
    /// For a freeze of an event loop, the command or the function.
    pub freeze: Option<String>,
    pub(super) topic: Topic,
    pub(super) cost_ns: u64,
}

impl Episode {
    /// Whether a sample of a topic is part of it.
    pub(super) fn holds(&self, topic: Topic, sample: &Sample, capture: &Capture) -> bool {
        let middle = (self.from_ns / 2 + self.to_ns / 2) / capture.slice_ns.max(1);
        topic == self.topic && u64::from(sample.slice) == middle
    }
}

/// In the reader's time zone.
pub fn local_time(capture: &Capture, at_ns: u64) -> jiff::ZonedDateTime {
    let at =
        jiff::Timestamp::from_nanosecond(i128::from(capture.started_unix_ns) + i128::from(at_ns));
    at.unwrap_or_default().to_zoned_datetime(jiff::tz::TimeZone::system())
}

/// By a format of `strftime`.
pub fn time_of_day(capture: &Capture, at_ns: u64, format: &str) -> String {
    local_time(capture, at_ns).strftime(format).to_string()
}

impl Analysis<'_> {
    pub(super) fn episode(
        &self,
        topic: Topic,
        span_ns: Range<u64>,
        cost_ns: u64,
        what: &str,
    ) -> Episode {
        let length = time((span_ns.end - span_ns.start) as f64);
        let text = format!(
            "At {}, for {length}, {what}.",
            time_of_day(self.capture, span_ns.start, "%H:%M:%S %Z")
        );
        Episode { from_ns: span_ns.start, to_ns: span_ns.end, text, freeze: None, topic, cost_ns }
    }

    /// Those of waiting. An event loop's stalls are found with their finding.
    pub(super) fn episodes(&self) -> Vec<Episode> {
        let slice_ns = self.capture.slice_ns.max(1);
        let mut by_topic = FxHashMap::<Topic, FxHashMap<u32, u64>>::default();
        let mut all = FxHashMap::<u32, u64>::default();
        for item in self.load_items() {
            *all.entry(item.sample.slice).or_default() += item.sample.value;
            if item.topic.holds_up() {
                *by_topic.entry(item.topic).or_default().entry(item.sample.slice).or_default() +=
                    item.sample.value;
            }
        }
        let mut episodes = Vec::new();
        for (topic, slices) in by_topic {
            let usual_ns = self.median_ns(&slices);
            let stands_out = |slice: &u32| {
                let ns = slices[slice];
                ns >= slice_ns.min(SHORTEST_NS) / 2
                    && ns / USUAL_TIMES >= usual_ns
                    && ns >= all[slice] / 2
            };
            let mut high: Vec<u32> = slices.keys().copied().filter(stands_out).collect();
            high.sort_unstable();
            for run in high.chunk_by(|a, b| a + 1 == *b) {
                let end_ns = (u64::from(run[run.len() - 1]) + 1)
                    .saturating_mul(slice_ns)
                    .min(self.capture.duration_ns);
                let span_ns = self.narrowed(
                    topic,
                    u64::from(run[0]).saturating_mul(slice_ns).min(end_ns)..end_ns,
                );
                let (cost_ns, length_ns) =
                    (run.iter().map(|slice| slices[slice]).sum(), span_ns.end - span_ns.start);
                let shortest_ns =
                    if topic == Topic::Queue { SHORTEST_QUEUE_NS } else { SHORTEST_NS };
                if length_ns.min(cost_ns) >= shortest_ns {
                    let threads = share(cost_ns, length_ns).round().max(1.0);
                    let who = if threads == 1.0 {
                        "1 thread was".into()
                    } else {
                        format!("{} threads were", count(threads))
                    };
                    let how = if topic == Topic::Queue { "" } else { "held up " };
                    episodes.push(self.episode(
                        topic,
                        span_ns,
                        cost_ns,
                        &format!("{who} {how}{}", self.phrase(topic)),
                    ));
                }
            }
        }
        episodes.sort_by_key(|episode| (episode.from_ns, episode.topic));
        episodes
    }

    /// Over all slices of the recording, of which `slices` lacks the empty ones.
    fn median_ns(&self, slices: &FxHashMap<u32, u64>) -> u64 {
        let mut sums: Vec<u64> = slices.values().copied().collect();
        sums.sort_unstable_by(|a, b| b.cmp(a));
        let middle = self.capture.duration_ns.div_ceil(self.capture.slice_ns.max(1)) / 2;
        sums.get(middle as usize).copied().unwrap_or(0)
    }

    /// Slices are coarse. The longest wait gives the exact times, if it is most of the span.
    fn narrowed(&self, topic: Topic, span_ns: Range<u64>) -> Range<u64> {
        let slice_ns = self.capture.slice_ns;
        let waits = self.capture.long_waits.iter().filter(|wait| {
            let overlaps =
                wait.start_ns < span_ns.end && wait.start_ns + wait.duration_ns > span_ns.start;
            let is_most = wait.duration_ns.saturating_add(slice_ns.saturating_mul(2))
                >= span_ns.end - span_ns.start;
            overlaps
                && is_most
                && wait.stack.is_some_and(|stack| {
                    self.topic_of_wait(wait.thread, stack, wait.cause) == Some(topic)
                })
        });
        let longest = waits.max_by_key(|wait| wait.duration_ns);
        longest.map_or(span_ns.clone(), |wait| wait.start_ns..wait.start_ns + wait.duration_ns)
    }
}
