//! Incidents in native services and their thread pools. Each program measures its own trouble.

use super::run::{Run, Staged};
use super::services::{SECONDS, ship_logs};
use crate::{Fixture, Target, Truth, command};
use std::process::Command;

fn record(program: &mut Command, run: &Run) -> Truth {
    let mut target = Target::spawn(program.arg(format!("{SECONDS}.2")));
    run.record_while(target.pid(), SECONDS, || target.work())
}

fn record_scenario(source: &str, name: &str, run: &Run) -> Truth {
    record(&mut run.scenario(&Fixture::new(source), name), run)
}

fn waited(truth: &Truth, floor_ms: u64) -> Staged {
    let waited_ms = truth["wait_ns"] / 1_000_000;
    Staged::proven(waited_ms >= floor_ms, format!("its threads waited for {waited_ms} ms"))
}

fn at_least(truth: &Truth, figure: &str, floor: u64) -> Staged {
    Staged::proven(truth[figure] >= floor, format!("{figure}: {}", truth[figure]))
}

pub fn slow_socketpair(run: &Run) -> Staged {
    let truth = record_scenario("peers.c", "checkout", run);
    waited(&truth, 25_000).blaming(truth["billing"] as u32)
}

pub fn log_pipe(run: &Run) -> Staged {
    let mut program = run.scenario(&Fixture::new("peers.c"), "log_requests");
    let shipper = ship_logs(&mut program);
    waited(&record(&mut program, run), 15_000).blaming(shipper.pid())
}

pub fn smaps_reader(run: &Run) -> Staged {
    let truth = record_scenario("peers.c", "map_buffers", run);
    waited(&truth, 1000).blaming(truth["metrics-agent"] as u32)
}

pub fn nested_pool(run: &Run) -> Staged {
    at_least(&record_scenario("nested_pool.cpp", "search", run), "stuck", 4)
}

pub fn reread(run: &Run) -> Staged {
    let program = run.own_program(Fixture::rust("reread", ""));
    at_least(&record(&mut command(program, [""; 0]), run), "stuck", 1)
}

pub fn spinlock(run: &Run) -> Staged {
    waited(&record_scenario("crowds.c", "spinlock", run), 20_000)
}

pub fn herd(run: &Run) -> Staged {
    at_least(&record_scenario("crowds.c", "herd", run), "wakeups_per_job", 10)
}

pub fn local_time(run: &Run) -> Staged {
    at_least(&record_scenario("crowds.c", "local_time", run), "sleeps", 300)
}

pub fn hot_function(run: &Run) -> Staged {
    waited(&record_scenario("crowds.c", "log_in", run), 20_000)
}

pub fn unread_exports(run: &Run) -> Staged {
    at_least(&record_scenario("connections.c", "unread", run), "stuck", 6)
}

pub fn connection_limit(run: &Run) -> Staged {
    let truth = record_scenario("connections.c", "at_limit", run);
    at_least(&truth, "backlog", 30).naming(truth["front"].to_string())
}

pub fn flow_control(run: &Run) -> Staged {
    let truth = record_scenario("loops.c", "forward", run);
    at_least(&truth, "unread_bytes", 10_000).blaming(truth["indexer"] as u32)
}

pub fn named_pipe(run: &Run) -> Staged {
    at_least(&record_scenario("handlers.c", "audit", run), "stuck", 4)
}

pub fn lock_in_handler(run: &Run) -> Staged {
    at_least(&record_scenario("handlers.c", "rotate", run), "stuck", 4)
}

pub fn unanswered_connect(run: &Run) -> Staged {
    let truth = record_scenario("handlers.c", "price", run);
    at_least(&truth, "stuck", 4).blaming(truth["prices"] as u32)
}

pub fn shared_load(run: &Run) -> Staged {
    let truth = record_scenario("handlers.c", "convert", run);
    at_least(&truth, "stuck", 4).blaming(truth["prices"] as u32)
}

pub fn remapped_buffers(run: &Run) -> Staged {
    waited(&record_scenario("handlers.c", "render", run), 1000)
}

pub fn slow_terminal(run: &Run) -> Staged {
    let truth = record_scenario("handlers.c", "print", run);
    waited(&truth, 8000).blaming(truth["serial-line"] as u32)
}

pub fn full_message_queue(run: &Run) -> Staged {
    let truth = record_scenario("handlers.c", "post", run);
    waited(&truth, 15_000).blaming(truth["mailer"] as u32)
}

pub fn slow_logger(run: &Run) -> Staged {
    let truth = record_scenario("handlers.c", "notify", run);
    waited(&truth, 15_000).blaming(truth["logger"] as u32)
}

pub fn busy_children(run: &Run) -> Staged {
    waited(&record_scenario("handlers.c", "hook", run), 15_000)
}
