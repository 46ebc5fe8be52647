//! All slices of one workload in one mode, and their ratios to untraced.

use super::load::Speed;
use super::mode::{Mode, Slice};
use super::stats::{self, Ratio};
use super::workload::{Measured, Workload};

type Figure = fn(&Speed) -> Option<f64>;
const FIGURES: [Figure; 2] = [|speed| Some(speed.per_second), |speed| speed.p99_ms];

pub struct Row {
    pub workload: Workload,
    pub mode: Mode,
    /// Each slice with its untraced partner.
    pub pairs: Vec<(Slice, Measured)>,
    /// For each of [`FIGURES`], the power of the machine's slowness that it follows.
    powers: [f64; 2],
}

impl Row {
    pub fn new(workload: Workload, mode: Mode) -> Row {
        Row { workload, mode, pairs: Vec::new(), powers: [0.0; 2] }
    }

    /// Learns from all rows of a workload how it follows the machine's speed.
    pub fn fit_to_gauge(rows: &mut [Row]) {
        let powers = FIGURES.map(|figure| {
            stats::common_slope(&rows.iter().map(|row| row.logs(figure)).collect::<Vec<_>>())
        });
        rows.iter_mut().for_each(|row| row.powers = powers);
    }

    /// For each pair, the logarithms of its ratios of slowness and of the figure.
    fn logs(&self, figure: Figure) -> Vec<(f64, f64)> {
        let logs = |(Slice { measured, .. }, base): &(Slice, Measured)| {
            let ratio = figure(&measured.speed)? / figure(&base.speed)?;
            Some(((measured.slowness / base.slowness).ln(), ratio.ln()))
        };
        self.pairs.iter().filter_map(logs).collect()
    }

    fn ratio(&self, figure: Figure, power: f64) -> Option<Ratio> {
        Ratio::of(self.logs(figure).into_iter().map(|(x, y)| (y - power * x).exp()))
    }

    pub fn throughput(&self) -> Option<Ratio> {
        self.ratio(FIGURES[0], self.powers[0])
    }

    /// Without regard to the machine's speed.
    pub fn raw_throughput(&self) -> Option<Ratio> {
        self.ratio(FIGURES[0], 0.0)
    }

    pub fn p99(&self) -> Option<Ratio> {
        self.ratio(FIGURES[1], self.powers[1])
    }

    /// The time that the tracer adds to each operation.
    pub fn added_s(&self) -> Option<f64> {
        let untraced = stats::mean(self.pairs.iter().map(|(_, base)| base.speed.per_second))?;
        Some((1.0 / self.throughput()?.mean - 1.0) / untraced)
    }
}
