//! Builds the kernel programs. The objects are committed, so that installing needs no LLVM.

use crate::arch::Arch;
use crate::shell::{self, Run, root};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const PROGRAMS: &str = "tracer-ebpf/programs";
const COMMITTED: &str = "tracer-user/bpf";
const TARGET: &str = "bpfel-unknown-none";

#[derive(clap::Args)]
pub struct Options {
    /// Write nothing, and fail if the committed objects are stale
    #[arg(long)]
    pub check: bool,
    /// Build for one architecture only
    #[arg(long)]
    pub arch: Option<Arch>,
}

pub fn run(options: &Options) -> Result<()> {
    let sources = hash_sources()?;
    for arch in options.arch.map_or(Arch::ALL.to_vec(), |arch| vec![arch]) {
        let built = build(arch)?;
        let committed = root().join(COMMITTED).join(format!("{}.o", arch.machine()));
        if options.check {
            let expected = stamp_line(arch, &sources, &committed)?;
            ensure!(
                read_stamp().lines().any(|line| line == expected),
                "{} is stale: run `cargo xtask build-ebpf` and commit the result",
                committed.display()
            );
        } else {
            fs::create_dir_all(root().join(COMMITTED))?;
            fs::copy(&built, &committed)?;
            write_stamp(arch, &stamp_line(arch, &sources, &committed)?)?;
            eprintln!("wrote {}", committed.display());
        }
    }
    Ok(())
}

/// `cargo VERB` on the BPF crate, set up for its target.
pub fn cargo(verb: &str, arch: Arch) -> Result<Command> {
    let mut flags = vec![
        format!("--cfg=bpf_target_arch=\"{}\"", arch.machine()),
        "-Clink-arg=--btf".to_owned(),
        // Otherwise small structures are cleared and moved by calls of loops over bytes.
        "-Clink-arg=--disable-expand-memcpy-in-order".to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
        // The linker derives BTF from the debug information.
        "-Cdebuginfo=2".to_owned(),
    ];
    flags.extend(shell::remap_flags());
    let mut cargo = shell::cargo();
    cargo
        .current_dir(root().join(PROGRAMS))
        .args([verb, "--release", "--target", TARGET, "-Zbuild-std=core", "--target-dir"])
        .arg(target_dir(arch))
        .env("RUSTC_BOOTSTRAP", "1")
        .env(shell::RUST_SOURCE_VARIABLE, shell::rust_source()?)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(cargo)
}

fn target_dir(arch: Arch) -> PathBuf {
    root().join("target/ebpf").join(arch.machine())
}

fn build(arch: Arch) -> Result<PathBuf> {
    cargo("build", arch)?.run()?;
    let linked = target_dir(arch).join(TARGET).join("release/stalltrace-ebpf");
    let stripped = linked.with_extension("o");
    // This drops DWARF, and keeps .BTF and .BTF.ext.
    shell::command("llvm-objcopy-22").arg("--strip-debug").arg(&linked).arg(&stripped).run()?;
    // A mangled name is a panic, or a function that the compiler chose not to inline.
    let symbols = shell::command("llvm-nm-22").arg(&stripped).read()?;
    let stray = symbols.lines().find(|symbol| symbol.to_lowercase().contains(" t _r"));
    ensure!(stray.is_none(), "the verifier would refuse this function: {stray:?}");
    Ok(stripped)
}

/// Ties an object to the sources that it came from. Rebuilt bytes cannot serve for that: cargo
/// mixes the checkout's path into the names of symbols.
fn stamp_line(arch: Arch, sources: &str, object: &Path) -> Result<String> {
    let object = shell::command("sha256sum").arg(object).read()?;
    Ok(format!("{} sources={sources} object={}", arch.machine(), digest(&object)?))
}

fn hash_sources() -> Result<String> {
    let script = "git ls-files -z --cached --others --exclude-standard --deduplicate tracer-ebpf \
        | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum";
    Ok(digest(&shell::command("sh").args(["-c", script]).read()?)?.to_owned())
}

fn digest(sha256sum_line: &str) -> Result<&str> {
    sha256sum_line.split_whitespace().next().context("sha256sum printed nothing")
}

fn read_stamp() -> String {
    fs::read_to_string(root().join(COMMITTED).join("stamp")).unwrap_or_default()
}

fn write_stamp(arch: Arch, line: &str) -> Result<()> {
    let old = read_stamp();
    let mut lines: Vec<_> = old.lines().filter(|old| !old.starts_with(arch.machine())).collect();
    lines.push(line);
    lines.sort_unstable();
    Ok(fs::write(root().join(COMMITTED).join("stamp"), lines.join("\n") + "\n")?)
}
