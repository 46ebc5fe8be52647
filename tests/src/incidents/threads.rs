//! What `/proc` says of a target's threads: evidence that does not come from the tracer.

use std::fs;

pub struct SystemCall {
    pub number: i64,
    pub arguments: Vec<u64>,
}

/// The system call of each thread that sleeps in one.
pub fn system_calls(pid: u32) -> Vec<SystemCall> {
    let parse = |line: String| {
        let mut fields = line.split_whitespace();
        let number = fields.next()?.parse().ok()?;
        let hexadecimal = |field: &str| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok();
        Some(SystemCall { number, arguments: fields.filter_map(hexadecimal).collect() })
    };
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let lines = tasks.filter_map(|task| fs::read_to_string(task.path().join("syscall")).ok());
    lines.filter_map(parse).collect()
}

/// The letter of the main thread's state, as `ps` shows it.
pub fn state(pid: u32) -> char {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit_once(") ").and_then(|(_, rest)| rest.chars().next()).unwrap()
}

pub struct Scheduling {
    pub cpu_ns: u64,
    pub queued_ns: u64,
}

/// The main thread's totals since it started.
pub fn scheduling(pid: u32) -> Scheduling {
    let line = fs::read_to_string(format!("/proc/{pid}/schedstat")).unwrap();
    let mut figures = line.split_whitespace().map(|figure| figure.parse().unwrap());
    Scheduling { cpu_ns: figures.next().unwrap(), queued_ns: figures.next().unwrap() }
}

pub fn anonymous_bytes(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let figure = status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap();
    figure.parse::<u64>().unwrap() << 10
}
