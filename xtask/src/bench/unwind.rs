//! The cost of unwinding one frame. The kernel counts all time in the uprobes' programs, and a
//! profile tells which part of that went to walking, reading and hashing the stacks.

use super::workload::Workload;
use super::{table, usage};
use anyhow::{Result, ensure};
use stalltrace_tests::{Process, Tracer, command, lab, run as run_command, scratch, sleep_ms};
use std::collections::HashMap;
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

/// The allocations in one unit of the test program's progress.
const CALLS_PER_STEP: f64 = 32.0;
const BPF_ENABLE_STATS: libc::c_int = 32;
/// The type that uprobes share with kprobes.
const BPF_PROG_TYPE_KPROBE: u64 = 2;

pub fn run() -> Result<String> {
    let empty_ns = empty_uprobe_ns()?;
    let instance = Workload::Mariadb.start(&[]);
    let _timing = time_programs()?;
    let tracer = Tracer::attach(instance.pid, &["--exact", "--only", "alloc"]);
    sleep_ms(10_000);
    let walk_share = walk_share()?;
    let infos = usage::descriptors(tracer.process.pid());
    let programs: HashMap<_, _> = infos
        .iter()
        .filter(|info| usage::field(info, "prog_type") == Some(BPF_PROG_TYPE_KPROBE))
        .map(|info| (usage::field(info, "prog_id"), usage::field(info, "run_time_ns")))
        .collect();
    let bpf_ns = programs.values().flatten().sum::<u64>() as f64;
    let recording = tracer.stop();

    let (mut events, mut frames) = (0.0, 0.0);
    for stack in ["alloc-calls", "free-calls"].iter().flat_map(|view| recording.folded(view).0) {
        let depth = stack.frames.iter().filter(|frame| !frame.ends_with("_[i]")).count();
        events += stack.weight as f64;
        frames += stack.weight as f64 * depth as f64;
    }
    let row = vec![
        format!("{events}"),
        format!("{:.1}", frames / events),
        format!("{:.0} ns", bpf_ns / events),
        format!("{:.0} ns", bpf_ns / frames),
        format!("{:.0} ns", walk_share * bpf_ns / frames),
        format!("{empty_ns:.0} ns"),
    ];
    let header = [
        "events",
        "frames an event",
        "in BPF an event",
        "in BPF a frame",
        "unwinding a frame",
        "an empty uprobe",
    ];
    Ok(table::markdown(&header, [row]))
}

fn walk_share() -> Result<f64> {
    let dir = scratch();
    let perf = |words: &str| run_command(command("perf", words.split(' ')).current_dir(&dir));
    perf("record -q -o perf.data -a -g -e cpu-clock:k -F 5000 sleep 3");
    let samples = perf("script -i perf.data -F ip,sym");
    let inside = |function: &str| {
        let is_it = |line: &str| line.contains(" bpf_prog_") && line.contains(function);
        samples.split("\n\n").filter(|stack| stack.lines().any(is_it)).count()
    };
    let (walking, all) = (inside("_walk_stack"), inside("_enter_"));
    ensure!((1..all).contains(&walking), "perf cannot unwind through BPF programs here");
    Ok(walking as f64 / all as f64)
}

/// The time of a `malloc` in a tight loop, under a probe whose program does nothing.
fn empty_uprobe_ns() -> Result<f64> {
    lab::mount_tracefs();
    let dir = scratch();
    let libc = Workload::Alloc.copy_allocator(dir.path())?;
    let private = format!("LD_LIBRARY_PATH={}", dir.path().display());
    let mut instance = Workload::Alloc.start(&["env", &private]);
    let script = format!("uprobe:{}:malloc {{}}", libc.display());
    let mut bpftrace = command("bpftrace", ["-q", "-e", &script]);
    let _probe = Process::spawn(&mut bpftrace);
    sleep_ms(3000);
    let span = instance.operations.mark_span(Duration::from_secs(3));
    let call_ns = 1e9 / (CALLS_PER_STEP * instance.operations.finish()(&span).per_second);
    ensure!(call_ns > 100.0, "bpftrace did not attach: a call took {call_ns:.0} ns");
    Ok(call_ns)
}

/// The kernel times BPF programs for as long as this descriptor is open.
fn time_programs() -> Result<OwnedFd> {
    let run_time: u32 = 0;
    // SAFETY: the command reads one u32.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, BPF_ENABLE_STATS, &run_time, size_of::<u32>()) };
    ensure!(fd >= 0, "cannot time BPF programs: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new, and nobody else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
