//! A running test program. `tests/programs/fixture.h` has the other side of the protocol.

use crate::{Fixture, Lines, Process, command, lab};
use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

/// The figures that a program measured of itself, by name.
#[derive(Clone, Debug, Default)]
pub struct Truth(BTreeMap<String, u64>);

impl Truth {
    /// Takes the lines of the form `NAME NUMBER`.
    pub fn parse(output: &str) -> Self {
        let figure = |line: &str| {
            let (name, value) = line.split_once(' ')?;
            Some((name.to_owned(), value.trim().parse().ok()?))
        };
        Self(output.lines().filter_map(figure).collect())
    }

    pub fn figures(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }
}

impl FromIterator<(String, u64)> for Truth {
    fn from_iter<I: IntoIterator<Item = (String, u64)>>(figures: I) -> Self {
        Self(figures.into_iter().collect())
    }
}

impl fmt::Display for Truth {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.figures().try_for_each(|(name, value)| writeln!(f, "{name} {value}"))
    }
}

impl std::ops::Index<&str> for Truth {
    type Output = u64;

    #[track_caller]
    fn index(&self, name: &str) -> &u64 {
        self.0.get(name).unwrap_or_else(|| panic!("the program reported no {name}: {self:?}"))
    }
}

pub struct Target {
    pub process: Process,
    pub stdout: Lines,
}

impl Target {
    /// Builds a C or C++ fixture with the usual flags, and starts it.
    pub fn fixture(file_name: &str, args: &[&str]) -> Self {
        Self::start(&Fixture::new(file_name).build(), args)
    }

    pub fn start(program: &Path, args: &[&str]) -> Self {
        Self::spawn(&mut command(program, args))
    }

    /// Returns once the program is ready to be traced.
    pub fn spawn(command: &mut Command) -> Self {
        lab::enter();
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let mut stdout = Lines::of(process.child.stdout.take().unwrap());
        stdout.until("ready");
        Self { process, stdout }
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Lets the program take its next step.
    pub fn go(&mut self) {
        writeln!(self.process.child.stdin.as_ref().unwrap()).expect("the target died");
    }

    /// Lets the program take its last step, and waits until it is done. It stays alive.
    pub fn work(&mut self) -> Truth {
        self.go();
        self.stdout.until("done");
        self.truth()
    }

    /// What the program has reported so far.
    pub fn truth(&self) -> Truth {
        Truth::parse(&self.stdout.seen)
    }

    /// Lets the program exit, which it must do unharmed.
    #[track_caller]
    pub fn exit(&mut self) {
        drop(self.process.child.stdin.take());
        let status = self.process.wait();
        assert!(status.success(), "the target ended with {status}");
    }

    /// The units of work that a C program has done so far.
    pub fn progress(&self) -> u64 {
        u64::from_ne_bytes(self.read_memory(self.truth()["progress_at"], 8).try_into().unwrap())
    }

    /// Reads the memory of a C program, also if it was started through a wrapper.
    pub fn read_memory(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let memory = File::open(format!("/proc/{}/mem", self.truth()["pid"])).unwrap();
        memory.read_exact_at(&mut bytes, address).unwrap();
        bytes
    }
}
