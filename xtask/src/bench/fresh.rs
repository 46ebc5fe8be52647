//! What the run that a user makes costs: the work that is lost between a tracer's start and its exit.
//!
//! The tracers take turns in random order, under an unbroken load. Each run is compared with the untraced
//! time just before and after it, so that a drift cancels.

use super::journal::Tally;
use super::mode::{Cost, Mode, SETTLE_MS};
use super::row::{Measured, Row, Run};
use super::workload::{Instance, Workload};
use super::{gauge, plot, publish, save, stats, table};
use anyhow::Result;
use stalltrace_tests::{lab, scratch, sleep_ms};
use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

/// The machine's speed changes within seconds, so it is allowed for in pieces of about this length.
const PIECE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[arg(
        short,
        long,
        value_delimiter = ',',
        default_value = "mariadb,postgres,redis,postgres-500"
    )]
    workloads: Vec<Workload>,
    #[arg(
        short,
        long,
        value_delimiter = ',',
        default_value = "default,budget-1,bpftrace,offcputime,perf,heaptrack"
    )]
    modes: Vec<Mode>,
    /// Runs of each mode. The interval narrows with the square root of this
    #[arg(short, long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Runs of each peer, whose costs are larger and show sooner
    #[arg(short, long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    peer_rounds: u32,
    /// The length of a recording
    #[arg(short, long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
}

impl Options {
    /// The rounds of a mode that has fewer are spread evenly over all.
    fn has_turn(&self, mode: Mode, round: u32) -> bool {
        let is_peer = mode.flags().is_none() && mode != Mode::Control;
        let own = if is_peer { self.peer_rounds } else { self.rounds };
        round * own / self.rounds != (round - 1) * own / self.rounds
    }
}

/// Which copy of a workload a slice runs on. Only one has its load running at a time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Plain,
    /// bpftrace probes every process that maps a file, so its target has a copy of its own.
    PrivateAllocator,
    /// heaptrack cannot leave a process again.
    UnderHeaptrack,
}

impl Stage {
    /// Where a mode runs, and where its untraced partner does.
    fn of(mode: Mode) -> (Self, Self) {
        match mode {
            Mode::Bpftrace => (Self::PrivateAllocator, Self::PrivateAllocator),
            Mode::Heaptrack => (Self::UnderHeaptrack, Self::Plain),
            _ => (Self::Plain, Self::Plain),
        }
    }

    fn start(self, workload: Workload, dir: &Path) -> Instance {
        let dir = dir.display();
        let instance = match self {
            Self::Plain => workload.start(&[]),
            Self::PrivateAllocator => workload.start(&["env", &format!("LD_LIBRARY_PATH={dir}")]),
            Self::UnderHeaptrack => workload.start(&["heaptrack", "-o", &format!("{dir}/heap")]),
        };
        if self == Self::UnderHeaptrack {
            // It is open by now, and heaptrack will be killed before it can clean up.
            let _ = fs::remove_file(format!("/tmp/heaptrack_fifo{}", instance.pid));
        }
        instance.operations.set_running(false);
        instance
    }
}

pub fn run(options: &Options) -> Result<()> {
    // The peers name no thread's root without them.
    if options.modes.iter().any(|mode| matches!(mode, Mode::Bpftrace | Mode::Perf)) {
        lab::reveal_debug_files();
    }
    lab::mount_tracefs();
    gauge::start();
    let mut rows = Vec::new();
    for &workload in &options.workloads {
        rows.extend(compare(workload, options)?);
        save("fresh.md", &table::fresh(&rows))?;
        save("fresh.svg", &plot::throughput(&rows))?;
    }
    publish("fresh.md", &table::fresh(&rows))
}

/// Some time of one copy's load.
type Span = (Stage, Range<Instant>);

/// The copies of a workload.
struct Stages {
    instances: BTreeMap<Stage, Instance>,
    running: Option<Stage>,
}

impl Stages {
    fn enter(&mut self, stage: Stage) -> &mut Instance {
        if self.running.replace(stage) != Some(stage) {
            self.instances.iter().for_each(|(own, all)| all.operations.set_running(*own == stage));
            sleep_ms(10 * SETTLE_MS);
        }
        self.instances.get_mut(&stage).expect("every mode's stages were started")
    }

    fn untraced(&mut self, stage: Stage, length: Duration) -> Span {
        (stage, self.enter(stage).operations.mark_span(length))
    }
}

fn compare(workload: Workload, options: &Options) -> Result<Vec<Row>> {
    let dir = scratch();
    let allocator = workload.copy_allocator(dir.path())?;
    let mut modes = options.modes.clone();
    modes.retain(|mode| mode.can_trace(workload));
    let mut stages = Stages { instances: BTreeMap::new(), running: None };
    for stage in modes.iter().flat_map(|mode| <[Stage; 2]>::from(Stage::of(*mode))) {
        stages.instances.entry(stage).or_insert_with(|| stage.start(workload, dir.path()));
    }
    let length = Duration::from_secs(options.seconds);
    let mut runs: Vec<(Mode, [Span; 3], Cost)> = Vec::new();
    for round in 1..=options.rounds {
        let mut turns = modes.clone();
        turns.retain(|mode| options.has_turn(*mode, round));
        fastrand::shuffle(&mut turns);
        for mode in turns {
            let (traced, untraced) = Stage::of(mode);
            let last = runs.last().map(|(_, [.., after], _)| after.clone());
            let before = last.filter(|(stage, _)| *stage == untraced);
            let before = before.unwrap_or_else(|| stages.untraced(untraced, length / 2));
            let (span, cost) = mode.run(stages.enter(traced), &allocator, length);
            runs.push((
                mode,
                [before, (traced, span), stages.untraced(untraced, length / 2)],
                cost,
            ));
        }
        eprintln!("{}: {round}/{}", workload.name(), options.rounds);
    }

    let only_cpu = stages.instances.values().find_map(|own| own.operations.only_cpu());
    let finish =
        |(stage, Instance { operations, server: _running, .. })| (stage, operations.finish());
    let tallies: BTreeMap<_, _> = stages.instances.into_iter().map(finish).collect();
    let pieces = |(stage, span): &Span| Piece::all(span, &tallies[stage], only_cpu);
    let untraced = runs.iter().flat_map(|(_, [.., after], _)| pieces(after));
    let power = stats::common_slope(&[untraced.filter_map(|piece| piece.logs()).collect()]);
    let measure = |span: &Span| measured(&pieces(span), tallies[&span.0](&span.1), power);
    let row = |mode: &Mode| {
        let own = runs.iter().filter(|(own, ..)| own == mode);
        let runs = own.map(|(_, [before, during, after], cost)| Run {
            traced: measure(during),
            untraced: [before, after].map(measure),
            cost: *cost,
        });
        Row { workload, mode: *mode, seconds: length.as_secs_f64(), runs: runs.collect() }
    };
    Ok(modes.iter().map(row).collect())
}

struct Piece {
    seconds: f64,
    tally: Tally,
    /// The machine's.
    slowness: f64,
}

impl Piece {
    /// A program that only counts has been read at the ends alone, so its span is one piece.
    fn all(
        span: &Range<Instant>,
        tally: &impl Fn(&Range<Instant>) -> Tally,
        only_cpu: Option<usize>,
    ) -> Vec<Piece> {
        let whole = span.end - span.start;
        let count = only_cpu.map_or(whole.div_duration_f64(PIECE).ceil() as u32, |_| 1);
        let piece = |place: u32| {
            let own = span.start + whole * place / count..span.start + whole * (place + 1) / count;
            let (seconds, slowness) =
                ((whole / count).as_secs_f64(), gauge::slowness(&own, only_cpu));
            Piece { seconds, tally: tally(&own), slowness }
        };
        (0..count).map(piece).collect()
    }

    fn logs(&self) -> Option<(f64, f64)> {
        Some((self.slowness.ln(), self.tally.per_second.ln()))
            .filter(|(_, speed)| speed.is_finite())
    }
}

/// The load's speed follows this `power` of the machine's slowness, and its latencies the inverse.
fn measured(pieces: &[Piece], whole: Tally, power: f64) -> Measured {
    let seconds: f64 = pieces.iter().map(|piece| piece.seconds).sum();
    let speed = |piece: &Piece| piece.slowness.powf(power);
    let work: f64 = pieces.iter().map(|own| own.seconds * own.tally.per_second / speed(own)).sum();
    let latencies_ms =
        pieces.iter().flat_map(|own| own.tally.latencies_ms.iter().map(|ms| ms * speed(own)));
    Measured {
        seconds,
        per_second: work / seconds,
        client_cpus: whole.client_cpu_s.map(|cpu_s| cpu_s / seconds),
        p99_ms: stats::quantile(latencies_ms, 0.99),
        longest_gap_ms: whole.longest_gap.map(|gap| gap.as_secs_f64() * 1e3),
    }
}
