//! A finding in JSON: its words, and its facts.

use super::words::Wording;
use crate::analysis::findings::{Culprit, End, Kind, Onward, Step};
use crate::analysis::{Code, Finding, LockRow, Topic};
use crate::capture::{Capture, Cause, ThreadId, WaitReason};
use serde_json::{Value, json};

pub fn to_json(capture: &Capture, finding: &Finding, locks: &[LockRow]) -> Value {
    let (evidence, wording) = (&finding.evidence, Wording::of(capture, finding));
    let lock = locks.iter().find(|row| Some(row.id) == evidence.lock).map(|row| &row.name);
    let commands = finding.advice.0.iter().flat_map(|step| {
        let command = |text| json!({"text": text, "run_in": step.run_in.name(), "risk": step.risk});
        step.commands.iter().map(command)
    });
    let symptoms = finding.symptoms.iter().map(
        |own| json!({"class": own.part.class.name(), "name": own.part.name, "ns": own.part.ns}),
    );
    let work = finding.work.or_else(|| finding.chain.first()?.work);
    json!({
        "id": finding.id(), "share": finding.share, "ns": finding.takes_time().then_some(finding.cost_ns),
        "headline": wording.headline, "text": wording.text(),
        "advice": finding.advice.to_string(), "commands": commands.collect::<Vec<_>>(),
        "chain": chain(capture, finding), "symptoms": symptoms.collect::<Vec<_>>(),
        "statement": work.map(|work| &capture[work.statement]),
        "evidence": {"view": evidence.view.name(), "site": evidence.site, "lock": lock},
    })
}

fn link(kind: &str, name: Option<&str>, pid: Option<u32>, site: Option<&Code>, ns: u64) -> Value {
    let site = site.and_then(|code| code.0.first());
    json!({"kind": kind, "name": name, "pid": pid, "site": site, "ns": ns})
}

/// From the first waiter to the root.
fn chain(capture: &Capture, finding: &Finding) -> Vec<Value> {
    let thread = |id: ThreadId, code: Option<&Code>, ns| {
        link("thread", Some(&capture[id].name), Some(capture[capture[id].process].pid), code, ns)
    };
    let mut links = Vec::new();
    // A step's waiters have a link of their own unless they are the culprit of the step before.
    let mut is_named = false;
    for step @ Step { code, time, .. } in &finding.chain {
        let ns = time.value;
        links.extend((!is_named).then(|| thread(step.thread, code.as_ref(), ns)));
        links.extend(step.activity.lock.iter().map(|group| {
            link(
                "lock",
                Some(&group.name),
                Some(capture[capture[group.locks[0]].process].pid),
                None,
                ns,
            )
        }));
        let mut code = code;
        if let (Topic::Disk(_), Kind::Disk { caller, queue: Some(_), .. }) =
            (step.activity.topic, &finding.kind)
        {
            links.push(link("thread", None, None, caller.as_ref(), ns));
            code = caller;
        }
        is_named = matches!(step.culprit, Some(Culprit::Thread { .. } | Culprit::Session { .. }));
        links.extend(step.culprit.as_ref().and_then(|culprit| match culprit {
            Culprit::Thread { thread: id, code, share, .. } => {
                let ns = (ns as f64 * share) as u64;
                let several = || link("thread", None, None, Some(code), ns);
                Some(id.map_or_else(several, |id| thread(id, Some(code), ns)))
            }
            Culprit::Running { thread: id, code } => Some(thread(*id, code.as_ref(), ns)),
            Culprit::Session { blocker, .. } => {
                let session = &capture[blocker.session];
                Some(link(
                    "session",
                    Some(&session.title()),
                    Some(session.pid),
                    None,
                    blocker.wait_ns.min(ns),
                ))
            }
            Culprit::Process { name, pid } => Some(link("process", Some(name), *pid, None, ns)),
            Culprit::Disk { file } => Some(link("disk", file.as_deref(), None, code.as_ref(), ns)),
            Culprit::Timer => Some(link("timer", None, None, code.as_ref(), ns)),
            Culprit::Peer => Some(link("peer", None, None, code.as_ref(), ns)),
            Culprit::End(_)
            | Culprit::Readers
            | Culprit::StuckReader
            | Culprit::Exited
            | Culprit::StayedInParent => None,
        }));
    }
    if let Some(End { endpoint, onward, .. }) = finding.end() {
        let (ns, owner) = (finding.cost_ns, endpoint.owners.first());
        let waiter = &capture[finding.process];
        links.extend(
            links
                .is_empty()
                .then(|| link("process", Some(&waiter.name), Some(waiter.pid), None, ns)),
        );
        links.push(match owner {
            Some(owner) => link("process", Some(&owner.name), Some(owner.pid), None, ns),
            None => link("peer", Some(&endpoint.address), None, None, ns),
        });
        if let Onward::Followed { service, finding: Some(next), .. } = onward {
            let next = chain(&capture.followed[*service], next);
            links.extend(next.into_iter().skip_while(|own| own["kind"] == "process"));
        }
        return links;
    }
    // The last holder's own wait may be no part of the load, as that for its client is not.
    links.extend(finding.chain.last().and_then(|last| {
        let meanwhile = last.meanwhile.as_ref()?;
        let kind = match meanwhile.what.cause {
            Cause::Wait(WaitReason::Disk) => "disk",
            Cause::Wait(WaitReason::Sleep) => "timer",
            Cause::Wait(WaitReason::Network | WaitReason::Poll | WaitReason::Pipe) => "peer",
            _ => return None,
        };
        Some(link(kind, None, None, None, (last.time.value as f64 * meanwhile.share) as u64))
    }));
    links
}
