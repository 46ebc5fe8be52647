//! Finds and builds the files that the tests read.

use crate::binary::symbolize::hex;
use crate::binary::{Binary, ElfAddress};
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

    pub fn musl(&self) -> Binary {
        self.library(&format!("{}-linux-musl/libc.so", self.cpu))
    }

    pub fn debug_file(&self, binary: &Binary) -> Binary {
        let id = hex(binary.build_id().unwrap());
        open(self.root.join(format!("usr/lib/debug/.build-id/{}/{}.debug", &id[..2], &id[2..])))
    }
}
