//! Requests that wait in the kernel: to be accepted, to be read, or for an answer to be sent. Their time is
//! beside the load.

use super::facts::{Kind, Sleepers};
use super::judge::Judge;
use super::thresholds::{BRIEF_SLEEP_NS, MOSTLY, OF_REQUESTS, SLOW_PEER_NS, WAITING_REQUESTS};
use super::{Evidence, Finding};
use crate::analysis::{View, share};
use crate::capture::{Cause, EndKind, Endpoint, Label, Sample, WaitReason};
use crate::programs::{Facts, Problem, fact};

/// Any other stall would be its cause, unless no descriptor is left.
pub fn unserved(judge: &Judge, is_explained: bool) -> Option<Finding> {
    let listeners = judge.capture.sockets(EndKind::Listener).into_iter();
    let (listener, flow) = listeners.max_by(|a, b| a.1.queued().total_cmp(&b.1.queued()))?;
    // Busy threads are behind for that reason.
    let is_at_work =
        judge.is_busy_enough(&flow) && flow.mean(flow.total.backlog_ns) < WAITING_REQUESTS;
    if flow.queued() < WAITING_REQUESTS
        || ((is_explained || is_at_work) && listener.file_limit.is_none())
    {
        return None;
    }
    let is_backlog = flow.total.backlog_ns >= flow.total.unread_ns;
    // The census takes a CPU from a brisk loop, and so finds requests unread that have only just come.
    if !is_backlog && is_brisk(judge) && flow.oldest_ns().is_none_or(|ns| ns < SLOW_PEER_NS) {
        return None;
    }
    let sleepers = sleepers(judge, is_backlog);
    let facts = Facts::default()
        .flag(fact::THREADS_TIED, sleepers.as_ref().is_some_and(|own| own.are_tied))
        .flag(fact::UNWATCHED, sleepers.is_some() && !is_backlog)
        .with(fact::FILE_LIMIT, listener.file_limit);
    let advice = judge.advise(listener.process, Problem::Unserved, facts);
    let kind = Kind::Unserved { listener: listener.clone(), flow, sleepers };
    let finding = Finding::new(kind, listener.process, advice, Evidence::at(View::OffCpu, None));
    Some(Finding { cost_ns: flow.total.backlog_ns + flow.total.unread_ns, ..finding })
}

fn is_brisk(judge: &Judge) -> bool {
    let polls = judge.idle_waits().filter(|own| own.cause == Cause::Wait(WaitReason::Poll));
    let (ns, waits) = polls.fold((0, 0), |sum, own| (sum.0 + own.value, sum.1 + own.count));
    ns.checked_div(waits).is_some_and(|ns| ns < BRIEF_SLEEP_NS)
}

/// A backlog that stays full is the symptom of something else, and a longer one would not help.
pub fn overflow(judge: &Judge) -> Option<Finding> {
    /// The kernel sends a lost request to connect again after this time, or later.
    const RETRY_NS: u64 = 1_000_000_000;
    let listeners = judge.capture.sockets(EndKind::Listener).into_iter();
    let (listener, flow) = listeners.max_by_key(|(_, flow)| flow.total.dropped)?;
    let cost_ns = flow.total.dropped.saturating_mul(RETRY_NS);
    let has_room = flow.mean(flow.total.backlog_ns) < MOSTLY * flow.total.backlog_limit as f64;
    (has_room && flow.mean(cost_ns) >= WAITING_REQUESTS).then(|| {
        let advice = judge.advise(listener.process, Problem::Overflow, Facts::default());
        let kind = Kind::Overflow { listener: listener.clone(), flow };
        let evidence = Evidence::at(View::OffCpu, None);
        Finding { cost_ns, ..Finding::new(kind, listener.process, advice, evidence) }
    })
}

/// Those that waited for one client each, or else where most of the others slept.
fn sleepers(judge: &Judge, is_backlog: bool) -> Option<Sleepers> {
    let is_tied = |sample: &&Sample| {
        sample.label.is_some_and(|label| judge.capture[label].0.contains_key(Label::ALONE))
    };
    let polls = |sample: &&Sample| {
        sample.cause == Cause::Wait(WaitReason::Poll) && (!is_backlog || sample.count > 1)
    };
    let of = |samples: Vec<&Sample>, are_tied| {
        let (ns, waits): (u64, u64) =
            samples.iter().fold((0, 0), |sum, own| (sum.0 + own.value, sum.1 + own.count));
        let (threads, code) = (share(ns, judge.duration_ns), judge.place_of(samples.into_iter())?);
        (threads >= WAITING_REQUESTS).then(|| Sleepers {
            threads,
            code,
            are_tied,
            wait_ns: ns / waits.max(1),
        })
    };
    of(judge.idle_waits().filter(is_tied).collect(), true)
        .or_else(|| of(judge.idle_waits().filter(polls).collect(), false))
}

/// On another host, what is held may wait for the network rather than for a delayed acknowledgement, and the
/// remedy is the same.
pub fn held_by_nagle(judge: &Judge) -> Option<Finding> {
    let totals = judge.capture.endpoints.iter().map(|own| (own, own.total()));
    let (endpoint, total): (&Endpoint, _) = totals.max_by_key(|(_, total)| total.nagle_ns)?;
    let flow = judge.capture.flow([endpoint]);
    let is_large = flow.mean(total.nagle_ns) >= WAITING_REQUESTS
        && share(total.nagle_ns, total.owed_ns.max(1)) >= OF_REQUESTS[0];
    // A stream loses nothing by it.
    (is_large && total.answers > 0).then(|| {
        let advice = judge.advise(endpoint.process, Problem::Nagle, Facts::default());
        let kind = Kind::Nagle { endpoint: endpoint.clone(), flow };
        Finding {
            cost_ns: total.nagle_ns,
            ..Finding::new(kind, endpoint.process, advice, Evidence::at(View::OffCpu, None))
        }
    })
}
