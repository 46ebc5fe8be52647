//! Processes that cannot outlive the test that started them.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take before the test fails instead of hanging.
const PATIENCE: Duration = Duration::from_secs(90);
/// How long a process has to end by itself after a failure.
const GRACE: Duration = Duration::from_secs(5);

pub fn command<A: AsRef<OsStr>>(
    program: impl AsRef<OsStr>,
    args: impl IntoIterator<Item = A>,
) -> Command {
    let mut command = Command::new(program);
    command.args(args);
    command
}

/// Runs a command that must succeed, and returns its stdout.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}

/// Runs each line in a shell, where it must succeed.
#[track_caller]
pub fn run_lines(lines: &[String]) {
    for line in lines {
        run(&mut command("sh", ["-c", line]));
    }
}

pub fn sleep_ms(ms: u64) {
    thread::sleep(Duration::from_millis(ms));
}

#[track_caller]
pub fn wait_until(what: &str, mut is_true: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        sleep_ms(10);
    }
}

pub fn signal(pid: u32, signal: i32) {
    // SAFETY: takes no pointer.
    unsafe { libc::kill(pid as i32, signal) };
}

pub fn children_of(pid: u32) -> Vec<u32> {
    let parent_of = |child: &u32| {
        let status = fs::read_to_string(format!("/proc/{child}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|child| parent_of(child) == Some(pid)).collect()
}

/// A child in a process group of its own, which is killed when this is dropped.
pub struct Process {
    pub child: Child,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::start(command.process_group(0))
    }

    /// A client or a neighbour, whose output is of no interest.
    #[track_caller]
    pub fn in_background(command: &mut Command) -> Self {
        Self::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()))
    }

    /// As from another login. The scheduler may share out the CPUs by session.
    #[track_caller]
    pub fn spawn_in_own_session(command: &mut Command) -> Self {
        // SAFETY: setsid is async-signal-safe.
        unsafe {
            command.pre_exec(|| match libc::setsid() {
                -1 => Err(std::io::Error::last_os_error()),
                _ => Ok(()),
            });
        }
        Self::start(command)
    }

    #[track_caller]
    fn start(command: &mut Command) -> Self {
        // SAFETY: both calls are async-signal-safe.
        unsafe {
            command.pre_exec(|| {
                // The tests may run under nohup, which stalltrace would honour.
                libc::signal(libc::SIGHUP, libc::SIG_DFL);
                // This ends the child if the test itself is killed.
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            });
        }
        Self { child: command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")) }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, number: i32) {
        signal(self.pid(), number);
    }

    /// Signals its children too, as a terminal does.
    pub fn signal_group(&self, number: i32) {
        // SAFETY: takes no pointer.
        unsafe { libc::killpg(self.pid() as i32, number) };
    }

    pub fn is_alive(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the process ends", || !self.is_alive());
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A tracer that is killed cannot finish the journal of the test that has failed.
        if thread::panicking() && self.is_alive() {
            self.signal(libc::SIGTERM);
            let start = Instant::now();
            while self.is_alive() && start.elapsed() < GRACE {
                sleep_ms(10);
            }
        }
        // Once it has been reaped, its id may be somebody else's.
        if self.is_alive() {
            self.signal_group(libc::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

/// The lines of a pipe, drained in the background so that the writer never blocks.
pub struct Lines {
    receiver: Receiver<String>,
    /// What has been taken so far.
    pub seen: String,
}

impl Lines {
    pub fn of(pipe: impl Read + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
                let _ = sender.send(String::from_utf8_lossy(&line).into_owned());
            }
        });
        Self { receiver, seen: String::new() }
    }

    /// The next line, or `None` once the pipe is closed.
    #[track_caller]
    pub fn read(&mut self) -> Option<String> {
        match self.receiver.recv_timeout(PATIENCE) {
            Ok(line) => {
                self.seen.extend([&line, "\n"]);
                Some(line)
            }
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("no more output after:\n{}", self.seen),
        }
    }

    /// Reads up to a line that starts with `prefix`, and returns the lines before it.
    #[track_caller]
    pub fn until(&mut self, prefix: &str) -> Vec<String> {
        let mut before = Vec::new();
        while let Some(line) = self.read() {
            if line.starts_with(prefix) {
                return before;
            }
            before.push(line);
        }
        panic!("the output ended without `{prefix}`:\n{}", self.seen);
    }

    /// Drops the lines that have already come.
    pub fn skip_pending(&mut self) {
        self.receiver.try_iter().for_each(drop);
    }

    /// Reads to the end, and returns everything.
    pub fn finish(mut self) -> String {
        while self.read().is_some() {}
        self.seen
    }
}
