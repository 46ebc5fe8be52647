//! What each tracer costs each workload.
//!
//! A round takes one slice in each mode and one untraced, in random order, so that drift falls
//! on all alike. Each traced slice is compared with the untraced one of its round.

use super::mode::{Mode, SETTLE_MS};
use super::row::Row;
use super::workload::{Instance, Workload};
use super::{gauge, plot, publish, save, table};
use anyhow::Result;
use stalltrace_tests::{lab, scratch, sleep_ms};
use std::fs;
use std::path::Path;
use std::time::Duration;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[arg(
        short,
        long,
        value_delimiter = ',',
        default_value = "mariadb,postgres,redis,alloc,ping-pong,bystander"
    )]
    workloads: Vec<Workload>,
    #[arg(
        short,
        long,
        value_delimiter = ',',
        default_value = "default,exact,bpftrace,offcputime,perf,heaptrack"
    )]
    modes: Vec<Mode>,
    /// Slices for each mode. The interval narrows with the square root of this
    #[arg(short, long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Slices for each mode but the default, whose costs are larger and show sooner [default: as many]
    #[arg(short, long, value_parser = clap::value_parser!(u32).range(1..))]
    other_rounds: Option<u32>,
    /// The length of a slice
    #[arg(short, long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
}

impl Options {
    /// The rounds of a mode that has fewer are spread evenly over all.
    fn has_turn(&self, mode: Mode, round: u32) -> bool {
        let own = self.other_rounds.filter(|_| mode != Mode::Default).unwrap_or(self.rounds);
        round * own / self.rounds != (round - 1) * own / self.rounds
    }
}

/// Which copy of a workload a slice runs on. Only one has its load running at a time.
#[derive(Clone, Copy, PartialEq)]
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
        instance.load.signal(libc::SIGSTOP);
        instance
    }
}

pub fn run(options: &Options) -> Result<()> {
    // The peers name no thread's root without them.
    lab::reveal_debug_files();
    lab::mount_tracefs();
    gauge::start();
    let mut rows = Vec::new();
    for &workload in &options.workloads {
        rows.extend(compare(workload, options)?);
        save("overhead.md", &table::overhead(&rows))?;
        save("overhead.svg", &plot::throughput(&rows))?;
    }
    publish("overhead.md", &table::overhead(&rows))
}

fn compare(workload: Workload, options: &Options) -> Result<Vec<Row>> {
    let dir = scratch();
    let allocator = workload.copy_allocator(dir.path())?;

    let modes = options.modes.iter().filter(|mode| mode.can_trace(workload));
    let mut rows: Vec<_> = modes.map(|&mode| Row::new(workload, mode)).collect();
    let mut instances: [Option<Instance>; 3] = Default::default();
    let (length, mut running) = (Duration::from_secs(options.seconds), None);
    for (stage, _) in turns(rows.iter().map(|row| row.mode)) {
        instances[stage as usize].get_or_insert_with(|| stage.start(workload, dir.path()));
    }

    for round in 1..=options.rounds {
        let modes = rows.iter().map(|row| row.mode);
        let mut turns = turns(modes.filter(|mode| options.has_turn(*mode, round)));
        fastrand::shuffle(&mut turns);
        let (mut slices, mut baselines) = (Vec::new(), [None; 3]);
        for &(stage, mode) in &turns {
            if running.replace(stage) != Some(stage) {
                switch_to(stage, &instances);
            }
            let instance = instances[stage as usize].as_mut().expect("started above");
            // An untraced slice waits as long, in case the last tracer's exit still echoes.
            sleep_ms(SETTLE_MS);
            match mode {
                Some(mode) => slices.push((mode, mode.slice(instance, &allocator, length))),
                None => baselines[stage as usize] = Some(instance.measure(length)),
            }
        }
        for (mode, slice) in slices {
            let baseline = baselines[Stage::of(mode).1 as usize].expect("every round has it");
            let ratio = slice.measured.speed.per_second / baseline.speed.per_second;
            let (rounds, label) = (options.rounds, mode.label());
            let machine = baseline.slowness / slice.measured.slowness;
            eprintln!("{workload:?} {round}/{rounds}, {label}: {ratio:.3}, machine {machine:.3}");
            let row = rows.iter_mut().find(|row| row.mode == mode).expect("each mode has a row");
            row.pairs.push((slice, baseline));
        }
    }
    Row::fit_to_gauge(&mut rows);
    Ok(rows)
}

/// The slices of one round. `None` is untraced.
fn turns(modes: impl Iterator<Item = Mode>) -> Vec<(Stage, Option<Mode>)> {
    let mut turns = Vec::new();
    for mode in modes {
        let (traced, untraced) = Stage::of(mode);
        turns.push((traced, Some(mode)));
        if !turns.contains(&(untraced, None)) {
            turns.push((untraced, None));
        }
    }
    turns
}

fn switch_to(stage: Stage, instances: &[Option<Instance>]) {
    for (index, instance) in instances.iter().enumerate() {
        let signal = if index == stage as usize { libc::SIGCONT } else { libc::SIGSTOP };
        instance.iter().for_each(|instance| instance.load.signal(signal));
    }
    // A client's first reports after a pause cover the pause too.
    sleep_ms(1000);
}
