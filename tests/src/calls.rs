//! A running `stalltrace calls`.

use crate::{Lines, Process, kept, stalltrace};
use std::process::Stdio;

pub struct Calls {
    process: Process,
    stdout: Lines,
    stderr: Lines,
}

impl Calls {
    pub fn attach(pid: u32, args: &[&str]) -> Calls {
        let mut command = stalltrace();
        kept::journal(&mut command);
        command.args(["calls", "-p", &pid.to_string()]).args(args);
        let mut process = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
        let stdout = Lines::of(process.child.stdout.take().unwrap());
        let mut stderr = Lines::of(process.child.stderr.take().unwrap());
        stderr.until("Tracing");
        Calls { process, stdout, stderr }
    }

    /// What it printed: the trees, and then its own remarks.
    pub fn stop(mut self) -> String {
        self.process.signal(libc::SIGINT);
        assert!(self.process.wait().success());
        let text = self.stdout.finish() + &self.stderr.finish();
        println!("{}", text.lines().take(200).collect::<Vec<_>>().join("\n"));
        text
    }
}
