//! A load that runs without a break, and whose speed can be read over any stretch of time.

use super::stats::{mean, quantile};
use stalltrace_tests::{Lines, Process, Target, scratch, sleep_ms};
use std::fs;
use std::ops::Range;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};
use tempfile::TempDir;

#[derive(Clone, Copy, Debug)]
pub struct Speed {
    pub per_second: f64,
    pub p99_ms: Option<f64>,
}

pub enum Load {
    /// A client that prints its speed at intervals.
    Reporting { client: Process, lines: Lines, parse: fn(&str) -> Option<Speed> },
    /// pgbench, which logs each transaction into this directory.
    Logging { client: Process, logs: TempDir },
    /// A test program, with the operations in one unit of its progress.
    Counting { program: Target, operations: f64 },
}

impl Load {
    pub fn sysbench(mut sysbench: Command) -> Self {
        sysbench.args("--threads=8 --time=0 --percentile=99 --report-interval=1 run".split(' '));
        // [ 1s ] thds: 8 tps: 2630.51 qps: ... lat (ms,99%): 9.22 err/s: ...
        Self::reporting(sysbench, |line| {
            let after = |label| line.split_once(label)?.1.split(' ').next()?.parse().ok();
            Some(Speed { per_second: after("tps: ")?, p99_ms: after("99%): ") })
        })
    }

    /// redis-benchmark gives percentiles only at its end, so short runs follow one another.
    pub fn redis(benchmark: &Command) -> Self {
        let mut repeat = Command::new("sh");
        repeat.args(["-c", r#"while "$0" "$@"; do :; done"#]);
        repeat.arg(benchmark.get_program()).args(benchmark.get_args());
        // "SET","rps","mean","min","p50","p95","p99","max"
        Self::reporting(repeat, |line| {
            let column = |n| line.split(',').nth(n)?.trim_matches('"').parse().ok();
            Some(Speed { per_second: column(1)?, p99_ms: column(6) })
        })
    }

    fn reporting(mut client: Command, parse: fn(&str) -> Option<Speed>) -> Self {
        let mut client = Process::spawn(client.stdout(Stdio::piped()));
        Self::Reporting { lines: Lines::of(client.child.stdout.take().unwrap()), client, parse }
    }

    pub fn pgbench(mut pgbench: Command) -> Self {
        let logs = scratch();
        pgbench.args("-j 2 -T 1000000 --no-vacuum --log".split(' ')).current_dir(&logs);
        Self::Logging { client: Process::spawn(pgbench.stdout(Stdio::null())), logs }
    }

    pub fn counting(mut program: Target, operations: f64) -> Self {
        program.go();
        Self::Counting { program, operations }
    }

    pub fn signal(&self, number: i32) {
        match self {
            Self::Reporting { client, .. } | Self::Logging { client, .. } => {
                client.signal_group(number);
            }
            Self::Counting { program, .. } => program.process.signal_group(number),
        }
    }

    /// Measures for about this long from about now, and tells just when.
    pub fn measure(&mut self, length: Duration) -> (Speed, Range<Instant>) {
        let start = Instant::now();
        match self {
            Self::Reporting { lines, parse, .. } => from_reports(lines, *parse, length),
            Self::Logging { logs, .. } => (from_logs(logs, length), start..start + length),
            Self::Counting { program, operations } => {
                let before = program.progress();
                sleep(length);
                let done = (program.progress() - before) as f64 * *operations;
                let per_second = done / start.elapsed().as_secs_f64();
                (Speed { per_second, p99_ms: None }, start..Instant::now())
            }
        }
    }
}

fn from_reports(
    lines: &mut Lines,
    parse: fn(&str) -> Option<Speed>,
    length: Duration,
) -> (Speed, Range<Instant>) {
    lines.skip_pending();
    let mut reports = std::iter::from_fn(|| Some(lines.read().expect("the load ended")))
        .filter_map(|line| Some((parse(&line)?, Instant::now())));
    // The interval that is under way began before the slice did.
    let (_, start) = reports.next().expect("the reports never end");
    let (mut operations, mut p99s, mut last) = (0.0, Vec::new(), start);
    for (speed, at) in reports {
        operations += speed.per_second * (at - last).as_secs_f64();
        p99s.extend(speed.p99_ms);
        last = at;
        if at - start > length.mul_f64(0.95) {
            break;
        }
    }
    let per_second = operations / (last - start).as_secs_f64();
    (Speed { per_second, p99_ms: mean(p99s) }, start..last)
}

fn from_logs(logs: &TempDir, length: Duration) -> Speed {
    let epoch_s = || SystemTime::UNIX_EPOCH.elapsed().expect("it is after 1970").as_secs_f64();
    let files = fs::read_dir(logs).expect("we made it").flatten().map(|entry| entry.path());
    let files: Vec<_> = files.collect();
    let start_s = epoch_s();
    sleep(length);
    let slice = start_s..epoch_s();

    // client, transaction, latency in µs, script, and its end in seconds and µs
    let parse = |line: &str| {
        let fields: Vec<f64> = line.split(' ').map_while(|field| field.parse().ok()).collect();
        let [_, _, latency_us, _, end_s, end_us] = fields[..] else { return None };
        Some((end_s + end_us / 1e6, latency_us / 1e3))
    };
    let mut latencies_ms = Vec::new();
    for file in &files {
        // pgbench buffers its logs, so wait until each has passed the end of the slice.
        let log = loop {
            let log = read_tail(file, length);
            if log.lines().rev().skip(1).find_map(parse).is_some_and(|(at_s, _)| at_s > slice.end) {
                break log;
            }
            assert!(epoch_s() < slice.end + 120.0, "pgbench has stopped");
            sleep_ms(200);
        };
        let transactions = log.lines().skip(1).filter_map(parse);
        latencies_ms.extend(transactions.filter(|(at_s, _)| slice.contains(at_s)).map(|t| t.1));
    }
    let per_second = latencies_ms.len() as f64 / (slice.end - slice.start);
    Speed { per_second, p99_ms: quantile(latencies_ms, 0.99) }
}

/// Enough of a growing log to cover a slice: 2 MB a second is over 50,000 transactions.
fn read_tail(log: &std::path::Path, length: Duration) -> String {
    let bytes = (length.as_secs() + 2) * 2_000_000;
    stalltrace_tests::run(Command::new("tail").arg(format!("--bytes={bytes}")).arg(log))
}
