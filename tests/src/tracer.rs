//! A running `stalltrace record`.

use crate::json::Report;
use crate::{
    Cgroup, Fixture, Lines, Process, Recording, Target, Truth, kept, lab, run, scratch, stalltrace,
};
use std::process::{Command, Stdio};
use tempfile::TempDir;

/// Flags for a test of one kind of event. A tracer starts and ends sooner without the other probes.
pub const EVERY_WAIT: &[&str] = &["--exact", "--only", "wait"];
pub const EVERY_ALLOCATION: &[&str] = &["--exact", "--only", "alloc"];

/// Records all of a target's work.
pub fn trace(target: &mut Target, flags: &[&str]) -> (Recording, Truth) {
    let tracer = Tracer::attach(target.pid(), flags);
    let truth = target.work();
    (tracer.stop(), truth)
}

/// Records a busy command that moves itself to a cgroup with a fifth of a CPU.
pub fn launch_under_cpu_quota() -> Recording {
    let (cgroup, program) = (Cgroup::with_cpu_quota(20), Fixture::new("waits.c").build());
    let procs = cgroup.path.join("cgroup.procs");
    let script = format!("echo $$ >{} && exec {} busy 1", procs.display(), program.display());
    Tracer::start(&["--", "sh", "-c", &script]).finish()
}

pub struct Tracer {
    pub process: Process,
    stdout: Lines,
    stderr: Lines,
    dir: TempDir,
}

impl Tracer {
    pub fn attach(pid: u32, flags: &[&str]) -> Self {
        Self::start(&[&["-p", &pid.to_string()], flags].concat())
    }

    /// Runs `stalltrace record ARGS`, and returns once its probes are live.
    pub fn start(args: &[&str]) -> Self {
        Self::start_with(stalltrace(), args)
    }

    /// The same, by a command that stands for `stalltrace`.
    pub fn start_with(stalltrace: Command, args: &[&str]) -> Self {
        let mut tracer = Self::spawn(stalltrace, args, scratch());
        tracer.await_probes();
        tracer
    }

    /// Starts a recording into `dir`, and returns at once.
    pub fn spawn(mut stalltrace: Command, args: &[&str], dir: TempDir) -> Self {
        lab::enter();
        kept::journal(&mut stalltrace);
        stalltrace.arg("record").arg("-o").arg(dir.path().join(Recording::FILE_NAME)).args(args);
        stalltrace.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = Process::spawn(&mut stalltrace);
        let stdout = Lines::of(process.child.stdout.take().unwrap());
        let stderr = Lines::of(process.child.stderr.take().unwrap());
        Self { process, stdout, stderr, dir }
    }

    pub fn await_probes(&mut self) {
        self.stderr.until("Tracing");
    }

    pub fn has_checkpoint(&self) -> bool {
        self.dir.path().join(Recording::FILE_NAME).exists()
    }

    /// The report of the latest checkpoint.
    pub fn checkpoint(&self) -> Option<Report> {
        let mut report = stalltrace();
        report.args(["report", "--format", "json"]).arg(self.dir.path().join(Recording::FILE_NAME));
        self.has_checkpoint().then(|| serde_json::from_str(&run(&mut report)).unwrap())
    }

    /// Presses Ctrl-C.
    #[track_caller]
    pub fn stop(self) -> Recording {
        self.process.signal_group(libc::SIGINT);
        self.finish()
    }

    /// Waits for the recording to end by itself, with success.
    #[track_caller]
    pub fn finish(self) -> Recording {
        let (status, recording) = self.outcome();
        assert_eq!(status, Some(0), "{}", recording.stderr);
        recording
    }

    /// Waits for the recording to end. There is no exit status if a signal killed it.
    pub fn outcome(mut self) -> (Option<i32>, Recording) {
        let status = self.process.wait();
        let (stdout, stderr) = (self.stdout.finish(), self.stderr.finish());
        assert!(!stderr.contains("panicked"), "{stderr}");
        (status.code(), Recording { stdout, stderr, dir: self.dir })
    }
}
