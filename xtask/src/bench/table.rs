//! Results as Markdown.

use super::mode::Cost;
use super::row::Row;
use super::stats::{mean, quantile};

pub fn markdown(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |cells: String| format!("| {cells} |\n");
    let head = line(header.join(" | ")) + &format!("{}|\n", "|---".repeat(header.len()));
    head + &rows.into_iter().map(|row| line(row.join(" | "))).collect::<String>()
}

impl Row {
    fn cells(&self) -> Vec<String> {
        let pairs = || self.pairs.iter();
        let costs = |pick: fn(&Cost) -> Option<f64>| pairs().filter_map(move |p| pick(&p.0.cost));
        let percent = |share: Option<f64>| share.map(|share| format!("{:.1}%", share * 100.0));
        let seconds = |times| quantile(times, 0.5).map(|time_s| format!("{time_s:.2} s"));
        let cells = [
            Some(self.workload.name()),
            Some(self.mode.label()),
            Some(self.pairs.len().to_string()),
            self.throughput().map(|ratio| ratio.to_string()),
            self.raw_throughput().map(|ratio| format!("{:.3}", ratio.mean)),
            self.p99().map(|ratio| ratio.to_string()),
            self.added_s().map(|added_s| format!("{:.2} µs", added_s * 1e6)),
            percent(mean(costs(|cost| cost.stated_overhead))),
            percent(mean(costs(|cost| cost.complete_share))),
            percent(mean(costs(|cost| cost.cpu_share))),
            quantile(costs(|cost| cost.memory_mb), 1.0).map(|mb| format!("{mb:.0} MB")),
            mean(costs(|cost| cost.output_mb)).map(|mb| format!("{mb:.2} MB")),
            seconds(costs(|cost| cost.start_s).collect::<Vec<_>>()),
            seconds(costs(|cost| cost.exit_s).collect()),
        ];
        cells.into_iter().map(Option::unwrap_or_default).collect()
    }
}

pub fn overhead(rows: &[Row]) -> String {
    let header = [
        "workload",
        "tracer",
        "pairs",
        "throughput",
        "uncorrected",
        "p99 latency",
        "added to an operation",
        "stated overhead",
        "complete stacks",
        "tracer's CPU",
        "peak memory",
        "output",
        "start",
        "stop",
    ];
    markdown(&header, rows.iter().map(Row::cells))
}
