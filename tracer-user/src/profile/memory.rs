//! Each process's memory over time, and the sites that explain its growth.

use super::allocator::Survivors;
use super::estimate::Weight;
use super::threads::Threads;
use super::weights::{Key, Weights};
use crate::capture::{Heap, Memory, MemoryReading, ProcessId, Rise};
use std::collections::BTreeMap;
use std::ops::Range;

/// Past this many, a process keeps every other reading.
const MOST_READINGS: usize = 256;
/// The search for the site begins at less growth than a finding takes, since it needs time.
const LEAST_BYTES: u64 = 1 << 20;
const LEAST_NS: u64 = 1_500_000_000;
const RECENT_READINGS: usize = 40;
/// The blocks that stay must weigh as much as the growth, within their own noise and these factors,
/// by which the estimate of all calls can err.
const AGREEMENT: Range<f64> = 0.5..2.0;
const FEWEST_BLOCKS: f64 = 4.0;

#[derive(Default)]
pub struct Memories {
    all: BTreeMap<ProcessId, Memory>,
    /// Those that grew as of their latest readings, with the times of those.
    growing: BTreeMap<ProcessId, u64>,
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
                    Ok(blocks) => blocks.into_iter().for_each(|(key, weight)| {
                        weights.spread(key, (rise.span_ns.start, rise.span_ns.end), weight)
                    }),
                    Err(why) => memory.site_unknown = Some(why.into()),
                }
            }
            all.push(memory);
        }
        (all, weights)
    }
}

/// What is known of the blocks that were allocated.
pub struct Blocks<'a> {
    pub survivors: &'a Survivors,
    pub allocations: &'a Weights,
    pub threads: &'a Threads,
}

impl Blocks<'_> {
    /// The blocks that stayed, scaled to the whole rise, if they account for the growth in their time.
    fn explain(&self, memory: &Memory, rise: &Rise) -> Result<Vec<(Key, Weight)>, &'static str> {
        let Blocks { survivors, allocations, .. } = self;
        let [first_ns, last_ns] =
            [memory.readings.first(), memory.readings.last()].map(|r| r.map_or(0, |r| r.at_ns));
        let spans = survivors.old_spans(first_ns..last_ns);
        if spans.is_empty() {
            return Err("no blocks were followed for long enough");
        }
        let is_own = |thread| self.threads.process_of(thread) == memory.process;
        let (mut calls, slice_ns) = (0.0, allocations.slice_ns());
        for (_, from_ns, weight) in allocations.rows().filter(|(key, ..)| is_own(key.thread)) {
            let overlap = |span: &Range<u64>| {
                span.end.min(from_ns + slice_ns).saturating_sub(span.start.max(from_ns))
            };
            calls += weight.count * spans.iter().map(overlap).sum::<u64>() as f64 / slice_ns as f64;
        }
        let (blocks, occasions) =
            survivors.stayed(is_own, spans[0].start..spans[spans.len() - 1].end, calls);
        let bytes: f64 = blocks.iter().map(|(_, weight)| weight.value).sum();
        let effective = bytes * bytes / blocks.iter().map(|(_, w)| w.value * w.value).sum::<f64>();

        if blocks.is_empty() || effective < FEWEST_BLOCKS {
            return Err(
                "too few of the sampled blocks stayed unchanged, with bytes that tell them from others",
            );
        }
        // Blocks that stay fill holes first, and pages can be touched long after their allocation.
        let own = |span| memory.change(span, |reading| Some(reading.own_bytes() as i64));
        let own: f64 = spans.iter().filter_map(own).sum();
        let net =
            spans.iter().map(|span| memory.net_change(span)).sum::<Option<f64>>().unwrap_or(own);

        let noise = (1.96 / effective.min(occasions as f64).max(FEWEST_BLOCKS).sqrt()).exp();
        if bytes * noise < AGREEMENT.start * own.min(net) {
            Err("the sampled blocks that stayed unchanged account for too little of it")
        } else if bytes / noise > AGREEMENT.end * own.max(net) {
            Err("more blocks seem to stay than memory grew, so others have taken their places")
        } else {
            let in_heap = memory.net_change(&rise.span_ns);
            let scale = in_heap.unwrap_or(rise.bytes as f64).max(0.0) / bytes;
            Ok(blocks
                .into_iter()
                .map(|(key, weight)| (key, weight.times(scale).inferred()))
                .collect())
        }
    }
}
