//! Findings: what is wrong, in words, with the evidence, the code at fault and a remedy.
//!
//! `docs/findings.md` states each threshold.

mod advice;
mod blockers;
mod chains;
mod churn;
mod consolidation;
mod contention;
mod deadlock;
mod disk;
mod event_loop;
mod growth;
mod heap;
mod hot_thread;
mod judge;
mod kinds;
mod long_wait;
mod memory;
mod release;
mod scheduling;
mod stopped;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use super::load::Topic;
use super::quantity::time;
use super::{Analysis, Episode, Site, Verdict, View, crop, share, shorten, time_of_day};
use crate::capture::LockId;
use crate::capture::{Cause, Sample, StackId};
use crate::programs::Advice;
use judge::Judge;

const MS: u64 = 1_000_000;
/// One pause of this length is an incident, however rare.
const LONG_PAUSE_NS: u64 = 10 * MS;
const MOST_OF_ONE_ID: usize = 3;
const MOST_EPISODES: usize = 5;
const BURNING: [&str; 4] = ["allocation-churn", "page-faults", "hot-thread", "cpu-starvation"];

/// The answer, which every format gives alike.
pub struct Diagnosis {
    pub verdict: Verdict,
    /// The cause comes first. A healthy process has none.
    pub findings: Vec<Finding>,
    /// The worst first.
    pub episodes: Vec<Episode>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// Such as `lock-contention`.
    pub id: &'static str,
    /// The evidence and the code at fault. It holds names from the target, unescaped.
    pub text: String,
    pub advice: Advice,
    pub evidence: Evidence,
    /// Its share of the load, with what queues behind it. `None` if no load was recorded, or it takes no time.
    pub share: Option<f64>,
    /// It is of the episode that a watch saved the capture for.
    pub is_of_focus: bool,
    cost_ns: u64,
    rank: Rank,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// It does not end by itself.
    Stuck,
    ByShare,
    /// Another finding may well be its cause.
    Symptom,
    /// These two take no time yet. Growth comes before the findings that only burn CPU time.
    Growth,
    Latent,
}

impl Finding {
    fn new(
        id: &'static str,
        text: String,
        advice: Advice,
        evidence: Evidence,
        cost_ns: u64,
    ) -> Self {
        let rank = if matches!(id, "deadlock" | "hang") { Rank::Stuck } else { Rank::ByShare };
        Self { id, text, advice, evidence, share: None, is_of_focus: false, cost_ns, rank }
    }

    pub(super) fn takes_time(&self) -> bool {
        self.rank < Rank::Growth
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.rank == Rank::Stuck || self.id == "hang"
    }
}

/// Where a report shows what a finding rests on.
#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    pub view: View,
    /// A function to look for in that view.
    pub site: Option<String>,
    pub lock: Option<LockId>,
    pub part: Option<Portion>,
}

/// The part of a view that a finding has counted.
#[derive(Clone, Debug, PartialEq)]
pub struct Portion {
    /// In order, each with the cause that it has there.
    stacks: Vec<(StackId, Cause)>,
    /// The finding's own figure. It is less than the stacks weigh if other findings have the rest.
    pub weight: u64,
}

impl Portion {
    fn of<'a>(samples: impl Iterator<Item = (&'a Sample, u64)>) -> Self {
        let (mut stacks, weights): (Vec<_>, Vec<u64>) =
            samples.map(|(s, weight)| ((s.stack, s.cause), weight)).unzip();
        stacks.sort_unstable();
        stacks.dedup();
        Self { stacks, weight: weights.iter().sum() }
    }

    pub fn holds(&self, sample: &Sample) -> bool {
        self.stacks.binary_search(&(sample.stack, sample.cause)).is_ok()
    }
}

impl Evidence {
    fn at(view: View, site: Option<&Site>) -> Self {
        Self { view, site: site.map(|site| site.name.into()), lock: None, part: None }
    }
}

impl Analysis<'_> {
    /// A capture that a watch saved leads with the episode that it was saved for.
    pub fn diagnose(&self) -> Diagnosis {
        let whole = self.diagnose_whole();
        let Some(focus_ns) = &self.capture.focus_ns else { return whole };
        let mut part = self.capture.clone();
        crop(&mut part, focus_ns.clone());
        let Diagnosis { mut verdict, mut findings, .. } = Analysis::new(&part).diagnose_whole();
        findings.retain(Finding::takes_time);
        if findings.is_empty() {
            return whole;
        }
        let during = format!(
            "In the {} from {}",
            time(part.duration_ns as f64),
            time_of_day(&part, 0, "%H:%M:%S %Z")
        );
        verdict.text = format!("{during}: {}", verdict.text);
        findings.iter_mut().for_each(|finding| {
            (finding.text, finding.is_of_focus) = (format!("{during}: {}", finding.text), true)
        });
        let is_new = |other: &Finding| findings.iter().all(|finding| finding.id != other.id);
        let others: Vec<_> = whole.findings.into_iter().filter(is_new).collect();
        findings.extend(others);
        Diagnosis { verdict, findings, episodes: whole.episodes }
    }

    /// The episodes in which an event loop stayed in one call.
    pub fn freezes(&self) -> Vec<Episode> {
        let judge = Judge::new(self, &[]);
        event_loop::stalls(&judge).iter().map(|stall| stall.episode(&judge)).collect()
    }

    fn diagnose_whole(&self) -> Diagnosis {
        let mut episodes = self.episodes();
        let judge = Judge::new(self, &episodes);
        let stalls = event_loop::stalls(&judge);

        let mut of_allocator: Vec<_> = release::find(&judge).collect();
        let refaults_its_heap = !of_allocator.is_empty();
        of_allocator.extend(consolidation::find(&judge));
        let mut findings = deadlock::find(&judge);
        for cost in judge.costs.iter().filter(|cost| judge.is_large(cost)) {
            findings.extend(match cost.topic {
                Topic::Lock(group) => contention::find(&judge, cost, group),
                Topic::Disk(used) => disk::find(&judge, cost, used),
                Topic::Reclaim => Some(memory::pressure(&judge, cost)),
                Topic::Faults if !refaults_its_heap => Some(memory::faults(&judge, cost)),
                Topic::Wait(_, reason) if !stalls.iter().any(|stall| stall.topic == cost.topic) => {
                    Some(long_wait::find(&judge, cost, reason))
                }
                _ => None,
            });
        }
        findings.extend(stopped::find(&judge));
        findings.extend(event_loop::find(&judge, &stalls));
        findings.extend(hot_thread::find(&judge));
        findings.extend(scheduling::throttling(&judge));
        let is_explained = !of_allocator.is_empty()
            || findings.iter().any(|finding| finding.id == "arena-contention");
        findings.extend(of_allocator);
        findings.extend(churn::find(&judge, is_explained));
        findings.extend(scheduling::starvation(&judge));
        findings.extend(growth::find(&judge));
        findings.extend(heap::find(&judge));
        let findings = ranked(findings, self.load().total_ns);

        episodes.extend(stalls.iter().map(|stall| stall.episode(&judge)));
        episodes.sort_by_key(|episode| (Reverse(episode.cost_ns), episode.from_ns));
        episodes.truncate(MOST_EPISODES);
        Diagnosis { verdict: self.verdict(&findings, &episodes), findings, episodes }
    }
}

fn ranked(mut findings: Vec<Finding>, load_ns: u64) -> Vec<Finding> {
    findings.sort_by_key(|finding| (finding.rank, Reverse(finding.cost_ns)));
    let burns = |finding: &Finding| BURNING.contains(&finding.id);
    let waits =
        findings.iter().take_while(|finding| finding.takes_time() && !burns(finding)).count();
    findings[waits..].sort_by_key(|finding| finding.rank != Rank::Growth);
    let mut kept: Vec<Finding> = Vec::new();
    for finding in findings {
        let earlier = kept.iter().filter(|other| other.id == finding.id).count();
        if earlier < MOST_OF_ONE_ID || finding.id == "deadlock" {
            let share = (load_ns > 0 && finding.takes_time())
                .then(|| share(finding.cost_ns, load_ns).min(1.0));
            kept.push(Finding { share, ..finding });
        }
    }
    kept
}

/// "my_malloc (from alloc_root)": with its caller, since a site may be a mere wrapper.
fn code(site: &Site) -> String {
    match site.callers.first() {
        _ if site.frame.is_none() => "code whose stack was not taken".into(),
        Some(caller) => format!("{} (from {})", shorten(site.name), shorten(caller)),
        None => shorten(site.name).into(),
    }
}
