//! What the recording could not see: what `collect` says of that, and what our own records betray.

use super::stacks::Stacks;
use crate::capture::{
    Aspect, BlindSpot, Cause, Process, ProcessId, Sample, StackId, Tables, Thread, WaitReason,
};
use crate::observation::Mark;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};

const MOST_SPOTS: usize = 40;
/// Fewer samples could be of a call that was under way at the start.
const TELLING_SAMPLES: u32 = 5;
/// A wrapper lies this near to the allocator that it calls.
const WRAPPER_DEPTH: usize = 8;
/// The share of the recording for which futex waits must have gone unclassed.
const TELLING_SHARE: f64 = 0.1;

#[derive(Default)]
pub struct Blindness {
    /// Each with its processes. `None` stands for all.
    told: BTreeMap<(Aspect, String), BTreeSet<Option<ProcessId>>>,
    /// CPU samples in an entry point: one without a probe, by its file, or one whose probe was steady.
    suspects: BTreeMap<(ProcessId, Option<u32>), u32>,
    /// The processes, and the files with an entry point of their own, through which calls were counted.
    counted: FxHashSet<ProcessId>,
    wrappers: FxHashSet<u32>,
}

fn unprobed_file(stacks: &Stacks, stack: StackId) -> Option<u32> {
    let mut frames = stacks.user_frames(stack).take(WRAPPER_DEPTH);
    let frame = frames.find(|frame| frame.location.mark == Mark::Unprobed)?;
    Some(frame.place()?.module)
}

impl Blindness {
    pub fn add(&mut self, process: Option<ProcessId>, aspect: Aspect, why: String) {
        let mut key = (aspect, why);
        if self.told.len() >= MOST_SPOTS && !self.told.contains_key(&key) {
            key.1 = format!("there are further gaps in the {}, too many to list", aspect.name());
        }
        self.told.entry(key).or_default().insert(process);
    }

    pub fn reasons(&self) -> impl Iterator<Item = &String> {
        self.told.keys().map(|(_, why)| why)
    }

    pub fn has_lost_probes(&self) -> bool {
        self.told.iter().any(|(key, of)| key.0 == Aspect::Allocations && of.contains(&None))
    }

    pub fn note_call(&mut self, process: ProcessId, stack: StackId, stacks: &Stacks) {
        self.counted.insert(process);
        self.wrappers.extend(unprobed_file(stacks, stack));
    }

    pub fn note_cpu_sample(
        &mut self,
        process: ProcessId,
        stack: StackId,
        is_steady: bool,
        stacks: &Stacks,
    ) {
        let file = unprobed_file(stacks, stack).filter(|_| !stacks.is_in_allocator(stack));
        if file.is_some() || (is_steady && stacks.is_in_fast_path(stack)) {
            *self.suspects.entry((process, file)).or_default() += 1;
        }
    }

    pub fn list(
        &self,
        (processes, threads): (&[Process], &[Thread]),
        stacks: &Stacks,
        tables: &Tables,
        duration_ns: u64,
    ) -> Vec<BlindSpot> {
        let mut all = self.told.clone();
        let mut add = |process: ProcessId, aspect, why: &dyn Fn(&str) -> String| {
            let is_told = |((told, _), of): (&(Aspect, String), &BTreeSet<_>)| {
                (*told == aspect || *told == Aspect::Process)
                    && (of.contains(&None) || of.contains(&Some(process)))
            };
            if !self.told.iter().any(is_told) {
                let why = why(&processes[process.0 as usize].name);
                all.entry((aspect, why)).or_default().insert(Some(process));
            }
        };
        for (&(process, file), &samples) in
            self.suspects.iter().filter(|_| tables.allocations.is_some())
        {
            let is_seen =
                file.map_or(self.counted.contains(&process), |file| self.wrappers.contains(&file));
            if samples >= TELLING_SAMPLES && !is_seen {
                add(process, Aspect::Allocations, &|name| {
                    format!(
                        "CPU samples show {name} in a malloc whose calls no probe counted, so \
                         allocations are missing"
                    )
                });
            }
        }
        let mut unclassed_ns = FxHashMap::<ProcessId, u64>::default();
        for sample in tables.off_cpu.iter().flat_map(|table| &table.samples) {
            let is_futex =
                || stacks.kernel_frames(sample.stack).any(|frame| frame.name().contains("futex"));
            if sample.cause == Cause::Wait(WaitReason::Other) && is_futex() {
                *unclassed_ns.entry(threads[sample.thread.0 as usize].process).or_default() +=
                    sample.value;
            }
        }
        unclassed_ns.retain(|_, ns| *ns as f64 >= TELLING_SHARE * duration_ns as f64);
        for process in unclassed_ns.into_keys() {
            add(process, Aspect::Locks, &|name| {
                format!(
                    "{name} waits on futexes by a system call that we do not know, so locks may be missing"
                )
            });
        }
        let spots = all.into_iter().map(|((aspect, why), of)| {
            let processes = of.into_iter().collect::<Option<_>>().unwrap_or_default();
            BlindSpot { aspect, why, processes }
        });
        spots.collect()
    }
}

/// Makes a lower bound of a sample, which takes its estimate's margin off it.
fn lower(sample: &mut Sample) {
    if !std::mem::replace(&mut sample.lower_bound, true) {
        let margin = 1.0 - (-f64::from(std::mem::take(&mut sample.bias_percent)) / 100.0).exp();
        let share = margin * f64::from(sample.inferred_percent) / 100.0;
        [&mut sample.count, &mut sample.value]
            .into_iter()
            .for_each(|own| *own -= (share * *own as f64) as u64);
    }
}

/// What was counted where calls were missed is only a lower bound.
pub fn mark_counts(tables: &mut Tables, spots: &[BlindSpot], threads: &[Thread]) {
    let Tables { allocations, frees, temporary, live, .. } = tables;
    for table in [allocations, frees, temporary, live].into_iter().flatten() {
        for spot in
            spots.iter().filter(|spot| matches!(spot.aspect, Aspect::Allocations | Aspect::Process))
        {
            if table.samples.is_empty() {
                table.empty_because = Some(spot.why.clone());
            }
            for sample in &mut table.samples {
                if spot.covers(threads[sample.thread.0 as usize].process) {
                    lower(sample);
                    table.estimated = true;
                }
            }
        }
    }
}
