//! The tracer follows its target through fork, exec, dlopen and exit.

use stalltrace_tests::*;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A copy of a fixture under another name, where any user can run it.
fn renamed(file_name: &str, name: &str, dir: &Path) -> PathBuf {
    fs::copy(Fixture::new(file_name).build(), dir.join(name)).unwrap();
    dir.join(name)
}

fn record_family(flags: &[&str]) -> (Recording, Truth) {
    let dir = scratch();
    let successor = renamed("changes.c", "successor", dir.path());
    trace(&mut Target::fixture("changes.c", &["family", successor.to_str().unwrap()]), flags)
}

#[test]
fn each_child_is_counted_under_its_own_pid_and_image() {
    let (recording, truth) = record_family(&["--exact"]);
    let calls = recording.folded("alloc-calls");
    calls.assert_exactly("family;in_parent", 100);
    calls.assert_exactly("family;in_old_child", 200);
    calls.assert_exactly("family;in_new_child", 300);
    let successor = calls.filter(|stack| stack.process.starts_with("successor"));
    successor.assert_exactly("main;after_exec;in_new_image", 400);

    let processes = recording.json().processes;
    for (child, name) in
        [("old_child", "changes"), ("new_child", "changes"), ("exec_child", "successor")]
    {
        let listed = processes.iter().any(|p| u64::from(p.pid) == truth[child] && p.name == name);
        assert!(listed, "{child} is not among {processes:#?}");
    }
}

#[test]
fn no_children_leaves_them_out() {
    let (recording, _) = record_family(&["--exact", "--no-children"]);
    assert_eq!(recording.json().processes.len(), 1);
    assert_eq!(recording.folded("alloc-calls").total(), 100);
}

#[test]
fn two_libraries_at_one_address_keep_their_own_samples() {
    let dir = scratch();
    Fixture::plugin("first", "", dir.path());
    Fixture::plugin("other", "", dir.path());
    let mut target = Target::fixture("changes.c", &["swap_plugins", dir.path().to_str().unwrap()]);
    let (recording, truth) = trace(&mut target, &["--exact"]);
    assert_eq!(truth["libfirst.so"], truth["libother.so"], "the loader chose another address");
    let calls = recording.folded("alloc-calls");
    calls.assert_exactly("plugin_entry;first_allocates;hidden_helper", 100);
    calls.assert_exactly("plugin_entry;other_allocates;hidden_helper", 200);
}

#[test]
fn a_deleted_program_that_exits_ends_the_recording_with_full_names() {
    let dir = scratch();
    let mut target = Target::start(&renamed("counts.c", "doomed", dir.path()), &[]);
    drop(dir);
    let tracer = Tracer::attach(target.pid(), &["--exact"]);
    let truth = target.work();
    target.exit();
    expect::c_counts(&tracer.finish(), &truth);
}

#[test]
fn a_launched_command_is_counted_from_its_first_allocation_and_gives_its_status() {
    let program = Fixture::new("changes.c").build();
    let tracer = Tracer::start(&["--exact", "--", program.to_str().unwrap(), "brief", "7"]);
    let (status, recording) = tracer.outcome();
    assert_eq!(status, Some(7));
    let calls = recording.folded("alloc-calls");
    calls.assert_exactly("before_main", 7);
    calls.assert_exactly("main;brief;in_parent", 100);
}

#[test]
fn under_sudo_the_command_and_the_files_belong_to_the_caller() {
    let dir = scratch();
    let program = renamed("changes.c", "changes", dir.path());
    let mut sudo = stalltrace();
    let id = lab::NOBODY.to_string();
    sudo.envs([("SUDO_UID", id.as_str()), ("SUDO_GID", &id), ("SUDO_USER", "nobody")]);
    let recording = Tracer::start_with(sudo, &["--", program.to_str().unwrap(), "brief"]).finish();
    let truth = Truth::parse(&recording.stdout);
    assert_eq!([truth["uid"], truth["gid"]], [u64::from(lab::NOBODY); 2]);
    for file in [recording.capture(), recording.capture().with_extension("html")] {
        let metadata = fs::metadata(file).unwrap();
        assert_eq!((metadata.uid(), metadata.mode() & 0o777), (lab::NOBODY, 0o600));
    }
}

/// Traces two of three copies of one program.
fn trace_two(selector: impl Fn(&str, [u32; 2]) -> [String; 2]) {
    let (dir, name) = (scratch(), format!("chosen{}", std::process::id()));
    let program = renamed("counts.c", &name, dir.path());
    let mut targets = [
        Target::start(&program, &[]),
        Target::start(&program, &[]),
        Target::fixture("counts.c", &[]),
    ];
    let [flag, value] = selector(&name, [targets[0].pid(), targets[1].pid()]);
    let tracer = Tracer::start(&[&flag, &value, "--exact"]);
    let [truth, ..] = targets.each_mut().map(Target::work);
    let recording = tracer.stop();
    assert_eq!(recording.json().processes.len(), 2);
    recording.folded("alloc-calls").assert_exactly("worker;by_malloc", 2 * truth["rounds"]);
}

#[test]
fn several_pids() {
    trace_two(|_, [first, second]| ["-p".into(), format!("{first},{second}")]);
}

#[test]
fn every_process_of_a_name() {
    trace_two(|name, _| ["-n".into(), name.into()]);
}

#[test]
fn a_long_name_counts_in_full_for_a_program_a_link_and_a_script() {
    // The kernel keeps 15 bytes, which end inside the letter ü.
    let (dir, stem) = (scratch(), format!("long{:010}ü-", std::process::id()));
    let [by_program, by_link, by_script, absent] =
        ["a", "b", "c", "d"].map(|end| format!("{stem}{end}"));
    let program = renamed("counts.c", &by_program, dir.path());
    let (link, script) = (dir.path().join(&by_link), dir.path().join(&by_script));
    std::os::unix::fs::symlink(Fixture::new("counts.c").build(), &link).unwrap();
    fs::write(&script, "#!/bin/sh\necho ready\nread line\n").unwrap();
    run(command("chmod", ["+x"]).arg(&script));
    let targets = [program, link, script].map(|path| Target::start(&path, &[&absent]));
    for (name, target) in [by_program, by_link, by_script].iter().zip(&targets) {
        let recording = Tracer::start(&["-n", name, "--only", "cpu", "-d", "100ms"]).finish();
        let pids: Vec<_> = recording.json().processes.iter().map(|process| process.pid).collect();
        assert_eq!(pids, [target.pid()], "{name}");
    }
    let mut record = stalltrace();
    record.args(["-n", &absent, "-d", "100ms"]).current_dir(&dir);
    assert_fails(&mut record, 1, &["no such process", "15 bytes"]);
}

#[test]
fn pids_as_pidof_prints_them() {
    let targets = [(); 2].map(|()| Target::fixture("counts.c", &[]));
    let [first, second] = targets.each_ref().map(|target| target.pid().to_string());
    let quoted = format!("{first} {second}\n");
    for pids in [&[first.as_str(), &second][..], &[&quoted]] {
        let recording = Tracer::start(&[&["-p"], pids, &["-d", "100ms"]].concat()).finish();
        assert_eq!(recording.json().processes.len(), 2);
    }
}

#[test]
fn a_threads_work_goes_under_the_name_that_it_had_then() {
    let (recording, _) = trace(&mut Target::fixture("unusual.c", &["renamed"]), &["--exact"]);
    for (name, calls) in [("import", 4000), ("export", 2000)] {
        let args = ["--format", "folded", "--view", "alloc-calls", "--thread", name];
        Folded::parse(&recording.report(&args)).assert_exactly("read_rows", calls);
    }
}

/// Runs a script in a pid namespace, where `next N` chooses the pid of the next process, and
/// `execs PID NAME` waits, without taking a pid, until that process runs that program.
fn with_chosen_pids(script: &str) -> Recording {
    let prelude = r#"next() { echo $(($1 - 1)) >/proc/sys/kernel/ns_last_pid; }
        execs() { until read -r name </proc/$1/comm && [ "$name" = $2 ]; do :; done; }
        record() {
            "$0" record -o capture.stall "$@" 2>log & tracer=$!
            until grep -qs ^Tracing log; do sleep 0.1; done
        }
    "#;
    lab::enter();
    let (dir, script) = (scratch(), format!("{prelude}{script}"));
    let mut shell = command("unshare", ["--pid", "--fork", "--mount-proc", "bash", "-ec", &script]);
    let programs = ["rates.c", "faults.c"].map(|source| Fixture::new(source).build());
    let stdout = run(shell.arg(binary()).args(programs).current_dir(&dir));
    Recording { stdout, stderr: fs::read_to_string(dir.path().join("log")).unwrap(), dir }
}

#[test]
fn the_header_names_the_process_that_was_asked_for() {
    let recording = with_chosen_pids(
        "next 900; (next 500; sleep 60 & exec tail -f /dev/null) & execs 900 tail; execs 500 sleep
         next 2000; record -p 900 -d 1; wait $tracer",
    );
    assert_mentions(&recording.stdout, &["tail (pid 900)"]);
    assert!(recording.json().processes.iter().any(|process| process.pid == 500));
}

#[test]
fn a_stranger_that_takes_a_dead_targets_pid_is_not_traced() {
    let recording = with_chosen_pids(
        r#"next 500; sleep 60 & sleep 60 & execs 500 sleep; execs 501 sleep
           next 2000; record -p 500,501
           kill 500; wait 500 || true
           next 500; "$1" steady 1 </dev/null >/dev/null & test $! = 500; wait 500
           next 500; "$2" storm 1 </dev/null >/dev/null & test $! = 500; wait 500
           kill 501; wait $tracer"#,
    );
    let report = recording.json();
    assert!(report.processes.iter().all(|process| process.name == "sleep"), "{report:#?}");
    assert!(report.views["alloc-calls"].total < 100 && report.views["cpu"].total < 50_000_000);
    assert!(report.views["page-faults"].total < 100, "its faults were taken for a target's");
}
