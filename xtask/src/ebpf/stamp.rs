//! Ties each committed object to the sources and the compiler that it came from. Rebuilt bytes
//! cannot serve for that: cargo mixes the checkout's path into the names of symbols.

use super::{COMMITTED, PROGRAMS, committed};
use crate::arch::Arch;
use crate::shell::{self, Run, root};
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::{env, fmt, fs};

/// One line of the stamp.
#[derive(Debug, PartialEq)]
pub struct Stamp {
    arch: Arch,
    sources: String,
    object: String,
    pub compiler: String,
}

impl Stamp {
    /// For the object that is in the checkout now.
    pub fn new(arch: Arch, sources: &str, compiler: &str) -> Result<Self> {
        let object = digest(&shell::command("sha256sum").arg(committed(arch)).read()?)?;
        Ok(Self { arch, sources: sources.to_owned(), object, compiler: compiler.to_owned() })
    }

    pub fn read(arch: Arch) -> Option<Self> {
        Self::find(arch, &fs::read_to_string(path()).ok()?)
    }

    fn find(arch: Arch, text: &str) -> Option<Self> {
        let line = text.lines().find_map(|line| line.strip_prefix(arch.machine()))?;
        let (sources, rest) = line.strip_prefix(" sources=")?.split_once(" object=")?;
        let (object, compiler) = rest.split_once(' ')?;
        let [sources, object, compiler] = [sources, object, compiler].map(str::to_owned);
        Some(Self { arch, sources, object, compiler })
    }

    /// The compiler is left out: an object stays as good as it was when a newer one comes out.
    pub fn vouches_for(&self, present: &Self) -> bool {
        (&self.sources, &self.object) == (&present.sources, &present.object)
    }

    pub fn write(&self) -> Result<()> {
        let (old, new) = (fs::read_to_string(path()).unwrap_or_default(), self.to_string());
        let others = old.lines().filter(|line| !line.starts_with(self.arch.machine()));
        let mut lines: Vec<_> = others.chain([new.as_str()]).collect();
        lines.sort_unstable();
        Ok(fs::write(path(), lines.join("\n") + "\n")?)
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { arch, sources, object, compiler } = self;
        write!(out, "{} sources={sources} object={object} {compiler}", arch.machine())
    }
}

fn path() -> PathBuf {
    root().join(COMMITTED).join("stamp")
}

pub fn hash_sources() -> Result<String> {
    let script = "git ls-files -z --cached --others --exclude-standard --deduplicate tracer-ebpf \
        | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum";
    digest(&shell::command("sh").args(["-c", script]).read()?)
}

fn digest(sha256sum_line: &str) -> Result<String> {
    Ok(sha256sum_line.split_whitespace().next().context("sha256sum printed nothing")?.to_owned())
}

pub fn installed_compiler() -> Result<String> {
    // The one that cargo would run, in the directory where it would.
    let mut rustc = shell::command(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
    let rustc = rustc.current_dir(root().join(PROGRAMS)).arg("-vV").read()?;
    describe_compiler(&rustc, &shell::command("bpf-linker").arg("--version").read()?)
}

fn describe_compiler(rustc: &str, linker: &str) -> Result<String> {
    let after = |text: &str, label: &str| {
        let version = text.lines().find_map(|line| line.strip_prefix(label));
        let version = version.and_then(|rest| rest.split_whitespace().next());
        version.map(str::to_owned).with_context(|| format!("no `{label}` in {text:?}"))
    };
    Ok(format!(
        "rustc={} llvm={} bpf-linker={}",
        after(rustc, "release:")?,
        after(rustc, "LLVM version:")?,
        after(linker, "bpf-linker")?
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(sources: &str, object: &str, compiler: &str) -> Stamp {
        let [sources, object, compiler] = [sources, object, compiler].map(str::to_owned);
        Stamp { arch: Arch::X86_64, sources, object, compiler }
    }

    #[test]
    fn other_sources_or_bytes_are_stale_and_another_compiler_is_not() {
        let stamped = stamp("a", "b", "rustc=1.95.0");
        assert!(stamped.vouches_for(&stamp("a", "b", "rustc=1.96.0")));
        assert!(!stamped.vouches_for(&stamp("c", "b", "rustc=1.95.0")));
        assert!(!stamped.vouches_for(&stamp("a", "c", "rustc=1.95.0")));
    }

    #[test]
    fn a_line_is_read_back_only_if_it_names_a_compiler() {
        let stamped = stamp("a", "b", "rustc=1.95.0 llvm=22.1.2");
        let text = format!("aarch64 sources=c object=d\n{stamped}\n");
        assert_eq!(Stamp::find(Arch::X86_64, &text), Some(stamped));
        assert_eq!(Stamp::find(Arch::Arm64, &text), None);
    }

    #[test]
    fn the_compiler_is_named_by_three_versions() {
        let rustc = "rustc 1.95.0 (59807616e 2026-04-14)\nrelease: 1.95.0\nLLVM version: 22.1.2\n";
        let compiler = describe_compiler(rustc, "bpf-linker 0.13.0\n").unwrap();
        assert_eq!(compiler, "rustc=1.95.0 llvm=22.1.2 bpf-linker=0.13.0");
        assert!(describe_compiler(rustc, "").is_err());
    }
}
