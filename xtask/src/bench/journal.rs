//! Loads whose every operation is noted, so that slices of any length can be cut from them afterwards.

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
}

pub enum Operations {
    /// A client that writes pgbench's logs into this directory.
    Logged { client: Process, logs: TempDir },
    /// Our own client, which ends when the channel closes.
    Own { running: mpsc::Sender<()>, thread: JoinHandle<Vec<Operation>> },
    /// A test program, with its progress at each mark.
    Counted { program: Target, marks: BTreeMap<Instant, u64> },
}

impl Operations {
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
        Self::Logged {
            client: Process::spawn(client.current_dir(&logs).stdout(Stdio::null())),
            logs,
        }
    }

    /// Does what `redis-benchmark -t set -c 8 -r 100000 -d 64` does, which has no log.
    pub fn redis(socket: &Path) -> Self {
        let connect = |_| (UnixStream::connect(socket).unwrap(), None::<Instant>);
        let mut clients: Vec<_> = (0..REDIS_CLIENTS).map(connect).collect();
        let (running, stopped) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let (mut operations, value) = (Vec::new(), "x".repeat(64));
            while stopped.try_recv() == Err(TryRecvError::Empty) {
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
        Self::Own { running, thread }
    }

    pub fn counted(mut program: Target) -> Self {
        program.go();
        Self::Counted { program, marks: BTreeMap::new() }
    }

    /// The test programs keep to the first CPU.
    pub fn only_cpu(&self) -> Option<usize> {
        matches!(self, Self::Counted { .. }).then_some(0)
    }

    /// The present, as the start or the end of a slice.
    pub fn mark(&mut self) -> Instant {
        let now = Instant::now();
        if let Self::Counted { program, marks } = self {
            marks.insert(now, program.progress());
        }
        now
    }

    /// Ends the load, and gives what tallies the span between two marks.
    pub fn finish(self) -> impl Fn(&Range<Instant>) -> Tally {
        let (mut operations, marks) = match self {
            Self::Logged { client, logs } => {
                // The clients buffer their logs.
                std::thread::sleep(Duration::from_secs(2));
                drop(client);
                (read_logs(logs.path()), BTreeMap::new())
            }
            Self::Own { running, thread } => {
                drop(running);
                (thread.join().expect("the server answered"), BTreeMap::new())
            }
            Self::Counted { marks, .. } => (Vec::new(), marks),
        };
        operations.sort_by_key(|(end, _)| *end);
        move |span| {
            let [first, end] =
                [span.start, span.end].map(|at| operations.partition_point(|(end, _)| *end < at));
            let counted = marks.get(&span.end).map_or(0, |progress| progress - marks[&span.start]);
            Tally {
                per_second: (counted as f64 + (end - first) as f64)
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
