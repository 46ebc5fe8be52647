//! The socket census: who is owed an answer, and by whom. It visits the traced processes' descriptors
//! some twenty times a second, or as often as its part of the budget pays for.

mod blocked;
mod connection;
mod endpoints;
mod ends;
mod following;
mod requests;

use super::context::Context;
use super::output::Output;
use super::schedule::{Schedule, timed};
use super::waits::sleeping_stacks::SleepingStacks;
use crate::budget::{DEFAULT_BUDGET, SOCKETS};
use crate::capture::{ProcessId, Traffic};
use crate::observation::Observation;
use crate::sys;
use connection::Connection;
use endpoints::Endpoints;
use ends::{Descriptors, Ends, Open};
use following::Following;
use requests::{Fleeting, History, UNDRAINED_BYTES};
use rustc_hash::FxHashMap;
use stalltrace_common::descriptors::{Descriptor, kind, state};

/// The mean gap between two censuses, unless they cost too much for that.
const SHORTEST_GAP_NS: u64 = 40_000_000;
/// A recording begins with the allowance of this much time, and can save no more.
const SAVINGS_NS: f64 = 3e9;
/// Whom to follow is decided from this much time.
const REVIEW_NS: u64 = 250_000_000;
/// The pause after a search of the host is so many times its cost, once the first few are done.
const PAUSE_PER_SEARCH: u64 = 1000;
const FREE_SEARCHES: u32 = 8;

#[derive(Default)]
pub struct Sockets {
    pub schedule: Schedule,
    review: Schedule,
    searches: (u32, Schedule),
    /// The time whose allowance has been spent.
    paid_until_ns: u64,
    cpus: usize,
    censuses: u32,
    /// By service and inode.
    histories: FxHashMap<(u32, u64), History>,
    /// The first census of each service.
    first_censuses: FxHashMap<u32, u32>,
    descriptors: Descriptors,
    endpoints: Endpoints,
    ends: Ends,
    following: Following,
}

impl Sockets {
    pub fn new(start_ns: u64) -> Sockets {
        let schedule = || Schedule { last_ns: start_ns, gap_ns: 0 };
        Sockets {
            schedule: schedule(),
            cpus: sys::online_cpu_count(),
            review: Schedule { gap_ns: REVIEW_NS, ..schedule() },
            ..Sockets::default()
        }
    }

    /// Call it while the threads' records are fresh.
    pub fn take_census(
        &mut self,
        (now_ns, thinning): (u64, u64),
        stacks: &mut SleepingStacks,
        cx: &mut Context,
    ) {
        let span_ns = now_ns.saturating_sub(self.schedule.restart(now_ns));
        let ((), cost_ns) = timed(|| {
            self.read(now_ns, span_ns, cx);
            self.ends.sample((&self.descriptors, span_ns), &mut self.endpoints, stacks, cx);
        });
        let budget = cx.options.budget.unwrap_or(DEFAULT_BUDGET) / thinning as f64;
        let share = SOCKETS * budget * self.cpus.min(4) as f64;
        let earned_ns = (cost_ns as f64 / share) as u64;
        self.paid_until_ns =
            self.paid_until_ns.max(now_ns.saturating_sub(SAVINGS_NS as u64)) + earned_ns;
        // The more of the savings is spent, the nearer the gap comes to what pays for a census.
        let spent = 1.0 - now_ns.saturating_sub(self.paid_until_ns) as f64 / SAVINGS_NS;
        let gap_ns = (earned_ns as f64 * spent).max(SHORTEST_GAP_NS as f64);
        // A steady beat could fall into step with the requests.
        self.schedule.gap_ns = (gap_ns * (0.5 + fastrand::f64())) as u64;
    }

    /// Looks up the ends that are much waited for. True if one of them is now followed.
    pub fn review(&mut self, cx: &mut Context) -> bool {
        let now_ns = self.schedule.last_ns;
        let (count, pause) = &mut self.searches;
        // Where censuses are costly, the next may be far off.
        let is_due =
            self.review.is_due(now_ns + self.schedule.gap_ns) && now_ns > self.review.last_ns;
        let mut heavy = Vec::new();
        if is_due {
            self.endpoints.check_file_limits(&mut cx.out);
            heavy =
                following::take_heavy(&mut self.endpoints, now_ns - self.review.restart(now_ns));
        }
        let unknown = heavy.iter().find(|own| !self.endpoints.all[own.id as usize].owed.is_empty());
        let has_sought = !self.ends.sought.is_empty();
        if (has_sought || unknown.is_some()) && (*count < FREE_SEARCHES || pause.is_due(now_ns)) {
            let ((), cost_ns) = timed(|| {
                if has_sought {
                    self.ends.search_host(&cx.tracker);
                }
                if let Some(unknown) = unknown {
                    self.endpoints.find_owners(unknown.id, &mut cx.out);
                }
            });
            if cost_ns * PAUSE_PER_SEARCH > REVIEW_NS {
                *count += 1;
                *pause = Schedule { last_ns: now_ns, gap_ns: cost_ns * PAUSE_PER_SEARCH };
            }
        }
        self.following.follow_one(&heavy, &self.endpoints, cx)
    }

    fn read(&mut self, to_ns: u64, span_ns: u64, cx: &mut Context) {
        let Some(reader) = &cx.probes.descriptors else { return };
        self.censuses += 1;
        self.endpoints.all.iter_mut().for_each(|known| known.owed.clear());
        self.descriptors.retain(|pid, _| cx.tracker.current(*pid).is_some());
        let blank = Traffic { to_ns, span_ns, ..Traffic::default() };
        let (mut sums, tick_ns) =
            (Sums { blank, by_endpoint: FxHashMap::default() }, sys::tick_ns());
        for process in cx.tracker.live() {
            let (Some(tid), Some(service)) = (process.live_thread(), process.standing.service())
            else {
                continue;
            };
            let (pid, place) = (process.pid, (cx.out.process(process), service));
            let is_later =
                *self.first_censuses.entry(service).or_insert(self.censuses) != self.censuses;
            let mut open = self.descriptors.remove(&pid).unwrap_or_default();
            open.clear();
            reader.read(&cx.maps, pid, tid, |own| {
                let connection = Connection { own, tick_ns };
                let history =
                    self.count(&connection, Visit { pid, place, is_later }, &mut sums, &mut cx.out);
                open.push(summary(&connection, history));
            });
            self.descriptors.insert(pid, open);
        }
        for (_, closed) in self.histories.extract_if(|_, own| !own.was_seen_by(self.censuses)) {
            let (sum, fleeting) = sums.of(closed.endpoint);
            closed.close(sum, fleeting);
        }
        for (id, (mut sum, fleeting)) in sums.by_endpoint {
            fleeting.add_to(&mut sum);
            self.endpoints.all[id as usize].waited_ns[0] += sum.owed_ns;
            cx.out.push(Observation::Traffic(id, sum));
        }
    }

    /// Adds a socket to its endpoint, and returns its history. Other descriptors have neither.
    fn count(
        &mut self,
        connection: &Connection,
        Visit { pid, place, is_later }: Visit,
        sums: &mut Sums,
        out: &mut Output,
    ) -> Option<History> {
        let (own, service) = (connection.own, place.1);
        if !connection.has_address() {
            self.histories.get_mut(&(service, own.inodes[0]))?.note_hangup(connection);
            return None;
        }
        let history = self.histories.entry((service, own.inodes[0])).or_insert_with(|| {
            let listener =
                (own.is_accepted != 0).then(|| self.endpoints.listener(service, connection));
            let new = || self.endpoints.id(place, connection.kind(), connection.title(), out);
            History::new(listener.flatten().unwrap_or_else(new), self.censuses)
        });
        // Several processes or descriptors may have one socket.
        if history.visit(self.censuses) {
            history.add(connection, is_later, &mut sums.of(history.endpoint).0);
        }
        let known = &mut self.endpoints.all[history.endpoint as usize];
        if own.state == state::LISTENING && own.queued[0] > 0 {
            known.unaccepted_by = Some(pid);
        }
        // A thread that waits for it shows what a unix socket's counters do not.
        if history.is_owed || own.queued[1] > 0 || known.waited_ns[1] > 0 {
            known.note_owed(pid, own);
        }
        Some(*history)
    }
}

/// The process whose descriptors are being read.
struct Visit {
    pid: u32,
    /// With its service.
    place: (ProcessId, u32),
    /// An earlier census has read that service.
    is_later: bool,
}

/// The traffic that one census finds.
struct Sums {
    blank: Traffic,
    by_endpoint: FxHashMap<u32, (Traffic, Fleeting)>,
}

impl Sums {
    fn of(&mut self, endpoint: u32) -> &mut (Traffic, Fleeting) {
        self.by_endpoint.entry(endpoint).or_insert((self.blank, Fleeting::default()))
    }
}

fn summary(connection: &Connection, history: Option<History>) -> Open {
    let own: &Descriptor = connection.own;
    // A thread that is found reading may have asked again since.
    let is_lively = own.kind == kind::TCP && own.segments[1] > 0 && own.data_ticks[1] <= 1;
    Open {
        number: own.number,
        kind: connection.kind(),
        endpoint: history.map(|own| own.endpoint),
        is_listening: own.state == state::LISTENING || connection.has_datagrams(),
        is_owed: is_lively || connection.is_owed(),
        is_connecting: own.state == state::CONNECTING,
        is_undrained: own.queued[1] >= UNDRAINED_BYTES,
        is_stale: history.is_some_and(|own| own.is_stale),
        inode: own.inodes[usize::from(own.kind != kind::PIPE)],
        holder: (own.other_pid, own.is_exclusive != 0),
    }
}
