//! Loads whose allocations are known, for the claims and the benchmark of the estimates.

use crate::database::{MariaDb, Redis};
use crate::json::{Interval, Report, View};
use crate::*;
use itertools::Itertools;
use std::collections::BTreeMap;
use std::process::Stdio;

/// The scenarios of `allocations.c`, which count their own calls.
pub const PROGRAMS: [&str; 8] = [
    "demo",
    "bulk_load",
    "rare_large",
    "bursts",
    "phases",
    "lone_burst",
    "tight_burst",
    "children",
];
/// These do a fixed piece of work, a little of which is recorded under `--exact`.
pub const SERVERS: [&str; 5] = ["mariadb", "redis", "db_bench", "sqlite", "cpython"];

/// A view of a recording with default flags, and what each site truly had.
pub struct Estimate {
    pub view: View,
    truth: BTreeMap<String, f64>,
}

/// Those of calls and of bytes.
pub struct Measured {
    pub views: [Estimate; 2],
    pub overhead: f64,
}

impl Estimate {
    pub fn true_total(&self) -> f64 {
        self.truth.values().sum()
    }

    fn heaviest(&self) -> impl Iterator<Item = (&String, f64)> {
        let sites = self.truth.iter().map(|(name, amount)| (name, *amount));
        sites.sorted_by(|a, b| b.1.total_cmp(&a.1))
    }

    pub fn total_ratio(&self) -> f64 {
        self.view.total as f64 / self.true_total()
    }

    /// A site's estimate over its truth.
    pub fn ratio(&self, site: &str) -> f64 {
        let own = self.view.sites.iter().find(|own| own.name == site);
        own.map_or(0.0, |own| own.value as f64) / self.truth[site]
    }

    pub fn true_leader(&self) -> &str {
        self.heaviest().next().expect("it allocates").0
    }

    pub fn has_true_leader(&self) -> bool {
        self.view.sites.first().is_some_and(|own| own.name == self.true_leader())
    }

    /// The greatest error in the shares of the five heaviest sites.
    pub fn share_error(&self) -> f64 {
        let error = |(site, amount): (&String, f64)| {
            amount / self.true_total() * (self.ratio(site) / self.total_ratio() - 1.0).abs()
        };
        self.heaviest().take(5).filter(|(_, amount)| *amount > 0.0).map(error).fold(0.0, f64::max)
    }

    /// Whether the total's interval holds the truth. A lower bound must not exceed it either.
    pub fn holds(&self) -> bool {
        self.view.interval.holds(self.true_total() as u64)
            && !(self.view.lower_bound && self.total_ratio() > 1.0)
    }

    /// The upper end over the lower.
    pub fn width(&self) -> f64 {
        let Interval(low, high) = self.view.interval;
        high.map_or(f64::INFINITY, |high| high as f64 / low as f64)
    }
}

fn measured(mut report: Report, truth: [BTreeMap<String, f64>; 2]) -> Measured {
    let [calls, mut bytes] = truth;
    // jemalloc counts each request as its size class.
    let asked: f64 = bytes.values().sum();
    let rounding = report.counted_bytes.map_or(1.0, |counted| counted as f64 / asked);
    bytes.values_mut().for_each(|own| *own *= rounding);
    let views = [("alloc-calls", calls), ("alloc-bytes", bytes)].map(|(name, truth)| Estimate {
        view: report.views.remove(name).expect("it is recorded"),
        truth,
    });
    Measured { views, overhead: report.overhead.estimated }
}

/// Records a load so many times, for about 10 s each.
pub fn measure(load: &str, runs: usize) -> Vec<Measured> {
    let quietly = |command: &mut std::process::Command| run(command.stderr(Stdio::null()));
    let launch = |flags: &[&str], command: &[&str]| {
        Tracer::start(&[flags, &["--"], command].concat()).finish().json()
    };
    match load {
        "mariadb" => {
            let db = MariaDb::start(&[]);
            let work = |events| {
                let events = format!("--events={events}");
                quietly(db.sysbench("oltp_read_only").args([
                    "--threads=8",
                    "--time=0",
                    &events,
                    "run",
                ]))
            };
            work(2000);
            against_exact([4000, 50_000], runs, |flags, events| {
                attached(db.0.pid(), flags, || work(events))
            })
        }
        "redis" => {
            let db = Redis::start(&[]);
            let socket = db.0.dir().join("s.sock").display().to_string();
            let work = |requests: u32| {
                let options =
                    ["-s", &socket, "-t", "set", "-r", "10000", "-q", "-n", &requests.to_string()];
                quietly(&mut command("redis-benchmark", options))
            };
            work(100_000);
            against_exact([150_000, 1_500_000], runs, |flags, requests| {
                attached(db.0.pid(), flags, || work(requests))
            })
        }
        "db_bench" => {
            let dir = scratch();
            let db = format!("--db={}", dir.path().display());
            quietly(&mut command(
                "db_bench",
                [&db, "--benchmarks=fillseq,compact", "--num=500000"],
            ));
            against_exact([500_000, 3_000_000], runs, |flags, reads| {
                let options = ["--benchmarks=readrandom", "--use_existing_db=1", "--num=500000"];
                let quiet = ["sh", "-c", "exec \"$@\" 2>/dev/null", "sh", "db_bench", &db];
                launch(flags, &[&quiet[..], &options, &[&format!("--reads={reads}")]].concat())
            })
        }
        "sqlite" => against_exact([1, 8], runs, |flags, imports| {
            const IMPORT: &str = "create table t as select value id, 'name' || (value * 7919 % 1000003) name, \
                value % 1000 n, printf('%.*c', 10 + value % 70, 'x') pad from generate_series(1, 1000000); \
                create index a on t(name); create index b on t(n, id);";
            let steps = (0..imports).flat_map(|_| [".open :memory:", IMPORT]);
            launch(flags, &["sqlite3", ":memory:"].into_iter().chain(steps).collect_vec())
        }),
        "cpython" => against_exact([150, 10_000], runs, |flags, documents| {
            let mut python = command("/usr/bin/python3", [root().join("tests/programs/parser.py")]);
            let python = python.arg(documents.to_string()).env("PYTHONMALLOC", "malloc");
            trace(&mut Target::spawn(python), flags).0.json()
        }),
        scenario => (0..runs).map(|_| of_program(scenario)).collect(),
    }
}

fn attached<T>(pid: u32, flags: &[&str], work: impl FnOnce() -> T) -> Report {
    let tracer = Tracer::attach(pid, flags);
    work();
    tracer.stop().json()
}

fn of_program(scenario: &str) -> Measured {
    let (recording, truth) = trace(&mut Target::fixture("allocations.c", &[scenario, "10"]), &[]);
    let sites = |prefix: &str| {
        let own = truth.figures().filter_map(|(name, own)| Some((name.strip_prefix(prefix)?, own)));
        own.map(|(site, amount)| (site.to_owned(), amount as f64)).collect()
    };
    measured(recording.json(), ["calls_", "bytes_"].map(sites))
}

/// `record` takes flags, and how many units of work to do.
fn against_exact(
    [exact_units, units]: [u32; 2],
    runs: usize,
    record: impl Fn(&[&str], u32) -> Report,
) -> Vec<Measured> {
    let exact = record(EVERY_ALLOCATION, exact_units);
    let truth = ["alloc-calls", "alloc-bytes"].map(|name| {
        let (view, scale) = (&exact.views[name], f64::from(units) / f64::from(exact_units));
        let rest = view.total - view.sites.iter().map(|site| site.value).sum::<u64>();
        let sites = view.sites.iter().map(|site| (site.name.clone(), site.value));
        sites
            .chain([(String::new(), rest)])
            .map(|(name, own)| (name, own as f64 * scale))
            .collect::<BTreeMap<_, _>>()
    });
    (0..runs).map(|_| measured(record(&[], units), truth.clone())).collect()
}
