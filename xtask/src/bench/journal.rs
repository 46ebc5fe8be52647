//! Loads whose every operation is noted, so that slices of any length can be cut from them afterwards.

use super::usage;
use stalltrace_tests::{Process, Target, scratch};
use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};
use tempfile::TempDir;

/// sysbench's read-only transaction, logged as pgbench logs its own.
const SYSBENCH_SCRIPT: &str = include_str!("logged_read_only.lua");
const REDIS_CLIENTS: usize = 8;

/// An operation's end, and its latency in milliseconds.
type Operation = (Instant, f64);

pub struct Tally {
    pub per_second: f64,
    pub latencies_ms: Vec<f64>,
    /// The longest time in which no operation ended.
    pub longest_gap: Option<Duration>,
    /// Known between two marks.
    pub client_cpu_s: Option<f64>,
}

pub struct Operations {
    source: Source,
    /// At each mark: a test program's progress, or else the client's CPU time in seconds.
    marks: BTreeMap<Instant, f64>,
}

enum Source {
    /// A client that writes pgbench's logs into this directory.
    Logged {
        client: Process,
        logs: TempDir,
    },
    /// Our own client. Each message says whether it is to run, and it ends when the channel closes.
    Own {
        running: mpsc::Sender<bool>,
        thread: JoinHandle<Vec<Operation>>,
    },
    Counted {
        program: Target,
    },
}

impl Operations {
    fn of(source: Source) -> Self {
        Self { source, marks: BTreeMap::new() }
    }

    /// `sysbench` makes the command for a script.
    pub fn sysbench(sysbench: impl FnOnce(&str) -> Command) -> Self {
        let (logs, script) = (scratch(), "./logged_read_only.lua");
        fs::write(logs.path().join(script), SYSBENCH_SCRIPT).unwrap();
        Self::logged(sysbench(script).args(["--threads=8", "--time=0", "run"]), logs)
    }

    pub fn pgbench(mut pgbench: Command) -> Self {
        Self::logged(pgbench.args("-j 2 -T 1000000 --no-vacuum --log".split(' ')), scratch())
    }

    fn logged(client: &mut Command, logs: TempDir) -> Self {
        let client = Process::spawn(client.current_dir(&logs).stdout(Stdio::null()));
        Self::of(Source::Logged { client, logs })
    }

    /// Does what `redis-benchmark -t set -c 8 -r 100000 -d 64` does, which has no log.
    pub fn redis(socket: &Path) -> Self {
        let connect = |_| (UnixStream::connect(socket).unwrap(), None::<Instant>);
        let mut clients: Vec<_> = (0..REDIS_CLIENTS).map(connect).collect();
        let (running, stopped) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let (mut operations, value) = (Vec::new(), "x".repeat(64));
            loop {
                match stopped.try_recv() {
                    Ok(false) => _ = stopped.iter().find(|is_running| *is_running),
                    Err(TryRecvError::Disconnected) => break,
                    _ => {}
                }
                for (client, sent) in &mut clients {
                    if let Some(sent) = sent {
                        client.read_exact(&mut [0; b"+OK\r\n".len()]).unwrap();
                        operations.push((Instant::now(), sent.elapsed().as_secs_f64() * 1e3));
                    }
                    let key = fastrand::u32(..100_000);
                    let request =
                        format!("*3\r\n$3\r\nSET\r\n$16\r\nkey:{key:012}\r\n$64\r\n{value}\r\n");
                    *sent = Some(Instant::now());
                    client.write_all(request.as_bytes()).unwrap();
                }
            }
            operations
        });
        Self::of(Source::Own { running, thread })
    }

    pub fn counted(mut program: Target) -> Self {
        program.go();
        Self::of(Source::Counted { program })
    }

    pub fn set_running(&self, is_running: bool) {
        let signal = if is_running { libc::SIGCONT } else { libc::SIGSTOP };
        match &self.source {
            Source::Logged { client, .. } => client.signal_group(signal),
            Source::Own { running, .. } => running.send(is_running).expect("the server answered"),
            Source::Counted { program, .. } => program.process.signal_group(signal),
        }
    }

    /// The test programs keep to the first CPU.
    pub fn only_cpu(&self) -> Option<usize> {
        matches!(self.source, Source::Counted { .. }).then_some(0)
    }

    /// The present, as the start or the end of a slice.
    pub fn mark(&mut self) -> Instant {
        let reading = match &self.source {
            Source::Logged { client, .. } => usage::cpu_s(&[client.pid()]),
            Source::Own { thread, .. } => usage::thread_cpu_s(thread),
            Source::Counted { program } => program.progress() as f64,
        };
        let now = Instant::now();
        self.marks.insert(now, reading);
        now
    }

    /// Waits for this long.
    pub fn mark_span(&mut self, length: Duration) -> Range<Instant> {
        let start = self.mark();
        std::thread::sleep(length);
        start..self.mark()
    }

    /// Ends the load, and gives what tallies the span between two marks.
    pub fn finish(self) -> impl Fn(&Range<Instant>) -> Tally {
        self.set_running(true);
        let (is_counted, marks) = (self.only_cpu().is_some(), self.marks);
        let mut operations = match self.source {
            Source::Logged { client, logs } => {
                // The clients buffer their logs.
                std::thread::sleep(Duration::from_secs(2));
                drop(client);
                read_logs(logs.path())
            }
            Source::Own { running, thread } => {
                drop(running);
                thread.join().expect("the server answered")
            }
            Source::Counted { .. } => Vec::new(),
        };
        operations.sort_by_key(|(end, _)| *end);
        move |span| {
            let [first, end] =
                [span.start, span.end].map(|at| operations.partition_point(|(end, _)| *end < at));
            let added =
                marks.get(&span.end).zip(marks.get(&span.start)).map(|(new, old)| new - old);
            let counted = added.filter(|_| is_counted).unwrap_or(0.0);
            let gaps = operations[first..end].windows(2).map(|pair| pair[1].0 - pair[0].0);
            Tally {
                longest_gap: gaps.max(),
                client_cpu_s: added.filter(|_| !is_counted),
                per_second: (counted + (end - first) as f64)
                    / (span.end - span.start).as_secs_f64(),
                latencies_ms: operations[first..end]
                    .iter()
                    .map(|(_, latency_ms)| *latency_ms)
                    .collect(),
            }
        }
    }
}

fn read_logs(dir: &Path) -> Vec<Operation> {
    let (now, since_1970) =
        (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().expect("it is after 1970"));
    // client, transaction, latency in µs, script, and its end in seconds and µs
    let parse = |line: &str| {
        let fields: Vec<u64> = line.split(' ').map_while(|field| field.parse().ok()).collect();
        let [_, _, latency_us, _, end_s, end_us] = fields[..] else { return None };
        let age = since_1970.checked_sub(Duration::from_micros(end_s * 1_000_000 + end_us))?;
        Some((now.checked_sub(age)?, latency_us as f64 / 1e3))
    };
    let files = fs::read_dir(dir).expect("we made it").flatten();
    let logs = files.map(|file| fs::read_to_string(file.path()).expect("it is text"));
    logs.flat_map(|log| log.lines().filter_map(parse).collect::<Vec<_>>()).collect()
}
