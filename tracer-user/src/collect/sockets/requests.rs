//! Follows each connection from one census to the next, and adds it to its endpoint's traffic.

use super::connection::Connection;
use crate::capture::Traffic;
use stalltrace_common::descriptors::{kind, state, watcher};

/// A send queue that has this much at two censuses in a row is not drained. Less may be on its way.
pub const UNDRAINED_BYTES: u32 = 32 << 10;
const STALE_NS: u64 = 20_000_000;

/// What a connection was at the last census.
#[derive(Clone, Copy, Default)]
pub struct History {
    pub endpoint: u32,
    /// The number of that census, and of the first that saw it.
    censuses: [u32; 2],
    pub is_owed: bool,
    /// Bytes have lain unread for a while.
    pub is_stale: bool,
    /// More has come without an answer, so it carries no requests.
    is_stream: bool,
    segments: [u32; 2],
    retransmissions: u32,
    /// How long it has been owed since its last answer.
    owed_ns: u64,
    age_ns: u64,
    queued: [u32; 2],
}

/// The requests that one census alone saw, on connections that were then closed.
#[derive(Default)]
pub struct Fleeting {
    count: u64,
    ages_ns: u64,
}

impl Fleeting {
    /// Others came and went unseen. On average, a request is seen half way through.
    pub fn add_to(&self, traffic: &mut Traffic) {
        let latency_ns = (2 * self.ages_ns).checked_div(self.count).unwrap_or(0).max(1);
        let answers = self.count * traffic.span_ns.max(latency_ns) / latency_ns;
        traffic.answers += answers;
        traffic.answered_ns += answers * latency_ns.min(traffic.span_ns);
    }
}

impl History {
    pub fn new(endpoint: u32, census: u32) -> History {
        History { endpoint, censuses: [0, census], ..History::default() }
    }

    /// False if this census has been here before.
    pub fn visit(&mut self, census: u32) -> bool {
        std::mem::replace(&mut self.censuses[0], census) != census
    }

    pub fn was_seen_by(&self, census: u32) -> bool {
        self.censuses[0] == census
    }

    /// `traffic` has the time since the last census as its span. `is_new` is false at the first of them,
    /// whose connections have a past.
    pub fn add(&mut self, connection: &Connection, is_new: bool, traffic: &mut Traffic) {
        let (own, span_ns, asker) = (connection.own, traffic.span_ns, connection.asker());
        let [unread, unsent] = own.queued.map(u64::from);
        let is_first = self.censuses[0] == self.censuses[1];
        if is_first && !is_new {
            (self.segments, self.retransmissions) = (own.segments, own.retransmissions);
        }
        let lost = own.retransmissions.saturating_sub(self.retransmissions);
        self.retransmissions = own.retransmissions;
        if own.state == state::LISTENING {
            // A listener that is new to us may be old, as in a service that has just been followed.
            traffic.dropped += if is_first { 0 } else { lost.into() };
            traffic.backlog_ns += unread * span_ns;
            traffic.owed_ns += unread * span_ns;
            traffic.backlog_limit += unsent;
            return;
        }
        let [asked, answered] = [asker, 1 - asker]
            .map(|side| u64::from(own.segments[side].wrapping_sub(self.segments[side])));
        let is_owed = connection.is_owed();
        // A request or an answer may take several segments, and the side with fewer counts.
        let answers =
            answered.min((asked + u64::from(self.is_owed)).saturating_sub(is_owed.into()));
        let answers = answers.max(u64::from(answered > 0 && self.is_owed));
        if answered > 0 {
            traffic.answers += answers;
            traffic.answered_ns += std::mem::take(&mut self.owed_ns);
            self.is_stream = false;
        }
        self.is_stream |= self.is_owed && is_owed && asked > 0 && answered == 0;
        self.is_owed = is_owed && (!self.is_stream || unread > 0);
        if self.is_owed {
            let has_clock = own.kind == kind::TCP && own.segments[asker] > 0;
            self.age_ns = if has_clock { connection.data_age_ns(asker) } else { 0 };
            self.owed_ns +=
                if is_first && (!is_new || self.age_ns > span_ns) { self.age_ns } else { span_ns };
            traffic.owed_ns += span_ns;
            traffic.oldest_ns = traffic.oldest_ns.max(self.age_ns);
            let is_in_hand = unread == 0 && own.watchers[0] == watcher::NOBODY;
            traffic.in_hand_ns += span_ns * u64::from(is_in_hand);
            traffic.backlog_ns += span_ns * u64::from(own.state == state::CONNECTING);
        }
        if connection.is_open() {
            traffic.connections += 1;
            traffic.unread_ns += span_ns * u64::from(unread > 0);
            traffic.unread_bytes += unread;
            self.is_stale = unread > 0
                && if own.kind == kind::TCP { self.age_ns >= STALE_NS } else { self.queued[0] > 0 };
            traffic.stale_ns += span_ns * u64::from(self.is_stale);
            let is_undrained = own.queued[1].min(self.queued[1]) >= UNDRAINED_BYTES;
            traffic.undrained_ns += span_ns * u64::from(is_undrained);
            traffic.unsent_bytes += unsent;
            traffic.nagle_ns += span_ns * u64::from(connection.is_held_by_nagle());
        }
        // The kernel's mark for a round trip that it has yet to measure.
        if own.round_trip_us != u32::MAX {
            traffic.round_trip_ns = traffic.round_trip_ns.max(u64::from(own.round_trip_us) * 1000);
        }
        traffic.retransmissions += u64::from(lost);
        (self.segments, self.queued) = (own.segments, own.queued);
    }

    /// For a connection that the other side has closed. Without an answer, it has given up.
    pub fn note_hangup(&mut self, connection: &Connection) {
        let answers = 1 - connection.asker();
        self.is_owed &= connection.own.segments[answers] != self.segments[answers];
    }

    /// One that is closed has had its answer, for all that is known.
    pub fn close(&self, traffic: &mut Traffic, fleeting: &mut Fleeting) {
        if self.is_owed && self.age_ns > 0 && self.censuses[0] == self.censuses[1] {
            (fleeting.count, fleeting.ages_ns) =
                (fleeting.count + 1, fleeting.ages_ns + self.age_ns);
        } else if self.is_owed && self.age_ns > 0 {
            traffic.answers += 1;
            traffic.answered_ns += self.owed_ns;
        }
    }
}
