//! Numbers as people read them: a few digits, a unit, and how far to trust them.

use crate::analysis::{Interval, Trust, Unit};

/// From this margin on, it is shown as a factor.
const WIDE_MARGIN: f64 = 0.5;
pub const WITHIN_A_FACTOR: &str = "×÷";

impl Trust {
    /// An estimate keeps two digits, since more would be made up.
    pub fn round(self, amount: u64) -> u64 {
        let step = 10u64.pow(amount.max(1).ilog10().saturating_sub(1));
        match self {
            Self::Exact => amount,
            Self::Estimate => amount.saturating_add(step / 2) / step * step,
            Self::LowerBound => amount / step * step,
        }
    }

    /// The same for the number that a figure begins with.
    fn shorten(self, figure: String) -> String {
        match self {
            Self::Exact => figure,
            Self::Estimate => with_digits(&figure, 2, f64::round),
            Self::LowerBound => with_digits(&figure, 2, f64::floor),
        }
    }

    /// A count for each second, rounded but not marked.
    pub fn rate(self, per_second: f64) -> String {
        self.shorten(count(per_second))
    }

    /// A figure for a table, rounded and marked.
    pub fn figure(self, unit: Unit, amount: u64) -> String {
        self.mark(unit.format(amount as f64))
    }

    /// For tables: `~12 ms`.
    pub fn mark(self, figure: String) -> String {
        match self {
            Self::Estimate => format!("~{}", self.shorten(figure)),
            _ => self.say(figure),
        }
    }

    /// For sentences: `about 12 ms`.
    pub fn say(self, figure: String) -> String {
        match self {
            Self::Exact => figure,
            Self::Estimate => format!("about {}", self.shorten(figure)),
            Self::LowerBound => format!("at least {}", self.shorten(figure)),
        }
    }
}

impl Interval {
    /// For a table: `12,345`, `~1.2 s ±12%`, `~1.2 s ×÷2.5` or `at least 5.1M`.
    pub fn figure(self, unit: Unit, value: u64) -> String {
        match self.margin(value) {
            None => Trust::LowerBound.figure(unit, value),
            Some(0.0) => Trust::Exact.figure(unit, value),
            Some(margin @ ..WIDE_MARGIN) => {
                format!("{} ±{}%", Trust::Estimate.figure(unit, value), (100.0 * margin).ceil())
            }
            Some(_) => {
                let (low, high) = (self.low.max(1) as f64, self.high.unwrap_or(value) as f64);
                let factor = (value as f64 / low).max(high / value.max(1) as f64);
                let factor = with_digits(&format!("{factor:.3}"), 2, f64::ceil);
                format!("{} {WITHIN_A_FACTOR}{factor}", Trust::Estimate.figure(unit, value))
            }
        }
    }

    /// What [`Interval::figure`] shows of a count, for each second. It stands beside that, and so has no mark.
    pub fn rate(self, value: u64, per_second: impl Fn(u64) -> f64) -> String {
        let margin = self.margin(value);
        Trust::new(margin != Some(0.0), margin.is_none()).rate(per_second(value))
    }

    /// For a sentence, after the estimate itself. Empty unless it has two different ends.
    pub fn remark(self, unit: Unit) -> String {
        match self.high {
            Some(high) if high > self.low => {
                format!(" ({})", self.ends(|end| unit.format(end as f64)).join(" to "))
            }
            _ => String::new(),
        }
    }

    /// The distance to the further end, as a share of the estimate.
    fn margin(self, value: u64) -> Option<f64> {
        Some((self.high? - value).max(value - self.low) as f64 / value.max(1) as f64)
    }

    fn ends(self, format: impl Fn(u64) -> String) -> [String; 2] {
        let high = self.high.unwrap_or(self.low);
        let digits = if high / 4 > self.low { 1 } else { 2 };
        [(self.low, f64::floor as fn(f64) -> f64), (high, f64::ceil)]
            .map(|(end, round)| with_digits(&format(end), digits, round))
    }
}

impl Unit {
    /// An amount for people: `5.12M`, `1.50 MiB`, `48.0 ms`.
    pub fn format(self, amount: f64) -> String {
        match self {
            Self::Calls | Self::Faults => count(amount),
            Self::Bytes => bytes(amount),
            Self::Nanoseconds => time(amount),
        }
    }
}

/// Rounds the number that a figure begins with.
pub fn with_digits(figure: &str, digits: i32, round: fn(f64) -> f64) -> String {
    let rest = figure.trim_start_matches(|c: char| c.is_ascii_digit() || ",.".contains(c));
    let number = &figure[..figure.len() - rest.len()];
    let Some(amount) = number.replace(',', "").parse().ok().filter(|amount: &f64| *amount > 0.0)
    else {
        return figure.into();
    };
    let had = number.split_once('.').map_or(0, |(_, decimals)| decimals.len() as i32);
    let decimals = had.min(digits - 1 - amount.log10().floor() as i32);
    // In whole numbers, so that a figure which has no more digits stays as it is.
    let steps = round((amount * 10f64.powi(had)).round() / 10f64.powi(had - decimals));
    let amount = steps * 10f64.powi(-decimals);
    match decimals {
        1.. => format!("{amount:.0$}{rest}", decimals as usize),
        _ => count(amount.round()) + rest,
    }
}

/// In full below a million, so that exact counts can be checked: `12,345`, `5.12M`.
pub fn count(amount: f64) -> String {
    let whole = amount.round() as u64;
    match whole {
        0..10 if amount.fract() != 0.0 => format!("{amount:.1}"),
        0..1000 => whole.to_string(),
        1000..1_000_000 => format!("{},{:03}", whole / 1000, whole % 1000),
        _ => scaled(amount / 1e6, 1000.0, &["M", "G", "T"]),
    }
}

pub fn bytes(amount: f64) -> String {
    if amount < 1000.0 {
        return format!("{amount:.0} B");
    }
    scaled(amount / 1024.0, 1024.0, &[" KiB", " MiB", " GiB", " TiB", " PiB"])
}

pub fn time(ns: f64) -> String {
    if ns < 999.5 {
        return format!("{ns:.0} ns");
    }
    scaled(ns / 1000.0, 1000.0, &[" µs", " ms", " s"])
}

/// A mean number of threads: `0.25`, `2.4`.
pub fn threads(mean: f64) -> String {
    format!("{mean:.0$}", if mean < 0.995 { 2 } else { 1 })
}

/// A forecast: `40 seconds`, `3 hours`.
pub fn lasting(seconds: f64) -> String {
    let units = [(86_400.0, "day"), (3600.0, "hour"), (60.0, "minute")];
    let (each, unit) =
        units.into_iter().find(|(each, _)| seconds >= 2.0 * each).unwrap_or((1.0, "second"));
    counted(Trust::Estimate.round((seconds / each).round() as u64), unit)
}

/// Never rounds something to nothing, nor a part to the whole.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        p if p > 0.0 && p < 0.05 => "<0.1%".into(),
        p if p > 0.0 && p < 9.95 => format!("{p:.1}%"),
        p if (99.5..100.0).contains(&p) => format!("{:.1}%", p.min(99.9)),
        p => format!("{p:.0}%"),
    }
}

/// The upper end of a size class: `64 B`, `4 KiB`.
pub fn size_class(bucket: u8) -> String {
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][usize::from(bucket / 10).min(6)];
    format!("{} {unit}", 1 << (bucket % 10))
}

/// `1 wait`, `2 waits`.
pub fn counted(amount: u64, noun: &str) -> String {
    let ending = match amount {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", count(amount as f64))
}

fn scaled(mut amount: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while amount >= 999.5 && unit + 1 < units.len() {
        amount /= step;
        unit += 1;
    }
    let decimals = usize::from(amount < 99.95) + usize::from(amount < 9.995);
    format!("{amount:.decimals$}{}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::builder::MS;

    #[test]
    fn rounding_carries_into_the_next_unit() {
        assert_eq!(
            [999.0, 999_600.0, 48e6, 4e12].map(time),
            ["999 ns", "1.00 ms", "48.0 ms", "4000 s"]
        );
        assert_eq!([0.4, 7.0, 12_045.0, 999_999.6].map(count), ["0.4", "7", "12,045", "1.00M"]);
        assert_eq!([48.0, 1536.0, 1_048_570.0].map(bytes), ["48 B", "1.50 KiB", "1.00 MiB"]);
        assert_eq!([0, 6, 12, 64].map(size_class), ["1 B", "64 B", "4 KiB", "16 EiB"]);
    }

    #[test]
    fn only_exact_figures_keep_all_their_digits() {
        let trusts = [Trust::Exact, Trust::Estimate, Trust::LowerBound];
        let figures = trusts.map(|trust| trust.figure(Unit::Calls, 406_789));
        assert_eq!(figures, ["406,789", "~410,000", "at least 400,000"]);
        let marked = ["1.26 s", "48.0 ms", "0.05 threads", "5.12M", "7 calls", "<0.1%"]
            .map(|figure| Trust::Estimate.mark(figure.into()));
        assert_eq!(marked, ["~1.3 s", "~48 ms", "~0.05 threads", "~5.1M", "~7 calls", "~<0.1%"]);
    }

    #[test]
    fn a_share_is_never_rounded_to_none_or_all() {
        let shares = [0.0, 0.0001, 0.014, 0.5, 0.99999, 1.0];
        assert_eq!(shares.map(percent), ["0%", "<0.1%", "1.4%", "50%", "99.9%", "100%"]);
    }

    #[test]
    fn a_figure_has_no_more_digits_than_its_interval_supports() {
        let figure = |low, high| Interval { low, high }.figure(Unit::Nanoseconds, 1_234 * MS);
        assert_eq!(figure(1_100 * MS, Some(1_380 * MS)), "~1.2 s ±12%");
        assert_eq!(figure(345 * MS, Some(4_321 * MS)), "~1.2 s ×÷3.6");
        assert!(figure(1_100 * MS, None).starts_with("at least 1.2"));
    }

    #[test]
    fn a_rate_says_no_more_than_the_figure_beside_it() {
        let rate = |low, high| Interval { low, high }.rate(26_345_000, |calls| calls as f64 / 10.0);
        assert_eq!(rate(26_345_000, Some(26_345_000)), "2.63M");
        assert_eq!(rate(24_000_000, Some(29_000_000)), "2.6M");
        assert_eq!(rate(16_789_000, Some(41_234_000)), "2.6M");
        assert_eq!(rate(16_789_000, None), "2.6M");
    }
}
