//! gdb, attached to a process of the test's.

use crate::{Lines, Process, command};
use std::io::Write;
use std::process::Stdio;

pub struct Debugger {
    process: Process,
    stdout: Lines,
}

impl Debugger {
    /// Returns once the process has stopped. A breakpoint is then written as soon as it is set.
    pub fn attach(pid: u32) -> Self {
        let mut gdb = command("gdb", ["-q", "-nx", "--readnever", "-iex", "set prompt"]);
        gdb.env_remove("DEBUGINFOD_URLS").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Process::spawn(gdb.stderr(Stdio::null()));
        let stdout = Lines::of(process.child.stdout.take().unwrap());
        let mut debugger = Self { process, stdout };
        debugger.run("set breakpoint always-inserted on");
        debugger.run("set auto-solib-add off");
        let state = debugger.run(&format!("attach {pid}\ninfo program"));
        assert!(state.contains("attached"), "gdb did not attach:\n{state}");
        debugger
    }

    #[track_caller]
    pub fn break_at(&mut self, address: u64) {
        let answer = self.run(&format!("break *{address:#x}"));
        assert!(answer.contains("Breakpoint"), "{answer}");
    }

    /// Takes its breakpoints out, by writing back what it found in their places.
    pub fn detach(mut self) {
        self.run("detach");
        drop(self.process.child.stdin.take());
        self.process.wait();
    }

    fn run(&mut self, commands: &str) -> String {
        let mut stdin = self.process.child.stdin.as_ref().unwrap();
        writeln!(stdin, "{commands}\necho \\nanswered\\n").unwrap();
        self.stdout.until("answered").join("\n")
    }
}
