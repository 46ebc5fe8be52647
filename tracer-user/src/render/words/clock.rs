//! Times of day, in the reader's time zone.

use crate::capture::Capture;
use crate::render::quantity::time;
use std::ops::Range;

pub fn local_time(capture: &Capture, at_ns: u64) -> jiff::ZonedDateTime {
    let at =
        jiff::Timestamp::from_nanosecond(i128::from(capture.started_unix_ns) + i128::from(at_ns));
    at.unwrap_or_default().to_zoned_datetime(jiff::tz::TimeZone::system())
}

/// By a format of `strftime`.
pub fn time_of_day(capture: &Capture, at_ns: u64, format: &str) -> String {
    local_time(capture, at_ns).strftime(format).to_string()
}

pub fn clock(capture: &Capture, at_ns: u64) -> String {
    time_of_day(capture, at_ns, "%H:%M:%S %Z")
}

/// What stands before a sentence that is of only a part of the capture.
pub fn during(capture: &Capture, focus_ns: &Option<Range<u64>>) -> String {
    focus_ns.as_ref().map_or(String::new(), |Range { start, end }| {
        format!("In the {} from {}: ", time((end - start) as f64), clock(capture, *start))
    })
}
