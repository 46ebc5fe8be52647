//! Static binaries, and the tarballs that carry them.

use crate::arch::Arch;
use crate::shell::{self, Run, root};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

#[derive(clap::Args)]
pub struct Options {
    /// Pack for one architecture only
    #[arg(long)]
    arch: Option<Arch>,
}

/// Prints the path of each tarball.
pub fn run(options: &Options) -> Result<()> {
    for arch in options.arch.map_or(Arch::ALL.to_vec(), |arch| vec![arch]) {
        println!("{}", pack(arch)?.display());
    }
    Ok(())
}

/// Builds the static binary, and returns its path.
pub fn build(arch: Arch) -> Result<PathBuf> {
    let mut cargo = shell::cargo();
    cargo.args("rustc --release --locked --package stalltrace --bin stalltrace".split(' '));
    let built = match arch {
        Arch::X86_64 => "target/release/stalltrace",
        Arch::Arm64 => {
            // Built from source, the standard library needs no `rustup target add`.
            cargo
                .args(["--target", "aarch64-unknown-linux-gnu", "-Zbuild-std"])
                .env("RUSTC_BOOTSTRAP", "1")
                .env(shell::RUST_SOURCE_VARIABLE, shell::rust_source()?)
                .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
            "target/aarch64-unknown-linux-gnu/release/stalltrace"
        }
    };
    link_statically(cargo, built, arch.machine())
}

/// The same with debug assertions and without LTO, from the dependencies that the unit tests use.
pub fn build_debug() -> Result<PathBuf> {
    let mut cargo = shell::cargo();
    cargo.args("rustc --quiet --locked --package stalltrace --bin stalltrace".split(' '));
    link_statically(cargo, "target/debug/stalltrace", "debug")
}

fn link_statically(mut cargo: Command, built: &str, folder: &str) -> Result<PathBuf> {
    // Only the last link needs the flag, so the dependencies of other builds serve.
    cargo.args(["--", "-Ctarget-feature=+crt-static"]).run()?;

    // The next ordinary build overwrites cargo's own copy.
    let kept = root().join("target/static").join(folder);
    fs::create_dir_all(&kept)?;
    let binary = kept.join("stalltrace");
    shell::command("install").arg(built).arg(&binary).run()?;
    Ok(binary)
}

fn pack(arch: Arch) -> Result<PathBuf> {
    let binary = build(arch)?;
    let name = format!("stalltrace-{}-{}-linux", env!("CARGO_PKG_VERSION"), arch.machine());
    let tarball = root().join("dist").join(format!("{name}.tar.gz"));
    fs::create_dir_all(root().join("dist"))?;
    shell::command("tar")
        .args(["--owner=0", "--group=0", "--sort=name", &format!("--transform=s,^,{name}/,")])
        .arg("-czf")
        .arg(&tarball)
        .args(["LICENSE", "README.md", "docs", "-C"])
        .arg(binary.with_file_name(""))
        .arg("stalltrace")
        .run()?;
    Ok(tarball)
}

/// Has the harness of the tests run this tracer, or else a release build. No other thread may exist yet.
pub fn put_under_test(binary: Option<&Path>) -> Result<()> {
    // SAFETY: takes no pointer.
    ensure!(unsafe { libc::geteuid() } == 0, "tracing needs root");
    let binary = match binary {
        Some(path) => path.canonicalize().with_context(|| format!("no {}", path.display()))?,
        None => build(Arch::X86_64)?,
    };
    // SAFETY: no other thread exists yet.
    unsafe { std::env::set_var("STALLTRACE", binary) };
    Ok(())
}
