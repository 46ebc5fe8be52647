//! All runs of one tracer on one workload, and their ratios to untraced.

use super::mode::{Cost, Mode};
use super::stats::Ratio;
use super::workload::Workload;

/// A load over some time, as it would have been at the machine's usual speed.
#[derive(Clone, Copy, Debug)]
pub struct Measured {
    pub seconds: f64,
    pub per_second: f64,
    /// The CPUs that its client kept busy.
    pub client_cpus: Option<f64>,
    pub p99_ms: Option<f64>,
    pub longest_gap_ms: Option<f64>,
}

pub struct Run {
    pub traced: Measured,
    /// Just before and just after.
    pub untraced: [Measured; 2],
    pub cost: Cost,
}

pub struct Row {
    pub workload: Workload,
    pub mode: Mode,
    /// The length of each recording.
    pub seconds: f64,
    pub runs: Vec<Run>,
}

impl Run {
    fn ratio(&self, figure: fn(&Measured) -> Option<f64>) -> Option<f64> {
        let [before, after] = &self.untraced;
        Some(figure(&self.traced)? / (figure(before)? * figure(after)?).sqrt())
    }
}

impl Row {
    /// One less the work that was lost between the tracer's start and its exit, over the recording's length.
    fn kept(&self, speed: fn(&Measured) -> Option<f64>) -> Option<Ratio> {
        Ratio::of(self.runs.iter().filter_map(|run| {
            let lost_s = (1.0 - run.ratio(speed)?) * run.traced.seconds;
            Some(1.0 - lost_s / self.seconds).filter(|kept| *kept > 0.0)
        }))
    }

    pub fn throughput(&self) -> Option<Ratio> {
        self.kept(|own| Some(own.per_second))
    }

    /// The same, with the client's CPU time as the measure of its work. A slower machine slows client and
    /// server alike, so this is far less noisy. It misses what a tracer adds to the client's own calls.
    pub fn throughput_by_client(&self) -> Option<Ratio> {
        self.kept(|own| own.client_cpus)
    }

    pub fn p99(&self) -> Option<Ratio> {
        Ratio::of(self.runs.iter().filter_map(|run| run.ratio(|own| own.p99_ms)))
    }
}
