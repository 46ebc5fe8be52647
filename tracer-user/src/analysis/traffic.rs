//! What the socket census found: the requests in flight, and what each peer owed.

use super::filter::crop;
use super::share;
use super::stacks::Stacks;
use crate::capture::{Awaits, Capture, EndKind, Endpoint, Sample, Traffic};

/// A latency rests on at least so many sightings of a request under way.
const FEWEST_SIGHTINGS: f64 = 10.0;
/// Fewer busy threads, or requests that wait to be read, are none.
const NEXT_TO_NONE: f64 = 0.05;
/// Requests pile up if the last third of the time has this many times those of the first.
const PILING_UP: f64 = 1.5;

/// The traffic of one endpoint or of several, over a whole capture.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Flow {
    pub total: Traffic,
    /// The time that the census covered, and the mean gap between two.
    covered_ns: u64,
    gap_ns: u64,
}

impl Flow {
    /// The mean number of connections behind one of its times.
    pub fn mean(&self, ns: u64) -> f64 {
        share(ns, self.covered_ns)
    }

    pub fn owed(&self) -> f64 {
        self.mean(self.total.owed_ns)
    }

    /// The requests that nobody has begun on.
    pub fn queued(&self) -> f64 {
        self.mean(self.total.unread_ns + self.total.backlog_ns)
    }

    /// Whether most of the time that was owed went by before the connection was accepted.
    pub fn is_connecting(&self) -> bool {
        2 * self.total.backlog_ns > self.total.owed_ns
    }

    /// The mean, of the requests that were answered.
    pub fn latency_ns(&self) -> Option<u64> {
        let Traffic { answers, answered_ns, .. } = self.total;
        // Nor does it tell how long those waited that were answered at once on being accepted.
        let is_known = share(answered_ns, self.gap_ns) >= FEWEST_SIGHTINGS
            && 5 * self.total.backlog_ns <= self.total.owed_ns;
        answered_ns.checked_div(answers).filter(|_| is_known)
    }

    /// Whether clients cannot have been kept waiting for this long: they were there all the time, the census
    /// came often enough, and their oldest request was far younger.
    pub fn rules_out(&self, wait_ns: u64) -> bool {
        self.owed() >= 1.0 && self.oldest_ns().is_some_and(|ns| 2 * (ns + self.gap_ns) < wait_ns)
    }

    /// The kernel does not date the backlog, whose requests may be far older.
    pub fn oldest_ns(&self) -> Option<u64> {
        Some(self.total.oldest_ns)
            .filter(|ns| *ns > 0 && self.mean(self.total.backlog_ns) < NEXT_TO_NONE)
    }
}

impl Capture {
    /// That of several endpoints together.
    pub fn flow<'e>(&self, endpoints: impl IntoIterator<Item = &'e Endpoint>) -> Flow {
        let (mut total, mut readings) = (Traffic::default(), 0);
        for endpoint in endpoints {
            let own = endpoint.total();
            let connections = total.connections + own.connections;
            total = Traffic { connections, ..total.join(own) };
            readings += endpoint.readings.len() as u64;
        }
        let latest = self.endpoints.iter().filter_map(|own| Some(own.readings.last()?.to_ns)).max();
        Flow { total, covered_ns: latest.unwrap_or(0), gap_ns: total.span_ns / readings.max(1) }
    }

    /// Those that have readings, the most owed first.
    pub fn sockets(&self, kind: EndKind) -> Vec<(&Endpoint, Flow)> {
        let own = self.endpoints.iter().filter(|own| own.kind == kind && !own.readings.is_empty());
        let mut all: Vec<_> = own.map(|endpoint| (endpoint, self.flow([endpoint]))).collect();
        all.sort_by_key(|(_, Flow { total, .. })| {
            std::cmp::Reverse((total.owed_ns, total.connections))
        });
        all
    }

    /// `None` if nothing listens, or that is not known.
    pub fn clients(&self) -> Option<Flow> {
        let listeners = self.sockets(EndKind::Listener);
        (!listeners.is_empty()).then(|| self.flow(listeners.iter().map(|own| own.0)))
    }

    /// The place among `followed` of the service that has an endpoint's other end.
    pub fn service_at(&self, endpoint: &Endpoint) -> Option<usize> {
        let pid = endpoint.owners.first()?.pid;
        self.followed.iter().rposition(|service| service.has_pid(pid))
    }

    /// A followed service's capture, from the first slice that was recorded whole.
    pub fn while_followed(&self) -> Capture {
        let mut part = self.clone();
        crop(
            &mut part,
            self.followed_from_ns().next_multiple_of(self.slice_ns.max(1))..self.duration_ns,
        );
        part
    }

    fn piles_up(&self, endpoint: &Endpoint) -> bool {
        let third_ns = self.duration_ns / 3;
        let [early, late] = [0, 2 * third_ns].map(|from_ns| {
            let own = endpoint
                .readings
                .iter()
                .filter_map(|own| own.within(&(from_ns..from_ns + third_ns)));
            share(own.map(|own| own.owed_ns).sum(), third_ns)
        });
        late >= PILING_UP * early + 1.0
    }

    /// Whether a peer holds its requests on purpose, as it does a long poll's: it has read them and has no
    /// work. An unknown program that keeps answering, or falls ever further behind, is slow all the same.
    pub(super) fn is_at_rest(
        &self,
        endpoint: &Endpoint,
        busy_threads: fn(&Capture) -> f64,
    ) -> bool {
        // To open a named pipe for reading is a way to wait for commands, unless clients go unanswered.
        if endpoint.kind == EndKind::NamedPipe {
            return self.clients().is_none_or(|own| own.owed() < 1.0 || own.latency_ns().is_some());
        }
        let Some(service) = self.service_at(endpoint).map(|place| &self.followed[place]) else {
            return false;
        };
        let is_server = service.processes.iter().any(|process| process.server.is_some());
        let owed = self.flow([endpoint]);
        let is_silent = 2 * owed.total.answered_ns < owed.total.owed_ns && !self.piles_up(endpoint);
        endpoint.kind == EndKind::Peer && (is_server || is_silent) && {
            let service = service.while_followed();
            let awaits_others = service.sockets(EndKind::Peer).iter().any(|(peer, flow)| {
                flow.owed() >= NEXT_TO_NONE && !is_server && !service.is_at_rest(peer, busy_threads)
            });
            service.clients().is_some_and(|clients| clients.queued() < NEXT_TO_NONE)
                && !awaits_others
                && busy_threads(&service) < NEXT_TO_NONE
        }
    }
}

impl Stacks<'_> {
    /// The place of a wait's other end among the endpoints, and what is awaited of it.
    pub fn end_of(&self, sample: &Sample) -> Option<(usize, Awaits)> {
        let ends = self.ends.get_or_init(|| {
            let end = |label: &crate::capture::Label| {
                let awaits = label.awaits()?;
                Some((
                    self.capture.endpoints.iter().position(|own| own.is_labelled(label))?,
                    awaits,
                ))
            };
            self.capture.labels.iter().map(end).collect()
        });
        ends[sample.label?.0 as usize]
    }
}
