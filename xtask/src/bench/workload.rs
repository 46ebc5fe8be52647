//! The programs that are traced, each with its load.

use super::gauge;
use super::journal::Operations;
use super::load::{Load, Speed};
use stalltrace_tests::database::{MariaDb, Postgres, Redis};
use stalltrace_tests::{Fixture, Target, command, sleep_ms};
use std::any::Any;
use std::path::{Path, PathBuf};
use std::time::Duration;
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
    pub load: Load,
    /// The process to trace.
    pub pid: u32,
    _server: Box<dyn Any>,
}

/// A load's speed over one stretch of time, and how slow the machine was then.
#[derive(Clone, Copy, Debug)]
pub struct Measured {
    pub speed: Speed,
    pub slowness: f64,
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

    /// Its load, the process to trace, and what keeps that running.
    pub fn start_journaled(self) -> (Operations, u32, Box<dyn Any>) {
        let started: (Operations, u32, Box<dyn Any>) = match self {
            Self::Mariadb => {
                let db = MariaDb::start(&[]);
                (Operations::sysbench(|script| db.sysbench(script)), db.0.pid(), Box::new(db))
            }
            Self::Postgres | Self::Postgres500 | Self::PostgresConnect => {
                let db = Postgres::start(&[]);
                (Operations::pgbench(db.pgbench(self.pgbench_options())), db.0.pid(), Box::new(db))
            }
            Self::Redis => {
                let db = Redis::start(&[]);
                (Operations::redis(&db.0.dir().join("s.sock")), db.0.pid(), Box::new(db))
            }
            Self::Alloc | Self::PingPong | Self::Consolidate => {
                let program = program(&[], self.scenario());
                let pid = program.pid();
                (Operations::counted(program), pid, Box::new(()))
            }
            Self::Bystander => {
                let traced = drowsy(&[]);
                (Operations::counted(program(&[], self.scenario())), traced.pid(), Box::new(traced))
            }
        };
        self.warm_up();
        started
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
        let instance = match self {
            Self::Mariadb => {
                let db = MariaDb::start(wrapper);
                Instance::new(Load::sysbench(db.sysbench("oltp_read_only")), db.0.pid(), db)
            }
            Self::Postgres | Self::Postgres500 | Self::PostgresConnect => {
                let db = Postgres::start(wrapper);
                Instance::new(Load::pgbench(db.pgbench(self.pgbench_options())), db.0.pid(), db)
            }
            Self::Redis => {
                let db = Redis::start(wrapper);
                Instance::new(Load::redis(&db.benchmark(20_000)), db.0.pid(), db)
            }
            // One unit of its progress is 32 allocations.
            Self::Alloc => counting(program(wrapper, self.scenario()), 32.0),
            Self::PingPong | Self::Consolidate => counting(program(wrapper, self.scenario()), 1.0),
            Self::Bystander => {
                let traced = drowsy(wrapper);
                let load = Load::counting(program(&[], self.scenario()), 1.0);
                Instance::new(load, traced.pid(), traced)
            }
        };
        self.warm_up();
        instance
    }
}

impl Instance {
    fn new(load: Load, pid: u32, server: impl Any) -> Self {
        Self { load, pid, _server: Box::new(server) }
    }

    pub fn measure(&mut self, length: Duration) -> Measured {
        let (speed, span) = self.load.measure(length);
        let only_cpu = matches!(self.load, Load::Counting { .. }).then_some(0);
        Measured { speed, slowness: gauge::slowness(&span, only_cpu) }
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

fn counting(program: Target, operations: f64) -> Instance {
    let pid = program.pid();
    Instance::new(Load::counting(program, operations), pid, ())
}
