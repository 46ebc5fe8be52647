//! A running `stalltrace calls`, and what it prints.

use crate::database::Postgres;
use crate::{Lines, Process, assert_between, assert_mentions, kept, stalltrace};
use std::process::Stdio;

pub struct Calls {
    pub process: Process,
    stdout: Lines,
    stderr: Lines,
}

impl Calls {
    pub fn attach(pid: u32, args: &[&str]) -> Calls {
        let mut command = stalltrace();
        kept::journal(&mut command);
        command.args(["calls", "-p", &pid.to_string()]).args(args);
        let mut process = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
        let stdout = Lines::of(process.child.stdout.take().unwrap());
        let mut stderr = Lines::of(process.child.stderr.take().unwrap());
        stderr.until("Tracing");
        Calls { process, stdout, stderr }
    }

    /// What it printed: the trees, and then its own remarks.
    pub fn stop(mut self) -> String {
        self.process.signal(libc::SIGINT);
        assert!(self.process.wait().success());
        let text = self.stdout.finish() + &self.stderr.finish();
        println!("{}", text.lines().take(200).collect::<Vec<_>>().join("\n"));
        text
    }
}

/// The lines of the trees, with their indents and without their timestamps.
pub fn events(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| {
        let (seconds, event) = line.trim_start().split_once("  ")?;
        seconds.parse::<f64>().is_ok().then_some(event)
    })
}

/// The entries and the ends, without their durations.
pub fn shape(text: &str) -> Vec<String> {
    let calls = events(text).filter(|event| event.contains("-> ") || event.contains("<- "));
    let plain = |event: &str| match event.rsplit_once("  ").filter(|_| event.contains("<- ")) {
        Some((call, rest)) if rest.ends_with("(inferred)") => format!("{call} (inferred)"),
        Some((call, _)) => call.to_owned(),
        None => event.to_owned(),
    };
    calls.map(plain).collect()
}

/// The longest duration that follows `prefix`.
pub fn longest_ns(text: &str, prefix: &str) -> u64 {
    let duration = |event: &str| {
        let mut words = event.trim_start().strip_prefix(prefix)?.split_whitespace();
        let number: f64 = words.next()?.parse().ok()?;
        let units = [("ns", 1.0), ("µs", 1e3), ("ms", 1e6), ("s", 1e9)];
        let unit = words.next()?;
        Some((number * units.iter().find(|(name, _)| *name == unit)?.1) as u64)
    };
    events(text).filter_map(duration).max().unwrap_or_else(|| panic!("no {prefix}"))
}

/// Of 201 updates in PostgreSQL, only the one that waits for a row lock is shown.
pub fn blocked_statement(flags: &[&str]) {
    let db = Postgres::start(&[]);
    let (mut holder, mut waiter) = (db.session(), db.session());
    let slow = ["--function", "standard_ExecutorRun", "--slower-than", "1s"];
    let calls = Calls::attach(db.0.pid(), &[&slow, flags].concat());
    let update = "update pgbench_branches set bbalance = bbalance + 1";
    let waiter_pid = waiter.query("select pg_backend_pid()").remove(0);
    (0..200).for_each(|_| drop(waiter.query(update)));
    holder.query(&format!("begin; {update}"));
    let blocked = holder.block(&mut waiter, update, || db.lock_waiters() == 1);
    let text = calls.stop();
    assert_eq!(shape(&text), ["-> standard_ExecutorRun", "<- standard_ExecutorRun"]);
    assert_mentions(&text, &[&format!("(pid {waiter_pid},")]);
    let wait_ns = longest_ns(&text, "waits for transactionid (postgres-lock)");
    assert_between("the lock wait", wait_ns, blocked.start, blocked.end);
}
