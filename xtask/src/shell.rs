//! Running other programs, and the directories that they work in.

use anyhow::{Context, Result, ensure};
use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

pub use stalltrace_tests::lab::{cargo, root};

fn home() -> PathBuf {
    env::home_dir().unwrap_or_else(|| "/".into())
}

/// Where `scripts/setup` keeps its downloads.
fn cache() -> PathBuf {
    env::var_os("XDG_CACHE_HOME")
        .map_or_else(|| home().join(".cache"), PathBuf::from)
        .join("stalltrace")
}

fn cargo_home() -> PathBuf {
    env::var_os("CARGO_HOME").map_or_else(|| home().join(".cargo"), PathBuf::from)
}

/// A command that runs in the root of the checkout.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root());
    command
}

/// The source of the standard library, for `-Z build-std`.
pub fn rust_source() -> Result<PathBuf> {
    if let Some(preset) = env::var_os(RUST_SOURCE_VARIABLE) {
        return Ok(preset.into());
    }
    let sysroot = command("rustc").args(["--print", "sysroot"]).read()?;
    [PathBuf::from(sysroot.trim()), cache().join("rust-src")]
        .into_iter()
        .map(|prefix| prefix.join("lib/rustlib/src/rust/library"))
        .find(|library| library.is_dir())
        .context("the source of Rust's standard library is missing: run scripts/setup")
}

/// Tells cargo where that source is when it is not in the sysroot.
pub const RUST_SOURCE_VARIABLE: &str = "__CARGO_TESTS_ONLY_SRC_ROOT";

/// Compiler flags that keep this machine's directories out of what is built.
pub fn remap_flags() -> Vec<String> {
    let mut prefixes = vec![(root().to_owned(), "stalltrace"), (cargo_home(), "cargo")];
    // The last prefix that matches wins. A registry's directory is named after its host.
    let registries = cargo_home().join("registry/src").read_dir().into_iter().flatten().flatten();
    prefixes.extend(registries.map(|registry| (registry.path(), "crates")));
    prefixes.extend(rust_source().ok().map(|source| (source, "library")));
    prefixes
        .iter()
        .map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()))
        .collect()
}

/// Runs a command to its end, and makes an error of any failure.
pub trait Run {
    fn run(&mut self) -> Result<()>;
    /// Returns what the command wrote to stdout.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| missing(self))?;
        ensure!(status.success(), "`{}` failed ({status})", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output().with_context(|| missing(self))?;
        ensure!(output.status.success(), "`{}` failed ({})", describe(self), output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

fn missing(command: &Command) -> String {
    format!("cannot start {}; scripts/setup installs it", command.get_program().display())
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}
