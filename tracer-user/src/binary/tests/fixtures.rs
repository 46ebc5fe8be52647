//! Finds and builds the files that the tests read.

use crate::binary::code::Flow;
use crate::binary::symbolize::hex;
use crate::binary::{Binary, ElfAddress};
use proptest::test_runner::{Config, RngSeed};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use tempfile::TempDir;

pub const LIB: &str = "/usr/lib/x86_64-linux-gnu";
pub const ARM64_GCC: &str = "aarch64-linux-gnu-gcc";

pub fn open(path: impl AsRef<Path>) -> Binary {
    let path = path.as_ref();
    let file =
        File::open(path).unwrap_or_else(|error| panic!("{path:?}: {error}. Run scripts/setup."));
    Binary::open(file, path.to_str().unwrap()).unwrap()
}

/// What a command prints. It must succeed.
pub fn run(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("{command:?}: {error}. Run scripts/setup."));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src/binary/tests/programs").join(name)
}

pub fn name_at(binary: &Binary, address: u64) -> Option<&str> {
    binary.function_at(ElfAddress(address))?.name
}

pub fn start_of(binary: &Binary, name: &str) -> ElfAddress {
    let found = binary.functions().find(|(_, other)| *other == name);
    found.unwrap_or_else(|| panic!("{} has no {name}", binary.path())).0
}

/// A directory for the programs of one test.
pub struct Workshop(TempDir);

impl Workshop {
    pub fn new() -> Workshop {
        Workshop(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `command` is a compiler and its flags. Each call overwrites the last one's program.
    pub fn build(&self, command: &str, source_name: &str) -> PathBuf {
        let (compiler, flags) = command.split_once(' ').unwrap_or((command, ""));
        let program = self.path("program");
        run(Command::new(compiler)
            .arg(source(source_name))
            .args(flags.split_whitespace())
            .arg("-o")
            .arg(&program));
        program
    }

    pub fn build_go(&self, arch: &str, flags: &[&str]) -> PathBuf {
        let program = self.path("program");
        let mut go = Command::new("go");
        go.env("GOARCH", arch)
            .env("GOCACHE", Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/go-cache"));
        go.env("CGO_ENABLED", if arch == "amd64" { "1" } else { "0" }).env("CC", "gcc");
        run(go.arg("build").args(flags).arg("-o").arg(&program).arg(source("sleeper.go")));
        program
    }

    /// A copy named `name`, changed by objcopy's `flags`.
    pub fn copy(&self, program: &Path, flags: &str, name: &str) -> PathBuf {
        let is_arm64 = open(program).arch() == stalltrace_common::unwind::Arch::Arm64;
        let tool = if is_arm64 { "aarch64-linux-gnu-objcopy" } else { "objcopy" };
        run(Command::new(tool).args(flags.split_whitespace()).arg(program).arg(self.path(name)));
        self.path(name)
    }

    pub fn copy_archive(&self, archive: &str, flags: &str) -> PathBuf {
        run(Command::new("objcopy")
            .args(flags.split_whitespace())
            .arg(archive)
            .arg(self.path("copy.a")));
        self.path("copy.a")
    }

    pub fn strip(&self, program: &Path) -> PathBuf {
        self.copy(program, "--strip-all", "stripped")
    }
}

/// One of the roots that `scripts/fetch-libcs` unpacks.
pub struct Debian {
    pub root: PathBuf,
    pub glibc_version: &'static str,
    cpu: &'static str,
}

impl Debian {
    pub fn all() -> Vec<Debian> {
        static CACHE: OnceLock<String> = OnceLock::new();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/fetch-libcs");
        let cache = Path::new(CACHE.get_or_init(|| run(&mut Command::new(script))).trim());
        let mut all = Vec::new();
        for (suite, glibc_version) in
            [("bullseye", "2.31"), ("bookworm", "2.36"), ("trixie", "2.41")]
        {
            for (arch, cpu) in [("amd64", "x86_64"), ("arm64", "aarch64")] {
                all.push(Debian {
                    root: cache.join(format!("{suite}-{arch}")),
                    glibc_version,
                    cpu,
                });
            }
        }
        all
    }

    fn library(&self, name: &str) -> Binary {
        let paths = ["lib", "usr/lib"].map(|dir| self.root.join(dir).join(name));
        open(paths.iter().find(|path| path.exists()).unwrap())
    }

    pub fn glibc(&self) -> Binary {
        self.library(&format!("{}-linux-gnu/libc.so.6", self.cpu))
    }

    pub fn loader(&self) -> Binary {
        let name = if self.cpu == "x86_64" { "x86-64.so.2" } else { "aarch64.so.1" };
        self.library(&format!("{}-linux-gnu/ld-linux-{name}", self.cpu))
    }

    pub fn musl(&self) -> Binary {
        self.library(&format!("{}-linux-musl/libc.so", self.cpu))
    }

    pub fn debug_file(&self, binary: &Binary) -> Binary {
        let id = hex(binary.build_id().unwrap());
        open(self.root.join(format!("usr/lib/debug/.build-id/{}/{}.debug", &id[..2], &id[2..])))
    }
}

/// The same cases in every run, unless `PROPTEST_CASES` and `PROPTEST_RNG_SEED` ask for others.
pub fn seeded(cases: u32) -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        (config.cases, config.rng_seed) = (cases, RngSeed::Fixed(1));
    }
    config
}

/// In `frames.c`: the call of `qsort`, which is in a function that was inlined.
pub fn inlined_call(binary: &Binary) -> ElfAddress {
    let body = binary.body(start_of(binary, "with_alloca").0).unwrap();
    let call = body.instructions.iter().find(|i| matches!(i.flow, Flow::Call(_))).unwrap();
    ElfAddress(call.end() - 1)
}
