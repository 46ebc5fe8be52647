//! Each process's memory over time.

use super::growth::Blocks;
use super::weights::Weights;
use crate::capture::{Heap, Memory, MemoryReading, ProcessId};
use itertools::Itertools;
use std::collections::BTreeMap;
use std::ops::Range;

/// Past this many, a process keeps every other reading.
const MOST_READINGS: usize = 256;
/// The search for the site begins at less growth than a finding takes, since it needs time.
const LEAST_BYTES: u64 = 1 << 20;
const LEAST_NS: u64 = 1_500_000_000;
const RECENT_READINGS: usize = 40;

#[derive(Default)]
pub struct Memories {
    all: BTreeMap<ProcessId, Memory>,
    /// Those that grew as of their latest readings, with the times of those.
    growing: BTreeMap<ProcessId, u64>,
}

/// The times in which a process reached new heights, each with its share of the growth.
fn course(memory: &Memory, span_ns: &Range<u64>) -> Vec<((u64, u64), f64)> {
    let readings =
        memory.readings.iter().filter(|own| (span_ns.start..=span_ns.end).contains(&own.at_ns));
    let (mut steps, mut peak_bytes) = (Vec::new(), 0);
    for (before, after) in readings.tuple_windows() {
        peak_bytes = before.own_bytes().max(peak_bytes);
        steps.push((
            (before.at_ns, after.at_ns),
            after.own_bytes().saturating_sub(peak_bytes) as f64,
        ));
    }
    match steps.iter().map(|(_, bytes)| bytes).sum::<f64>() {
        0.0 => vec![((span_ns.start, span_ns.end), 1.0)],
        all => steps.into_iter().map(|(span_ns, bytes)| (span_ns, bytes / all)).collect(),
    }
}

impl Memories {
    fn of(&mut self, process: ProcessId) -> &mut Memory {
        self.all.entry(process).or_insert_with(|| Memory { process, ..Memory::default() })
    }

    pub fn add_reading(&mut self, process: ProcessId, reading: MemoryReading) {
        let readings = &mut self.of(process).readings;
        let is_same =
            |old: &MemoryReading| MemoryReading { at_ns: reading.at_ns, ..*old } == reading;
        if readings.last_chunk::<2>().is_some_and(|last| last.iter().all(is_same)) {
            readings.pop();
        }
        if readings.len() >= MOST_READINGS {
            let gap_ns = 2 * (reading.at_ns - readings[0].at_ns) / MOST_READINGS as u64;
            readings.dedup_by(|later, kept| {
                let is_near = later.at_ns / gap_ns.max(1) == kept.at_ns / gap_ns.max(1);
                kept.net_bytes = kept.net_bytes.or(later.net_bytes.filter(|_| is_near));
                is_near
            });
        }
        readings.push(reading);
        // A fast growth shows in the latest readings whatever came before, and a slow one in all.
        let grows = |readings: &[MemoryReading]| {
            let rise = Memory { readings: readings.to_vec(), ..Memory::default() }.rise();
            rise.is_some_and(|r| r.goes_on && r.bytes >= LEAST_BYTES && r.length_ns() >= LEAST_NS)
        };
        if grows(&readings[readings.len().saturating_sub(RECENT_READINGS)..]) || grows(readings) {
            self.growing.insert(process, reading.at_ns);
        }
        self.growing.retain(|_, at_ns| *at_ns + 2 * LEAST_NS > reading.at_ns);
    }

    pub fn forget_before(&mut self, at_ns: u64) {
        self.all.retain(|_, Memory { readings, .. }| {
            let old = readings.partition_point(|reading| reading.at_ns < at_ns);
            // The last of them still holds if the next is the same.
            let end = (old + 1).min(readings.len());
            if let [last, next] = &mut readings[old.saturating_sub(1)..end]
                && (MemoryReading { at_ns: last.at_ns, ..*next }) == *last
            {
                last.at_ns = last.at_ns.max(at_ns);
            }
            readings.retain(|reading| reading.at_ns >= at_ns);
            !readings.is_empty()
        });
    }

    pub fn add_survey(&mut self, survey: Memory, start_ns: u64) {
        let memory = self.of(survey.process);
        if let Some((heap, reading)) = survey.heap.as_ref().zip(memory.readings.last_mut()) {
            reading.net_bytes = Some(heap.used_bytes() as i64);
        }
        let heap =
            survey.heap.map(|heap| Heap { at_ns: heap.at_ns.saturating_sub(start_ns), ..heap });
        memory.heap = heap.or(memory.heap.take());
        memory.room = survey.room.or(memory.room.take());
        memory.transparent_huge_bytes = survey.transparent_huge_bytes;
    }

    pub fn is_growing(&self) -> bool {
        !self.growing.is_empty()
    }

    /// All processes' memory, and the table of the blocks that stayed.
    pub fn summarize(&self, blocks: &Blocks, span_ns: &Range<u64>) -> (Vec<Memory>, Weights) {
        let (mut all, mut weights) = (Vec::new(), Weights::default());
        weights.estimated = true;
        for memory in self.all.values() {
            let mut memory = memory.clone();
            memory.readings.retain(|reading| reading.at_ns >= span_ns.start);
            // The last were taken just after the end.
            let times_ns = memory.readings.iter_mut().map(|reading| &mut reading.at_ns);
            let times_ns = times_ns.chain(memory.heap.as_mut().map(|heap| &mut heap.at_ns));
            times_ns.for_each(|at_ns| *at_ns = span_ns.end.min(*at_ns));
            if let Some(rise) = memory.rise().filter(|rise| rise.bytes >= LEAST_BYTES) {
                match blocks.explain(&memory, &rise) {
                    Ok((blocks, kept)) => {
                        memory.kept = kept;
                        for (span_ns, share) in course(&memory, &rise.span_ns) {
                            blocks.iter().for_each(|(key, own)| {
                                weights.spread(*key, span_ns, own.share(share))
                            });
                        }
                    }
                    Err(why) => memory.site_unknown = Some(why.into()),
                }
            }
            all.push(memory);
        }
        (all, weights)
    }
}
