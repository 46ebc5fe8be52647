//! Debian's MariaDB, PostgreSQL and Redis, each on a unix socket in a scratch directory.

use crate::{Lines, Process, command, lab, run, scratch, wait_until};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use tempfile::TempDir;

/// A server, with its data.
pub struct Server {
    process: Process,
    dir: TempDir,
}

impl Server {
    /// Runs a command line in `dir`, with its output in the file `log` there.
    fn start(wrapper: &[&str], line: &str, dir: TempDir) -> Self {
        lab::enter();
        let log = File::create(dir.path().join("log")).unwrap();
        let mut server = words(&format!("{} {line}", wrapper.join(" ")));
        server.current_dir(&dir).stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        Self { process: Process::spawn(&mut server), dir }
    }

    fn await_answer(&self, mut query: Command) {
        wait_until("the server answers", || query.output().unwrap().status.success());
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }
}

/// A command from words that are separated by spaces.
fn words(line: &str) -> Command {
    let mut words = line.split_whitespace();
    command(words.next().unwrap(), words)
}

fn scratch_of(user: &str) -> TempDir {
    let dir = scratch();
    run(command("chown", [user]).arg(dir.path()));
    dir
}

/// One connection, which stays open between statements.
pub struct Session {
    client: Process,
    answers: Lines,
}

impl Session {
    fn open(mut client: Command) -> Self {
        let mut client = Process::spawn(client.stdin(Stdio::piped()).stdout(Stdio::piped()));
        Self { answers: Lines::of(client.child.stdout.take().unwrap()), client }
    }

    /// Sends statements, and does not wait for them.
    pub fn send(&mut self, sql: &str) {
        writeln!(self.client.child.stdin.as_ref().unwrap(), "{sql}; select 'answered';").unwrap();
    }

    /// The rows of what was sent last.
    pub fn receive(&mut self) -> Vec<String> {
        self.answers.until("answered")
    }

    pub fn query(&mut self, sql: &str) -> Vec<String> {
        self.send(sql);
        self.receive()
    }
}

pub struct MariaDb(pub Server);

impl MariaDb {
    /// Starts it with sysbench's table. `wrapper` is a command to run the server under.
    pub fn start(wrapper: &[&str]) -> Self {
        let dir = scratch_of("mysql");
        let path = dir.path().display();
        // A server that starts deletes the temporary tables in its tmpdir, whoever made them.
        let common = format!("--no-defaults --user=mysql --datadir={path}/data --tmpdir={path}");
        run(&mut words(&format!("mariadb-install-db {common} --skip-test-db")));
        let server = format!(
            "/usr/sbin/mariadbd {common} --socket={path}/s.sock --skip-networking \
             --innodb-buffer-pool-size=256M"
        );
        let db = Self(Server::start(wrapper, &server, dir));
        db.0.await_answer(db.client(&["-e", "create database sbtest"]));
        run(db.sysbench("oltp_read_only").arg("prepare"));
        db
    }

    fn socket(&self) -> String {
        format!("{}/s.sock", self.0.dir().display())
    }

    fn client(&self, args: &[&str]) -> Command {
        let mut client = words("mariadb --no-defaults --batch --unbuffered --skip-column-names");
        client.args(["-S", &self.socket()]).args(args);
        client
    }

    pub fn session(&self) -> Session {
        Session::open(self.client(&["sbtest"]))
    }

    pub fn sysbench(&self, test: &str) -> Command {
        let socket = self.socket();
        words(&format!(
            "sysbench {test} --db-driver=mysql --mysql-socket={socket} --mysql-user=root \
             --table-size=100000"
        ))
    }

    /// Eight clients that repeat one query until they are killed.
    pub fn repeat(&self, query: &str) -> Command {
        let mut slap = words("mariadb-slap --no-defaults --create-schema=sbtest --concurrency=8");
        slap.args(["-S", &self.socket(), "--number-of-queries=100000000", "--query", query]);
        slap
    }
}

pub struct Postgres(pub Server);

impl Postgres {
    /// Starts it with pgbench's tables at scale 1.
    pub fn start(wrapper: &[&str]) -> Self {
        let dir = scratch_of("postgres");
        let path = dir.path().display();
        let as_owner = "setpriv --reuid=postgres --regid=postgres --clear-groups --pdeathsig=keep";
        let bin = format!("{as_owner} {}", Self::programs().display());
        let init = format!("{bin}/initdb -D data -A trust --no-sync --locale=C");
        run(words(&init).current_dir(&dir));
        let server = format!(
            "{bin}/postgres -D data -k {path} -c listen_addresses= -c synchronous_commit=off \
             -c max_connections=520"
        );
        let db = Self(Server::start(wrapper, &server, dir));
        db.0.await_answer(db.client("pg_isready", ""));
        run(&mut db.pgbench("-i -s 1"));
        db
    }

    fn programs() -> PathBuf {
        let versions = std::fs::read_dir("/usr/lib/postgresql").expect("run scripts/setup");
        let programs = versions.map(|version| version.unwrap().path().join("bin"));
        programs.filter(|bin| bin.join("postgres").exists()).max().expect("run scripts/setup")
    }

    fn client(&self, program: &str, args: &str) -> Command {
        let (bin, dir) = (Self::programs(), self.0.dir().display());
        let mut client = words(&format!("{}/{program} -h {dir} -U postgres {args}", bin.display()));
        client.env("PGDATABASE", "postgres");
        client
    }

    pub fn session(&self) -> Session {
        Session::open(self.client("psql", "-XAtq -v ON_ERROR_STOP=1"))
    }

    pub fn pgbench(&self, args: &str) -> Command {
        self.client("pgbench", args)
    }
}

impl Drop for Postgres {
    /// Backends leave the process group, and only the postmaster removes its shared memory.
    fn drop(&mut self) {
        self.0.process.signal(libc::SIGQUIT);
        self.0.process.wait();
    }
}

pub struct Redis(pub Server);

impl Redis {
    pub fn start(wrapper: &[&str]) -> Self {
        let dir = scratch();
        std::fs::write(dir.path().join("conf"), "port 0\nunixsocket s.sock\nsave \"\"\n").unwrap();
        let db = Self(Server::start(wrapper, "redis-server ./conf", dir));
        db.0.await_answer(words(&format!("redis-cli -s {}/s.sock ping", db.0.dir().display())));
        db
    }

    pub fn benchmark(&self, requests: u32) -> Command {
        let dir = self.0.dir().display();
        words(&format!(
            "redis-benchmark -s {dir}/s.sock -c 8 -n {requests} -r 100000 -d 64 -t set --csv"
        ))
    }
}
