//! `allocation-churn`: allocating is a large part of what a program does.

use rustc_hash::FxHashMap;

use super::{Evidence, Finding, Judge, MS, Rank, code};
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{self, Trust, percent};
use crate::analysis::{Site, View, share};
use crate::capture::{Capture, ProcessId, Sample};
use crate::programs::Problem;

/// The sums of all processes of one name, so that neither idle neighbours nor forks dilute them.
#[derive(Default)]
struct Program {
    process: ProcessId,
    calls: u64,
    lower_bound: bool,
    allocator_ns: u64,
    allocator_samples: u64,
    cpu_ns: u64,
}

impl Program {
    fn churns(&self, judge: &Judge) -> bool {
        let capture = judge.analysis.capture;
        let rate = judge.analysis.per_second(self.calls);
        // A big server allocates often just because it has many CPUs.
        let per_cpu_second = self.calls as f64 * 1e9 / self.cpu_ns.max(1) as f64;
        let frequent =
            rate.min(per_cpu_second) >= 100_000.0 && rate.max(per_cpu_second) >= 200_000.0;
        // A probe on every call holds even the tightest loop to a modest rate.
        let sampled_cpu = capture.tables.cpu.is_some();
        let held_back =
            capture.overhead.budget.is_none() && sampled_cpu && per_cpu_second >= 150_000.0;
        let dense = rate >= 20_000.0 && (self.lower_bound || held_back);
        let costly = self.allocator_samples >= 20
            && self.allocator_ns >= (judge.duration_ns / 20).max(100 * MS)
            && share(self.allocator_ns, judge.load_ns) >= 0.1
            && (rate >= 20_000.0 || capture.tables.allocations.is_none());
        // Probes on every call distort the CPU samples, so there the rates must tell.
        match sampled_cpu && capture.overhead.budget.is_some() {
            true => costly,
            false => costly || (self.calls >= 50_000 && (frequent || dense)),
        }
    }
}

fn name_of<'a>(capture: &'a Capture, sample: &Sample) -> &'a str {
    &capture[capture[sample.thread].process].name
}

/// `is_explained` says that another finding accounts for time in the allocator.
pub fn find(judge: &Judge, is_explained: bool) -> Option<Finding> {
    let analysis = judge.analysis;
    let capture = analysis.capture;
    let mut programs = FxHashMap::<&str, Program>::default();
    for (sample, calls) in analysis.samples(View::AllocCalls) {
        let program = programs.entry(name_of(capture, sample)).or_default();
        program.process = capture[sample.thread].process;
        program.calls += calls;
        program.lower_bound |= sample.lower_bound;
    }
    for (sample, cpu_ns) in analysis.samples(View::Cpu) {
        let program = programs.entry(name_of(capture, sample)).or_default();
        program.process = capture[sample.thread].process;
        program.cpu_ns += cpu_ns;
        if analysis.in_allocator(sample.stack) {
            program.allocator_ns += cpu_ns;
            program.allocator_samples += u64::from(sample.observations);
        }
    }
    let churning = programs.into_iter().filter(|(_, program)| program.churns(judge));
    let (name, program) = churning.max_by_key(|(name, p)| (p.calls, p.allocator_ns, *name))?;

    let view = if program.calls > 0 { View::AllocCalls } else { View::AllocTime };
    let own = || analysis.samples(view).filter(|(sample, _)| name_of(capture, sample) == name);
    let stacks = analysis.sum_stacks(own());
    let stacks = stacks.iter().map(|s| (s.stack, s.value, s.lower_bound));
    let site = analysis.sites_of(View::AllocCalls, stacks, 1).pop()?;
    let advice =
        judge.advise(program.process, Problem::Churn, judge.facts_at(program.process, Some(&site)));
    let statement = judge.statement_of("the allocating", own());
    let (text, evidence) =
        (describe(judge, name, &program, &site) + &statement, Evidence::at(view, Some(&site)));
    let rank = if is_explained { Rank::Symptom } else { Rank::ByShare };
    Some(Finding {
        rank,
        ..Finding::new("allocation-churn", text, advice, evidence, program.allocator_ns)
    })
}

fn describe(judge: &Judge, name: &str, program: &Program, site: &Site) -> String {
    let analysis = judge.analysis;
    let load_share = judge.of_load(program.allocator_ns);
    if program.calls == 0 {
        let part = percent(share(site.value, program.allocator_ns));
        return format!(
            "{name} spends about {load_share} in the allocator, {part} of that for {}.",
            code(site)
        );
    }
    let trust = Trust::new(analysis.estimated(View::AllocCalls), program.lower_bound);
    let is_own = |sample: &Sample| name_of(analysis.capture, sample) == name;
    let calls = match trust {
        Trust::LowerBound => analysis.interval_of(View::AllocCalls, is_own).low,
        _ => program.calls,
    };
    let rate = trust.say(trust.rate(analysis.per_second(calls)));
    let mut text = format!("{name} allocates {rate} times a second");
    // Probes on every call distort the CPU profile.
    if program.allocator_samples >= 5 && analysis.capture.overhead.budget.is_some() {
        text += &format!(" and spends about {load_share} in the allocator");
    }
    let part = percent(share(site.value, program.calls));
    text += &format!(". {} makes {part} of the calls", code(site));
    if let Some(classes) = analysis.sizes().remove(site.name) {
        let calls: u64 = classes.iter().map(|&(_, calls)| calls).sum();
        if let Some(&(bucket, _)) = heaviest_first(classes).first().filter(|top| top.1 > calls / 2)
        {
            text += &format!(", mostly for up to {}", quantity::size_class(bucket));
        }
    }
    text + "."
}
