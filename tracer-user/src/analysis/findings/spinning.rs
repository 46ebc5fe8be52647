//! `lock-contention` whose waiters spin or yield, and so fill the CPUs.

use super::edges::Edges;
use super::facts::Kind;
use super::judge::Judge;
use super::thresholds::{MOSTLY, SPIN};
use super::{Evidence, Finding, scheduling};
use crate::analysis::load::Topic;
use crate::analysis::{Code, View, heaviest, share};
use crate::capture::Label;
use crate::programs::{Problem, fact};
use itertools::Itertools;

/// One thread that spins beside idle CPUs polls by design, unless requests wait meanwhile.
pub fn find(judge: &Judge) -> Option<Finding> {
    let (samples, ns) = (judge.samples_of(Topic::Spin), judge.time_of(Topic::Spin));
    let threads = samples.clone().map(|sample| sample.thread).unique().count() as u64;
    if (threads < 2 && !judge.are_requests_slow())
        || !judge.load_reaches(SPIN, judge.items(Topic::Spin))
    {
        return None;
    }
    // Only the C library's spinlock is sure to have its lock as its first argument all the while.
    let in_library =
        samples.clone().filter(|s| judge.names(s.stack).any(|name| name == "pthread_spin_lock"));
    let locks =
        in_library.filter_map(|s| Some((judge.capture[s.label?].0.get(Label::SPIN)?, s.value)));
    let lock = heaviest(locks).filter(|own| !own.0.is_empty() && share(own.1, ns) >= MOSTLY);
    let (process, site) = (judge.process_of(Topic::Spin), judge.main_site(samples));
    let facts = judge.facts_at(process, site.as_ref()).with(fact::LOCK, lock.map(|own| own.0));
    let (took, code) = (judge.figure(View::Cpu, ns), site.as_ref().map(Code::from));
    let kind = Kind::Spin { took, lock: lock.map(|own| own.0.clone()), code, threads };
    let advice = judge.advise(process, Problem::Spin, facts);
    Some(Finding::new(kind, process, advice, Evidence::at(View::Cpu, site.as_ref())))
}

/// Those who spin keep the others from the CPUs, if those are short. Where others sleep on a lock, it is that
/// which they spin for.
pub fn infer(judge: &Judge, edges: &mut Edges) {
    let site = |topic| judge.main_site(judge.samples_of(topic)).map(|site| site.name);
    let mut locks = judge.parts().into_iter().filter(|own| matches!(own.0, Topic::Lock(_)));
    if let Some((lock, _)) = locks.find(|own| site(own.0) == site(Topic::Spin)) {
        edges.infer(Topic::Spin, lock, judge.time_of(Topic::Spin));
    }
    if scheduling::is_starved(judge) && !judge.is_crowded_out() {
        edges.infer(Topic::Queue, Topic::Spin, judge.time_of(Topic::Queue));
    }
}
