//! A time within a capture, as people type it: counted from its start, or as a time of day.

use std::time::Duration;

use anyhow::bail;
use jiff::civil::Time;
use jiff::{Timestamp, ToSpan, tz::TimeZone};

use super::units;
use crate::capture::Capture;
use crate::render::words::time_of_day;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    After(Duration),
    Clock(Time),
}

impl Moment {
    /// `7.5s`, `14:02`, `9:02:11` or `14:02:11.5`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let Some((hour, rest)) = text.trim().split_once(':') else {
            return units::offset(text).map(Self::After);
        };
        let clock = format!("{hour:0>2}:{rest}").parse().ok();
        let is_plain = rest.chars().all(|c| c.is_ascii_digit() || ":.,".contains(c));
        clock.filter(|_| is_plain).map(Self::Clock).ok_or_else(|| {
            "it is no time of day. Write 14:02 or 14:02:11, on a 24-hour clock and with no zone"
                .into()
        })
    }

    /// From the start of the capture. A time of day is the reader's, on the nearest day.
    pub fn offset_ns(self, capture: &Capture, zone: TimeZone) -> anyhow::Result<i64> {
        let clock = match self {
            Self::After(time) => return Ok(time.as_nanos() as i64),
            Self::Clock(clock) => clock,
        };
        let start = Timestamp::from_nanosecond(capture.started_unix_ns.into())?;
        let mut offsets_ns = Vec::new();
        for days in [-1, 0, 1] {
            let day = start.to_zoned_datetime(zone.clone()).date().checked_add(days.days())?;
            let at = day.to_datetime(clock).to_zoned_datetime(zone.clone())?.timestamp();
            offsets_ns.push(at.duration_since(start).as_nanos() as i64);
        }
        let middle_ns = (capture.duration_ns / 2) as i64;
        Ok(offsets_ns.into_iter().min_by_key(|ns| ns.abs_diff(middle_ns)).unwrap_or(0))
    }
}

/// The ends of a range, from the start of the capture.
pub fn range_ns(ends: [Option<Moment>; 2], capture: &Capture) -> anyhow::Result<[Option<u64>; 2]> {
    let [from, to] =
        ends.map(|end| end.map(|end| end.offset_ns(capture, TimeZone::system())).transpose());
    let (from_ns, to_ns) = (from?, to?);
    let is_empty =
        from_ns.unwrap_or(0).max(0) >= to_ns.unwrap_or(i64::MAX).min(capture.duration_ns as i64);
    if is_empty && ends.iter().any(|end| matches!(end, Some(Moment::Clock(_)))) {
        bail!(
            "no part of the capture lies between --from and --to: it runs from {} to {}. A time with a \
             colon is a time of day. Count from its start as in 1m30s",
            time_of_day(capture, 0, "%H:%M:%S"),
            time_of_day(capture, capture.duration_ns, "%H:%M:%S %Z"),
        );
    }
    Ok([from_ns, to_ns].map(|end| end.map(|ns| ns.max(0) as u64)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_of_day_is_taken_on_the_nearest_day() {
        // It starts at 23:59:50.
        let capture = Capture {
            started_unix_ns: 863_990_000_000_000,
            duration_ns: 30_000_000_000,
            ..Capture::default()
        };
        for (text, ms) in [
            ("23:59:55", 5000),
            ("0:00", 10_000),
            (" 00:00:01.5", 11_500),
            ("23:59", -50_000),
            ("2s", 2000),
        ] {
            let offset_ns =
                Moment::parse(text).unwrap().offset_ns(&capture, TimeZone::UTC).unwrap();
            assert_eq!(offset_ns, ms * 1_000_000, "{text}");
        }
        for text in ["25:00", "2:02 pm", "14:02:11+02:00", ":"] {
            assert!(Moment::parse(text).unwrap_err().contains("24-hour"), "{text}");
        }
    }
}
