//! Clients, and the other ends of waits.

use super::finding::Wording;
use super::names::{self, nested, phrase, threads_were};
use super::verdict;
use crate::analysis::findings::{End, Onward, Sleepers};
use crate::analysis::{Finding, Flow, Gist, share, shorten};
use crate::capture::{Awaits, Capture, EndKind, Endpoint};
use crate::render::quantity::{bytes, counted, time};

/// Fewer requests than this on average are not worth a word.
const NOTABLE: f64 = 0.5;

/// `1 request`, `2.4 requests`, `40 requests`
pub fn mean(count: f64, noun: &str) -> String {
    match format!("{count:.1}") {
        whole if count >= 9.5 || whole.ends_with(".0") => counted(count.round() as u64, noun),
        number => format!("{number} {noun}s"),
    }
}

/// `, for 400 ms each`, or `, the oldest for 9.2 s`, or both.
pub fn ages(flow: &Flow) -> String {
    let latency = flow.latency_ns().map(|ns| format!(", for about {} each", time(ns as f64)));
    let oldest = flow
        .oldest_ns()
        .filter(|ns| flow.latency_ns().is_none_or(|own| *ns > 1_000_000_000.max(3 * own)));
    latency
        .into_iter()
        .chain(oldest.map(|ns| format!(", the oldest for {}", time(ns as f64))))
        .collect()
}

/// A sentence and a space, if clients waited.
pub fn in_flight(clients: &Flow) -> Option<String> {
    let queued = match clients.queued() / clients.owed() {
        0.9.. => Some(", nearly all of them not yet read".into()),
        part @ 0.2.. if clients.queued() >= 1.0 => {
            Some(format!(", {:.0}% of them not yet read", part * 100.0))
        }
        _ => None,
    };
    let text = format!(
        "{} in flight{}{}. ",
        mean(clients.owed(), "request"),
        queued.unwrap_or_default(),
        ages(clients)
    );
    (clients.owed() >= NOTABLE).then_some(text)
}

/// `gunicorn (pid 412)`
fn owner(endpoint: &Endpoint) -> Option<String> {
    endpoint.owners.first().map(|own| format!("{} (pid {})", shorten(&own.name), own.pid))
}

/// `gunicorn (pid 412) at 127.0.0.1:8000`
pub fn party(endpoint: &Endpoint) -> String {
    let address = &endpoint.address;
    match (endpoint.kind, owner(endpoint)) {
        (EndKind::Listener, _) => format!("clients of {address}"),
        (EndKind::Peer, Some(owner)) => format!("{owner} at {address}"),
        (EndKind::Peer, None) => address.clone(),
        (EndKind::NamedPipe, _) => format!("the named pipe {address}"),
        (EndKind::Child, Some(owner)) => format!("its child {owner}"),
        (_, Some(owner)) => owner,
        (_, None) => "an unknown process".into(),
    }
}

/// Completes "they were blocked on".
pub fn awaited(endpoint: &Endpoint, awaits: Awaits) -> String {
    let party = party(endpoint);
    match (awaits, endpoint.kind) {
        (_, EndKind::NamedPipe) => format!("opening {party}"),
        (Awaits::Answer, _) => format!("an answer from {party}"),
        (Awaits::Room, EndKind::Pipe) => format!("a full pipe to {party}"),
        (Awaits::Room, _) => format!("a full socket to {party}"),
        (Awaits::Lock, _) => format!("a file's lock that {party} holds"),
        (Awaits::Input | Awaits::Request, _) => format!("data from {party}"),
        (Awaits::Exit, _) => party,
    }
}

/// `gunicorn (pid 412) at 127.0.0.1:8000`, or with a cause further on, `gunicorn, then postgres, then row locks`.
pub fn route(capture: &Capture, end: &End) -> String {
    let (Onward::Followed { service, finding: Some(next), .. }, Some(owner)) =
        (&end.onward, end.endpoint.owners.first())
    else {
        return party(&end.endpoint);
    };
    format!(
        "{}, then {}",
        shorten(&owner.name),
        Wording::of(&capture.followed[*service], next).subject
    )
}

/// The requests that wait for a peer while no thread does.
pub fn passed_on(capture: &Capture, finding: &Finding, End { flow, .. }: &End) -> String {
    let (count, process) =
        (share(finding.cost_ns, finding.duration_ns), names::process(capture, finding.process));
    let text = format!(
        "{} in {process} waited for a peer on average, while no thread was blocked.",
        mean(count, "request")
    );
    match count - flow.owed() {
        more @ 1.0.. => format!(
            "{text} {} of them queued for one of its {} to that peer, which were all taken.",
            more.round(),
            counted(flow.total.connections, "connection")
        ),
        _ => text,
    }
}

/// The subject, what is wrong, and why.
pub fn unserved(
    capture: &Capture,
    listener: &Endpoint,
    flow: &Flow,
    sleepers: &Option<Sleepers>,
) -> [String; 3] {
    let (total, process) = (flow.total, names::process(capture, listener.process));
    let what = match total.backlog_ns >= total.unread_ns {
        true => format!(
            "{} to {} waited to be accepted on average, with room for {}.",
            mean(flow.mean(total.backlog_ns), "connection"),
            listener.address,
            total.backlog_limit,
        ),
        false => format!(
            "{} to {} waited to be read on average.",
            mean(flow.mean(total.unread_ns), "request"),
            listener.address
        ),
    };
    let because = match (listener.file_limit, sleepers) {
        (Some(limit), _) => format!(
            "{process} has reached its limit of {limit} open files, so accept fails, and may be retried without end. \
             Up to {} of them were clients' open connections.",
            total.connections
        ),
        (None, Some(Sleepers { threads, code, are_tied: true, .. })) => format!(
            "In {process}, {} tied up in {}, each by one client that sent nothing more: an idle connection that is \
             kept alive, or an unfinished request.",
            threads_were(*threads),
            nested(code)
        ),
        (None, Some(Sleepers { code, wait_ns, .. })) => format!(
            "{process} slept meanwhile in {}, for about {} at a time. Those requests do not end that poll: it \
             leaves their sockets out, or waits only for new data.",
            nested(code),
            time(*wait_ns as f64)
        ),
        (None, None) => format!(
            "{process} had up to {} open, and no thread was seen to work or to be held up.",
            counted(total.connections, "connection")
        ),
    };
    [listener.address.clone(), what, because]
}

pub fn overflow(listener: &Endpoint, Flow { total, .. }: &Flow) -> [String; 3] {
    let what = format!(
        "The kernel dropped {} to connect to {}. Each costs its client a second or more.",
        counted(total.dropped, "attempt"),
        listener.address
    );
    let because = format!(
        "Its backlog has room for {}. That is mostly free, so connections seem to come in larger bursts.",
        total.backlog_limit
    );
    [listener.address.clone(), what, because]
}

/// Who is at the other end, and what holds that one back. Each sentence comes after a space.
/// `is_named` if the sentence before has it.
pub fn because(
    capture: &Capture,
    End { endpoint, awaits, flow, calls_each, onward }: &End,
    is_named: bool,
) -> String {
    let (party, total) = (party(endpoint), flow.total);
    let subject = match (is_named, endpoint.kind) {
        (_, EndKind::Listener) => "Some clients",
        (true, _) => "It",
        (false, _) => &party,
    };
    let is_connecting = endpoint.kind == EndKind::Peer && flow.is_connecting();
    let mut text = match awaits {
        _ if endpoint.kind == EndKind::NamedPipe => {
            let missing = if *awaits == Awaits::Room { "reader" } else { "writer" };
            format!(" {subject} has no {missing}, and open waits until it has one.")
        }
        Awaits::Answer if is_connecting => format!(
            " {subject} left {} to connect unanswered: its backlog is full, or the packets are dropped.",
            mean(flow.mean(total.backlog_ns), "attempt")
        ),
        Awaits::Answer if flow.owed() >= NOTABLE / 2.0 => {
            format!(" {subject} owed answers to {}{}.", mean(flow.owed(), "request"), ages(flow))
        }
        Awaits::Answer | Awaits::Exit | Awaits::Input if is_named => String::new(),
        Awaits::Answer => format!(" The answers come from {party}."),
        Awaits::Room if total.unsent_bytes > 0 => {
            format!(
                " {subject} did not read fast enough: up to {} waited to be sent.",
                bytes(total.unsent_bytes as f64)
            )
        }
        Awaits::Room if matches!(onward, Onward::Cycle(_)) => {
            format!(" The reader, {party}, does not read.")
        }
        Awaits::Room => format!(" The reader, {party}, does not keep up."),
        Awaits::Lock => format!(" {party} holds a lock on {}.", endpoint.address),
        Awaits::Exit | Awaits::Input | Awaits::Request => format!(" They wait for {party}."),
    };
    text.extend(
        calls_each.map(|calls| format!(" It is asked about {calls} times for each request.")),
    );
    if flow.mean(total.backlog_ns) >= NOTABLE && endpoint.kind == EndKind::Peer && !is_connecting {
        text += &format!(
            " {} had yet to be accepted.",
            mean(flow.mean(total.backlog_ns), "connection")
        );
    }
    if endpoint.is_remote {
        let trip = (total.round_trip_ns > 0)
            .then(|| format!(" A round trip takes {}, and", time(total.round_trip_ns as f64)));
        text += " It is on another host.";
        text.extend(
            trip.map(|trip| {
                format!("{trip} {} sent again.", were(total.retransmissions, "segment"))
            }),
        );
    }
    let name = endpoint.owners.first().map(|own| shorten(&own.name)).unwrap_or_default();
    text + &match onward {
        Onward::NotFollowed => String::new(),
        Onward::Beside(None) => format!(" {name} mostly slept meanwhile."),
        Onward::Beside(Some(activity)) => {
            format!(" {name} spent most of its time {}.", phrase(activity))
        }
        Onward::Cycle(awaits) => {
            let what = match awaits {
                Some(Awaits::Exit) => "for this process to end",
                Some(Awaits::Room) => "for this process to read what it writes",
                Some(_) => "for this process",
                None => "for this process, through the chain above",
            };
            format!(
                " {name} waits in turn {what}. While each waits for the other, that is a deadlock."
            )
        }
        Onward::Followed { service, finding: Some(finding), .. } => {
            let wording = Wording::of(&capture.followed[*service], finding);
            format!(" In {name}: {}", wording.text())
        }
        Onward::Followed {
            sleeps_in: Some(code),
            gist: Gist::Mixed { threads: ..0.5, .. } | Gist::NoWork,
            ..
        } => {
            format!(" {name} mostly sleeps, in {}.", nested(code))
        }
        Onward::Followed { gist: Gist::Mixed { threads: ..0.05, .. } | Gist::NoWork, .. } => {
            format!(
                " {name} was all but idle meanwhile: it waits for a timer or an event of its own."
            )
        }
        Onward::Followed { gist, .. } => format!(" In {name}: {}", verdict::gist(gist)),
    }
}

fn were(count: u64, noun: &str) -> String {
    format!("{} {}", counted(count, noun), if count == 1 { "was" } else { "were" })
}
