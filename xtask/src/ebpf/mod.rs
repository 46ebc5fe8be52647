//! Builds the kernel programs. The objects are committed, so that installing needs no LLVM.

mod code;
mod frame;
mod stack;
mod stamp;

use crate::arch::Arch;
use crate::shell::{self, Run, root};
use anyhow::{Context, Result, ensure};
use stack::StackUse;
use stamp::Stamp;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const PROGRAMS: &str = "tracer-ebpf/programs";
const COMMITTED: &str = "tracer-user/bpf";
const TARGET: &str = "bpfel-unknown-none";

#[derive(clap::Args)]
pub struct Options {
    /// Write nothing, and fail if the committed objects are stale or short of stack
    #[arg(long)]
    pub check: bool,
    /// Build for one architecture only
    #[arg(long)]
    pub arch: Option<Arch>,
}

pub fn run(options: &Options) -> Result<()> {
    let (sources, compiler) = (stamp::hash_sources()?, stamp::installed_compiler()?);
    let mut problems = Vec::new();
    for arch in options.arch.map_or(Arch::ALL.to_vec(), |arch| vec![arch]) {
        let built = build(arch)?;
        let fresh = Measured::of(&built, format!("{} as built by {compiler}", arch.machine()))?;
        if options.check {
            problems.extend(check(arch, &fresh, &Stamp::new(arch, &sources, &compiler)?)?);
            continue;
        }
        let shortages = fresh.report();
        if shortages.is_empty() {
            fs::create_dir_all(root().join(COMMITTED))?;
            fs::copy(&built, committed(arch))?;
            Stamp::new(arch, &sources, &compiler)?.write()?;
            eprintln!("wrote {}", committed(arch).display());
        }
        problems.extend(shortages);
    }
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

/// What is wrong with the committed object, and with the one that would replace it.
fn check(arch: Arch, fresh: &Measured, present: &Stamp) -> Result<Vec<String>> {
    let name = format!("{COMMITTED}/{}.o", arch.machine());
    let shipped = Measured::of(&committed(arch), name.clone())?;
    let mut problems = shipped.report();
    // An equal table has the same shortages.
    if fresh.stack.to_string() != shipped.stack.to_string() {
        problems.extend(fresh.report());
    }
    match Stamp::read(arch).filter(|stamp| stamp.vouches_for(present)) {
        None => problems
            .push(format!("{name} is stale: run `cargo xtask build-ebpf` and commit the result")),
        Some(stamp) if stamp.compiler != present.compiler => eprintln!(
            "note: {name} is up to date, but was built by {}. You have {}, so a rebuild may give \
             other code: run `cargo xtask vm` after one",
            stamp.compiler, present.compiler
        ),
        Some(_) => {}
    }
    Ok(problems)
}

/// An object's use of the stack, and what to call the object.
struct Measured {
    name: String,
    stack: StackUse,
}

impl Measured {
    fn of(object: &Path, name: String) -> Result<Self> {
        let stack = fs::read(object).map_err(Into::into).and_then(|b| StackUse::of_object(&b));
        Ok(Self { stack: stack.with_context(|| name.clone())?, name })
    }

    /// Prints the table, and gives the shortages.
    fn report(&self) -> Vec<String> {
        let Self { name, stack } = self;
        println!("Bytes of stack in {name}\n{stack}");
        stack.shortages().iter().map(|shortage| format!("{name}: {shortage}")).collect()
    }
}

fn committed(arch: Arch) -> PathBuf {
    root().join(COMMITTED).join(format!("{}.o", arch.machine()))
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
