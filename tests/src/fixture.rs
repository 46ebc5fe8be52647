//! Builds the programs of `tests/programs` as distributions do: optimized, no frame pointers.

use crate::{command, lab, root, run};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

/// Tail calls are off only so that each function of the source is a frame to assert.
const C_FLAGS: &str = "-O2 -g -fomit-frame-pointer -fno-optimize-sibling-calls -fno-builtin \
                       -pthread -D_GNU_SOURCE -Wall -Wextra -Werror";

/// A C or C++ program, by its file name. [`Fixture::rust`] and [`Fixture::go`] build the others.
#[derive(Hash)]
pub struct Fixture {
    source: PathBuf,
    compiler: String,
    flags: Vec<String>,
}

impl Fixture {
    pub fn new(file_name: &str) -> Self {
        let compiler = if file_name.ends_with(".cpp") { "g++" } else { "gcc" };
        Self { source: programs().join(file_name), compiler: compiler.into(), flags: Vec::new() }
    }

    pub fn compiler(mut self, compiler: &str) -> Self {
        self.compiler = compiler.into();
        self
    }

    /// Links it with glibc 2.17, as of CentOS 7, and has it run on that.
    pub fn on_old_glibc(self) -> Self {
        let root = lab::cache().join("glibc-2.17/x86_64-conda-linux-gnu/sysroot");
        let root = root.display();
        // Its headers lack a command of `fcntl` that the kernel has.
        self.flags(&format!(
            "-DF_OFD_SETLKW=38 --sysroot={root} -B{root}/usr/lib64 -L{root}/lib64 -L{root}/usr/lib64 -ldl \
             -Wl,--dynamic-linker={root}/lib64/ld-linux-x86-64.so.2,-rpath,{root}/lib64"
        ))
    }

    /// Adds compiler and linker flags, separated by spaces.
    pub fn flags(mut self, flags: &str) -> Self {
        self.flags.extend(flags.split_whitespace().map(str::to_owned));
        self
    }

    /// Returns the program, whose name is the stem of its source.
    pub fn build(&self) -> PathBuf {
        let headers = ["fixture.h", "apart.h", "loopback.h"].map(|header| programs().join(header));
        let sources: Vec<_> =
            headers.iter().chain([&self.source]).map(|f| fs::read(f).unwrap()).collect();
        let program = output_dir((self, C_FLAGS, sources)).join(self.source.file_stem().unwrap());
        if !program.exists() {
            let mut compile = command(&self.compiler, C_FLAGS.split_whitespace());
            // Another test may be about to run the same program, so it must appear whole.
            let workshop = tempfile::tempdir_in(program.parent().unwrap()).unwrap();
            let draft = workshop.path().join("draft");
            // Saved journals hold the paths of the sources.
            compile.arg(format!("-ffile-prefix-map={}=/stalltrace", root().display()));
            run(compile.arg(&self.source).args(&self.flags).arg("-o").arg(&draft));
            fs::rename(draft, &program).unwrap();
        }
        program
    }

    /// A command that runs it on the glibc of one of Debian's releases.
    pub fn on_glibc_of(self, suite: &str) -> Command {
        // What is linked with the oldest runs on all.
        let program = self.on_old_glibc().build();
        let root = lab::cache().join(format!("libcs/{suite}-amd64"));
        let libraries = ["usr/lib", "lib"].map(|lib| root.join(lib).join("x86_64-linux-gnu"));
        let libraries = libraries.into_iter().find(|dir| dir.join("libc.so.6").exists()).unwrap();
        let mut loader = command(libraries.join("ld-linux-x86-64.so.2"), ["--inhibit-rpath", ""]);
        loader.arg("--library-path").arg(libraries).arg(program);
        loader
    }

    /// Builds `plugin.c` into `dir/libNAME.so`, where `NAME_allocates` calls a static function.
    pub fn plugin(name: &str, flags: &str, dir: &Path) -> PathBuf {
        let shape = format!("-shared -fPIC -fno-toplevel-reorder -DNAME={name}_allocates");
        let library = dir.join(format!("lib{name}.so"));
        fs::copy(Self::new("plugin.c").flags(&shape).flags(flags).build(), &library).unwrap();
        library
    }

    /// A binary of the crate in `tests/programs/rust`, built by `cargo rustc FLAGS`.
    pub fn rust(name: &str, flags: &str) -> PathBuf {
        lab::enter();
        let (target, _turn) = (root().join("target/fixtures/rust"), lock("rust"));
        run(lab::cargo()
            .current_dir(programs().join("rust"))
            .args(["rustc", "--release", "--locked", "--bin", name, "--target-dir"])
            .arg(&target)
            .args(flags.split_whitespace()));
        // The next build, with other flags, overwrites cargo's own copy.
        let built = target.join("release").join(name);
        let program = output_dir(fs::read(&built).unwrap()).join(name);
        if !program.exists() {
            fs::copy(built, &program).unwrap();
        }
        program
    }

    /// The program in `tests/programs/go`.
    pub fn go(cgo: bool, linker_flags: &str) -> PathBuf {
        lab::enter();
        let (program, _turn) = (output_dir((cgo, linker_flags)).join("gopher"), lock("go"));
        run(command("go", ["build", "-buildvcs=false", "-ldflags", linker_flags, "-o"])
            .arg(&program)
            .current_dir(programs().join("go"))
            .env("CGO_ENABLED", if cgo { "1" } else { "0" }));
        program
    }
}

fn programs() -> PathBuf {
    root().join("tests/programs")
}

/// Keeps tests that run side by side from building into the same files.
fn lock(name: &str) -> File {
    let file = File::create(output_dir("locks").join(name)).unwrap();
    file.lock().unwrap();
    file
}

fn output_dir(key: impl Hash) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    let dir = root().join("target/fixtures").join(format!("{:016x}", hasher.finish()));
    fs::create_dir_all(&dir).unwrap();
    dir
}
