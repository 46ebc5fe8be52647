//! A target that a signal, a debugger or a freezer holds is stalled, and the printed command frees it.

use stalltrace_tests::json::Report;
use stalltrace_tests::*;
use std::fs;
use std::time::Instant;

const BRIEFLY: &[&str] = &["-d", "500ms"];

fn calm_target() -> Target {
    let mut target = Target::fixture("rates.c", &["calm", "600"]);
    target.go();
    target
}

fn await_file(path: impl AsRef<std::path::Path>, text: &str) {
    wait_until(text, || fs::read_to_string(&path).unwrap().contains(text));
}

fn stop(target: &Target) {
    target.process.signal(libc::SIGSTOP);
    await_file(format!("/proc/{}/status", target.pid()), "(stopped)");
}

fn await_progress(target: &Target) {
    let before = target.progress();
    wait_until("it works again", || target.progress() > before);
}

/// Checks the verdict and the finding, and gives the commands of its advice.
#[track_caller]
fn commands(report: &Report, phrases: &[&str]) -> Vec<String> {
    assert_eq!(report.verdict.state, "stalled", "{:#?}", report.findings);
    let finding = report.finding("stopped");
    assert_mentions(&finding.text, phrases);
    finding.advice.split('`').skip(1).step_by(2).map(str::to_owned).collect()
}

#[track_caller]
fn paste(commands: &[String]) {
    assert!(!commands.is_empty());
    run_lines(commands);
}

/// Thaws after a failure too, since in version 1 nothing else ends a frozen process.
struct Frozen<'a>(&'a Cgroup);

impl Frozen<'_> {
    fn new(cgroup: &Cgroup) -> Frozen<'_> {
        cgroup.freeze(true);
        let frozen = Frozen(cgroup);
        match cgroup.path.join("freezer.state") {
            state if state.exists() => await_file(state, "FROZEN"),
            _ => await_file(cgroup.path.join("cgroup.events"), "frozen 1"),
        }
        frozen
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        self.0.freeze(false);
    }
}

/// Of version 1, if the host has that, and of version 2.
const FREEZERS: [fn() -> Cgroup; 2] = [Cgroup::with_freezer, Cgroup::new];

#[test]
fn sigstop_for_all_of_the_recording_whatever_is_recorded() {
    let (target, bystander) = (calm_target(), calm_target());
    stop(&bystander);
    for kinds in ["alloc,wait,cpu", "cpu", "alloc"] {
        stop(&target);
        let report =
            Tracer::attach(target.pid(), &[BRIEFLY, &["--only", kinds]].concat()).finish().json();
        paste(&commands(&report, &[&target.pid().to_string(), "SIGSTOP", "still is"]));
        assert_eq!(report.findings.len(), 1, "{:#?}", report.findings);
        await_progress(&target);
    }
    await_file(format!("/proc/{}/status", bystander.pid()), "(stopped)");
}

#[test]
fn sigstop_for_a_part_has_its_length_and_no_command() {
    let target = calm_target();
    let tracer = Tracer::attach(target.pid(), EVERY_WAIT);
    let began = Instant::now();
    stop(&target);
    sleep_ms(600);
    target.process.signal(libc::SIGCONT);
    await_progress(&target);
    let outer_ns = began.elapsed().as_nanos() as u64;
    let report = tracer.stop().json();
    assert_eq!(commands(&report, &["by a signal"]), [""; 0]);
    assert_between("the stop", report.wait_ns("stopped"), 600_000_000, outer_ns);
}

#[test]
fn a_debugger_is_named_and_gets_no_signal() {
    let target = calm_target();
    let gdb = Debugger::attach(target.pid());
    let report = Tracer::attach(target.pid(), BRIEFLY).finish().json();
    assert_eq!(commands(&report, &["the debugger gdb (pid", "still is"]), [""; 0]);
    gdb.detach();
    await_progress(&target);
}

#[test]
fn a_freeze_from_above_is_undone_where_it_was_ordered() {
    lab::enter();
    for freezer in FREEZERS {
        let outer = freezer();
        let inner = Cgroup { path: outer.path.join(r"in\x2dner") };
        fs::create_dir(&inner.path).unwrap();
        let targets = [calm_target(), calm_target()];
        targets.iter().for_each(|target| inner.add(target.pid()));
        let pids = targets.each_ref().map(|target| target.pid().to_string()).join(",");
        let _frozen = Frozen::new(&outer);
        let report = Tracer::start(&[&["-p", &pids], BRIEFLY].concat()).finish().json();
        let cgroup = format!("cgroup {} ", outer.path.display());
        paste(&commands(&report, &["1 other process were frozen", &cgroup, "still are"]));
        assert_eq!(report.findings.len(), 1, "{:#?}", report.findings);
        targets.iter().for_each(await_progress);
    }
}

#[test]
fn a_freeze_for_a_part_of_the_recording_counts_in_a_thread_that_slept_anyway() {
    lab::enter();
    for freezer in FREEZERS {
        let cgroup = freezer();
        let target = Process::spawn(&mut command("sleep", ["600"]));
        let dir = scratch();
        let capture = dir.path().join(Recording::FILE_NAME);
        let mut tracer = Tracer::spawn(stalltrace(), &["-p", &target.pid().to_string()], dir);
        tracer.await_probes();
        cgroup.add(target.pid());
        let frozen = Frozen::new(&cgroup);
        wait_until("a checkpoint has the freeze", || {
            capture.exists() && run(stalltrace().arg("report").arg(&capture)).contains("frozen")
        });
        drop(frozen);
        let report = tracer.stop().json();
        assert_eq!(commands(&report, &["frozen with the cgroup"]), [""; 0]);
        assert!(report.wait_ns("stopped") > 0);
    }
}
