//! The answer, which every format gives alike.

use super::findings::search;
use super::{Analysis, Episode, Finding, Verdict, crop};
use std::cmp::Reverse;

pub struct Diagnosis {
    pub verdict: Verdict,
    /// The cause comes first. A healthy process has none.
    pub findings: Vec<Finding>,
    /// The worst first.
    pub episodes: Vec<Episode>,
}

impl Diagnosis {
    /// Those that a report lists.
    pub fn worst_episodes(&self) -> &[Episode] {
        &self.episodes[..self.episodes.len().min(5)]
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
        let from_ns = part.started_unix_ns - self.capture.started_unix_ns;
        verdict.focus_ns = Some(from_ns..from_ns + part.duration_ns);
        findings.iter_mut().for_each(|finding| finding.focus_ns.clone_from(&verdict.focus_ns));
        let is_new = |other: &Finding| findings.iter().all(|finding| finding.id() != other.id());
        let others: Vec<_> = whole.findings.into_iter().filter(is_new).collect();
        findings.extend(others);
        Diagnosis { verdict, findings, episodes: whole.episodes }
    }

    fn diagnose_whole(&self) -> Diagnosis {
        let mut episodes = self.episodes();
        let findings = search(self, &mut episodes, &[]);
        episodes.sort_by_key(|episode| (Reverse(episode.cost_ns), episode.from_ns));
        Diagnosis { verdict: self.verdict(&findings, &episodes), findings, episodes }
    }
}
