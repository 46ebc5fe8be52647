//! The servers and clients of `tests/programs/services`, on loopback.
//!
//! Each is a child of the test, so none is a descendant of another, and all end with the test.

use crate::{Process, Target, Truth, command, lab, root, scratch, wait_until};
use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

fn source(name: &str) -> PathBuf {
    root().join("tests/programs/services").join(name)
}

/// A script and its arguments, separated by spaces. Python is Debian's, which is stripped.
pub fn script(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let name = words.next().unwrap();
    let interpreter = if name.ends_with(".js") { "node" } else { "/usr/bin/python3" };
    let mut script = command(interpreter, [source(name)]);
    script.args(words);
    script
}

/// A port that was free a moment ago, for a server that cannot choose its own.
pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub struct Service {
    process: Process,
    pub port: u16,
    _dir: Option<TempDir>,
}

impl Service {
    pub fn script(line: &str) -> Self {
        Self::spawn(&mut script(line))
    }

    /// Starts a program that prints its port.
    pub fn spawn(program: &mut Command) -> Self {
        let target = Target::spawn(program);
        Self { port: target.truth()["port"] as u16, process: target.process, _dir: None }
    }

    /// Starts a master and one worker, as a proxy for `upstream`.
    pub fn nginx(upstream: &Self) -> Self {
        lab::enter();
        let (dir, port) = (scratch(), free_port());
        let settings = (fs::read_to_string(source("nginx.conf")).unwrap())
            .replace("OWN_PORT", &port.to_string())
            .replace("UPSTREAM_PORT", &upstream.port.to_string());
        fs::write(dir.path().join("nginx.conf"), settings).unwrap();
        // If the test is killed, the master needs a signal that lets it end its worker.
        let line = "--pdeathsig=TERM /usr/sbin/nginx -e error.log -c nginx.conf -p";
        let process = Process::in_background(command("setpriv", line.split(' ')).arg(dir.path()));
        wait_until("nginx listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { process, port, _dir: Some(dir) }
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Starts `clients.py` with these options, and returns once all have connected.
    pub fn clients(&self, options: &str) -> Target {
        Target::spawn(&mut script(&format!("clients.py {} {options}", self.port)))
    }
}

/// What the clients measure over the next seconds.
pub fn measure(clients: &mut Target, seconds: u64) -> Truth {
    clients.go();
    crate::sleep_ms(1000 * seconds);
    clients.work()
}
