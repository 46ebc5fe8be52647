//! Durations, percentages and sizes, as people type them.

use std::time::Duration;

const UNITS: &[(&[&str], f64)] = &[
    (&["ns", "nsec", "nanosecond"], 1e-9),
    (&["us", "µs", "μs", "usec", "microsecond"], 1e-6),
    (&["ms", "msec", "millisecond"], 1e-3),
    (&["s", "sec", "second"], 1.0),
    (&["m", "min", "minute"], 60.0),
    (&["h", "hr", "hour"], 3600.0),
    (&["d", "day"], 86_400.0),
];
const MAX_SECONDS: f64 = 366.0 * 86_400.0;

/// A length of time above zero: `30`, `30s`, `1.5m`, `500ms`, `2 min`, `1m30s`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = offset(text)?;
    if duration.is_zero() { Err("it must be longer than zero".into()) } else { Ok(duration) }
}

/// A duration that may be zero.
pub fn offset(text: &str) -> Result<Duration, String> {
    let seconds = seconds(&text.trim().to_lowercase())
        .map_err(|why| format!("{why}. Write a duration as 30, 30s, 500ms, 1.5m or 1m30s"))?;
    if seconds > MAX_SECONDS {
        return Err("it is longer than a year".into());
    }
    Ok(Duration::from_nanos((seconds * 1e9).round() as u64))
}

fn seconds(text: &str) -> Result<f64, String> {
    let (mut rest, mut seconds, mut previous_scale) = (text, 0.0, f64::INFINITY);
    loop {
        let (amount, after) = number(rest)?;
        let (unit, after) = split_while(after.trim_start(), char::is_alphabetic);
        let singular = unit.strip_suffix('s').filter(|stem| stem.len() > 1 && !stem.ends_with('s'));
        let known = |name| UNITS.iter().find(|(names, _)| names.contains(&name));
        let scale = match known(unit).or_else(|| known(singular?)) {
            Some(&(_, scale)) => scale,
            None if !unit.is_empty() => return Err(format!("'{unit}' is not a unit of time")),
            None if rest == text && after.is_empty() => 1.0,
            None => return Err("each number needs its unit".into()),
        };
        if scale >= previous_scale {
            return Err("the units must go from large to small".into());
        }
        seconds += amount * scale;
        (rest, previous_scale) = (after.trim_start(), scale);
        if rest.is_empty() {
            return Ok(seconds);
        }
    }
}

/// `2`, `2%` or `0.5 %`, as a share of 1. It may be 0, or above 100%.
pub fn percent(text: &str) -> Result<f64, String> {
    let text = text.trim().to_lowercase();
    let share = number(&text).and_then(|(amount, unit)| match unit.trim_start() {
        "" | "%" | "％" | "percent" | "pct" => Ok(amount / 100.0),
        unit => Err(format!("'{unit}' does not belong in a percentage")),
    });
    share.map_err(|why| format!("{why}. Write a percentage as 2, 2% or 0.5%"))
}

/// `500M`, `1.5 GB` or `2GiB`, in bytes. As with `du`, a letter alone counts in steps of 1,024.
pub fn size(text: &str) -> Result<u64, String> {
    const LEAST_BYTES: f64 = 100e3;
    let text = text.trim().to_lowercase();
    let bytes = number(&text).and_then(|(amount, unit)| {
        let unit = unit.trim_start();
        let power = (1..)
            .zip(['k', 'm', 'g', 't'])
            .find_map(|(power, letter)| Some((power, unit.strip_prefix(letter)?)));
        match power {
            Some((power, "" | "i" | "ib")) => Ok(amount * 1024f64.powi(power)),
            Some((power, "b")) => Ok(amount * 1000f64.powi(power)),
            None if matches!(unit, "" | "b" | "bytes") => Ok(amount),
            _ => Err(format!("'{unit}' is not a unit of size")),
        }
    });
    let bytes = bytes.and_then(|bytes| {
        if bytes >= LEAST_BYTES {
            Ok(bytes as u64)
        } else {
            Err(format!("{bytes} bytes are too few for a capture"))
        }
    });
    bytes.map_err(|why| format!("{why}. Write a size as 500M, 1.5GB or 2GiB"))
}

/// The number that `text` starts with, and the rest.
fn number(text: &str) -> Result<(f64, &str), String> {
    if text.starts_with(['-', '−']) {
        return Err("it cannot be negative".into());
    }
    let text = text.strip_prefix('+').unwrap_or(text);
    let (digits, rest) = split_while(text, |c| c.is_ascii_digit() || c == '.' || c == ',');
    if let Some((whole, fraction)) = digits.split_once(',')
        && fraction.len() == 3
        && !matches!(whole, "" | "0")
    {
        return Err(format!("'{digits}' could be {whole}{fraction} or {whole}.{fraction}"));
    }
    match digits.replace(',', ".").parse::<f64>() {
        Ok(amount) if amount.is_finite() => Ok((amount, rest)),
        _ if digits.is_empty() => Err("a number is missing".into()),
        _ => Err(format!("'{digits}' is not a number")),
    }
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_typed() {
        for (texts, ms) in [
            (
                &["30", "30s", " 30 S ", "30\u{a0}sec", "30 seconds", "+30", "30.", ".5m"][..],
                30_000,
            ),
            (&["1.5m", "1,5 min", "1m30s", "1 minute 30 secs", "90000ms"], 90_000),
            (&["500ms", "0.5", "0,500", "500000us", "500000 µs"], 500),
            (&["2h", "2 hrs", "120 mins"], 7_200_000),
        ] {
            for text in texts {
                assert_eq!(duration(text), Ok(Duration::from_millis(ms)), "{text}");
            }
        }
    }

    #[test]
    fn doubtful_durations_are_refused_with_their_cause() {
        for (text, cause) in [
            ("", "missing"),
            ("inf", "missing"),
            ("0", "longer than zero"),
            ("-5", "negative"),
            ("1,500", "1500 or 1.500"),
            ("1.2.3", "not a number"),
            ("5 parsecs", "not a unit"),
            ("5mss", "not a unit"),
            ("1m30", "needs its unit"),
            ("1 000", "needs its unit"),
            ("1:30", "needs its unit"),
            ("5s5s", "large to small"),
            ("99999999999999999999h", "a year"),
        ] {
            assert!(duration(text).unwrap_err().contains(cause), "{text}");
        }
        assert_eq!(offset("0"), Ok(Duration::ZERO));
    }

    #[test]
    fn sizes_are_read_as_typed() {
        for text in ["2M", " 2 MiB ", "2mi", "2048k", "2097152", "2,0 m", "2097.152 kB"] {
            assert_eq!(size(text), Ok(2 << 20), "{text}");
        }
        for (text, cause) in [
            ("500", "too few"),
            ("2 mice", "not a unit"),
            ("1,500M", "1500 or 1.500"),
            ("-1G", "negative"),
        ] {
            assert!(size(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn a_bare_percentage_is_percent() {
        for text in ["2", "2%", " 2 % ", "2.0", "2,0%", "2 Percent"] {
            assert_eq!(percent(text), Ok(0.02), "{text}");
        }
        assert_eq!(percent("0.5%"), Ok(0.005));
        for text in ["", "%", "-2", "2%%", "2s", "nan", "1e3"] {
            assert!(percent(text).is_err(), "{text}");
        }
    }
}
