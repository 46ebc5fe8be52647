//! The programs that are traced, each with its load.

use super::journal::Operations;
use stalltrace_tests::database::{MariaDb, Postgres, Redis};
use stalltrace_tests::{Fixture, Target, command, sleep_ms};
use std::any::Any;
use std::path::{Path, PathBuf};
use std::{fs, io};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Workload {
    /// sysbench oltp_read_only, 8 threads
    Mariadb,
    /// pgbench at scale 1, 8 clients
    Postgres,
    /// pgbench --select-only, 500 clients
    #[value(name = "postgres-500")]
    Postgres500,
    /// pgbench with a new connection for each transaction
    PostgresConnect,
    /// redis-benchmark SET, 8 clients
    Redis,
    /// A loop of malloc and free
    Alloc,
    /// Two threads that do nothing but switch
    PingPong,
    /// 100,000 calls of malloc_consolidate a second
    Consolidate,
    /// An untraced ping-pong, while another process is traced
    Bystander,
}

/// A workload that is running.
pub struct Instance {
    pub operations: Operations,
    /// The process to trace.
    pub pid: u32,
    /// What keeps that running.
    pub server: Box<dyn Any>,
}

impl Workload {
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).expect("none is hidden").get_name().to_owned()
    }

    fn pgbench_options(self) -> &'static str {
        match self {
            Self::Postgres500 => "-c 500 --select-only",
            Self::PostgresConnect => "-c 8 --connect",
            _ => "-c 8",
        }
    }

    /// The source and the scenario of a test program.
    fn scenario(self) -> (&'static str, &'static str) {
        match self {
            Self::Alloc => ("rates.c", "tight"),
            Self::Consolidate => ("heap.c", "storm"),
            _ => ("rates.c", "ping_pong"),
        }
    }

    fn warm_up(self) {
        sleep_ms(if self == Self::Postgres500 { 8000 } else { 2000 });
    }

    pub fn is_postgres(self) -> bool {
        matches!(self, Self::Postgres | Self::Postgres500 | Self::PostgresConnect)
    }

    /// Copies the library that holds its `malloc` into `dir`.
    pub fn copy_allocator(self, dir: &Path) -> io::Result<PathBuf> {
        let name = if self == Self::Redis { "libjemalloc.so.2" } else { "libc.so.6" };
        fs::copy(Path::new("/usr/lib/x86_64-linux-gnu").join(name), dir.join(name))?;
        Ok(dir.join(name))
    }

    /// Starts it under the command `wrapper`, and lets it warm up.
    pub fn start(self, wrapper: &[&str]) -> Instance {
        let (operations, pid, server): (_, _, Box<dyn Any>) = match self {
            Self::Mariadb => {
                let db = MariaDb::start(wrapper);
                (Operations::sysbench(|script| db.sysbench(script)), db.0.pid(), Box::new(db))
            }
            Self::Postgres | Self::Postgres500 | Self::PostgresConnect => {
                let db = Postgres::start(wrapper);
                (Operations::pgbench(db.pgbench(self.pgbench_options())), db.0.pid(), Box::new(db))
            }
            Self::Redis => {
                let db = Redis::start(wrapper);
                (Operations::redis(&db.0.dir().join("s.sock")), db.0.pid(), Box::new(db))
            }
            Self::Alloc | Self::PingPong | Self::Consolidate => {
                let program = program(wrapper, self.scenario());
                let pid = program.pid();
                (Operations::counted(program), pid, Box::new(()))
            }
            Self::Bystander => {
                let traced = drowsy(wrapper);
                (Operations::counted(program(&[], self.scenario())), traced.pid(), Box::new(traced))
            }
        };
        self.warm_up();
        Instance { operations, pid, server }
    }
}

fn drowsy(wrapper: &[&str]) -> Target {
    let mut target = program(wrapper, ("rates.c", "drowsy"));
    target.go();
    target
}

/// The test programs keep to the first CPU, so that its gauge speaks for them.
fn program(wrapper: &[&str], (source, scenario): (&str, &str)) -> Target {
    let mut program = command("taskset", ["-c", "0"]);
    Target::spawn(
        program.args(wrapper).arg(Fixture::new(source).build()).args([scenario, "1000000"]),
    )
}
