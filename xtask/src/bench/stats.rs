//! Ratios of paired slices, with their uncertainty.

use std::fmt;

/// A geometric mean, with its 95% confidence interval if there were two pairs or more.
#[derive(Clone, Copy, Debug)]
pub struct Ratio {
    pub mean: f64,
    pub interval: Option<(f64, f64)>,
}

impl Ratio {
    pub fn of(ratios: impl IntoIterator<Item = f64>) -> Option<Self> {
        let logs: Vec<f64> = ratios.into_iter().map(f64::ln).collect();
        let centre = mean(logs.iter().copied())?;
        let interval = (logs.len() > 1).then(|| {
            let freedom = logs.len() - 1;
            let variance = logs.iter().map(|x| (x - centre).powi(2)).sum::<f64>() / freedom as f64;
            let margin = student_t(freedom) * (variance / logs.len() as f64).sqrt();
            ((centre - margin).exp(), (centre + margin).exp())
        });
        Some(Self { mean: centre.exp(), interval })
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.3}", self.mean)?;
        self.interval.map_or(Ok(()), |(low, high)| write!(f, " ({low:.3} to {high:.3})"))
    }
}

/// The 97.5th percentile of Student's distribution. Past the table, a series in 1/n.
fn student_t(freedom: usize) -> f64 {
    let n = freedom as f64;
    let table = [12.706, 4.303, 3.182, 2.776, 2.571];
    table
        .get(freedom - 1)
        .copied()
        .unwrap_or(1.96 + 2.372 / n + 2.823 / n.powi(2) + 2.556 / n.powi(3))
}

/// The slope of parallel lines, one through each group of points. 0 if there are too few to tell.
pub fn common_slope(groups: &[Vec<(f64, f64)>]) -> f64 {
    const LEAST_FREEDOM: usize = 8;
    let (mut covariance, mut variance, mut freedom) = (0.0, 0.0, 0);
    for group in groups {
        let Some(centre) = mean(group.iter().map(|(x, _)| *x)) else { continue };
        covariance += group.iter().map(|(x, y)| (x - centre) * y).sum::<f64>();
        variance += group.iter().map(|(x, _)| (x - centre).powi(2)).sum::<f64>();
        freedom += group.len() - 1;
    }
    if freedom >= LEAST_FREEDOM && variance > 0.0 { covariance / variance } else { 0.0 }
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0), |(sum, n), value| (sum + value, n + 1));
    (count > 0).then(|| sum / f64::from(count))
}

/// The value that this share of the values do not exceed.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(((values.len() as f64 * share).ceil() as usize).saturating_sub(1)).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn student_t_matches_published_tables() {
        for (freedom, t) in [(1, 12.706), (6, 2.447), (9, 2.262), (39, 2.023)] {
            assert!((student_t(freedom) - t).abs() < 0.003, "{freedom}: {}", student_t(freedom));
        }
    }

    #[test]
    fn the_interval_holds_the_true_ratio_95_times_in_100() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut noise = || ((0..12).map(|_| random.f64()).sum::<f64>() - 6.0) * 0.05;
        let covered = (0..2000).filter(|_| {
            let ratio = Ratio::of((0..8).map(|_| 0.97 * noise().exp())).unwrap();
            ratio.interval.is_some_and(|(low, high)| (low..high).contains(&0.97))
        });
        assert!((1870..1930).contains(&covered.count()));
    }

    #[test]
    fn a_slope_is_not_misled_by_the_gap_between_groups() {
        let line = |shift: f64| {
            (0..5).map(move |n| (shift + f64::from(n), 9.0 * shift - 1.5 * f64::from(n)))
        };
        let groups = [line(0.0).collect(), line(4.0).collect()];
        assert!((common_slope(&groups) + 1.5).abs() < 1e-9);
        assert_eq!(common_slope(&groups[..1]), 0.0);
    }

    #[test]
    fn quantiles_are_values_of_the_sample() {
        assert_eq!(quantile((1..=200).map(f64::from), 0.99), Some(198.0));
        assert_eq!(quantile([3.0, 1.0, 2.0], 0.5), Some(2.0));
        assert_eq!(quantile([], 0.5), None);
    }
}
