//! How often the interval of an estimated total holds the truth, and how wide it is.

use super::{stats, table};
use stalltrace_tests::database::Redis;
use stalltrace_tests::json::View;
use stalltrace_tests::{Process, Target, Tracer, command, run as run_command, sleep_ms, trace};
use std::process::Stdio;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Load {
    /// 300,000 allocations a second
    Steady,
    /// A burst of 100 ms in each second
    Bursts,
    /// One such burst
    OneBurst,
    /// The same, with no other allocation
    LoneBurst,
    /// Redis's frees under GETs, with one DEL of a large set
    Redis,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[arg(
        short,
        long,
        value_delimiter = ',',
        default_value = "steady,bursts,one-burst,lone-burst,redis"
    )]
    loads: Vec<Load>,
    #[arg(short, long, default_value_t = 20)]
    runs: usize,
}

pub fn run(options: &Options) -> String {
    let row = |load: &Load| {
        let runs = match load {
            Load::Steady => of_program(["steady", "5"], options.runs),
            Load::Bursts => of_program(["bursts", "10"], options.runs),
            Load::OneBurst => of_program(["one_burst", "2"], options.runs),
            Load::LoneBurst => of_program(["lone_burst", "2"], options.runs),
            Load::Redis => of_redis(options.runs),
        };
        let span = |ratio: fn(&View, f64) -> Option<f64>| {
            let ratios = || runs.iter().filter_map(|(view, truth)| ratio(view, *truth as f64));
            let at = |share| stats::quantile(ratios(), share).unwrap_or(f64::NAN);
            format!("{:.2} ({:.2} to {:.2})", at(0.5), at(0.0), at(1.0))
        };
        let held = runs.iter().filter(|(view, truth)| view.interval.holds(*truth)).count();
        let name = clap::ValueEnum::to_possible_value(load).expect("none is hidden");
        vec![
            name.get_name().to_owned(),
            format!("{held} of {}", runs.len()),
            span(|view, truth| Some(view.total as f64 / truth)),
            span(|view, _| Some(view.interval.1? as f64 / view.total as f64)),
        ]
    };
    let header = ["load", "holds the truth", "estimate / truth", "upper end / estimate"];
    table::markdown(&header, options.loads.iter().map(row))
}

fn of_program(args: [&str; 2], runs: usize) -> Vec<(View, u64)> {
    let once = |_| {
        let (recording, truth) = trace(&mut Target::fixture("rates.c", &args), &[]);
        (recording.json().views.remove("alloc-calls").expect("it is recorded"), truth["calls"])
    };
    (0..runs).map(once).collect()
}

/// The same requests free the same blocks each time, so one exact recording gives the truth.
fn of_redis(runs: usize) -> Vec<(View, u64)> {
    const FILL: &str = "for member = 1, 300000 do redis.call('sadd', 'large', 'm' .. member) end";
    let db = Redis::start(&[]);
    let socket = db.0.dir().join("s.sock").display().to_string();
    let ask = |words: &[&str]| run_command(command("redis-cli", ["-s", &socket]).args(words));
    let record = |flags: &[&str]| {
        ask(&["eval", FILL, "0"]);
        let tracer = Tracer::attach(db.0.pid(), flags);
        let mut gets = command("redis-benchmark", ["-s", &socket, "-c", "8", "-t", "get"]);
        let mut gets = Process::spawn(gets.args(["-n", "400000"]).stdout(Stdio::null()));
        sleep_ms(1000);
        ask(&["del", "large"]);
        gets.wait();
        tracer.stop().json().views.remove("free-calls").expect("it is recorded")
    };
    let truth = record(&["--exact"]).total;
    (0..runs).map(|_| (record(&[]), truth)).collect()
}
