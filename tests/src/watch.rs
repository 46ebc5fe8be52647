//! A running `stalltrace watch`.

use crate::json::Report;
use crate::{Lines, Process, command, lab, run, scratch, sleep_ms, stalltrace};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

pub struct Watch {
    pub process: Process,
    pub stdout: Lines,
    pub stderr: Lines,
    /// `http://127.0.0.1:PORT`
    pub url: String,
    dir: PathBuf,
}

impl Watch {
    /// It listens on a free port. Returns once its probes are live.
    pub fn start(dir: &Path, args: &[&str]) -> Self {
        lab::enter();
        let mut watch = stalltrace();
        watch.args(["watch", "--listen", "0", "--dir"]).arg(dir).args(args);
        let mut process = Process::spawn(
            watch.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()),
        );
        let stdout = Lines::of(process.child.stdout.take().unwrap());
        let mut stderr = Lines::of(process.child.stderr.take().unwrap());
        stderr.until("Tracing");
        let url = stderr
            .seen
            .split_whitespace()
            .find(|word| word.starts_with("http://"))
            .unwrap()
            .to_owned();
        Self { process, stdout, stderr, url, dir: dir.into() }
    }

    /// Returns once it has seen some of the target's usual work.
    pub fn ready(dir: &Path, pid: u32) -> Self {
        let watch = Self::start(dir, &["-p", &pid.to_string()]);
        sleep_ms(10_000);
        watch
    }

    /// Waits for its next line.
    #[track_caller]
    pub fn line(&mut self) -> String {
        self.stdout.read().unwrap_or_else(|| panic!("the watch has ended: {}", self.stderr.seen))
    }

    /// The next line that has this text. A busy machine can add an episode of its own.
    #[track_caller]
    pub fn line_with(&mut self, text: &str) -> String {
        std::iter::repeat_with(|| self.line()).find(|line| line.contains(text)).unwrap()
    }

    /// Sends SIGUSR1, and gives the line.
    pub fn save(&mut self) -> String {
        self.process.signal(libc::SIGUSR1);
        self.line_with("SIGUSR1")
    }

    /// The status and the body.
    pub fn get(&self, path: &str) -> (u32, String) {
        let answer = run(&mut command(
            "curl",
            ["-s", "--noproxy", "*", "-w", "\n%{http_code}", &format!("{}{path}", self.url)],
        ));
        let (body, status) = answer.rsplit_once('\n').unwrap();
        (status.trim().parse().unwrap(), body.to_owned())
    }

    /// What `go tool pprof -top` makes of a profile, in milliseconds.
    pub fn pprof_top(&self, profile: &str) -> String {
        let (url, dir) = (format!("{}/debug/pprof/{profile}", self.url), scratch());
        let mut pprof =
            command("go", ["tool", "pprof", "-top", "-unit=ms", "-symbolize=none", &url]);
        run(pprof.env("PPROF_TMPDIR", dir.path()).env("NO_PROXY", "127.0.0.1"))
    }

    /// Ends it, and gives the captures that it leaves, in order of their names.
    #[track_caller]
    pub fn stop(mut self) -> Vec<PathBuf> {
        self.process.signal(libc::SIGTERM);
        let status = self.process.wait();
        eprintln!("{}{}", self.stderr.finish(), self.stdout.finish());
        assert!(status.success(), "{status}");
        captures_in(&self.dir)
    }
}

pub fn captures_in(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|ending| ending == "stall"));
    paths.sort();
    paths
}

/// The report of the capture that a line names.
pub fn report_of(line: &str) -> Report {
    let (_, path) = line.trim_end().rsplit_once("Saved as ").unwrap_or_else(|| panic!("{line}"));
    assert!(Path::new(path).with_extension("html").exists());
    serde_json::from_str(&run(stalltrace().args(["report", "-f", "json", path]))).unwrap()
}
