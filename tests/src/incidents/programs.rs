//! Incidents in the programs of `tests/programs`. Each program measures its own trouble.

use super::run::{Run, Staged};
use super::threads;
use crate::{
    Cgroup, Fixture, Target, Truth, children_of, command, root, run_lines, scratch, wait_until,
};
use std::path::Path;
use std::process::Command;

/// Starts a program that is to work for a little longer than the recording, which so has no idle end.
pub fn start(program: &mut Command, run: &Run) -> Target {
    Target::spawn(program.arg(format!("{}.2", run.seconds())))
}

pub fn record(target: &mut Target, run: &Run) -> Truth {
    run.record_while(target.pid(), run.seconds(), || target.work())
}

/// The program must have waited for at least this long in all.
pub fn record_waits(program: &mut Command, run: &Run, floor_ms: u64) -> Staged {
    let waited_ms = record(&mut start(program, run), run)["wait_ns"] / 1_000_000;
    Staged::proven(waited_ms >= floor_ms, format!("its threads waited for {waited_ms} ms"))
}

fn start_stuck(name: &str, run: &Run) -> Target {
    start(&mut run.scenario(&Fixture::new("stuck.c"), name), run)
}

fn still_stuck(truth: &Truth, expected: u64) -> Staged {
    Staged::proven(truth["stuck"] == expected, format!("{} still stuck", truth["stuck"]))
}

pub fn forked_mutex(run: &Run) -> Staged {
    still_stuck(&record(&mut start_stuck("child_logs", run), run), 1)
}

pub fn starved_writer(run: &Run) -> Staged {
    still_stuck(&record(&mut start_stuck("repaint", run), run), 1)
}

pub fn timed_lock(run: &Run) -> Staged {
    still_stuck(&record(&mut start_stuck("reload", run), run), 3)
}

/// After a stop, a timed wait goes on as `restart_syscall`.
pub fn timed_lock_after_stop(run: &Run) -> Staged {
    let mut target = start_stuck("reload", run);
    target.process.signal(libc::SIGSTOP);
    let mut status = 0;
    // SAFETY: the pointer is to a local. The call returns once every thread has stopped.
    unsafe { libc::waitpid(target.pid() as i32, &mut status, libc::WUNTRACED) };
    assert!(libc::WIFSTOPPED(status));
    target.process.signal(libc::SIGCONT);
    wait_until("the waits resume", || {
        let calls = threads::system_calls(target.pid());
        calls.iter().filter(|call| call.number == libc::SYS_restart_syscall).count() == 3
    });
    still_stuck(&record(&mut target, run), 3)
}

/// Only the waiters are traced. Their parent holds the lock.
pub fn inode_lock(run: &Run) -> Staged {
    let mut target = start_stuck("append", run);
    let waiters = children_of(target.pid());
    wait_until("all wait in the kernel", || waiters.iter().all(|pid| threads::state(*pid) == 'D'));
    let pids: Vec<_> = waiters.iter().map(u32::to_string).collect();
    still_stuck(&run.record_while(pids.join(","), run.seconds(), || target.work()), 3)
}

pub fn many_small_locks(run: &Run) -> Staged {
    record_waits(&mut run.scenario(&Fixture::new("rows.c"), "walk"), run, 800)
}

pub fn lock_chain(run: &Run) -> Staged {
    let directory = scratch();
    let mut program = run.scenario(&Fixture::new("journal.c"), "serve");
    record_waits(program.current_dir(directory.path()), run, 8000)
}

pub fn absl_mutex(run: &Run) -> Staged {
    library_mutex("-DABSL -labsl_synchronization", run)
}

pub fn tbb_mutex(run: &Run) -> Staged {
    library_mutex("-ltbb", run)
}

fn library_mutex(flags: &str, run: &Run) -> Staged {
    let fixture = Fixture::new("libraries/ledger.cpp").flags(flags);
    record_waits(&mut run.scenario(&fixture, "post"), run, 10_000)
}

/// Debian's interpreter, which is stripped. Another may come first in the path.
pub fn python_gil(run: &Run) -> Staged {
    let script = root().join("tests/programs/settings.py");
    record_waits(&mut command("/usr/bin/python3", [script]), run, 6000)
}

fn java(class: &str, classes: &Path) -> Command {
    let source = root().join(format!("tests/programs/{class}.java"));
    crate::run(command("javac", ["-Xlint:all", "-Werror", "-d"]).arg(classes).arg(source));
    let mut java = command("java", ["-XX:-UsePerfData", "-Xmx128m", "-cp"]);
    java.arg(classes).arg(class);
    java
}

pub fn java_monitor(run: &Run) -> Staged {
    let classes = scratch();
    record_waits(&mut java("Dates", classes.path()), run, 10_000)
}

pub fn java_warming(run: &Run) -> Staged {
    let classes = scratch();
    let mut target = Target::spawn(java("Warming", classes.path()).arg("6"));
    let before = threads::anonymous_bytes(target.pid());
    run.record_while(target.pid(), 6, || target.work());
    let grown_mib = (threads::anonymous_bytes(target.pid()) - before) >> 20;
    Staged::proven(grown_mib > 40, format!("it grew by {grown_mib} MiB"))
}

/// One busy thread, in a cgroup with a fifth of a CPU.
pub fn small_quota(run: &Run) -> Staged {
    let group = Cgroup::with_cpu_quota(20);
    run_lines(&run.remedy());
    let mut target = start(&mut run.scenario(&Fixture::new("heap.c"), "storm"), run);
    group.add(target.pid());
    record(&mut target, run);
    let cpu_ms = threads::scheduling(target.pid()).cpu_ns / 1_000_000;
    Staged::proven((cpu_ms < 1200) != run.is_remedied, format!("it ran for {cpu_ms} ms"))
}

/// A busy process gets SIGSTOP.
pub fn stopped(run: &Run) -> Staged {
    let mut target = Target::spawn(run.scenario(&Fixture::new("heap.c"), "storm").arg("600"));
    target.go();
    target.process.signal(libc::SIGSTOP);
    wait_until("it stops", || threads::state(target.pid()) == 'T');
    if run.is_remedied {
        run_lines(&run.fresh_remedy(target.pid()));
    }
    run.record(target.pid());
    let state = threads::state(target.pid());
    Staged::proven((state == 'T') != run.is_remedied, format!("its state is {state}"))
}
