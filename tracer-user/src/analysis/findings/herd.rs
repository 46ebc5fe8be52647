//! `lock-contention` by a thundering herd: each job wakes all the workers, and most find nothing to do.

use super::facts::Kind;
use super::judge::Judge;
use super::thresholds::{HERD, HERD_THREADS, MOSTLY};
use super::{Evidence, Finding};
use crate::analysis::load::Topic;
use crate::analysis::roles::bare;
use crate::analysis::{Code, View, heaviest, share};
use crate::capture::{Cause, Dependency, Sample, WaitReason};
use crate::programs::{Problem, is_listed};
use rustc_hash::FxHashSet;

const WAKES_ALL: &[&str] =
    &["pthread_cond_broadcast", "cnd_broadcast", "*::notify_all", "*::futex_wake_all"];

/// If there is one, all that it takes to wake and to go back to sleep becomes a part of its own.
pub fn set_apart(judge: &mut Judge) -> Option<Finding> {
    let analysis = judge.analysis;
    let wakes_all =
        |own: &&Dependency| analysis.names(own.waker).any(|name| is_listed(WAKES_ALL, bare(name)));
    let site_of = |stack| analysis.site_key(View::OffCpu, stack);
    let broadcasts = || analysis.capture.dependencies.iter().filter(wakes_all);
    let (site, woken_ns) =
        heaviest(broadcasts().filter_map(|own| Some((site_of(own.waiter)?, own.blocked.wait_ns))))?;
    let all = analysis.capture.dependencies.iter().filter(|own| site_of(own.waiter) == Some(site));
    // Those who queue for the mutex may make the wait pass for work.
    let is_sleep = |own: &&Sample| own.cause == Cause::Wait(WaitReason::Condition);
    let waits = || {
        let sleeps = analysis.rows(View::OffCpu).map(|(sample, _)| sample).filter(is_sleep);
        let all = sleeps.chain(analysis.idle_waits().filter(|own| !is_sleep(own)));
        all.filter(|sample| site_of(sample.stack) == Some(site))
    };
    let threads = share(waits().map(|sample| sample.value).sum(), judge.duration_ns);
    if threads < HERD_THREADS || share(woken_ns, all.map(|own| own.blocked.wait_ns).sum()) < MOSTLY
    {
        return None;
    }
    let (herd, stacks): (FxHashSet<_>, FxHashSet<_>) =
        waits().map(|own| (own.thread, own.stack)).unzip();
    let theirs = analysis
        .load_items()
        .filter(|item| herd.contains(&item.sample.thread) && !is_sleep(&item.sample));
    let is_in_vain =
        |sample: &Sample| herd.contains(&sample.thread) && site_of(sample.stack) == Some(site);
    let (in_vain, useful): (Vec<_>, Vec<_>) = theirs.partition(|item| is_in_vain(item.sample));
    let [in_vain_ns, useful_ns] =
        [&in_vain, &useful].map(|own| own.iter().map(|item| item.sample.value).sum::<u64>());
    if in_vain_ns < useful_ns || !judge.load_reaches(HERD, in_vain.iter().copied()) {
        return None;
    }
    let wakers = broadcasts()
        .filter(|own| stacks.contains(&own.waiter))
        .map(|own| (own.waker, own.blocked.wait_ns));
    let (waiter, waker) =
        (analysis.main_site(waits())?, analysis.heaviest_site(View::LockWait, wakers)?);
    let topics: Vec<Topic> = judge.parts().into_iter().map(|(topic, _)| topic).collect();
    judge.set_apart(Topic::Herd, &topics, is_in_vain);
    let (process, wakeups) =
        (judge.process_of(Topic::Herd), waits().map(|sample| sample.count).sum());
    let wakeups = judge.figure(View::OffCpu, wakeups);
    let kind =
        Kind::Herd { waiter: Code::from(&waiter), waker: Code::from(&waker), threads, wakeups };
    let advice = judge.advise(process, Problem::Herd, judge.facts_at(process, Some(&waker)));
    Some(Finding::new(kind, process, advice, Evidence::at(View::Wakers, Some(&waker))))
}
