//! What it costs a process that its heap is read, by the size of that heap.

use super::{stats, table};
use stalltrace_tests::{Target, Tracer};

const ROUNDS: usize = 3;

pub fn run() -> String {
    let shapes = ["800:1000", "8000:1000"];
    let mut runs = shapes.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (shape, runs) in shapes.iter().zip(&mut runs) {
            let start = || Target::fixture("memory.c", &["mapping_beside", shape]);
            let untraced = start().work();
            let mut target = start();
            let tracer = Tracer::attach(target.pid(), &[]);
            target.go();
            target.stdout.until("rested");
            let recording = tracer.stop();
            target.stdout.until("done");
            let traced = target.truth();
            let [untraced_ms, traced_ms] =
                [untraced, traced].map(|truth| truth["longest_ns"] as f64 / 1e6);
            runs.push([100.0 * recording.json().overhead_parts["tracer"], untraced_ms, traced_ms]);
        }
    }
    let row = |(shape, runs): (&&str, &Vec<[f64; 3]>)| {
        let at = |column: usize, share| {
            stats::quantile(runs.iter().map(|run| run[column]), share).unwrap_or(f64::NAN)
        };
        let megabytes = shape.split(':').next().unwrap_or_default();
        vec![
            format!("{megabytes} MB"),
            format!("{:.2}%", at(0, 0.5)),
            format!("{:.1} ms", at(1, 1.0)),
            format!("{:.1} ms", at(2, 1.0)),
        ]
    };
    let header = ["heap", "the tracer's own time", "longest allocation, untraced", "traced"];
    table::markdown(&header, shapes.iter().zip(&runs).map(row))
}
