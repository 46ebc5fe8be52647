//! Other kernels and arm64, in QEMU guests. Run these with `cargo xtask vm`.

use stalltrace_tests::guest::Guest;
use stalltrace_tests::guest_checks::{assert_traces, recording};
use stalltrace_tests::*;
use std::path::Path;
use std::{env, fs};

fn guest(kernel: &str, arm64: bool) -> Guest {
    let variable = if arm64 { "STALLTRACE_AARCH64" } else { "STALLTRACE_X86_64" };
    let binary = env::var_os(variable).expect("run this with `cargo xtask vm`");
    Guest::new(kernel, arm64, Path::new(&binary))
}

macro_rules! on_each_guest {
    ($($name:ident: $kernel:literal, $arm64:literal;)*) => {$(
        #[test]
        fn $name() {
            assert_traces(&guest($kernel, $arm64));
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
