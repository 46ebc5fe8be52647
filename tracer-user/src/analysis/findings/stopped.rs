//! `stopped`: a signal, a debugger or a cgroup's freezer keeps a process from running.

use super::evidence::Portion;
use super::facts::Kind;
use super::judge::Judge;
use super::thresholds::STOP_NS;
use super::{Evidence, Finding};
use crate::analysis::load::Topic;
use crate::analysis::{View, heaviest_first};
use crate::capture::{ProcessId, Stopper};
use crate::programs::{Facts, Problem, fact};
use std::collections::{BTreeMap, BTreeSet};

/// What the processes of one finding have in common.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Situation<'a> {
    host: &'a str,
    /// None, if each stop was too short to be seen.
    stoppers: BTreeSet<&'a Stopper>,
    /// Those that had not let go by the end.
    lasting: BTreeSet<&'a Stopper>,
}

/// The heaviest first: those who queue behind a stopped thread count with that one.
pub fn find(judge: &Judge) -> Vec<Finding> {
    let capture = judge.capture;
    let mut situations = BTreeMap::<ProcessId, Situation>::new();
    for stop in &capture.stops {
        let own = situations.entry(stop.process).or_default();
        own.stoppers.insert(&stop.by);
        own.lasting.extend(stop.lasts.then_some(&stop.by));
    }
    let mut groups = BTreeMap::<Situation, Vec<(ProcessId, u64)>>::new();
    for (process, ns) in lengths_ns(judge).into_iter().filter(|(_, ns)| *ns >= STOP_NS) {
        let own = situations.remove(&process).unwrap_or_default();
        groups
            .entry(Situation { host: &capture[process].host, ..own })
            .or_default()
            .push((process, ns));
    }
    let mut found: Vec<_> =
        groups.iter().map(|(own, members)| finding(judge, own, members)).collect();
    found.sort_by_key(|finding| std::cmp::Reverse(finding.cost_ns));
    found
}

/// For how long each process was stopped, the longest first: by its threads' waits if those were
/// recorded, and else by the reads of its state.
fn lengths_ns(judge: &Judge) -> Vec<(ProcessId, u64)> {
    let capture = judge.capture;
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
    let capture = judge.capture;
    let ids: BTreeSet<ProcessId> = members.iter().map(|(process, _)| *process).collect();
    let (process, longest_ns) = members[0];
    let kind = Kind::Stopped {
        processes: members.iter().map(|(process, _)| *process).collect(),
        by: situation.stoppers.iter().copied().cloned().collect(),
        longest_ns,
        lasts: !situation.lasting.is_empty(),
    };
    let waits = judge.waits_of(Topic::Stopped);
    let part = Portion::of(waits.filter(|wait| ids.contains(&capture[wait.thread].process)));
    let pids = ids.iter().map(|process| capture[*process].pid).collect();
    let advice = judge.advise(process, Problem::Stopped, facts(&situation.lasting, &pids));
    let cost_ns = part.weight;
    let evidence = Evidence { part: Some(part), ..Evidence::at(View::OffCpu, None) };
    Finding { cost_ns, ..Finding::new(kind, process, advice, evidence) }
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
    use crate::capture::Process;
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
