//! `accept-backlog`: clients have connected, and the server does not take them.

use super::facts::Kind;
use super::judge::Judge;
use super::thresholds::WAITING_REQUESTS;
use super::{Evidence, Finding};
use crate::analysis::{View, share};
use crate::capture::{Awaits, Cause, EndKind, WaitReason};
use crate::programs::{Facts, Problem, fact};

/// Its time is beside the load. Any other stall would be its cause, so ask only where there is none.
pub fn find(judge: &Judge) -> Option<Finding> {
    let listeners = judge.capture.sockets(EndKind::Listener).into_iter();
    let (listener, flow) = listeners.max_by_key(|(_, flow)| flow.total.backlog_ns)?;
    if flow.mean(flow.total.backlog_ns) < WAITING_REQUESTS {
        return None;
    }
    let reads = || {
        judge.idle_waits().filter(|sample| {
            sample.cause == Cause::Wait(WaitReason::Network)
                && judge.end_of(sample).is_some_and(|end| end.1 == Awaits::Request)
                && !judge.is_in_kernel(sample, &["*accept*"])
        })
    };
    let tied_threads = share(reads().map(|sample| sample.value).sum(), judge.duration_ns);
    let facts = Facts::default()
        .with(fact::END_ADDRESS, [&listener.address])
        .flag(fact::THREADS_TIED, tied_threads >= WAITING_REQUESTS);
    let advice = judge.advise(listener.process, Problem::Unaccepted, facts);
    let kind = Kind::Unaccepted { listener: listener.address.clone(), flow, tied_threads };
    let evidence = Evidence::at(View::OffCpu, judge.main_site(reads()).as_ref());
    Some(Finding {
        cost_ns: flow.total.backlog_ns,
        ..Finding::new(kind, listener.process, advice, evidence)
    })
}
