//! The summary's lines on clients, on peers, and on what was taken for idle.

use crate::analysis::{Analysis, Flow, share};
use crate::capture::{Capture, EndKind, Endpoint};
use crate::render::quantity::{bytes, counted};
use crate::render::words::{nested, peers};

/// A peer that owed less on average is not worth a line.
const LEAST_OWED: f64 = 0.05;

/// For each listener that had clients.
pub fn listeners(capture: &Capture) -> Vec<String> {
    let line = |(own, flow): (&Endpoint, Flow)| {
        let total = flow.total;
        let mut text = format!("{}: {}", own.address, counted(total.connections, "connection"));
        if flow.owed() >= LEAST_OWED {
            text += &format!(", {:.1} in flight{}", flow.owed(), peers::ages(&flow));
        }
        if let backlog @ 0.5.. = flow.mean(total.backlog_ns) {
            text += &format!(", {backlog:.0} not accepted");
        }
        if flow.mean(total.undrained_ns) >= 0.5 {
            text += &format!(", {} not drained", bytes(total.unsent_bytes as f64));
        }
        (total.connections > 0 || total.owed_ns > 0).then_some(text)
    };
    capture.sockets(EndKind::Listener).into_iter().filter_map(line).collect()
}

pub fn peers(capture: &Capture) -> Vec<String> {
    let owing =
        capture.sockets(EndKind::Peer).into_iter().filter(|(_, flow)| flow.owed() >= LEAST_OWED);
    owing
        .map(|(own, flow)| {
            format!("{}: {:.1} owed{}", peers::party(own), flow.owed(), peers::ages(&flow))
        })
        .collect()
}

/// Each with the flag that reports on it.
pub fn followed(capture: &Capture) -> Vec<String> {
    let services = capture.followed.iter().flat_map(Capture::with_followed);
    let firsts = services.filter_map(|service| service.processes.iter().find(|own| own.is_top));
    firsts.map(|own| format!("{}: see report --pid {}", own.name, own.pid)).collect()
}

pub fn idle(analysis: &Analysis) -> Vec<String> {
    let places = analysis
        .idle_places()
        .into_iter()
        .map(|(code, ns)| (code, share(ns, analysis.capture.duration_ns)));
    let large = places.filter(|(_, threads)| *threads >= 0.5);
    large
        .map(|(code, threads)| format!("{} in {}", peers::mean(threads, "thread"), nested(&code)))
        .collect()
}
