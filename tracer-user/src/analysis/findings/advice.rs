//! Gathers what was seen of a problem, for the tables of remedies to go by.

use super::Judge;
use crate::analysis::load::Topic;
use crate::analysis::profile::heaviest_first;
use crate::analysis::roles::bare;
use crate::analysis::{Site, share, shorten};
use crate::capture::{Capture, Gauge, Label, ProcessId, Sample, StackId, StatementId};
use crate::programs::{Advice, Facts, Meaning, Problem, fact, is_listed};
use std::collections::BTreeSet;
use std::hash::Hash;

/// A function, a file or a statement counts if it has this share of a problem's weight.
const LARGE_PART: f64 = 0.3;
/// A file counts from this share, since a commit may flush several in turn.
const LARGE_PART_OF_FILES: f64 = 0.1;
/// Where libraries and a distribution's programs lie.
const NOT_OWN: &[&str] = &[
    "*.so",
    "*.so.*",
    "/usr/bin/*",
    "/usr/sbin/*",
    "/usr/lib*",
    "/usr/share/*",
    "/bin/*",
    "/sbin/*",
    "/lib*",
];

impl<'a> Judge<'a> {
    pub fn advise(&self, process: ProcessId, problem: Problem, facts: Facts) -> Advice {
        let capture = self.analysis.capture;
        let mut own = capture[process].clone();
        // One that ended before its settings were read had those of its parent.
        let parent = capture
            .processes
            .iter()
            .find(|other| other.is_top && (&other.server, &other.host) == (&own.server, &own.host));
        if let Some(parent) = parent.filter(|_| own.settings.is_empty()) {
            own.settings.clone_from(&parent.settings);
        }
        self.analysis.tables(process).advise(&own, problem, facts)
    }

    /// The function at fault, and whether the reader can change it.
    pub fn facts_at(&self, process: ProcessId, site: Option<&Site>) -> Facts {
        let (capture, tables) = (self.analysis.capture, self.analysis.tables(process));
        let Some((name, frame)) = site.and_then(|site| Some((site.name, site.frame?))) else {
            return Facts::default();
        };
        let is_runtime =
            |name: &str| tables.meanings(bare(name)).any(|own| own == Meaning::Runtime);
        let mut beside = capture.frames.iter().filter(|other| other.module == frame.module);
        let is_own = frame.named
            && !tables.is_server()
            && frame.module.is_none_or(|module| !is_listed(NOT_OWN, &capture[module].path))
            && tables.meanings(bare(name)).next().is_none()
            && !beside.any(|other| is_runtime(&other.name));
        Facts::default().with(fact::SITE, [shorten(name)]).flag(fact::OWN_CODE, is_own)
    }

    /// Adds what the samples of a part of the load have in common.
    pub fn with_topic(&self, facts: Facts, topic: Topic) -> Facts {
        let samples = self.analysis.items_of(topic).map(|item| (item.sample, item.sample.value));
        self.with_samples(facts, &samples.collect::<Vec<_>>())
    }

    pub fn with_samples(&self, facts: Facts, samples: &[(&Sample, u64)]) -> Facts {
        let capture = self.analysis.capture;
        let stacks = heaviest_first(samples.iter().map(|(sample, weight)| (sample.stack, *weight)));
        let total = stacks.iter().map(|(_, weight)| weight).sum();
        let names = |&(stack, weight): &(StackId, u64)| {
            let distinct: BTreeSet<_> = self.analysis.names(stack).map(bare).collect();
            distinct.into_iter().map(move |name| (name, weight))
        };
        let functions = heaviest_first(stacks.iter().flat_map(names));
        let large = functions.iter().filter(|(_, weight)| share(*weight, total) >= LARGE_PART);
        let file = |sample: &Sample| capture[sample.label?].0.get(Label::FILE);
        let sessions = parts(samples, 0.0, |sample| sample.request.session).len().max(1) as u64;
        let room =
            capture.memory.iter().filter_map(|memory| Some(memory.room.as_ref()?.bytes)).min();
        let session = parts(samples, 0.5, |sample| sample.request.session).into_iter();
        facts
            .with(fact::UNDER, large.map(|(name, _)| name))
            .with(fact::EVER_UNDER, functions.iter().map(|(name, _)| name))
            .with(fact::FILE, parts(samples, LARGE_PART_OF_FILES, file))
            .with(
                fact::VERB,
                parts(samples, LARGE_PART, |s| Some(verb(capture, s.request.statement?)))
                    .into_iter()
                    .map(str::to_uppercase),
            )
            .with(fact::SESSION, session.map(|session| capture[session].id))
            .with(fact::ROOM_EACH_MIB, room.map(|bytes| (bytes >> 20) / sessions))
    }

    /// The latest reading of each gauge of this name, with its subject.
    pub fn gauges(&self, name: &'static str) -> impl Iterator<Item = (&'a str, u64)> {
        let own = self.analysis.capture.gauges.iter().filter(move |gauge| gauge.name == name);
        own.map(|gauge: &Gauge| (gauge.subject.as_str(), gauge.latest()))
    }
}

/// A statement's first word.
pub fn verb(capture: &Capture, statement: StatementId) -> &str {
    capture[statement].split(' ').next().unwrap_or_default()
}

/// The keys that have at least this share of the weight, heaviest first.
fn parts<K: Copy + Ord + Hash>(
    samples: &[(&Sample, u64)],
    least: f64,
    key: impl Fn(&Sample) -> Option<K>,
) -> Vec<K> {
    let total = samples.iter().map(|(_, weight)| weight).sum();
    let sums =
        heaviest_first(samples.iter().filter_map(|(sample, weight)| Some((key(sample)?, *weight))));
    sums.into_iter().filter(|(_, sum)| share(*sum, total) >= least).map(|(key, _)| key).collect()
}
