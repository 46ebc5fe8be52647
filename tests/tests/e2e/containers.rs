//! Namespaces on either side, and cgroups.

use stalltrace_tests::*;
use std::path::Path;
use std::process::Command;

fn unshare() -> Command {
    command("unshare", ["--pid", "--fork", "--kill-child", "--mount-proc"])
}

/// The first process of a container that `unshare` made.
fn inside(container: &Target) -> u32 {
    children_of(container.pid())[0]
}

#[test]
fn a_target_with_its_own_mounts_pids_and_libc() {
    let libcs = run(&mut Command::new(root().join("scripts/fetch-libcs")));
    let libraries = Path::new(libcs.trim()).join("trixie-amd64/usr/lib/x86_64-linux-gnu");
    let script = r#"
        mount -t tmpfs none "$0"
        mkdir "$0/lib" "$0/lib64"
        cp "$1/libc.so.6" "$0/lib"
        cp "$1/ld-linux-x86-64.so.2" "$0/lib64"
        cp "$2" "$0"
        exec /usr/sbin/chroot "$0" /counts"#;
    let (image, program) = (scratch(), Fixture::new("counts.c").build());
    let mut container = Target::spawn(unshare().args(["sh", "-ec", script]).args([
        image.path(),
        &libraries,
        &program,
    ]));
    let pid = inside(&container);
    let tracer = Tracer::attach(pid, &["--exact"]);
    let truth = container.work();
    let recording = tracer.stop();
    expect::c_counts(&recording, &truth);
    let process = &recording.json().processes[0];
    assert_eq!((process.pid, process.allocator.as_deref()), (pid, Some("glibc 2.41")));
}

/// A mutex names its owner by the id that the thread has inside.
#[test]
fn a_deadlock_in_a_pid_namespace() {
    let container = Target::spawn(unshare().arg(Fixture::new("locks.c").build()).arg("deadlock"));
    expect::deadlock(&Tracer::attach(inside(&container), &["-d", "1"]).finish().json());
}

#[test]
fn a_tracer_that_joins_its_targets_pid_namespace() {
    let mut container = Target::spawn(unshare().arg(Fixture::new("counts.c").build()));
    let mut joined =
        command("nsenter", ["--pid", "--mount", "-t", &inside(&container).to_string()]);
    joined.arg(binary());
    let tracer = Tracer::start_with(joined, &["-p", "1", "--exact", "-d", "3"]);
    let truth = container.work();
    let recording = tracer.finish();
    expect::c_counts(&recording, &truth);
    assert_eq!(recording.json().processes[0].pid, 1);
}

#[test]
fn a_tracer_that_launches_a_command_in_a_pid_namespace() {
    let (mut contained, program) = (unshare(), Fixture::new("locks.c").build());
    contained.arg(binary());
    let args = ["--exact", "--", program.to_str().unwrap(), "mutex_convoy", "1"];
    let recording = Tracer::start_with(contained, &args).finish();
    expect::convoy(&recording, &Truth::parse(&recording.stdout), "lookup", "evict");
}

#[test]
fn a_cgroup_is_traced_with_those_who_join_it_later() {
    let cgroup = Cgroup::new();
    let mut targets = [(); 3].map(|()| Target::fixture("counts.c", &[]));
    let [member, newcomer, _outsider] = targets.each_ref().map(Target::pid);
    cgroup.add(member);
    let tracer = Tracer::start(&["--cgroup", cgroup.path.to_str().unwrap(), "--exact"]);
    cgroup.add(newcomer);
    sleep_ms(3000);
    let [truth, ..] = targets.each_mut().map(Target::work);
    let recording = tracer.stop();

    let mut pids: Vec<_> = recording.json().processes.iter().map(|process| process.pid).collect();
    pids.sort_by_key(|&pid| pid != member);
    assert_eq!(pids, [member, newcomer]);
    recording.folded("alloc-calls").assert_exactly("worker;by_malloc", 2 * truth["rounds"]);
}

#[test]
fn a_quota_that_is_set_during_the_recording_is_seen() {
    let group = Cgroup::with_cpu_quota(20);
    let mut target = Target::fixture("heap.c", &["storm", "6"]);
    let tracer = Tracer::attach(target.pid(), &[]);
    group.add(target.pid());
    target.work();
    assert_mentions(&tracer.stop().json().finding("cpu-throttling").text, &["CPU quota"]);
}
