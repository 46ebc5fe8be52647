//! The socket census, against what the clients measure.

use stalltrace_tests::json::Report;
use stalltrace_tests::services::{Service, measure};
use stalltrace_tests::*;

fn record(server: &Service, clients: &mut Target, seconds: u64) -> (Report, Truth) {
    let tracer = Tracer::attach(server.pid(), &["-d", &seconds.to_string()]);
    let truth = measure(clients, seconds);
    println!("{truth}");
    (tracer.finish().json(), truth)
}

/// Each client pauses for half as long as a request takes, so a third of the connections are idle.
fn agrees_with_the_clients(script: &str, latency_ms: u64, clients: u32, seconds: u64) {
    let latency_s = latency_ms as f64 / 1000.0;
    let server = Service::script(&format!("{script} sleep {latency_s}"));
    let mut clients = server.clients(&format!("--active {clients} --pause {}", latency_s / 2.0));
    sleep_ms(latency_ms + 500);
    let (report, truth) = record(&server, &mut clients, seconds);
    let seen = report.clients.first().expect("no clients");
    let in_flight = (1000.0 * seen.in_flight) as u64;
    assert_within("thousandths in flight", in_flight, truth["in_flight_thousandths"], 0.15);
    assert_within("latency", seen.latency_ns.expect("no latency"), truth["latency_ns"], 0.2);
}

#[test]
fn threads_at_5_ms() {
    agrees_with_the_clients("threaded.py", 5, 6, 5);
}

#[test]
fn threads_at_200_ms() {
    agrees_with_the_clients("threaded.py", 200, 24, 5);
}

#[test]
fn threads_at_5_s() {
    agrees_with_the_clients("threaded.py", 5000, 24, 12);
}

#[test]
fn an_event_loop_at_5_ms() {
    agrees_with_the_clients("event_loop.py", 5, 6, 5);
}

#[test]
fn an_event_loop_at_200_ms() {
    agrees_with_the_clients("event_loop.py", 200, 24, 5);
}

#[test]
fn an_event_loop_at_5_s() {
    agrees_with_the_clients("event_loop.py", 5000, 24, 12);
}

#[test]
fn the_budget_holds_with_ten_thousand_connections() {
    let server = Service::script("event_loop.py sleep 0.01");
    let mut clients = server.clients("--idle 9950 --active 50 --pause 0.02");
    let (report, truth) = record(&server, &mut clients, 10);
    assert_at_least("answers", truth["answers"] as f64, 5000.0);
    assert_at_most("overhead", report.overhead.estimated, report.overhead.budget.unwrap());
    let seen = report.clients.first().expect("no clients");
    assert_within("connections", seen.connections as u64, 10_000, 0.01);
}
