//! Requests that wait in the kernel: to be accepted, to be read, or for an answer to be sent. Their time is
//! beside the load.

use super::facts::Kind;
use super::judge::Judge;
use super::thresholds::{OF_REQUESTS, WAITING_REQUESTS};
use super::{Evidence, Finding};
use crate::analysis::{Code, View, share};
use crate::capture::{Awaits, Cause, EndKind, Endpoint, WaitReason};
use crate::programs::{Facts, Problem, fact};

/// Any other stall would be its cause, unless no descriptor is left.
pub fn unserved(judge: &Judge, is_explained: bool) -> Option<Finding> {
    let listeners = judge.capture.sockets(EndKind::Listener).into_iter();
    let (listener, flow) = listeners.max_by(|a, b| a.1.queued().total_cmp(&b.1.queued()))?;
    let reads = || {
        judge.idle_waits().filter(|sample| {
            sample.cause == Cause::Wait(WaitReason::Network)
                && judge.end_of(sample).is_some_and(|end| end.1 == Awaits::Request)
                && !judge.is_in_kernel(sample, &["*accept*"])
        })
    };
    // Busy threads are behind for that reason.
    let is_at_work = judge.load_ns > judge.duration_ns / 2
        && flow.mean(flow.total.backlog_ns) < WAITING_REQUESTS;
    if flow.queued() < WAITING_REQUESTS
        || ((is_explained || is_at_work) && listener.file_limit.is_none())
    {
        return None;
    }
    let (tied_threads, site) = (
        share(reads().map(|sample| sample.value).sum(), judge.duration_ns),
        judge.main_site(reads()),
    );
    let tied = (tied_threads >= WAITING_REQUESTS / 2.0)
        .then(|| (tied_threads, site.as_ref().map(Code::from).unwrap_or_default()));
    let facts = Facts::default()
        .flag(fact::THREADS_TIED, tied.is_some())
        .with(fact::FILE_LIMIT, listener.file_limit);
    let advice = judge.advise(listener.process, Problem::Unserved, facts);
    let kind = Kind::Unserved { listener: listener.clone(), flow, tied };
    let finding =
        Finding::new(kind, listener.process, advice, Evidence::at(View::OffCpu, site.as_ref()));
    Some(Finding { cost_ns: flow.total.backlog_ns + flow.total.unread_ns, ..finding })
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
