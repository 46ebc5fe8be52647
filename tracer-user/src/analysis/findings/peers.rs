//! `peer-wait` and `slow-client`: the work waits for another process, and the chain goes on in that.

use super::edges::Edges;
use super::facts::{Culprit, End, Kind, Onward, Step};
use super::incidents::Incident;
use super::judge::{Judge, timed};
use super::thresholds::{
    MANY_CALLS, MOSTLY, NEARLY_ALL, NOTABLE, OF_REQUESTS, SLOW_PEER_NS, WAITING_REQUESTS,
};
use super::{Evidence, Finding};
use crate::analysis::load::Topic;
use crate::analysis::{Analysis, View, heaviest, share};
use crate::capture::{
    Awaits, Cause, EndKind, Endpoint, ProcessId, Sample, StackId, Standing, WaitReason,
};
use crate::programs::{Advice, Facts, Problem, fact};
use rustc_hash::FxHashMap;

/// A round trip that is this share of the latency, or resent segments for this share of the answers, put the
/// time on the network.
const NETWORKS_SHARE: [f64; 2] = [0.5, 0.02];

impl Judge<'_> {
    pub fn end(&self, (place, awaits): (usize, Awaits)) -> End {
        let endpoint = &self.capture.endpoints[place];
        let onward =
            self.onward.borrow_mut().entry(place).or_insert_with(|| self.follow(endpoint)).clone();
        let flow = self.capture.flow([endpoint]);
        let calls_each =
            self.clients.and_then(|own| flow.total.answers.checked_div(own.total.answers));
        let calls_each =
            calls_each.filter(|calls| *calls >= MANY_CALLS && endpoint.kind == EndKind::Peer);
        End { endpoint: endpoint.clone(), awaits, flow, calls_each, onward }
    }

    /// Only what the processes that have our connections spend their time on explains our wait.
    fn follow(&self, endpoint: &Endpoint) -> Onward {
        let has = |pid: u32| endpoint.owners.iter().any(|owner| owner.pid == pid);
        let Some(service) = self.capture.service_at(endpoint) else {
            return match self.route.waiting_pids.iter().any(|pid| has(*pid)) {
                true => Onward::Cycle(None),
                false => self.beside(endpoint),
            };
        };
        let capture = self.capture.followed[service].while_followed();
        let analysis = Analysis::new(&capture);
        let own = self.capture.processes.iter().map(|process| process.pid);
        let waiting_pids: Vec<u32> = self.route.waiting_pids.iter().copied().chain(own).collect();
        let findings = (self.route.search)(&analysis, &mut analysis.episodes(), &waiting_pids);
        let mut ours =
            analysis.parts_where(|sample| has(capture[capture[sample.thread].process].pid));
        // A process for each connection may have come and gone since.
        if ours.iter().map(|part| part.ns).sum::<u64>() < capture.duration_ns / 100 {
            ours = analysis.load_parts();
        }
        let explains = |finding: &&Finding| {
            let topics = finding.chain.iter().map(|step| step.activity.topic);
            let topics: Vec<_> =
                topics.chain(finding.symptoms.iter().map(|own| own.part.topic)).collect();
            let own = ours
                .iter()
                .filter(|part| topics.contains(&part.topic))
                .map(|part| part.share)
                .sum();
            let part = if finding.chain.is_empty() { finding.share.unwrap_or(0.0) } else { own };
            part >= NOTABLE && finding.kind != Kind::Unexplained
        };
        let finding = findings.iter().find(explains).cloned().map(Box::new);
        let sleeps =
            analysis.idle_waits().filter(|own| own.cause == Cause::Wait(WaitReason::Sleep));
        let sleeps_in = analysis.place_of(sleeps).filter(|_| capture.threads.len() == 1);
        Onward::Followed { service, gist: analysis.gist(), sleeps_in, finding }
    }

    /// For an end that is no followed service's. It may be another of these processes.
    fn beside(&self, endpoint: &Endpoint) -> Onward {
        let (capture, waiter) = (self.capture, self.capture[endpoint.process].pid);
        if !endpoint.owners.first().is_some_and(|own| capture.has_pid(own.pid)) {
            return Onward::NotFollowed;
        }
        let is_its = |sample: &Sample| {
            let pid = capture[capture[sample.thread].process].pid;
            endpoint.owners.iter().any(|own| own.pid == pid)
        };
        let ends = self
            .samples(View::OffCpu)
            .filter(|own| is_its(own.0))
            .filter_map(|(own, ns)| Some((self.end_of(own)?, ns)));
        let back = ends.filter(|((place, awaits), _)| {
            let is_waiters = capture.endpoints[*place].owners.iter().any(|own| own.pid == waiter);
            is_waiters && !matches!(awaits, Awaits::Request | Awaits::Input)
        });
        match heaviest(back.map(|((_, awaits), ns)| (awaits, ns))) {
            Some((awaits, ns)) if share(ns, self.duration_ns) >= MOSTLY => {
                Onward::Cycle(Some(awaits))
            }
            _ => {
                let idle_ns =
                    self.idle_waits().filter(|own| is_its(own)).map(|own| own.value).sum();
                let heaviest =
                    self.parts_where(is_its).into_iter().next().filter(|part| part.ns >= idle_ns);
                Onward::Beside(heaviest.map(|part| self.activity(part.topic)))
            }
        }
    }

    /// Adds what the remedies may know of the other end.
    pub fn with_end(&self, facts: Facts, end: &End) -> Facts {
        let End { endpoint, awaits, flow, calls_each, onward } = end;
        let (owner, total) = (endpoint.owners.first(), flow.total);
        let is_networks =
            flow.latency_ns().is_some_and(|ns| share(total.round_trip_ns, ns) >= NETWORKS_SHARE[0])
                || share(total.retransmissions, total.answers.max(1)) >= NETWORKS_SHARE[1];
        let port = endpoint
            .address
            .rsplit_once(':')
            .map(|own| own.1)
            .filter(|own| endpoint.is_remote && own.parse::<u16>().is_ok());
        let state = match onward {
            Onward::NotFollowed => None,
            Onward::Beside(_) => Some("target"),
            Onward::Cycle(_) => Some("cycle"),
            Onward::Followed { .. } => Some("followed"),
        };
        facts
            .with(fact::AWAITS, [format!("{awaits:?}").to_lowercase()])
            .with(fact::END_KIND, [format!("{:?}", endpoint.kind).to_lowercase()])
            .with(fact::END_ADDRESS, Some(&endpoint.address).filter(|own| !own.is_empty()))
            .with(fact::END_NAME, owner.map(|own| &own.name))
            .with(fact::END_PID, owner.map(|own| own.pid))
            .flag(
                fact::CHATTY,
                calls_each.is_some() && flow.latency_ns().is_none_or(|ns| ns < SLOW_PEER_NS),
            )
            .flag(
                fact::END_IDLE,
                matches!(onward, Onward::Followed { finding: None, .. }) && !endpoint.is_remote,
            )
            .flag(fact::UNACCEPTED, endpoint.kind == EndKind::Peer && flow.is_connecting())
            .with(fact::END_PORT, port)
            .with(fact::END_STATE, state)
            .flag(fact::NETWORK, endpoint.is_remote && is_networks)
    }

    /// Adds the process that is not traced, if one holds a step's lock or ends its waits.
    pub fn with_outsider(&self, facts: Facts, step: &Step) -> Facts {
        let outsider = match step.culprit {
            Some(Culprit::Thread { thread: Some(thread), .. }) => {
                Some(&self.capture[self.capture[thread].process])
            }
            _ => None,
        };
        let outsider = outsider.filter(|own| own.standing == Standing::Outsider);
        facts
            .with(fact::END_NAME, outsider.map(|own| &own.name))
            .with(fact::END_PID, outsider.map(|own| own.pid))
    }

    /// Whether most of a part's time is in writes to a terminal.
    pub fn is_on_terminal(&self, topic: Topic) -> bool {
        let writes = self.samples_of(topic).filter(|own| self.is_in_kernel(own, &["*tty_write"]));
        share(writes.map(|own| own.value).sum(), self.time_of(topic)) >= MOSTLY
    }

    /// The remedy is the root's, if that is more than a symptom.
    pub fn advise_on(
        &self,
        process: ProcessId,
        problem: Problem,
        facts: Facts,
        end: &End,
    ) -> Advice {
        let own = self.advise(process, problem, self.with_end(facts, end));
        match &end.onward {
            Onward::Followed { finding: Some(root), .. } if end.has_cause() => root.advice.clone(),
            _ => own,
        }
    }
}

impl End {
    /// Whether the other end is in trouble itself. That it sleeps or runs only says where its time goes.
    pub fn has_cause(&self) -> bool {
        let Onward::Followed { finding: Some(finding), .. } = &self.onward else { return false };
        !finding.is_secondary && !matches!(finding.kind, Kind::Wait { .. })
    }
}

/// A wait for a child is behind the lock, the disk, the stop or the lack of CPUs that holds the child up.
pub fn infer(judge: &Judge, edges: &mut Edges) {
    for (topic, ns) in judge.parts() {
        let end = judge
            .main_end(topic)
            .filter(|end| judge.capture.endpoints[end.0].kind == EndKind::Child);
        if let Some(End { onward: Onward::Beside(Some(doing)), .. }) = end.map(|end| judge.end(end))
            && matches!(
                doing.topic,
                Topic::Lock(_) | Topic::Disk(_) | Topic::Stopped | Topic::Queue
            )
        {
            edges.infer(topic, doing.topic, ns);
        }
    }
}

/// For threads that wait for one. `None` if that is as any service waits for its peers.
pub fn of_threads(judge: &Judge, incident: &Incident, topic: Topic, end: End) -> Option<Finding> {
    let (process, own_ns) = (judge.process_of(topic), judge.time_of(topic));
    let behind_ns = incident.behind(topic).map(|member| member.ns).sum::<u64>() - own_ns;
    let answers = judge.clients.map(|own| own.total.answers).filter(|count| *count > 0);
    let are_queued = behind_ns >= own_ns || judge.are_requests_queued();
    let is_slow = answers.is_some_and(|count| own_ns / count >= SLOW_PEER_NS)
        || share(in_slow_calls_ns(judge, topic), own_ns) >= MOSTLY;
    // Where clients are served, a few threads that wait beside them hold none of them up.
    let is_aside =
        answers.is_some() && judge.clients.is_some_and(|own| own.total.owed_ns < own_ns / 4);
    let is_usual = end.awaits == Awaits::Answer && !end.has_cause() && !are_queued && !is_slow;
    if is_usual || (is_aside && end.awaits != Awaits::Room) {
        return None;
    }
    let site = judge.main_site(judge.samples_of(topic));
    let facts = judge
        .with_samples(judge.facts_at(process, site.as_ref()), &timed(judge.samples_of(topic)))
        .flag(fact::OTHERS_QUEUE, are_queued);
    let advice = judge.advise_on(process, Problem::Peer, facts, &end);
    Some(Finding::new(
        Kind::Peer(Box::new(end)),
        process,
        advice,
        Evidence::at(View::Load, site.as_ref()),
    ))
}

/// Each stack is judged alone, since a request may make any number of quick calls beside its slow one.
fn in_slow_calls_ns(judge: &Judge, topic: Topic) -> u64 {
    let mut sums = FxHashMap::<StackId, (u64, u64)>::default();
    for sample in judge.waits_of(topic) {
        let (ns, count) = sums.entry(sample.stack).or_default();
        (*ns, *count) = (*ns + sample.value, *count + sample.count);
    }
    sums.values().filter(|(ns, count)| ns / count.max(&1) >= SLOW_PEER_NS).map(|own| own.0).sum()
}

/// For the requests that an event loop has passed on, and for which no thread waits. Each finding's time
/// is beside the load. A known server tells its own waits.
pub fn of_requests(judge: &Judge) -> Vec<Finding> {
    let capture = judge.capture;
    let blocked_ns = |place| {
        let own = judge
            .load_items()
            .filter(|item| judge.end_of(item.sample).is_some_and(|end| end.0 == place));
        own.map(|item| item.sample.value).sum::<u64>()
    };
    let peers = capture
        .endpoints
        .iter()
        .enumerate()
        .filter(|(_, own)| own.kind == EndKind::Peer && !judge.tables(own.process).is_server());
    let mut owed: Vec<_> = peers.map(|(place, own)| (place, own.total().owed_ns)).collect();
    owed.retain(|(place, ns)| *ns > 0 && *ns >= 2 * blocked_ns(*place) && !judge.at_rest[*place]);
    let owed_ns = owed.iter().map(|own| own.1).sum();
    let in_flight_ns = judge.clients.map_or(owed_ns, |own| own.total.owed_ns);
    let unexplained_ns = in_flight_ns.saturating_sub(judge.load_ns);
    let waited_ns = unexplained_ns.min(owed_ns);
    // A pool's few connections may keep any number of requests waiting.
    let is_taken = |place: usize| {
        capture.endpoints[place].total().connections as f64 * NEARLY_ALL
            <= capture.flow([&capture.endpoints[place]]).owed()
    };
    let is_small =
        share(waited_ns, in_flight_ns) < OF_REQUESTS[0] && !owed.iter().any(|own| is_taken(own.0));
    if is_small || share(waited_ns, judge.duration_ns) < WAITING_REQUESTS {
        return Vec::new();
    }
    let finding = |(place, ns): (usize, u64)| {
        let (end, cost_ns) =
            (judge.end((place, Awaits::Answer)), (share(ns, owed_ns) * waited_ns as f64) as u64);
        let answers =
            judge.clients.map_or(u64::MAX, |own| own.total.answers).min(end.flow.total.answers);
        let is_slow = end.has_cause() || ns / answers.max(1) >= SLOW_PEER_NS;
        (is_slow
            && (share(cost_ns, in_flight_ns) >= OF_REQUESTS[1]
                || (is_taken(place) && end.flow.total.answers > 0)))
            .then(|| {
                let process = end.endpoint.process;
                // With all its connections taken, the other requests in flight wait for one.
                let is_pool = is_taken(place) && unexplained_ns >= owed_ns + owed_ns / 2;
                let cost_ns = if is_pool {
                    (share(ns, owed_ns) * unexplained_ns as f64) as u64
                } else {
                    cost_ns
                };
                let advice = judge.advise_on(
                    process,
                    Problem::Peer,
                    Facts::default().flag(fact::OTHERS_QUEUE, is_pool),
                    &end,
                );
                let evidence = Evidence::at(View::OffCpu, None);
                Finding {
                    cost_ns,
                    ..Finding::new(Kind::Peer(Box::new(end)), process, advice, evidence)
                }
            })
    };
    owed.into_iter().filter_map(finding).collect()
}
