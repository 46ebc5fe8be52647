//! Decides which of the processes that are waited for are recorded too.

use super::endpoints::Endpoints;
use crate::capture::{EndKind, MOST_HOPS, Standing};
use crate::collect::context::Context;
use crate::process::{Selector, owners, procfs};
use crate::sys;
use rustc_hash::FxHashMap;

/// An endpoint is looked up from this many requests or threads that wait for it on average. It is
/// followed from the second, if that is also this share of the requests in flight.
const LEAST_WAITING: [f64; 2] = [0.05, 0.2];
const LEAST_OF_REQUESTS: f64 = 0.25;
const MOST_SERVICES: usize = 6;
/// Of a service with more processes, only those that have our connections are followed.
const MOST_PROCESSES: usize = 256;

/// An endpoint of this host, or not yet known to be of another, with mean numbers.
pub struct Awaited {
    pub id: u32,
    /// The requests or threads that waited for it.
    waiting: f64,
    /// The requests in flight in the service that has it.
    requests: f64,
}

/// Those that were much waited for in the last `span_ns`, the heaviest first. The counts begin anew.
pub fn take_heavy(endpoints: &mut Endpoints, span_ns: u64) -> Vec<Awaited> {
    let (mut in_flight, mut heavy) = (FxHashMap::<u32, f64>::default(), Vec::new());
    for (known, id) in endpoints.all.iter_mut().zip(0..) {
        let waited_ns = std::mem::take(&mut known.waited_ns).into_iter().max().unwrap_or(0);
        let waiting = waited_ns as f64 / span_ns as f64;
        if known.listed.kind == EndKind::Listener {
            *in_flight.entry(known.service).or_default() += waiting;
        } else if waiting >= LEAST_WAITING[0] && !known.listed.is_remote {
            heavy.push((waiting, id, known.service));
        }
    }
    heavy.sort_by(|a, b| b.0.total_cmp(&a.0));
    let requests = |service| in_flight.get(&service).copied().unwrap_or(0.0);
    heavy
        .into_iter()
        .map(|(waiting, id, service)| Awaited { id, waiting, requests: requests(service) })
        .collect()
}

#[derive(Default)]
pub struct Following {
    /// For each service that is followed, its distance from the targets.
    hops: Vec<usize>,
}

impl Following {
    /// Follows the first of `heavy` that deserves it. True if there is one.
    pub fn follow_one(
        &mut self,
        heavy: &[Awaited],
        endpoints: &Endpoints,
        cx: &mut Context,
    ) -> bool {
        let may_follow = cx.options.follow_peers && !matches!(cx.options.selector, Selector::All);
        heavy.iter().filter(|_| may_follow).any(|&Awaited { id, waiting, requests }| {
            let known = &endpoints.all[id as usize];
            // Threads may be few beside the requests that queue behind them.
            let is_large = waiting >= LEAST_WAITING[1].max((LEAST_OF_REQUESTS * requests).min(0.9));
            let pids: Vec<u32> = known.listed.owners.iter().map(|owner| owner.pid).collect();
            is_large && known.listed.kind != EndKind::Child && self.follow(known.service, &pids, cx)
        })
    }

    /// Never the init process, nor those that started us: all that they fork would be recorded too.
    fn follow(&mut self, by: u32, pids: &[u32], cx: &mut Context) -> bool {
        let hops = by.checked_sub(1).map_or(0, |place| self.hops[place as usize]) + 1;
        let Some(&first) = pids.first().filter(|pid| cx.tracker.current(**pid).is_none()) else {
            return false;
        };
        if hops > MOST_HOPS || self.hops.len() >= MOST_SERVICES || procfs::has_ended(first) {
            return false;
        }
        let ours: Vec<u32> = procfs::lineage(std::process::id()).collect();
        if ours.contains(&first) || procfs::is_32_bit(first) {
            return false;
        }
        let mut all = owners::service_of(first);
        // If the targets were forked from the same program, its other processes have other jobs.
        let is_shared =
            all.iter().any(|pid| cx.tracker.current(*pid).is_some() || ours.contains(pid));
        if is_shared || all.len() > MOST_PROCESSES {
            all = pids.iter().copied().filter(|pid| !ours.contains(pid)).collect();
        }
        self.hops.push(hops);
        let (service, from_ns) = (self.hops.len() as u32, sys::now_ns());
        cx.tracker.adopt_as(&all, Standing::Followed { service, by, from_ns });
        true
    }
}
