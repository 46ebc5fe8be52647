//! What cannot work is refused with its cause and its remedy, and `check` says so beforehand.

use stalltrace_tests::*;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

fn idle_target() -> (Target, String) {
    let target = Target::fixture("counts.c", &[]);
    let pid = target.pid().to_string();
    (target, pid)
}

/// Records for a moment, in `dir`.
fn record(mut stalltrace: Command, dir: &Path, args: &[&str]) -> Command {
    stalltrace.current_dir(dir).args(["record", "-d", "1"]).args(args);
    stalltrace
}

#[test]
fn no_such_target() {
    let dir = scratch();
    for target in [
        ["-p", "4194303"],
        ["-n", "no-such-name"],
        ["--cgroup", "/no/such/cgroup"],
        ["--", "no-such-command"],
    ] {
        assert_fails(&mut record(stalltrace(), dir.path(), &target), 1, &[target[1]]);
    }
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0, "a failed run left files");
}

#[test]
fn wrong_usage() {
    let (dir, (_target, pid)) = (scratch(), idle_target());
    for (args, culprit) in [
        (&[][..], "--pid"),
        (&["-p", "twelve"], "twelve"),
        (&["-p", &pid, "--budget", "lots"], "lots"),
        (&["-p", &pid, "--budget", "0"], "--budget"),
        (&["-p", &pid, "--budget", "5", "--exact"], "--exact"),
        (&["-p", &pid, "--only", "gpu"], "gpu"),
    ] {
        assert_fails(&mut record(stalltrace(), dir.path(), args), 2, &[culprit]);
    }
}

#[test]
fn no_privilege() {
    let (dir, (_target, pid)) = (scratch(), idle_target());
    std::os::unix::fs::chown(&dir, Some(lab::NOBODY), None).unwrap();
    let nobody = lab::stalltrace_as_nobody(dir.path());
    assert_fails(&mut record(nobody, dir.path(), &["-p", &pid]), 1, &["sudo"]);
}

#[test]
fn a_kernel_is_judged_by_what_it_has_and_not_by_its_number() {
    let (dir, (_target, pid)) = (scratch(), idle_target());
    let mut with_old_number = command("setarch", ["--uname-2.6"]);
    with_old_number.arg(binary());
    run(&mut record(with_old_number, dir.path(), &["-p", &pid]));

    let (types, name) = (Path::new("/sys/kernel/btf/vmlinux"), b"\0bpf_ringbuf\0");
    let mut bytes = fs::read(types).unwrap();
    let at = bytes.windows(name.len()).position(|text| text == name).unwrap();
    bytes[at + 1] = b'x';
    lab::mount_tmpfs(types.parent().unwrap(), "32m");
    fs::write(types, bytes).unwrap();
    assert_fails(&mut record(stalltrace(), dir.path(), &["-p", &pid]), 1, &["ring buffer", "5.10"]);
}

#[test]
fn too_few_descriptors_and_the_number_that_is_said_to_do() {
    let (dir, (_target, pid)) = (scratch(), idle_target());
    let limited = |limit: &str| {
        let mut limited = command("prlimit", [format!("--nofile={limit}")]);
        limited.arg(binary());
        record(limited, dir.path(), &["-p", &pid])
    };
    for limit in ["16", "64"] {
        assert_fails(&mut limited(limit), 1, &["file descriptors", "ulimit -n"]);
    }
    let error = String::from_utf8(limited("64").output().unwrap().stderr).unwrap();
    let needed: u32 =
        error.split_once("about ").unwrap().1.split('.').next().unwrap().parse().unwrap();
    let summary = run(&mut limited(&(needed + 20).to_string()));
    assert!(!summary.contains("open files"), "{summary}");
}

#[test]
fn too_little_memory_and_the_amount_that_is_said_to_do() {
    let cgroup = Cgroup::with_controller("memory");
    let (dir, (_target, pid)) = (scratch(), idle_target());
    let limited = || record(cgroup.stalltrace(), dir.path(), &["-p", &pid]);
    cgroup.limit_memory(48);
    assert_fails(&mut limited(), 1, &["too little memory", "raise its limit"]);
    let error = String::from_utf8(limited().output().unwrap().stderr).unwrap();
    let needed: u64 =
        error.split_once("about ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
    cgroup.limit_memory(needed + 10);
    run(&mut limited());
}

#[test]
fn an_output_that_cannot_be_written_is_found_before_tracing() {
    let (dir, (_target, pid)) = (scratch(), idle_target());
    fs::create_dir(dir.path().join("folder.stall")).unwrap();
    for output in ["missing/out.stall", "/proc/out.stall", "folder.stall"] {
        let mut unwritable = record(stalltrace(), dir.path(), &["-p", &pid, "-o", output]);
        assert_fails(&mut unwritable, 1, &[output]);
    }
}

#[test]
fn a_truncated_or_foreign_capture() {
    let (recording, _) = trace(&mut idle_target().0, &[]);
    let (file, whole) = (recording.capture(), fs::read(recording.capture()).unwrap());
    for (bytes, cause) in [
        (&whole[..whole.len() / 2], "truncated|cut short"),
        (&whole[..whole.len() - 1], "truncated|cut short"),
        (b"PERFILE2 and much more of another tool's data", "not a stalltrace capture"),
    ] {
        fs::write(&file, bytes).unwrap();
        assert_fails(stalltrace().arg("report").arg(&file), 1, &[Recording::FILE_NAME, cause]);
    }
}

/// `stalltrace` under a seccomp filter that keeps it from mounting tracefs, as containers have.
fn unable_to_mount() -> Command {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, sock_filter, sock_fprog};
    let rule = |code: u32, k, jt| sock_filter { code: code as u16, jt, jf: 0, k };
    let mut rules = [
        rule(BPF_LD | BPF_ABS, 0, 0),
        rule(BPF_JMP | BPF_JEQ, libc::SYS_fsopen as u32, 2),
        rule(BPF_JMP | BPF_JEQ, libc::SYS_mount as u32, 1),
        rule(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        rule(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
    ];
    let mut confined = stalltrace();
    // SAFETY: prctl is async-signal-safe, and the filter outlives the call.
    unsafe {
        confined.pre_exec(move || {
            let filter = sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() };
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter);
            Ok(())
        });
    }
    confined
}

#[test]
fn without_uprobes_the_rest_is_recorded() {
    let mut target = Target::fixture("waits.c", &["known"]);
    lab::mount_tmpfs(Path::new("/sys/kernel/tracing"), "4k");
    // With that flag the probes are perf events on every kernel, and those need tracefs.
    // The budget keeps the scheduler's hooks in place, whatever else the host does.
    let args = ["-p", &target.pid().to_string(), "--no-children", "--budget=50"];
    let tracer = Tracer::start_with(unable_to_mount(), &args);
    let truth = target.work();
    let recording = tracer.stop();
    assert_mentions(&recording.json().warnings.concat(), &["alloc"]);
    let slept_ns = recording.folded("off-cpu").whole("take_turns;nap");
    assert_between("sleeping", slept_ns, 40 * 100_000_000, truth["sleep_ns"]);
}

#[test]
fn check_says_what_works_here_and_for_a_process() {
    let (_target, pid) = idle_target();
    assert_mentions(&run(stalltrace().arg("check")), &["kernel", "BTF", "uprobe"]);
    let for_process = run(stalltrace().args(["check", "-p", &pid]));
    assert_mentions(&for_process, &["glibc 2.", "malloc_consolidate"]);
}

#[test]
fn check_fails_with_the_remedy() {
    let assert_remedy = |mut stalltrace: Command, args: &[&str], remedy| {
        let output = stalltrace.arg("check").args(args).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(1), "{text}");
        assert_mentions(&text, &[remedy]);
    };
    lab::enter();
    let dir = scratch();
    assert_remedy(lab::stalltrace_as_nobody(dir.path()), &[], "sudo");
    assert_remedy(stalltrace(), &["-p", "4194303"], "4194303");
    lab::mount_tmpfs(Path::new("/sys/kernel/btf"), "4k");
    assert_remedy(stalltrace(), &[], "CONFIG_DEBUG_INFO_BTF");
}
