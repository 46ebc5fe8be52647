//! The tracers that are compared, and one slice of time under each.

use super::workload::{Instance, Measured, Workload};
use super::{peers, usage};
use stalltrace_tests::{Process, Recording, scratch, sleep_ms, stalltrace, wait_until};
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Mode {
    /// stalltrace with default flags
    Default,
    /// The stalltrace that $STALLTRACE_BASELINE names, such as the last release
    Baseline,
    /// stalltrace --budget 5
    #[value(name = "budget-5")]
    Budget5,
    /// stalltrace --budget 20
    #[value(name = "budget-20")]
    Budget20,
    /// stalltrace --exact
    Exact,
    /// stalltrace --exact --only alloc
    ExactAlloc,
    /// @[ustack] = count() on malloc, calloc, realloc and free
    Bpftrace,
    /// offcputime of libbpf-tools
    Offcputime,
    /// perf record --call-graph dwarf
    Perf,
    /// The workload, started under heaptrack
    Heaptrack,
}

/// One measured stretch of time. What a tracer does not have or tell is `None`.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    pub measured: Measured,
    pub cost: Cost,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// The tracer's own processes, as a share of one CPU.
    pub cpu_share: Option<f64>,
    pub memory_mb: Option<f64>,
    pub complete_share: Option<f64>,
    pub stated_overhead: Option<f64>,
    pub output_mb: Option<f64>,
    pub start_s: Option<f64>,
    /// From the signal until the process has ended.
    pub exit_s: Option<f64>,
}

/// Lets a tracer's start-up, or the pause of a load, drain out of the figures.
pub const SETTLE_MS: u64 = 300;

impl Mode {
    /// The flags of `stalltrace record`, unless this is a peer.
    pub fn flags(self) -> Option<&'static str> {
        match self {
            Self::Default | Self::Baseline => Some(""),
            Self::Budget5 => Some("--budget 5"),
            Self::Budget20 => Some("--budget 20"),
            Self::Exact => Some("--exact"),
            Self::ExactAlloc => Some("--exact --only alloc"),
            Self::Bpftrace | Self::Offcputime | Self::Perf | Self::Heaptrack => None,
        }
    }

    pub fn label(self) -> String {
        match self.flags() {
            Some(_) if self == Self::Baseline => "baseline".to_owned(),
            Some(flags) => format!("stalltrace {flags}").trim().to_owned(),
            None => format!("{self:?}").to_lowercase(),
        }
    }

    /// heaptrack and offcputime see one process, and PostgreSQL works in that one's children.
    /// A bystander is for comparing the hooks on the scheduler.
    pub fn can_trace(self, workload: Workload) -> bool {
        match self {
            Self::Heaptrack | Self::Offcputime if workload.is_postgres() => false,
            Self::Default | Self::Baseline | Self::Offcputime => true,
            _ => workload != Workload::Bystander,
        }
    }

    /// Starts the tracer, measures, and stops it: a tracer that is only paused keeps its hooks.
    /// `allocator` is the library that bpftrace probes.
    pub fn slice(self, instance: &mut Instance, allocator: &Path, length: Duration) -> Slice {
        if self == Self::Heaptrack {
            return measure(instance, &peers::heaptrack_helpers(instance.pid), length);
        }
        let dir = scratch();
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| dir.path().join(name));
        let mut command = self.command(instance.pid, allocator);
        command.current_dir(&dir).stdin(Stdio::null());
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());

        let started = Instant::now();
        let mut tracer = Process::spawn_in_own_session(&mut command);
        wait_until("the tracer is live", || {
            assert!(tracer.is_alive(), "{command:?}:\n{}", read(&stderr));
            match self.flags() {
                Some(_) => read(&stderr).lines().any(|line| line.starts_with("Tracing")),
                None => peers::is_live(self, tracer.pid(), dir.path()),
            }
        });
        let start_s = started.elapsed().as_secs_f64();
        sleep_ms(SETTLE_MS);
        let pids = usage::with_children(tracer.pid());
        let mut slice = measure(instance, &pids, length);

        // The peak may come while the report is written.
        let (maps_mb, mut resident_mb) = (usage::maps_mb(&pids), 0f64);
        let stopped = Instant::now();
        tracer.signal(libc::SIGINT);
        wait_until("the tracer ends", || {
            resident_mb = resident_mb.max(usage::peak_resident_mb(&pids));

            !tracer.is_alive()
        });
        slice.cost.start_s = Some(start_s);
        let exit_s = stopped.elapsed().as_secs_f64();
        slice.cost.memory_mb = slice.cost.memory_mb.map(|mb| mb.max(maps_mb + resident_mb));

        if self.flags().is_some() {
            assert!(tracer.wait().success(), "{}", read(&stderr));

            let recording = Recording { stdout: read(&stdout), stderr: read(&stderr), dir };
            let report = recording.json();
            for (name, _) in report.views.iter().filter(|(_, view)| view.complete_share < 0.99) {
                eprintln!(
                    "incomplete in {name}:\n{:.600}",
                    recording.folded(name).incomplete().to_string()
                );
            }
            let views = report.views.values().filter(|view| view.total > 0);
            slice.cost.complete_share = views.map(|view| view.complete_share).reduce(f64::min);
            slice.cost.stated_overhead = Some(report.overhead.estimated);
            slice.cost.output_mb = Some(size_mb(&recording.capture()));
        } else {
            peers::read_output(self, dir.path(), &mut slice.cost);
        }
        // A peer has no result before its output has been read.
        slice.cost.exit_s = Some(self.flags().map_or(stopped.elapsed().as_secs_f64(), |_| exit_s));
        slice
    }

    fn command(self, pid: u32, allocator: &Path) -> Command {
        let Some(flags) = self.flags() else { return peers::command(self, pid, allocator) };
        let mut record = match self {
            Self::Baseline => Command::new(
                std::env::var_os("STALLTRACE_BASELINE")
                    .expect("set STALLTRACE_BASELINE to a binary"),
            ),
            _ => stalltrace(),
        };
        record.args(["record", "-p", &pid.to_string(), "-o", Recording::FILE_NAME]);
        record.args(flags.split_whitespace());
        record
    }
}

fn measure(instance: &mut Instance, tracer: &[u32], length: Duration) -> Slice {
    let (start, cpu_before_s) = (Instant::now(), usage::cpu_s(tracer));
    let measured = instance.measure(length);
    let cost = Cost {
        cpu_share: Some((usage::cpu_s(tracer) - cpu_before_s) / start.elapsed().as_secs_f64()),
        memory_mb: Some(usage::peak_resident_mb(tracer) + usage::maps_mb(tracer)),
        ..Cost::default()
    };
    Slice { measured, cost }
}

pub fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

pub fn size_mb(path: &Path) -> f64 {
    fs::metadata(path).map_or(0.0, |metadata| metadata.len() as f64 / 1e6)
}
