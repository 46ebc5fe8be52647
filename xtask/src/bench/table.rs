//! Results as Markdown.

use super::mode::Cost;
use super::row::{Row, Run};
use super::stats::{mean, quantile};

pub fn markdown(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |cells: String| format!("| {cells} |\n");
    let head = line(header.join(" | ")) + &format!("{}|\n", "|---".repeat(header.len()));
    head + &rows.into_iter().map(|row| line(row.join(" | "))).collect::<String>()
}

impl Row {
    fn cells(&self) -> Vec<String> {
        let costs = |pick: fn(&Cost) -> Option<f64>| {
            self.runs.iter().filter_map(move |run| pick(&run.cost))
        };
        let percent = |share: Option<f64>| share.map(|share| format!("{:.1}%", share * 100.0));
        let seconds = |pick| quantile(costs(pick), 0.5).map(|time_s| format!("{time_s:.2} s"));
        let gap_ms =
            |pick: fn(&Run) -> Option<f64>| quantile(self.runs.iter().filter_map(pick), 0.5);
        let untraced_gap_ms = gap_ms(|run| {
            let [before, after] = run.untraced.map(|own| own.longest_gap_ms);
            Some(before?.max(after?))
        });
        let gaps_ms = gap_ms(|run| run.traced.longest_gap_ms).zip(untraced_gap_ms);
        let cells = [
            Some(self.workload.name()),
            Some(self.mode.label()),
            Some(self.runs.len().to_string()),
            self.throughput().map(|ratio| ratio.to_string()),
            self.throughput_by_client().map(|ratio| ratio.to_string()),
            percent(mean(costs(|cost| cost.stated_overhead))),
            self.p99().map(|ratio| ratio.to_string()),
            gaps_ms.map(|(traced, untraced)| format!("{traced:.1} ms ({untraced:.1})")),
            percent(mean(costs(|cost| cost.complete_share))),
            seconds(|cost| cost.cpu_s),
            seconds(|cost| cost.outside_cpu_s),
            quantile(costs(|cost| cost.memory_mb), 1.0).map(|mb| format!("{mb:.0} MB")),
            mean(costs(|cost| cost.output_mb)).map(|mb| format!("{mb:.2} MB")),
            seconds(|cost| cost.start_s),
            seconds(|cost| cost.stop_s),
        ];
        cells.into_iter().map(Option::unwrap_or_default).collect()
    }
}

pub fn fresh(rows: &[Row]) -> String {
    let header = [
        "workload",
        "tracer",
        "runs",
        "throughput",
        "by the client's time",
        "stated overhead",
        "p99 latency",
        "longest gap (untraced)",
        "complete stacks",
        "tracer's CPU",
        "of that, outside the recording",
        "peak memory",
        "output",
        "start",
        "stop",
    ];
    markdown(&header, rows.iter().map(Row::cells))
}
