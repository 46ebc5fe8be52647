//! How to run the other tracers fairly, and how to read their stacks.

use super::mode::{Cost, Mode, read, size_mb};
use super::usage;
use stalltrace_tests::{children_of, run};
use std::path::Path;
use std::process::Command;

/// A stack with one of these frames counts as complete. offcputime reads no debug files, and
/// gives `start_thread` the name of the exported function before it, the last one here.
const ROOTS: [&str; 7] = [
    "_start",
    "__libc_start_main",
    "main",
    "start_thread",
    "clone",
    "clone3",
    "pthread_condattr_setpshared",
];

pub fn command(mode: Mode, pid: u32, allocator: &Path) -> Command {
    match mode {
        Mode::Bpftrace => {
            let probes = ["malloc", "calloc", "realloc", "free"]
                .map(|function| format!("uprobe:{}:{function}", allocator.display()))
                .join(",");
            let script = format!(
                r#"interval:ms:50 /!@live/ {{ @live = 1; printf("live\n"); }}
                   {probes} {{ @[ustack] = count(); }}"#
            );
            let mut bpftrace = stalltrace_tests::command("bpftrace", ["-B", "line", "-e", &script]);
            bpftrace.env("BPFTRACE_CACHE_USER_SYMBOLS", "1");
            bpftrace
        }
        Mode::Offcputime => {
            stalltrace_tests::command("/usr/sbin/offcputime", ["-p", &pid.to_string()])
        }
        _ => {
            let pids: Vec<_> = usage::with_children(pid).iter().map(u32::to_string).collect();
            let record = ["record", "--no-buildid-cache", "--call-graph", "dwarf", "-p"];
            let mut perf = stalltrace_tests::command("perf", record);
            perf.arg(pids.join(","));
            perf
        }
    }
}

pub fn is_live(mode: Mode, pid: u32, dir: &Path) -> bool {
    match mode {
        Mode::Bpftrace => read(&dir.join("stdout")).contains("live"),
        Mode::Offcputime => usage::descriptors(pid).iter().any(|info| info.contains("link_type")),
        _ => size_mb(&dir.join("perf.data")) > 0.0,
    }
}

/// The processes that digest and compress what heaptrack's library sends them.
pub fn heaptrack_helpers(script: u32) -> Vec<u32> {
    let is_helper = |pid: &u32| {
        let name = read(Path::new(&format!("/proc/{pid}/comm")));
        ["heaptrack", "zstd", "gzip"].iter().any(|helper| name.starts_with(helper))
    };
    children_of(script).into_iter().filter(is_helper).collect()
}

/// Fills in the size of what a peer wrote into `dir`, and the share of complete stacks in it.
pub fn read_output(mode: Mode, dir: &Path, cost: &mut Cost) {
    let output = dir.join(if mode == Mode::Perf { "perf.data" } else { "stdout" });
    cost.output_mb = Some(size_mb(&output));
    cost.complete_share = match mode {
        // Each stack ends in `]: COUNT`.
        Mode::Bpftrace => complete_share(read(&output).split("@[").skip(1), |stack| {
            stack.split_once("]: ")?.1.lines().next()?.parse().ok()
        }),
        // Each stack ends in its microseconds.
        Mode::Offcputime => complete_share(read(&output).split("\n\n"), |stack| {
            stack.lines().last()?.trim().parse().ok()
        }),
        _ => {
            let mut script = Command::new("perf");
            script.args(["script", "--no-inline", "-F", "ip,sym"]).current_dir(dir);
            complete_share(run(&mut script).trim().split("\n\n"), |_| Some(1.0))
        }
    };
}

fn complete_share<'a>(
    stacks: impl Iterator<Item = &'a str>,
    weigh: impl Fn(&str) -> Option<f64>,
) -> Option<f64> {
    let (mut complete, mut total) = (0.0, 0.0);
    for (stack, weight) in stacks.filter_map(|stack| Some((stack, weigh(stack)?))) {
        total += weight;
        if stack.split([' ', '\t', '\n', '+', '@']).any(|word| ROOTS.contains(&word)) {
            complete += weight;
        }
    }
    (total > 0.0).then(|| complete / total)
}
