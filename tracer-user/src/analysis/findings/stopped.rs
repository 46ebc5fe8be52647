//! `stopped`: a signal, a debugger or a cgroup's freezer keeps a process from running.

use super::{Evidence, Finding, Judge, MS, Portion, Rank};
use crate::analysis::View;
use crate::analysis::load::Topic;
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{counted, time};
use crate::capture::{Process, ProcessId, Stopper};
use crate::programs::{Facts, Problem, fact};
use std::collections::{BTreeMap, BTreeSet};

/// A profiler that takes one look with ptrace is done sooner.
const SHORTEST_NS: u64 = 100 * MS;
const THROUGHOUT_PERCENT: u64 = 98;

/// What the processes of one finding have in common.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Situation<'a> {
    host: &'a str,
    /// None, if each stop was too short for a look.
    stoppers: BTreeSet<&'a Stopper>,
    /// Those that had not let go by the end.
    lasting: BTreeSet<&'a Stopper>,
}

pub fn find(judge: &Judge) -> Vec<Finding> {
    let capture = judge.analysis.capture;
    let mut situations = BTreeMap::<ProcessId, Situation>::new();
    for stop in &capture.stops {
        let own = situations.entry(stop.process).or_default();
        own.stoppers.insert(&stop.by);
        own.lasting.extend(stop.lasts.then_some(&stop.by));
    }
    let mut groups = BTreeMap::<Situation, Vec<(ProcessId, u64)>>::new();
    for (process, ns) in lengths_ns(judge).into_iter().filter(|(_, ns)| *ns >= SHORTEST_NS) {
        let own = situations.remove(&process).unwrap_or_default();
        groups
            .entry(Situation { host: &capture[process].host, ..own })
            .or_default()
            .push((process, ns));
    }
    groups.iter().map(|(situation, members)| finding(judge, situation, members)).collect()
}

/// For how long each process was stopped, the longest first: by its threads' waits if those were
/// recorded, and else by the looks at it.
fn lengths_ns(judge: &Judge) -> Vec<(ProcessId, u64)> {
    let capture = judge.analysis.capture;
    let mut lengths: Vec<(ProcessId, u64)> = if capture.tables.off_cpu.is_some() {
        let waits = judge.waits_of(Topic::Stopped).map(|sample| (sample.thread, sample.value));
        heaviest_first(waits)
            .into_iter()
            .map(|(thread, ns)| (capture[thread].process, ns))
            .collect()
    } else {
        let spans =
            capture.stops.iter().map(|stop| ((stop.process, &stop.by), stop.to_ns - stop.from_ns));
        heaviest_first(spans).into_iter().map(|((process, _), ns)| (process, ns)).collect()
    };
    let mut seen = BTreeSet::new();
    lengths.retain(|(process, _)| seen.insert(*process));
    lengths
}

fn finding(judge: &Judge, situation: &Situation, members: &[(ProcessId, u64)]) -> Finding {
    let capture = judge.analysis.capture;
    let ids: BTreeSet<ProcessId> = members.iter().map(|(process, _)| *process).collect();
    let (Process { name, pid, .. }, longest_ns) = (&capture[members[0].0], members[0].1);
    let (others, was, is) = match members.len() as u64 - 1 {
        0 => (String::new(), "was", "is"),
        more => (format!(" and {}", counted(more, "other process")), "were", "are"),
    };
    let ways: Vec<String> = situation.stoppers.iter().map(|by| way(by)).collect();
    let how = if ways.is_empty() {
        "stopped by a signal or a debugger".into()
    } else {
        ways.join(" and ")
    };
    let length = match longest_ns >= judge.duration_ns / 100 * THROUGHOUT_PERCENT {
        true => "throughout".into(),
        false => format!("for about {} in {}", time(longest_ns as f64), judge.duration()),
    };
    let lasts = !situation.lasting.is_empty();
    let still = if lasts { format!(", and still {is} at the end") } else { String::new() };
    let mut text = format!("{name} (pid {pid}){others} {was} {how} {length}{still}.");

    let waits =
        judge.waits_of(Topic::Stopped).filter(|wait| ids.contains(&capture[wait.thread].process));
    let part = Portion::of(waits.map(|wait| (wait, wait.value)));
    let pids: BTreeSet<u32> = ids.iter().map(|process| capture[*process].pid).collect();
    let mut cost_ns = part.weight;
    // Those who queue behind a stopped thread count with the finding that has most of the stops.
    if let Some(cost) = judge.cost(Topic::Stopped).filter(|cost| 2 * part.weight > cost.own_ns) {
        cost_ns += cost.behind_ns();
        let behind = cost.followers.first().map(|(topic, _)| judge.analysis.phrase(*topic));
        text.extend(behind.map(|phrase| format!(" Others queue behind it {phrase}.")));
    }
    let evidence = Evidence { part: Some(part), ..Evidence::at(View::OffCpu, None) };
    let advice = judge.advise(members[0].0, Problem::Stopped, facts(&situation.lasting, &pids));
    Finding {
        rank: if lasts { Rank::Stuck } else { Rank::ByShare },
        ..Finding::new("stopped", text, advice, evidence, cost_ns)
    }
}

fn way(by: &Stopper) -> String {
    match by {
        Stopper::Signal => "stopped by a signal (SIGSTOP, or a terminal's)".into(),
        Stopper::Debugger { pid: 0, .. } => "stopped by a debugger".into(),
        Stopper::Debugger { pid, name } => format!("stopped by the debugger {name} (pid {pid})"),
        Stopper::Freezer { cgroup, .. } => format!("frozen with the cgroup {cgroup}"),
        Stopper::Unknown => "stopped".into(),
    }
}

/// Only a stop that lasts has a remedy.
fn facts(lasting: &BTreeSet<&Stopper>, pids: &BTreeSet<u32>) -> Facts {
    // Processes that found no room in the list have the pid 0, which `kill` takes for its own group.
    let are_known = pids.iter().all(|pid| (1..=i32::MAX as u32).contains(pid));
    let facts = Facts::default().with(fact::STOPPED_PID, pids.iter().filter(|_| are_known));
    lasting.iter().fold(facts, |facts, by| match by {
        Stopper::Signal => facts.with(fact::STOPPER, ["signal"]),
        Stopper::Debugger { .. } => facts.with(fact::STOPPER, ["debugger"]),
        Stopper::Freezer { cgroup, version } => {
            let (word, file) =
                if *version == 1 { ("THAWED", "freezer.state") } else { ("0", "cgroup.freeze") };
            facts
                .with(fact::STOPPER, ["freezer"])
                .with(fact::THAW, [word])
                .with(fact::FREEZER_FILE, [format!("{cgroup}/{file}")])
        }
        Stopper::Unknown => facts,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::programs::Tables;

    #[test]
    fn no_command_is_given_that_could_strike_elsewhere() {
        let frozen = |cgroup: &str| Stopper::Freezer { cgroup: cgroup.into(), version: 2 };
        let commands = |by: Stopper, pids: &[u32]| -> String {
            let facts = facts(&[&by].into(), &pids.iter().copied().collect());
            let advice = Tables::default().advise(&Process::default(), Problem::Stopped, facts);
            advice.0.into_iter().flat_map(|step| step.commands).collect()
        };
        assert_eq!(commands(Stopper::Signal, &[9, 7]), "kill -CONT 7 9");
        assert_eq!(commands(Stopper::Signal, &[0, 7]), "");
        assert_eq!(
            commands(frozen("/a';reboot'"), &[7]),
            r#"echo 0 > "/a';reboot'/cgroup.freeze""#
        );
        assert_eq!(commands(frozen("/a\nreboot"), &[7]), "");
    }
}
