//! Installed outside the checkout, stalltrace does the same job.

use stalltrace_tests::*;
use std::path::Path;
use std::process::Command;

/// Runs with no environment, in a mount namespace where the checkout is an empty directory.
fn assert_works(installed: &Path) {
    let mut target = Target::fixture("counts.c", &[]);
    let mut outside = Command::new("unshare");
    outside.args(["--mount", "sh", "-ec", r#"mount -t tmpfs none "$0"; exec env -i "$@""#]);
    outside.arg(root()).arg(installed).current_dir("/");
    let tracer = Tracer::start_with(outside, &["-p", &target.pid().to_string(), "--exact"]);
    let truth = target.work();
    let recording = tracer.stop();
    expect::c_counts(&recording, &truth);
    assert!(recording.capture().with_extension("html").exists());
}

/// This installs what is committed. It shares the checkout's built dependencies, to save minutes.
#[test]
fn by_cargo_install_from_git() {
    let (prefix, clone) = (scratch(), scratch());
    run(command("git", ["clone", "--quiet"]).arg(root()).arg(clone.path()));
    run(lab::cargo()
        .current_dir(&prefix)
        .args(["install", "--locked", "--root", ".", "stalltrace", "--git"])
        .arg(format!("file://{}", clone.path().display()))
        .arg("--target-dir")
        .arg(root().join("target")));
    assert_works(&prefix.path().join("bin/stalltrace"));
}

#[test]
fn from_the_static_tarball() {
    let (tarball, dir) = (run(lab::cargo().args(["xtask", "dist", "--arch", "x86_64"])), scratch());
    run(command("tar", ["--strip-components=1", "-xf", tarball.trim()]).current_dir(&dir));
    let installed = dir.path().join("stalltrace");
    let headers = run(command("readelf", ["--program-headers", "--dynamic"]).arg(&installed));
    assert!(!headers.contains("INTERP") && !headers.contains("NEEDED"), "{headers}");
    assert_works(&installed);
}
