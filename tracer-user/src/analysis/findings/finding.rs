//! What all findings have in common.

use super::facts::{Culprit, End, Kind, Step, Symptom, Work};
use crate::analysis::{Site, View};
use crate::capture::{Cause, LockId, ProcessId, Sample, StackId};
use crate::programs::Advice;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub kind: Kind,
    /// The one that it is mostly about.
    pub process: ProcessId,
    /// From the first waiter to the root. It is empty if nothing waits.
    pub chain: Vec<Step>,
    /// Heaviest first.
    pub symptoms: Vec<Symptom>,
    /// For a kind that its chain does not tell.
    pub work: Option<Work>,
    pub advice: Advice,
    pub evidence: Evidence,
    /// Its time, with that of its symptoms.
    pub cost_ns: u64,
    /// That as a share of the load. `None` if no load was recorded, or it takes no time.
    pub share: Option<f64>,
    /// The length of the time that it was found in.
    pub duration_ns: u64,
    /// If it is of the episode that a watch saved the capture for, that episode.
    pub focus_ns: Option<Range<u64>>,
    /// Another finding may well be its cause.
    pub(super) is_secondary: bool,
}

impl Finding {
    pub(super) fn new(kind: Kind, process: ProcessId, advice: Advice, evidence: Evidence) -> Self {
        let (chain, symptoms, work, cost_ns, share, duration_ns, focus_ns, is_secondary) =
            Default::default();
        Self {
            kind,
            process,
            chain,
            symptoms,
            work,
            advice,
            evidence,
            cost_ns,
            share,
            duration_ns,
            focus_ns,
            is_secondary,
        }
    }

    pub fn id(&self) -> &'static str {
        self.kind.id()
    }

    /// The other process that its chain ends at.
    pub fn end(&self) -> Option<&End> {
        match (&self.kind, self.chain.last().and_then(|step| step.culprit.as_ref())) {
            (Kind::Peer(end), _) | (_, Some(Culprit::End(end))) => Some(end),
            _ => None,
        }
    }

    /// It does not end by itself.
    pub fn is_stuck(&self) -> bool {
        matches!(
            self.kind,
            Kind::Deadlock
                | Kind::LostLock
                | Kind::Reread { .. }
                | Kind::Stopped { lasts: true, .. }
        )
    }

    pub fn takes_time(&self) -> bool {
        !matches!(
            self.kind,
            Kind::Growth { .. } | Kind::Fragmentation { .. } | Kind::Backlog { .. }
        )
    }

    /// Whether something keeps the threads from their work. If not, that work is only costly, or
    /// more than the CPUs can do.
    pub fn is_stall(&self) -> bool {
        self.takes_time()
            && !self.is_secondary
            && !matches!(
                self.kind,
                Kind::Churn { .. } | Kind::HotThread { .. } | Kind::CpuBound { .. }
            )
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

impl Evidence {
    pub(super) fn at(view: View, site: Option<&Site>) -> Self {
        Self { view, site: site.map(|site| site.name.into()), lock: None, part: None }
    }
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
    /// For a view of time.
    pub(super) fn of<'a>(samples: impl Iterator<Item = &'a Sample>) -> Self {
        let (mut stacks, weights): (Vec<_>, Vec<u64>) =
            samples.map(|s| ((s.stack, s.cause), s.value)).unzip();
        stacks.sort_unstable();
        stacks.dedup();
        Self { stacks, weight: weights.iter().sum() }
    }

    pub fn holds(&self, sample: &Sample) -> bool {
        self.stacks.binary_search(&(sample.stack, sample.cause)).is_ok()
    }
}
