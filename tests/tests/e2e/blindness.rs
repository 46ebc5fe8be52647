//! What is unusual is seen, or else every output says that it is not.

use stalltrace_tests::*;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;

fn unusual(flags: &str) -> Fixture {
    Fixture::new("unusual.c").flags(flags)
}

fn record(program: &Path, args: &[&str]) -> (Recording, Target) {
    let mut target = Target::start(program, args);
    (trace(&mut target, &["--exact"]).0, target)
}

#[track_caller]
fn assert_counted(fixture: Fixture, args: &[&str], allocator: &str) -> json::Report {
    let (recording, target) = record(&fixture.build(), args);
    expect::sites(&recording, &[("read_rows;copy_field", 2000, 80_000)], 1);
    let report = recording.json();
    assert_mentions(report.processes[0].allocator.as_deref().unwrap_or("none"), &[allocator]);
    assert_eq!(report.blind_to("allocations"), "");
    assert_eq!(expect::limits(target.pid()), "");
    report
}

#[track_caller]
fn assert_uncounted(fixture: Fixture, args: &[&str], why: &[&str]) {
    let (recording, target) = record(&fixture.build(), args);
    expect::blind(&recording, target.pid(), "allocations", why);
    assert!(!recording.stdout.contains("no allocation was seen"));
}

#[test]
fn a_sanitizers_malloc_is_named() {
    assert_uncounted(unusual("-fsanitize=address"), &["plain"], &["libasan"]);
}

#[test]
fn a_programs_own_malloc_is_named() {
    assert_uncounted(unusual(r#"-DOWN_MALLOC="default""#), &["plain"], &["served by unusual"]);
}

#[test]
fn a_stripped_jemalloc_that_exports_nothing_is_named() {
    let hidden = unusual("-l:libjemalloc_pic.a -lm -s -Wl,--exclude-libs,ALL");
    assert_uncounted(hidden, &["plain"], &["jemalloc"]);
}

#[test]
fn a_malloc_that_the_loader_does_not_know_is_named() {
    assert_uncounted(unusual(r#"-DOWN_MALLOC="hidden""#), &["plain"], &["malloc", "unusual"]);
}

#[test]
fn an_allocator_that_is_only_loaded_is_not_the_one_in_use() {
    let report = assert_counted(unusual(""), &["with_library", "libmimalloc.so.2"], "glibc");
    assert_eq!(report.slow_path("malloc_consolidate").status, "traced");
}

#[test]
fn a_tcmalloc_with_one_of_jemallocs_names_is_tcmalloc() {
    let flags =
        "-l:libtcmalloc_minimal.a -lstdc++ -lm -rdynamic -Wl,--defsym=sdallocx=tc_free_sized";
    assert_counted(unusual(flags), &["plain"], "tcmalloc");
}

#[test]
fn a_static_program_from_mold() {
    assert_counted(unusual("-DSTATIC -static -fuse-ld=mold"), &["plain"], "glibc");
}

#[test]
fn a_program_that_is_linked_for_a_high_address() {
    assert_counted(unusual("-pie -fuse-ld=lld -Wl,--image-base=0x3000000000"), &["plain"], "glibc");
}

#[test]
fn a_program_whose_code_was_moved_keeps_its_stacks() {
    assert_counted(unusual(""), &["moved", ""], "glibc");
}

#[test]
fn an_allocator_whose_code_was_moved_is_said_to_be() {
    assert_uncounted(unusual(""), &["moved", "libc.so"], &["moved", "libc.so"]);
}

#[test]
fn an_exec_by_a_second_thread() {
    let (recording, _) = record(&unusual("").build(), &["exec_by_a_thread"]);
    recording.folded("alloc-calls").assert_exactly("new_image;read_rows", 2000);
}

#[test]
fn a_32_bit_process_is_refused_or_said_to_be_unseen() {
    let flags = "-m32 -static -nostdlib -fno-pie -fno-stack-protector";
    let narrow = Target::start(&Fixture::new("narrow.c").flags(flags).build(), &[]);
    let (dir, pid) = (scratch(), narrow.pid().to_string());
    assert_fails(stalltrace().args(["-d", "1", "-p", &pid]).current_dir(&dir), 1, &["32-bit"]);
    let wide = Target::fixture("counts.c", &[]);
    let recording = Tracer::attach(wide.pid(), &["-p", &pid, "-d", "1"]).finish();
    assert_mentions(&recording.json().blind_to("process"), &["narrow is a 32-bit"]);
}

#[test]
fn without_cap_syslog_the_kernels_frames_are_said_to_be_missing() {
    let confined = || {
        let mut confined = command("setpriv", ["--bounding-set", "-syslog"]);
        confined.arg(binary());
        confined
    };
    let mut target = Target::fixture("locks.c", &["kinds", "1"]);
    let tracer = Tracer::start_with(confined(), &["-p", &target.pid().to_string(), "--exact"]);
    target.work();
    let report = tracer.stop().json();
    assert_mentions(&report.blind_to("stacks"), &["CAP_SYSLOG"]);
    assert_mentions(&run(confined().arg("check")), &["CAP_SYSLOG"]);
    assert_eq!(report.lock_taken_by("take_flock").kind, "file");
}

#[test]
fn a_full_table_of_mappings_is_said_and_loses_no_count() {
    let (recording, target) = record(&unusual("").build(), &["fragmented"]);
    assert_mentions(&recording.json().blind_to("stacks"), &["no room"]);
    assert_eq!(recording.folded("alloc-calls").total(), target.truth()["children"]);
}

#[test]
fn a_probe_that_fails_to_arm_is_said_and_its_counts_are_marked() {
    let mut target = Target::fixture("rates.c", &["tight", "1"]);
    let tracer = Tracer::attach(target.pid(), &[]);
    let watchdog = children_of(tracer.process.pid())[0].to_string();
    run(&mut command("prlimit", ["--nofile=1:", "--pid", &watchdog]));
    target.work();
    let report = tracer.stop().json();
    assert_mentions(&report.blind_to("allocations"), &["could not be armed"]);
    assert!(report.views["alloc-calls"].lower_bound);
}

/// The socket of the benchmarks' pauses is the one way to make it fail at will.
#[test]
fn a_recorder_that_fails_keeps_its_capture_and_ends_with_status_1() {
    let (dir, mut target) = (scratch(), Target::fixture("counts.c", &[]));
    let listener = UnixListener::bind(dir.path().join("pauses")).unwrap();
    let mut pausable = stalltrace();
    pausable.env("STALLTRACE_PAUSE_SOCKET", dir.path().join("pauses"));
    let tracer = Tracer::start_with(pausable, &["-p", &target.pid().to_string(), "--exact"]);
    let truth = target.work();
    let mut socket = listener.accept().unwrap().0;
    socket.write_all(&[0]).and_then(|()| socket.read_exact(&mut [0])).unwrap();
    drop(socket);
    let (status, recording) = tracer.outcome();
    assert_eq!(status, Some(1));
    assert_mentions(&recording.json().warnings.concat(), &["ended early"]);
    recording.folded("alloc-calls").assert_exactly("worker;by_malloc", truth["rounds"]);
}

#[test]
fn a_program_that_is_overwritten_and_run_again_keeps_its_calls_and_names_or_says_why_not() {
    let script = r#"echo ready; read go
        for build in "$1" "$2"; do cp "$build" "$0"; (sleep 3; echo) | "$0" plain >/dev/null; done
        echo done; read end"#;
    for (flags, is_probed_itself) in [("", false), ("-DSTATIC -static", true)] {
        let dir = scratch();
        let builds = [unusual(flags), unusual(flags).flags("-O1 -Dcopy_field=copy_column")];
        let mut shell = command("sh", ["-ec", script]);
        shell.arg(dir.path().join("server")).args(builds.map(|build| build.build()));
        let (recording, _) = trace(&mut Target::spawn(&mut shell), &["--exact"]);
        let calls = recording.folded("alloc-calls");
        calls.assert_exactly("read_rows;copy_field", 2000);
        if is_probed_itself {
            assert_mentions(&recording.json().blind_to("allocations"), &["overwritten"]);
        } else {
            calls.assert_exactly("read_rows;copy_column", 2000);
        }
    }
}

#[test]
fn go_has_no_known_allocator_and_the_rest_is_recorded() {
    let (recording, _) = trace(&mut Target::start(&Fixture::go(false, ""), &[]), &[]);
    let report = recording.json();
    assert_eq!(report.processes[0].allocator, None);
    assert_mentions(&format!("{}{}", recording.stderr, recording.stdout), &["no known allocator"]);
    assert!(report.views["off-cpu"].total > 0);
    recording.folded("cpu").assert_has("main.deepen;main.burn");
}
