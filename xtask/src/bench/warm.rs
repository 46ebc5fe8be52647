//! What a recording costs once it is under way, to within a fraction of a percent.
//!
//! The machine's speed drifts by far more than that within seconds. So one tracer for each budget is
//! paused and resumed under an unbroken load, and a round takes one short slice with each and two with
//! none, in random order. Those two against each other are the control, whose true ratio is 1.

use super::journal::{Operations, Tally};
use super::mode::read;
use super::stats::{self, Ratio};
use super::table::markdown;
use super::workload::{Instance, Workload};
use super::{gauge, publish, save};
use anyhow::{Context, Result};
use stalltrace_tests::watch::captures_in;
use stalltrace_tests::{Process, Recording, scratch, sleep_ms, stalltrace, wait_until};
use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Stdio;
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// Lets the disturbance of a pause or its end drain out of the figures.
const SETTLE_MS: u64 = 10;
/// A tracer spends its savings first, which a recording of the usual length averages out.
const WARM_UP_MS: u64 = 1500;
/// A slice has too few operations for a percentile, so those of this many rounds are pooled.
const ROUNDS_PER_P99: usize = 10;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[arg(
        short,
        long,
        value_delimiter = ',',
        default_value = "mariadb,postgres,redis,postgres-500,postgres-connect,ping-pong,bystander"
    )]
    workloads: Vec<Workload>,
    /// In percent
    #[arg(short, long, value_delimiter = ',', default_value = "2,1")]
    budgets: Vec<f64>,
    /// For each workload. The interval narrows with the square root of this
    #[arg(short, long, default_value_t = 240)]
    seconds: u64,
    /// Measure `watch`, and not `record`
    #[arg(long)]
    watch: bool,
    /// The length of a slice
    #[arg(long, default_value_t = 100)]
    slice_ms: u64,
}

struct Tracer {
    process: Process,
    socket: UnixStream,
    dir: TempDir,
    /// For how long it has not been paused.
    active: Duration,
}

impl Tracer {
    /// It is paused on return.
    fn start(pid: u32, budget: f64, is_watch: bool) -> Result<Tracer> {
        let dir = scratch();
        let path = dir.path().join("pauses");
        let listener = UnixListener::bind(&path)?;
        let mut record = stalltrace();
        record.args(if is_watch {
            ["watch", "--dir", "."]
        } else {
            ["record", "-o", Recording::FILE_NAME]
        });
        record.args(["-p", &pid.to_string()]);
        record.args(["--budget", &budget.to_string()]).env("STALLTRACE_PAUSE_SOCKET", path);
        record.current_dir(&dir).stdin(Stdio::null()).stdout(Stdio::null());
        record.stderr(File::create(dir.path().join("stderr"))?);
        let process = Process::spawn_in_own_session(&mut record);
        let (socket, active) = (listener.accept()?.0, Duration::from_millis(WARM_UP_MS));
        let mut tracer = Tracer { process, socket, dir, active };
        sleep_ms(WARM_UP_MS);
        tracer.toggle().map(|()| tracer)
    }

    fn toggle(&mut self) -> Result<()> {
        let answer = self.socket.write_all(&[0]).and_then(|()| self.socket.read_exact(&mut [0]));
        answer
            .with_context(|| format!("the tracer ended: {}", read(&self.dir.path().join("stderr"))))
    }

    fn run<T>(&mut self, work: impl FnOnce() -> T) -> Result<T> {
        self.toggle()?;
        let began = Instant::now();
        let result = work();
        self.active += began.elapsed();
        self.toggle().map(|()| result)
    }

    /// Its stated overhead while it ran, and the lowest share of complete stacks in any view.
    fn finish(mut self, is_watch: bool) -> Result<[f64; 2]> {
        self.toggle()?;
        if is_watch {
            let earlier = captures_in(self.dir.path());
            let new =
                || captures_in(self.dir.path()).into_iter().find(|path| !earlier.contains(path));
            self.process.signal(libc::SIGUSR1);
            wait_until("the watch saves", || new().is_some());
            std::fs::copy(new().expect("it is there"), self.dir.path().join(Recording::FILE_NAME))?;
        }
        self.process.signal(libc::SIGINT);
        let (status, stderr) = (self.process.wait(), read(&self.dir.path().join("stderr")));
        assert!(status.success(), "{stderr}");
        let recording = Recording { stdout: String::new(), stderr, dir: self.dir };
        let report = recording.json();
        let views = report.views.iter().filter(|(_, view)| view.total > 0);
        let (view, least) = views
            .map(|(name, view)| (name, view.complete_share))
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .expect("something was recorded");
        if least < 0.995 {
            eprintln!(
                "incomplete in {view}:\n{:.600}",
                recording.folded(view).incomplete().to_string()
            );
        }
        let factor = report.duration_ns as f64 / self.active.as_nanos() as f64;
        let parts = report.overhead_parts.iter();
        let parts: Vec<_> =
            parts.map(|(part, share)| format!("{part} {:.2}%", 100.0 * share * factor)).collect();
        eprintln!("stated: {}", parts.join(", "));
        Ok([report.overhead.estimated * factor, least])
    }
}

/// A slice's operations, and the logarithm of the machine's slowness then.
type Slice = (Tally, f64);

pub fn run(options: &Options) -> Result<()> {
    gauge::start();
    let header = [
        "workload",
        "budget",
        "rounds",
        "throughput",
        "p99 latency",
        "stated overhead",
        "complete stacks",
    ];
    let mut rows = Vec::new();
    for &workload in &options.workloads {
        let new = compare(workload, options)?;
        new.iter().for_each(|row| eprintln!("{}", row.join(" | ")));
        rows.extend(new);
        save("warm.md", &markdown(&header, rows.clone()))?;
    }
    publish("warm.md", &markdown(&header, rows))
}

fn compare(workload: Workload, options: &Options) -> Result<Vec<Vec<String>>> {
    let Instance { mut operations, pid, server: _server } = workload.start(&[]);
    let start = |budget: &f64| Tracer::start(pid, *budget, options.watch);
    let mut tracers: Vec<Tracer> = options.budgets.iter().map(start).collect::<Result<_>>()?;
    let spans = take_rounds(&mut tracers, &mut operations, options)?;
    let finished = tracers
        .into_iter()
        .map(|tracer| tracer.finish(options.watch))
        .collect::<Result<Vec<_>>>()?;
    let only_cpu = operations.only_cpu();
    let tally = operations.finish();
    let slice = |span: &Range<Instant>| (tally(span), gauge::slowness(span, only_cpu).ln());
    let rounds: Vec<Vec<Slice>> =
        spans.iter().map(|round| round.iter().map(slice).collect()).collect();

    let untraced = [finished.len(), finished.len() + 1];
    let mut comparisons: Vec<(usize, &[usize])> =
        (0..finished.len()).map(|mode| (mode, &untraced[..])).collect();
    comparisons.push((untraced[0], &untraced[1..]));
    let logs: Vec<_> =
        comparisons.iter().map(|(mode, bases)| speed_logs(&rounds, *mode, bases)).collect();
    let power = stats::common_slope(&logs);
    let row = |index: usize| {
        let ((mode, bases), logs) = (&comparisons[index], &logs[index]);
        let percent = |share: f64| format!("{:.1}%", 100.0 * share);
        let text = |ratio: Option<Ratio>| ratio.map(|ratio| ratio.to_string()).unwrap_or_default();
        let [stated, complete] =
            finished.get(*mode).map(|shares| shares.map(percent)).unwrap_or_default();
        vec![
            workload.name(),
            options.budgets.get(*mode).map_or("control".into(), |budget| format!("{budget}%")),
            rounds.len().to_string(),
            text(Ratio::of(logs.iter().map(|(slowness, speed)| (speed - power * slowness).exp()))),
            text(Ratio::of(
                rounds
                    .chunks_exact(ROUNDS_PER_P99)
                    .filter_map(|pool| Some(p99(pool, &[*mode])? / p99(pool, bases)?)),
            )),
            stated,
            complete,
        ]
    };
    Ok((0..logs.len()).map(row).collect())
}

/// For each round, the span of each tracer's slice and then of the two untraced ones.
fn take_rounds(
    tracers: &mut [Tracer],
    operations: &mut Operations,
    options: &Options,
) -> Result<Vec<Vec<Range<Instant>>>> {
    let (began, mut rounds) = (Instant::now(), Vec::new());
    let mut order: Vec<usize> = (0..tracers.len() + 2).collect();
    while began.elapsed().as_secs() < options.seconds {
        fastrand::shuffle(&mut order);
        let mut spans = vec![began..began; order.len()];
        for &mode in &order {
            let mut slice = || {
                sleep_ms(SETTLE_MS);
                operations.mark_span(Duration::from_millis(options.slice_ms))
            };
            spans[mode] = match tracers.get_mut(mode) {
                Some(tracer) => tracer.run(slice)?,
                None => slice(),
            };
        }
        rounds.push(spans);
    }
    Ok(rounds)
}

/// For each round, the logarithms of one mode's slowness and speed, less the mean of the bases'.
fn speed_logs(rounds: &[Vec<Slice>], mode: usize, bases: &[usize]) -> Vec<(f64, f64)> {
    let logs = |round: &Vec<Slice>| {
        let less_bases = |log: fn(&Slice) -> f64| {
            log(&round[mode])
                - bases.iter().map(|base| log(&round[*base])).sum::<f64>() / bases.len() as f64
        };
        (less_bases(|slice| slice.1), less_bases(|slice| slice.0.per_second.ln()))
    };
    // In a round where the load stood still for a whole slice, the machine did too.
    rounds.iter().map(logs).filter(|(_, speed)| speed.is_finite()).collect()
}

fn p99(rounds: &[Vec<Slice>], modes: &[usize]) -> Option<f64> {
    let of_mode = |mode: &usize| {
        let latencies = rounds.iter().flat_map(|round| &round[*mode].0.latencies_ms);
        stats::quantile(latencies.copied(), 0.99).map(f64::ln)
    };
    stats::mean(modes.iter().filter_map(of_mode)).map(f64::exp)
}
