//! The tracers that are compared, and one run of each, from its start to its exit.

use super::workload::{Instance, Workload};
use super::{peers, usage};
use stalltrace_tests::{Process, Recording, scratch, sleep_ms, stalltrace, wait_until};
use std::fs::{self, File};
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Mode {
    /// stalltrace with default flags
    Default,
    /// The stalltrace that $STALLTRACE_BASELINE names, such as the last release
    Baseline,
    /// stalltrace --budget 1
    #[value(name = "budget-1")]
    Budget1,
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
    /// No tracer, so its true ratios are 1
    Control,
}

/// What a tracer does not have or tell is `None`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// Of the tracer's own processes, in all and outside the recording.
    pub cpu_s: Option<f64>,
    pub outside_cpu_s: Option<f64>,
    pub memory_mb: Option<f64>,
    pub complete_share: Option<f64>,
    pub stated_overhead: Option<f64>,
    pub output_mb: Option<f64>,
    pub start_s: Option<f64>,
    /// From the end of the recording until its result is there.
    pub stop_s: Option<f64>,
}

/// Lets the reading of a tracer's results, or the pause of a load, drain out of the figures.
pub const SETTLE_MS: u64 = 100;
/// A tracer is measured this long before its recording ends, which we know only to a few milliseconds.
const LAST_READING: Duration = Duration::from_millis(50);

impl Mode {
    /// The flags of `stalltrace record`, unless this is a peer.
    pub fn flags(self) -> Option<&'static str> {
        match self {
            Self::Default | Self::Baseline => Some(""),
            Self::Budget1 => Some("--budget 1"),
            Self::Budget5 => Some("--budget 5"),
            Self::Budget20 => Some("--budget 20"),
            Self::Exact => Some("--exact"),
            Self::ExactAlloc => Some("--exact --only alloc"),
            _ => None,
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
            Self::Default | Self::Baseline | Self::Offcputime | Self::Control => true,
            _ => workload != Workload::Bystander,
        }
    }

    /// Runs the tracer for a recording of this length. Gives the time from its start to its exit.
    /// `allocator` is the library that bpftrace probes.
    pub fn run(
        self,
        instance: &mut Instance,
        allocator: &Path,
        length: Duration,
    ) -> (Range<Instant>, Cost) {
        if matches!(self, Self::Heaptrack | Self::Control) {
            let helpers = (self == Self::Heaptrack).then(|| peers::heaptrack_helpers(instance.pid));
            let before_s = helpers.as_deref().map(usage::cpu_s);
            let span = instance.operations.mark_span(length);
            let cpu_s =
                helpers.as_deref().zip(before_s).map(|(pids, old_s)| usage::cpu_s(pids) - old_s);
            let memory_mb = helpers.as_deref().map(usage::peak_mb);
            return (span, Cost { cpu_s, memory_mb, ..Cost::default() });
        }
        let dir = scratch();
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| dir.path().join(name));
        let mut command = self.command(instance.pid, allocator, length);
        command.current_dir(&dir).stdin(Stdio::null());
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());

        let (started, reaped_s) = (instance.operations.mark(), usage::reaped_cpu_s());
        let mut tracer = Process::spawn_in_own_session(&mut command);
        wait_until("the tracer is live", || {
            assert!(tracer.is_alive(), "{command:?}:\n{}", read(&stderr));
            match self.flags() {
                Some(_) => read(&stderr).lines().any(|line| line.starts_with("Tracing")),
                None => peers::is_live(self, tracer.pid(), dir.path()),
            }
        });
        let (live, pids) = (Instant::now(), usage::with_children(tracer.pid()));
        let live_cpu_s = usage::cpu_s(&pids);
        sleep(length.saturating_sub(LAST_READING));
        let recording_cpu_s = usage::cpu_s(&pids) - live_cpu_s;
        let (before_mb, mut memory_mb) = (usage::own_peak_mb(tracer.pid()), usage::peak_mb(&pids));
        let stopped = live + length;
        sleep(stopped.saturating_duration_since(Instant::now()));
        if self.flags().is_none() {
            tracer.signal(libc::SIGINT);
        }
        // The peak may come while the report is written.
        let mut growth_mb = 0f64;
        wait_until("the tracer ends", || {
            growth_mb = growth_mb.max(usage::own_peak_mb(tracer.pid()) - before_mb);
            !tracer.is_alive()
        });
        memory_mb += growth_mb;
        let (ended, cpu_s) = (instance.operations.mark(), usage::reaped_cpu_s() - reaped_s);
        let mut cost = Cost {
            cpu_s: Some(cpu_s),
            outside_cpu_s: Some(cpu_s - recording_cpu_s),
            memory_mb: Some(memory_mb),
            start_s: Some((live - started).as_secs_f64()),
            stop_s: Some((ended - stopped).as_secs_f64()),
            ..Cost::default()
        };
        if self.flags().is_some() {
            assert!(tracer.wait().success(), "{}", read(&stderr));
            read_report(
                &Recording { stdout: read(&stdout), stderr: read(&stderr), dir },
                &mut cost,
            );
        } else {
            peers::read_output(self, dir.path(), &mut cost);
            // A peer has no result before its output has been read.
            cost.stop_s = Some(stopped.elapsed().as_secs_f64());
        }
        sleep_ms(SETTLE_MS);
        (started..ended, cost)
    }

    fn command(self, pid: u32, allocator: &Path, length: Duration) -> Command {
        let Some(flags) = self.flags() else { return peers::command(self, pid, allocator) };
        let mut record = match self {
            Self::Baseline => Command::new(
                std::env::var_os("STALLTRACE_BASELINE")
                    .expect("set STALLTRACE_BASELINE to a binary"),
            ),
            _ => stalltrace(),
        };
        record.args(["record", "-p", &pid.to_string(), "-o", Recording::FILE_NAME]);
        record.args(["-d", &length.as_secs_f64().to_string()]).args(flags.split_whitespace());
        record
    }
}

fn read_report(recording: &Recording, cost: &mut Cost) {
    let report = recording.json();
    for (name, _) in report.views.iter().filter(|(_, view)| view.complete_share < 0.99) {
        eprintln!(
            "incomplete in {name}:\n{:.600}",
            recording.folded(name).incomplete().to_string()
        );
    }
    let views = report.views.values().filter(|view| view.total > 0);
    cost.complete_share = views.map(|view| view.complete_share).reduce(f64::min);
    cost.stated_overhead = Some(report.overhead.estimated);
    cost.output_mb = Some(size_mb(&recording.capture()));
}

pub fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

pub fn size_mb(path: &Path) -> f64 {
    fs::metadata(path).map_or(0.0, |metadata| metadata.len() as f64 / 1e6)
}
