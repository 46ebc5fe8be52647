//! Whom the traced processes serve, and whom they wait for.

use super::{Label, ProcessId};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// All the clients of one listener, or one party that is waited for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Endpoint {
    /// The first that was seen with it.
    pub process: ProcessId,
    pub kind: EndKind,
    /// A socket's, or the path of a locked file or a named pipe. Other kinds go by their owner's name, which may be unknown.
    pub address: String,
    /// The processes at the other end, those that matter most first. Clients are never listed.
    pub owners: Vec<Owner>,
    /// No process of this host has the other end.
    pub is_remote: bool,
    /// The limit of open files, if a listener's process was at it while clients waited.
    pub file_limit: Option<u64>,
    /// In order. Only sockets with an address have them.
    pub readings: Vec<Traffic>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EndKind {
    Listener,
    /// A socket that the process connected.
    #[default]
    Peer,
    SocketPair,
    Pipe,
    /// One that a thread opens, and whose other end nobody has open.
    NamedPipe,
    FileLock,
    Child,
    /// A kind that a later release has added.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub pid: u32,
    pub name: String,
}

/// What a thread waits for from the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Awaits {
    /// A client's next request, or the next client.
    Request,
    /// That which a peer owes, or its acceptance of a connection.
    Answer,
    /// For the other end to read what has been written.
    Room,
    /// Data that nobody owes.
    Input,
    /// A child's output or its end.
    Exit,
    Lock,
}

/// The state of an endpoint's connections over a span of time. A time is the sum over the connections
/// that were in that state, and any other figure the greatest that was seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    pub to_ns: u64,
    pub span_ns: u64,
    pub connections: u64,
    /// A request was under way. The backlog is a part of it.
    pub owed_ns: u64,
    pub oldest_ns: u64,
    /// The request had been read, and no thread or epoll watched its connection.
    pub in_hand_ns: u64,
    /// Bytes waited to be read here.
    pub unread_ns: u64,
    pub unread_bytes: u64,
    /// They had waited for 20 ms or more.
    pub stale_ns: u64,
    /// A connection waited to be accepted.
    pub backlog_ns: u64,
    pub backlog_limit: u64,
    /// Attempts to connect that the kernel dropped, as it does when the backlog is full.
    pub dropped: u64,
    /// The other end left bytes in the send queue.
    pub undrained_ns: u64,
    pub unsent_bytes: u64,
    /// Nagle's algorithm held a small write back.
    pub nagle_ns: u64,
    /// The requests that were answered, and how long they had been owed in all.
    pub answers: u64,
    pub answered_ns: u64,
    pub round_trip_ns: u64,
    pub retransmissions: u64,
}

impl Traffic {
    pub fn sums(&mut self) -> [&mut u64; 12] {
        [
            &mut self.span_ns,
            &mut self.owed_ns,
            &mut self.in_hand_ns,
            &mut self.unread_ns,
            &mut self.stale_ns,
            &mut self.backlog_ns,
            &mut self.undrained_ns,
            &mut self.nagle_ns,
            &mut self.answers,
            &mut self.answered_ns,
            &mut self.retransmissions,
            &mut self.dropped,
        ]
    }

    fn peaks(&mut self) -> [&mut u64; 7] {
        [
            &mut self.to_ns,
            &mut self.connections,
            &mut self.oldest_ns,
            &mut self.unread_bytes,
            &mut self.backlog_limit,
            &mut self.unsent_bytes,
            &mut self.round_trip_ns,
        ]
    }

    pub fn join(mut self, mut other: Traffic) -> Traffic {
        for (sum, part) in self.sums().into_iter().zip(other.sums()) {
            *sum = sum.saturating_add(*part);
        }
        for (peak, own) in self.peaks().into_iter().zip(other.peaks()) {
            *peak = (*peak).max(*own);
        }
        self
    }

    /// Its part in a range of time, counted from the start of that.
    pub fn within(mut self, range_ns: &Range<u64>) -> Option<Traffic> {
        let from_ns = self.to_ns.saturating_sub(self.span_ns).max(range_ns.start);
        let to_ns = Some(self.to_ns.min(range_ns.end)).filter(|to_ns| *to_ns > from_ns)?;
        let part = (to_ns - from_ns) as f64 / self.span_ns as f64;
        self.sums().into_iter().for_each(|sum| *sum = (*sum as f64 * part).round() as u64);
        Some(Traffic { to_ns: to_ns - range_ns.start, ..self })
    }
}

impl Endpoint {
    pub fn total(&self) -> Traffic {
        self.readings.iter().copied().fold(Traffic::default(), Traffic::join)
    }

    pub fn is_labelled(&self, label: &Label) -> bool {
        label.0.get(Label::END_ADDRESS) == Some(&self.address)
            && label.word(Label::END_KIND) == Some(self.kind)
    }
}

impl Label {
    const END_KIND: &str = "end";
    const END_ADDRESS: &str = "address";
    const AWAITS: &str = "awaits";
    /// Present if the wait is for one client, and no other.
    pub const ALONE: &str = "alone";

    /// That of a wait on an endpoint.
    pub fn of_wait(kind: EndKind, address: &str, awaits: Awaits) -> Label {
        let word = |value: serde_json::Value| value.as_str().unwrap_or_default().to_owned();
        let entries = [
            (Self::END_KIND, word(serde_json::json!(kind))),
            (Self::END_ADDRESS, address.to_owned()),
            (Self::AWAITS, word(serde_json::json!(awaits))),
        ];
        Label(entries.map(|(name, value)| (name.to_owned(), value)).into())
    }

    pub fn awaits(&self) -> Option<Awaits> {
        self.word(Self::AWAITS)
    }

    fn word<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(serde::de::value::StrDeserializer::<serde::de::value::Error>::new(
            self.0.get(name)?,
        ))
        .ok()
    }
}
