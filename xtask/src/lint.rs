//! The formatter, linter and type check of each language in the project, and the check of
//! the committed kernel programs.

use crate::arch::Arch;
use crate::ebpf;
use crate::shell::{self, Run};
use anyhow::{Result, ensure};
use std::thread;

/// Shell command lines, each run in the root of the checkout.
const CHECKS: &[&str] = &[
    "cargo fmt --all --check",
    "cargo fmt --check --manifest-path tracer-ebpf/programs/Cargo.toml",
    "cargo fmt --check --manifest-path tests/programs/rust/Cargo.toml",
    "cargo clippy --locked --workspace --all-targets --test '*' -- -D warnings",
    "cargo clippy --locked --manifest-path tests/programs/rust/Cargo.toml \
        --features sled --target-dir target/fixtures/rust -- -D warnings",
    "grep -rl '^#!/bin/bash' scripts .ci | xargs shellcheck",
    "gcc -fsyntax-only -Wall -Wextra -Werror scripts/demo.c",
    "gcc -fsyntax-only -Wall -Wextra -Werror -D_GNU_SOURCE -DNAME=name -DPARSES=1 \
        tests/programs/*.c tests/programs/*.cpp",
    "cd tests/programs/go && go vet && test -z \"$(gofmt -d . | tee /dev/stderr)\"",
    "git ls-files '*.py' | xargs target/venv/bin/ruff check --no-cache",
    "git ls-files '*.py' | xargs target/venv/bin/mypy --strict --ignore-missing-imports \
        --cache-dir target/mypy",
    "npm --prefix tests/browser run --silent lint",
];

pub fn run() -> Result<()> {
    let mut commands = Vec::new();
    for check in CHECKS {
        let mut script = shell::command("sh");
        script.args(["-c", check]);
        commands.push(script);
    }
    for arch in Arch::ALL {
        let mut clippy = ebpf::cargo("clippy", arch)?;
        clippy.args(["--locked", "--", "-D", "warnings"]);
        commands.push(clippy);
    }
    // The kernel programs' builds keep only one core busy, so the rest runs beside them.
    let results = thread::scope(|scope| {
        let objects = scope.spawn(|| ebpf::run(&ebpf::Options { check: true, arch: None }));
        let mut results: Vec<_> = commands.iter_mut().map(Run::run).collect();
        results.push(objects.join().expect("it returns its errors"));
        results
    });
    let errors = results.into_iter().filter_map(Result::err);
    let errors: Vec<_> = errors.map(|error| format!("{error:#}")).collect();
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(())
}
