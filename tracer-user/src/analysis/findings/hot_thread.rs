//! `hot-thread`: of threads that run the same loop, one takes most of the CPU time.

use super::{Evidence, Finding, Judge};
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{counted, percent};
use crate::analysis::{View, share};
use crate::capture::{FrameId, Sample, ThreadId};
use crate::programs::{Facts, Meaning, Problem, fact};
use rustc_hash::FxHashMap;

pub fn find(judge: &Judge) -> Option<Finding> {
    let (analysis, capture) = (judge.analysis, judge.analysis.capture);
    let mut samples = FxHashMap::<ThreadId, Vec<&Sample>>::default();
    analysis
        .samples(View::Cpu)
        .for_each(|(sample, _)| samples.entry(sample.thread).or_default().push(sample));
    let by_thread =
        heaviest_first(analysis.samples(View::Cpu).map(|(sample, ns)| (sample.thread, ns)));
    let (&(hot, hot_ns), others) = by_thread.split_first()?;
    let heaviest = samples[&hot].iter().max_by_key(|sample| sample.value)?;
    if share(hot_ns, judge.duration_ns) < 0.5
        || analysis.purpose(hot, heaviest.stack) == Some(Meaning::Background)
    {
        return None;
    }
    let path = analysis.common_path(samples[&hot].iter().copied());
    let mut homes = FxHashMap::default();
    let waits = analysis
        .samples(View::OffCpu)
        .filter(|(sample, _)| !capture[sample.stack].frames.is_empty());
    let idle = waits.filter(|(s, _)| analysis.topic_of_wait(s.thread, s.stack, s.cause).is_none());
    for ((thread, stack), _) in
        heaviest_first(idle.map(|(sample, ns)| ((sample.thread, sample.stack), ns)))
    {
        homes.entry(thread).or_insert(stack);
    }
    // A thread's loop is where the path to its idle wait parts from those to its work.
    let is_peer = |(thread, _): &&(ThreadId, u64)| {
        let Some(home) = homes.get(thread).map(|stack| analysis.functions(*stack)) else {
            return false;
        };
        let common = |other: &[FrameId]| home.iter().zip(other).take_while(|(a, b)| a == b).count();
        let depths = samples[thread].iter().map(|sample| common(&analysis.functions(sample.stack)));
        depths.filter(|depth| *depth > 0).min().is_some_and(|depth| common(&path) >= depth)
    };
    let peers: Vec<u64> = others.iter().filter(is_peer).map(|(_, ns)| *ns).collect();
    let part = share(hot_ns, hot_ns + peers.iter().sum::<u64>());
    if peers.len() < 2 || part < 0.6 || share(hot_ns, judge.load_ns) < 0.1 {
        return None;
    }
    let (thread, pid) = (&capture[hot], capture[capture[hot].process].pid);
    let id = if thread.tid == pid { format!("pid {pid}") } else { format!("tid {}", thread.tid) };
    let site = analysis.main_site(samples[&hot].iter().copied());
    let text = format!(
        "{} ({id}) takes {:.2} CPUs, which is {} of the CPU time of {} that do the same job, and {}. It runs in {}.{}",
        thread.name,
        share(hot_ns, judge.duration_ns),
        percent(part),
        counted(peers.len() as u64 + 1, "thread"),
        judge.of_load(hot_ns),
        analysis.chain_of(&path),
        judge.statement_of("its time", samples[&hot].iter().map(|sample| (*sample, sample.value))),
    );
    let weights: Vec<_> = samples[&hot].iter().map(|sample| (*sample, sample.value)).collect();
    let facts = judge.with_samples(Facts::default().with(fact::TID, [thread.tid]), &weights);
    let advice = judge.advise(thread.process, Problem::HotThread, facts);
    Some(Finding::new("hot-thread", text, advice, Evidence::at(View::Cpu, site.as_ref()), hot_ns))
}
