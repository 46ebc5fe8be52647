//! Other kernels and arm64, in QEMU guests. Run these with `cargo xtask vm`.

use stalltrace_tests::guest::Guest;
use stalltrace_tests::*;
use std::path::Path;
use std::{env, fs};
use tempfile::TempDir;

/// Attaches to a fixture once it is ready, lets it work, and keeps what both printed.
const ATTACH: &str = r#"
attach() {
    name=$1 flags=$2
    shift 2
    mkdir "$name"
    mkfifo "/tmp/$name"
    "$@" <"/tmp/$name" >"$name/truth" &
    target=$!
    exec 3>"/tmp/$name"
    until grep -qs ready "$name/truth"; do sleep 0.1; done
    STALLTRACE_JOURNAL=$name/capture.journal stalltrace record -p $target $flags -o "$name/capture.stall" 2>"$name/log" 3>&- &
    tracer=$!
    until grep -qs ^Tracing "$name/log" || ! kill -0 $tracer; do sleep 0.1; done
    echo >&3
    until grep -q done "$name/truth" || ! kill -0 $target; do sleep 0.1; done
    kill -TERM $tracer
    wait $tracer || { cat "$name/log"; false; }
    exec 3>&-
    wait $target
    cat "$name/log"
    rm "$name/capture.html"
}
"#;

fn guest(kernel: &str, arm64: bool) -> Guest {
    let variable = if arm64 { "STALLTRACE_AARCH64" } else { "STALLTRACE_X86_64" };
    let binary = env::var_os(variable).expect("run this with `cargo xtask vm`");
    Guest::new(kernel, arm64, Path::new(&binary))
}

/// Takes one of the recordings that a guest left.
fn recording(files: &TempDir, name: &str) -> (Recording, Truth) {
    let dir = scratch();
    fs::rename(files.path().join(name), &dir).unwrap();
    let truth = Truth::parse(&fs::read_to_string(dir.path().join("truth")).unwrap_or_default());
    (Recording { stdout: String::new(), stderr: String::new(), dir }, truth)
}

/// Exact counts with whole stacks, a lock with its holder, a census, a consolidation, a heap's figures,
/// and no breakpoint left behind where disarming is slow.
fn assert_traces(kernel: &str, arm64: bool) {
    let guest = guest(kernel, arm64);
    for source in ["counts.c", "locks.c", "heap.c", "memory.c", "switches.c"] {
        let mut fixture = Fixture::new(source);
        if arm64 {
            fixture =
                fixture.compiler("aarch64-linux-gnu-gcc").flags("-mbranch-protection=standard");
        }
        guest.add_program(&fixture.build());
    }
    let script = "attach counts --exact counts
                  attach locks '' locks mutex_convoy 3
                  attach heap '' heap freed_earlier
                  attach memory '' memory at_rest 300
                  attach census '' switches lesser_lock 3
                  for i in $(seq 12); do sleep 600 2>/dev/null | counts >/dev/null 2>&1 & done
                  sleep 1
                  stalltrace record -n counts -d 1 -o /tmp/many.stall >/dev/null
                  if dmesg | grep 'leaking uprobe'; then false; fi";
    let files = guest.run(&format!("{ATTACH}{script}")).expect("the guest's script failed");

    let (counts, truth) = recording(&files, "counts");
    expect::c_counts(&counts, &truth);

    let (locks, _) = recording(&files, "locks");
    let lock = &locks.json().locks[0];
    assert_eq!((lock.name.as_str(), lock.kind.as_str()), ("cache_lock", "mutex"));
    assert!(lock.holders[0].stack.has("evict"), "{lock:#?}");
    locks.folded("lock-wait").assert_has("reader;lookup");
    locks.folded("off-cpu").assert_has("idle_worker");

    let (census, truth) = recording(&files, "census");
    expect::census_totals(&census, &truth);

    let (memory, truth) = recording(&files, "memory");
    expect::heap_at_rest(&memory.json(), &truth);

    let (heap, _) = recording(&files, "heap");
    heap.folded("slow-path")
        .under("malloc_consolidate")
        .assert_has("main;freed_earlier;build_reply");
}

macro_rules! on_each_guest {
    ($($name:ident: $kernel:literal, $arm64:literal;)*) => {$(
        #[test]
        fn $name() {
            assert_traces($kernel, $arm64);
        }
    )*};
}

on_each_guest! {
    x86_64_linux_5_10: "5.10", false;
    x86_64_linux_6_1: "6.1", false;
    x86_64_linux_6_12: "6.12", false;
    aarch64_linux_5_10: "5.10", true;
    aarch64_linux_6_1: "6.1", true;
    aarch64_linux_6_12: "6.12", true;
}

#[test]
fn all_of_200_processes() {
    let guest = guest("6.1", false);
    guest.add_program(&Fixture::new("rates.c").build());
    guest.add_program(&Fixture::go(false, ""));
    let python = fs::canonicalize("/usr/bin/python3").unwrap();
    let version = python.file_name().unwrap().to_str().unwrap();
    guest.add_program(&python);
    for part in ["os.py", "encodings"] {
        guest.add(
            &Path::new("/usr/lib").join(version).join(part),
            &format!("/lib/{version}/{part}"),
        );
    }
    guest.add(&root().join("tests/programs/sleeper.py"), "/sleeper.py");

    let script = format!(
        "for i in $(seq 190); do rates drowsy 600 >>/tmp/started 2>&1 & done
         for i in $(seq 5); do
             gopher idle >>/tmp/started 2>&1 &
             PYTHONHOME=/ {version} -S /sleeper.py >>/tmp/started 2>&1 &
         done
         until [ $(grep -c ready /tmp/started) = 200 ]; do sleep 1; done
         mkdir all
         stalltrace record --all -d 10 -o all/capture.stall
         rm all/capture.html"
    );
    let (all, _) = recording(&guest.run(&script).expect("the guest's script failed"), "all");

    let (report, blocked) = (all.json(), all.folded("off-cpu"));
    for (name, count, frame) in
        [("rates", 190, "main;drowsy"), ("gopher", 5, "runtime.*"), (version, 5, "Py_BytesMain")]
    {
        assert_eq!(report.processes.iter().filter(|p| p.name == name).count(), count, "{name}");
        blocked.filter(|stack| stack.process.starts_with(name)).assert_share(frame, 0.9);
    }
    all.folded("alloc-calls").assert_has("drowsy;now_and_then");
    assert_mentions(&all.report(&[]), &["202 other processes", "Processes"]);
}

#[test]
fn a_cpu_that_comes_online_is_said_to_be_unseen() {
    let mut guest = guest("6.1", false);
    guest.spare_cpus = 1;
    let script = "mkdir hotplug
        sleep 600 2>/dev/null >&2 &
        stalltrace record -p $! -d 6 -o hotplug/capture.stall 2>/tmp/log &
        until grep -qs ^Tracing /tmp/log; do sleep 0.1; done
        echo 1 >/sys/devices/system/cpu/cpu1/online
        sleep 3
        echo 0 >/sys/devices/system/cpu/cpu1/online
        wait $!
        rm hotplug/capture.html";
    let (recording, _) =
        recording(&guest.run(script).expect("the guest's script failed"), "hotplug");
    assert_mentions(&recording.json().blind_to("cpu"), &["CPU 1 came online"]);
}
