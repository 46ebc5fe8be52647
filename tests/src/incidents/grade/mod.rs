//! Judges a JSON report by an expectation, with no I/O, so that replays are graded as live runs are.

#[cfg(test)]
mod tests;

use super::expectation::{Expectation, Phrases, Span};
use serde::Deserialize;
use std::collections::BTreeMap;

/// An episode is made of whole slices of time, so its ends are not exact.
const EPISODE_START_TOLERANCE_MS: u64 = 1000;
const EPISODE_LENGTH_TOLERANCE: f64 = 0.5;

/// The parts of the JSON report that are graded. One that is missing is a fault, not a panic.
#[derive(Deserialize)]
pub struct Diagnosis {
    findings: Vec<Finding>,
    verdict: Option<Verdict>,
    load: Option<Load>,
    episodes: Option<Vec<Episode>>,
    locks: Vec<Lock>,
    #[serde(default)]
    views: BTreeMap<String, View>,
}

#[derive(Deserialize)]
struct Finding {
    id: String,
    share: Option<f64>,
    text: String,
    advice: String,
    #[serde(default)]
    commands: Vec<Printed>,
    #[serde(default)]
    chain: Vec<Link>,
}

#[derive(Deserialize)]
struct Link {
    kind: String,
    name: Option<String>,
    site: Option<String>,
}

/// A command of a finding.
#[derive(Clone, Deserialize)]
pub struct Printed {
    pub text: String,
    pub risk: Option<String>,
}

#[derive(Deserialize)]
struct Verdict {
    state: String,
    text: String,
}

#[derive(Deserialize)]
struct Load {
    parts: Vec<Part>,
}

#[derive(Deserialize)]
struct Part {
    class: String,
    share: f64,
}

#[derive(Deserialize)]
struct Episode {
    from_ns: u64,
    to_ns: u64,
    text: String,
}

#[derive(Deserialize)]
struct Lock {
    kind: String,
}

#[derive(Deserialize)]
struct View {
    sites: Vec<Site>,
}

#[derive(Deserialize)]
struct Site {
    name: String,
    callers: Vec<String>,
}

impl Diagnosis {
    #[track_caller]
    pub fn parse(json: &str) -> Self {
        serde_json::from_str(json).unwrap()
    }

    /// The fault, if there is a first finding and it does not name this process.
    pub fn fails_to_name(&self, culprit: &str) -> Option<String> {
        let is_named = mentions(&self.findings.first()?.sentences(), culprit);
        (!is_named).then(|| format!("the finding does not name {culprit}"))
    }

    /// Those of the first finding.
    pub fn commands(&self) -> Vec<Printed> {
        self.findings.first().map(|first| first.commands.clone()).unwrap_or_default()
    }

    fn episodes(&self) -> impl Iterator<Item = &Episode> {
        self.episodes.iter().flatten()
    }

    fn sentences(&self) -> impl Iterator<Item = String> {
        let verdict = self.verdict.iter().map(|verdict| verdict.text.clone());
        let episodes = self.episodes().map(|episode| episode.text.clone());
        self.findings.iter().map(Finding::sentences).chain(verdict).chain(episodes)
    }

    fn has_site(&self, view: &str, function: &str) -> bool {
        let mut sites = self.views.get(view).into_iter().flat_map(|view| &view.sites);
        sites.any(|site| site.callers.iter().chain([&site.name]).any(|name| name == function))
    }

    fn lock_share(&self) -> f64 {
        let parts = self.load.iter().flat_map(|load| &load.parts);
        parts.filter(|part| part.class == "lock").map(|part| part.share).sum()
    }
}

impl Finding {
    fn sentences(&self) -> String {
        format!("{} {}", self.text, self.advice)
    }
}

impl Link {
    fn title(&self) -> &str {
        match self.kind.as_str() {
            "thread" => self.site.as_deref().unwrap_or_default(),
            "lock" => self.name.as_deref().unwrap_or_default(),
            other => other,
        }
    }
}

impl Episode {
    fn matches(&self, span: Span) -> bool {
        let length_ms = self.to_ns.saturating_sub(self.from_ns) as f64 / 1e6;
        (self.from_ns / 1_000_000).abs_diff(span.from_ms) <= EPISODE_START_TOLERANCE_MS
            && (length_ms / span.length_ms as f64 - 1.0).abs() <= EPISODE_LENGTH_TOLERANCE
    }
}

impl Expectation {
    /// What is wrong with a diagnosis. It passes if nothing is.
    pub fn grade(&self, diagnosis: &Diagnosis) -> Vec<String> {
        if !self.names.is_empty() {
            let first = diagnosis.findings.first().map(Finding::sentences).unwrap_or_default();
            return lacking("the finding", &first, self.names);
        }
        let mut faults = self.grade_findings(diagnosis);
        faults.extend(self.grade_verdict(diagnosis));
        faults.extend(self.episode.and_then(|span| grade_episodes(span, diagnosis)));
        let heaviest = diagnosis.locks.first().map_or("none", |lock| &lock.kind);
        if let Some(kind) = self.lock_kind.filter(|kind| *kind != heaviest) {
            faults.push(format!("the heaviest lock's kind is {heaviest}, not {kind}"));
        }
        let missing = self.sites.iter().filter(|(view, name)| !diagnosis.has_site(view, name));
        faults.extend(missing.map(|(view, name)| format!("{view} has no site under {name}")));
        if diagnosis.sentences().any(|sentence| sentence.contains("[unknown]")) {
            faults.push("a sentence has `[unknown]`".into());
        }
        faults
    }

    /// The fault, unless the remedy made the finding go or at least halved its share.
    pub fn grade_remedy(&self, before: &Diagnosis, after: &Diagnosis) -> Option<String> {
        let is_expected = |finding: &&Finding| self.ids.contains(&finding.id.as_str());
        let was = before.findings.iter().find(is_expected).and_then(|finding| finding.share);
        let has_halved =
            |left: &Finding| left.share.zip(was).is_some_and(|(is, was)| is <= was / 2.0);
        let left = after.findings.iter().filter(is_expected).find(|left| !has_halved(left))?;
        let (is, was) = (percent(left.share), percent(was));
        Some(format!("{} stays after the remedy, with a share of {is} against {was}", left.id))
    }

    fn grade_findings(&self, diagnosis: &Diagnosis) -> Vec<String> {
        let is_stray = |finding: &&Finding| !self.ids.contains(&finding.id.as_str());
        if self.is_healthy
            && let Some(stray) = diagnosis.findings.iter().find(is_stray)
        {
            return vec![format!("a false finding: {}", stray.id)];
        }
        match diagnosis.findings.first() {
            None if self.is_healthy => Vec::new(),
            None => vec!["no finding".into()],
            Some(first) if is_stray(&first) => {
                vec![format!("the first finding is {}, not {}", first.id, self.ids.join(" or "))]
            }
            Some(first) => self.grade_first(first, diagnosis),
        }
    }

    fn grade_first(&self, first: &Finding, diagnosis: &Diagnosis) -> Vec<String> {
        let sentences = first.sentences();
        let mut faults = lacking("the finding", &sentences, self.says);
        let wrong = self.never_says.iter().filter(|phrase| mentions(&sentences, phrase));
        faults.extend(wrong.map(|phrase| format!("the finding says `{phrase}`")));
        let risky = || first.commands.iter().filter(|own| own.risk.is_some()).map(|own| &own.text);
        let missing = self.applies.iter().filter(|part| !risky().any(|text| text.contains(*part)));
        faults.extend(missing.map(|part| format!("no command has `{part}`")));
        let stray = risky().filter(|text| !self.applies.iter().any(|part| text.contains(part)));
        faults.extend(stray.map(|text| format!("the finding offers `{text}`")));
        let chain: Vec<_> = first.chain.iter().map(Link::title).collect();
        if !self.chain.is_empty() && (chain != self.chain || diagnosis.findings.len() > 1) {
            faults.push(format!(
                "of {} findings, the first has the chain {chain:?}",
                diagnosis.findings.len()
            ));
        }
        let all_locks = if self.covers_all_locks { 0.9 * diagnosis.lock_share() } else { 0.0 };
        let floor = self.min_share.max(all_locks);
        if first.share.unwrap_or(0.0) < floor {
            let (share, floor) = (percent(first.share), percent(Some(floor)));
            faults.push(format!("the finding's share is {share}, under {floor}"));
        }
        faults
    }

    fn grade_verdict(&self, diagnosis: &Diagnosis) -> Vec<String> {
        let Some(Verdict { state, text }) = &diagnosis.verdict else {
            return vec!["no verdict".into()];
        };
        let mut faults = lacking("the verdict", text, self.verdict_says);
        if !self.states.contains(&state.as_str()) {
            faults.push(format!("the verdict is {state}, not {}", self.states.join(" or ")));
        }
        faults
    }
}

fn grade_episodes(span: Span, diagnosis: &Diagnosis) -> Option<String> {
    match diagnosis.episodes().find(|episode| episode.matches(span)) {
        None => Some(format!("no episode of about {} ms at {} ms", span.length_ms, span.from_ms)),
        Some(episode) if has_time_of_day(&episode.text) => None,
        Some(_) => Some("the episode has no time of day".into()),
    }
}

fn lacking(subject: &str, text: &str, phrases: Phrases) -> Vec<String> {
    let missing = phrases.iter().filter(|phrase| !mentions(text, phrase));
    missing.map(|phrase| format!("{subject} lacks `{phrase}`")).collect()
}

/// A phrase must start a word, so that "blocked" is no "lock". A number must match whole.
fn mentions(text: &str, phrase: &str) -> bool {
    let text = text.to_lowercase();
    phrase.to_lowercase().split('|').any(|choice| {
        let is_number = choice.chars().all(|c| c.is_ascii_digit());
        text.match_indices(choice).any(|(at, _)| {
            let (before, after) = (&text[..at], &text[at + choice.len()..]);
            if is_number {
                let is_digit = |c: char| c.is_ascii_digit();
                !before.trim_end_matches('.').ends_with(is_digit)
                    && !after.trim_start_matches('.').starts_with(is_digit)
            } else {
                !before.ends_with(char::is_alphabetic)
            }
        })
    })
}

fn has_time_of_day(text: &str) -> bool {
    let shape: String = text.chars().map(|c| if c.is_ascii_digit() { '0' } else { c }).collect();
    shape.contains("00:00:00")
}

fn percent(share: Option<f64>) -> String {
    share.map_or("none".into(), |share| format!("{:.0}%", share * 100.0))
}
