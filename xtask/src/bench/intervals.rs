//! How near the estimates of allocations come to the truth, and how often their intervals hold it.

use super::{stats, table};
use clap::builder::PossibleValuesParser;
use stalltrace_tests::allocation_loads::{Estimate, PROGRAMS, SERVERS, measure};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// [default: all]
    #[arg(short, long, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(PROGRAMS.into_iter().chain(SERVERS)))]
    loads: Vec<String>,
    #[arg(short, long, default_value_t = 20)]
    runs: usize,
}

/// The median, with the least and the most.
fn span(values: impl Iterator<Item = f64> + Clone) -> String {
    let at = |share| stats::quantile(values.clone(), share).unwrap_or(f64::NAN);
    format!("{:.2} ({:.2} to {:.2})", at(0.5), at(0.0), at(1.0))
}

pub fn run(options: &Options) -> String {
    let is_wanted =
        |load: &&str| options.loads.is_empty() || options.loads.iter().any(|own| own == load);
    let rows = |load: &str| {
        let runs = measure(load, options.runs);
        let overhead =
            stats::quantile(runs.iter().map(|run| run.overhead), 0.5).unwrap_or(f64::NAN);
        [(0, "calls"), (1, "bytes")].map(|(index, unit)| {
            let views = runs.iter().map(|run| &run.views[index]);
            let count = |is_so: fn(&Estimate) -> bool| {
                format!("{} of {}", views.clone().filter(|view| is_so(view)).count(), runs.len())
            };
            let median = |figure: fn(&Estimate) -> f64| {
                stats::quantile(views.clone().map(figure), 0.5).unwrap_or(f64::NAN)
            };
            vec![
                format!("{load}, {unit}"),
                span(views.clone().map(Estimate::total_ratio)),
                count(Estimate::has_true_leader),
                format!("{:.2}", median(|view| view.ratio(view.true_leader()))),
                format!("{:.1}", 100.0 * median(Estimate::share_error)),
                count(Estimate::holds),
                format!("{:.1}", median(Estimate::width)),
                format!("{:.1}%", 100.0 * overhead),
            ]
        })
    };
    let header = [
        "load",
        "total / truth",
        "true heaviest site",
        "its estimate / truth",
        "worst share, in points",
        "interval holds",
        "upper / lower",
        "stated overhead",
    ];
    table::markdown(&header, PROGRAMS.into_iter().chain(SERVERS).filter(is_wanted).flat_map(rows))
}
