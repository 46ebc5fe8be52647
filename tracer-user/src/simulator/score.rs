//! Compares the figures of many recordings of one script with their truth.

use super::collector::{Host, record};
use super::script::{Script, Truth};
use crate::analysis::{Analysis, Interval, View};
use crate::capture::Capture;
use std::collections::BTreeMap;

/// In place of a site, for the whole of a view.
pub const TOTAL: &str = "total";

/// How one figure has done, or the worst that it may do. All but `coverage` are shares of the truth.
#[derive(Clone, Copy, Debug)]
pub struct Score {
    /// The mean error. A limit holds on both sides.
    pub bias: f64,
    /// The root of the mean squared error.
    pub error: f64,
    /// The share of the seeds whose interval held the truth.
    pub coverage: f64,
    /// The intervals' mean length. Without a limit on it, any coverage could be had.
    pub width: f64,
}

#[derive(Clone, Copy)]
struct Trial {
    truth: u64,
    estimate: u64,
    interval: Interval,
}

pub struct Trials(BTreeMap<(View, &'static str), Vec<Trial>>);

impl Trials {
    pub fn of(script: &Script, host: Host, seeds: u64, views: &[View]) -> Trials {
        Trials::over((0..seeds).map(|seed| record(script, host, seed)), views)
    }

    pub fn over(recordings: impl Iterator<Item = (Capture, Truth)>, views: &[View]) -> Trials {
        let mut trials = BTreeMap::<_, Vec<Trial>>::new();
        for (capture, truths) in recordings {
            let analysis = Analysis::new(&capture);
            for &view in views {
                // CPU time in `malloc` is its caller's in the truth.
                let sites = if view == View::Cpu { Analysis::callers } else { Analysis::sites };
                let (sites, mut total) = (sites(&analysis, view, usize::MAX), 0);
                let mut add = |name, trial| trials.entry((view, name)).or_default().push(trial);
                for (&(_, name), &truth) in truths.iter().filter(|((own, _), _)| *own == view) {
                    let (estimate, interval) = match sites.iter().find(|site| site.name == name) {
                        Some(site) => (site.value, site.interval.unwrap()),
                        None => (0, Interval { low: 0, high: Some(0) }),
                    };
                    add(name, Trial { truth, estimate, interval });
                    total += truth;
                }
                let (estimate, interval) = (analysis.total(view), analysis.interval(view));
                add(TOTAL, Trial { truth: total, estimate, interval });
            }
        }
        Trials(trials)
    }

    /// The share of all a view's intervals that held the truth. A site that met no sample has none.
    pub fn coverage(&self, view: View) -> f64 {
        let all = self.0.iter().filter(|((own, _), _)| *own == view).flat_map(|(_, trials)| trials);
        score(&all.filter(|trial| trial.estimate > 0).copied().collect::<Vec<_>>()).coverage
    }

    /// Prints the scores too, for `--nocapture`.
    #[track_caller]
    pub fn expect(&self, view: View, sites: &[&'static str], limit: Score) {
        for site in sites {
            let score = score(&self.0[&(view, *site)]);
            println!("{view:?} of {site}: {score:.3?}");
            let holds = score.bias.abs() <= limit.bias
                && score.error <= limit.error
                && score.coverage >= limit.coverage
                && score.width <= limit.width;
            assert!(holds, "{view:?} of {site}: {score:?}, past the limit of {limit:?}");
        }
    }
}

fn score(trials: &[Trial]) -> Score {
    let mean =
        |of: &dyn Fn(&Trial) -> f64| trials.iter().map(of).sum::<f64>() / trials.len() as f64;
    let truth = mean(&|trial| trial.truth as f64);
    let error = |trial: &Trial| (trial.estimate as f64 - trial.truth as f64) / truth;
    let ends = |trial: &Trial| trial.interval.low..=trial.interval.high.unwrap_or(u64::MAX);
    Score {
        bias: mean(&error),
        error: mean(&|trial| error(trial).powi(2)).sqrt(),
        coverage: mean(&|trial| ends(trial).contains(&trial.truth).into()),
        width: mean(&|trial| (ends(trial).end() - ends(trial).start()) as f64 / truth),
    }
}
