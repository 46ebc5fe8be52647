//! An episode in words, and times of day.

use super::episodes::Freeze;
use super::load::Topic;
use super::quantity::{count, time};
use super::{Analysis, Episode};
use crate::capture::Capture;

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
    /// One sentence, with its time of day and its cause.
    pub fn episode_text(&self, episode: &Episode) -> String {
        let what = match &episode.freeze {
            Some(Freeze { command: Some(command), chain }) => {
                format!("the event loop froze in {command} ({chain})")
            }
            Some(Freeze { chain, .. }) => format!("the event loop froze in {chain}"),
            None => {
                let verb = if episode.threads() == 1.0 { "thread was" } else { "threads were" };
                let how = if episode.topic == Topic::Queue { "" } else { "held up " };
                format!("{} {verb} {how}{}", count(episode.threads()), self.phrase(episode.topic))
            }
        };
        let at = time_of_day(self.capture, episode.from_ns, "%H:%M:%S %Z");
        format!("At {at}, for {}, {what}.", time((episode.to_ns - episode.from_ns) as f64))
    }
}
