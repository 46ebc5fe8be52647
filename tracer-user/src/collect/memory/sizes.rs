//! Reads each process's use of memory, and surveys its heap, as far as the budget allows.

use super::byte_counts::Counters;
use crate::budget::{Allowance, HEAP_SURVEYS, MEMORY_READINGS, TURN_NS};
use crate::capture::{Memory, MemoryReading, ProcessId};
use crate::collect::context::Context;
use crate::collect::output::Output;
use crate::observation::Observation;
use crate::probes::Maps;
use crate::process::{Pages, Process, Serial, usage};
use crate::programs::{CLibrary, heap};
use crate::sys;
use rustc_hash::FxHashMap;

const READING_GAP_NS: u64 = 400_000_000;
/// A heap is surveyed again once its process has changed by this much, and otherwise only if it is
/// large, since frees change no size.
const CHANGED_BYTES: u64 = 1 << 20;
const LARGE_BYTES: u64 = 32 << 20;
const SURVEY_GAP_NS: u64 = 10_000_000_000;
/// All the surveys at the end, when the probes are off, take about this long.
const LAST_SURVEYS_NS: u64 = 250_000_000;

/// What is kept of one process.
#[derive(Default)]
struct Known {
    id: ProcessId,
    latest: MemoryReading,
    /// The reading that went with its last survey.
    surveyed: Option<MemoryReading>,
    roots: Option<heap::Roots>,
    counters: Option<Counters>,
}

pub struct Sizes {
    known: FxHashMap<Serial, Known>,
    readings: Allowance,
    surveys: Allowance,
}

impl Sizes {
    /// `budget` is the allowed slowdown.
    pub fn new(budget: f64) -> Sizes {
        let [readings, surveys] = [MEMORY_READINGS, HEAP_SURVEYS]
            .map(|part| Allowance::new(part * budget * sys::online_cpu_count() as f64, TURN_NS));
        Sizes { known: FxHashMap::default(), readings, surveys }
    }

    /// A process's memory, and whether its heap is glibc's.
    pub fn heap(&self, process: &Process) -> Option<(Pages<'static>, bool)> {
        let known = self.known.get(&process.serial)?;
        Some((known.pages(process)?, known.roots.is_some()))
    }

    pub fn read_due(&mut self, cx: &mut Context) {
        if !cx.options.kinds.alloc {
            return;
        }
        let began_ns = sys::now_ns();
        let until_ns = began_ns + self.readings.available_ns(began_ns);
        // Processes that come and go have no memory to speak of.
        let read_ns = |process: &Process| {
            self.known.get(&process.serial).map_or(process.started_ns, |known| known.latest.at_ns)
        };
        let mut due: Vec<_> =
            cx.tracker.targets().map(|process| (read_ns(process), process)).collect();
        if self.known.len() > 2 * due.len() {
            let live: Vec<Serial> = due.iter().map(|(_, process)| process.serial).collect();
            self.known.retain(|serial, _| live.contains(serial));
        }
        due.retain(|(read_ns, process)| {
            read_ns + READING_GAP_NS <= began_ns
                || (process.is_top && !self.known.contains_key(&process.serial))
        });
        due.sort_unstable_by_key(|(read_ns, process)| (!process.is_top, *read_ns));
        for (_, process) in due.into_iter().take_while(|_| sys::now_ns() < until_ns) {
            self.read(process, &cx.maps, &mut cx.out);
        }
        let read_ns = sys::now_ns();
        self.readings.spend(read_ns - began_ns);
        if self.surveys.available_ns(read_ns) >= TURN_NS {
            self.survey_the_most_changed(cx);
            self.surveys.spend(sys::now_ns() - read_ns);
        }
    }

    pub fn read_all(&mut self, cx: &mut Context) {
        let live = cx.tracker.targets().filter(|_| cx.options.kinds.alloc);
        let sizes = live.filter_map(|own| Some((self.read(own, &cx.maps, &mut cx.out)?, own)));
        let mut processes: Vec<_> = sizes.collect();
        processes.sort_unstable_by_key(|(own_bytes, _)| std::cmp::Reverse(*own_bytes));
        let until_ns = sys::now_ns() + LAST_SURVEYS_NS;
        for (place, (_, process)) in processes.iter().enumerate() {
            let left_ns = until_ns.saturating_sub(sys::now_ns());
            if let Some(known) = self.known.get_mut(&process.serial).filter(|_| left_ns > 0) {
                let is_last = place + 1 == processes.len();
                let mut survey = known.survey(process, if is_last { left_ns } else { left_ns / 2 });
                let share = known.pages(process).and_then(|pages| pages.transparent_huge_share());
                let bytes = |share: f64| (share * known.latest.anonymous_bytes as f64) as u64;
                survey.transparent_huge_bytes = share.map(bytes);
                cx.out.push(Observation::Survey(Box::new(survey)));
            }
        }
    }

    /// Gives the size of the process's own memory.
    fn read(&mut self, process: &Process, maps: &Maps, out: &mut Output) -> Option<u64> {
        let at_ns = sys::now_ns();
        let new = || Known { id: out.process(process), ..Known::default() };
        let known = self.known.entry(process.serial).or_insert_with(new);
        known.latest.at_ns = at_ns;
        known.latest = usage::read(process.live_thread()?, at_ns)?;
        known.counters = known.counters.or_else(|| Counters::of(process));
        known.latest.net_bytes = known.counters.and_then(|own| own.net_bytes(process, maps));
        if let Some((arena_bytes, mapped_bytes)) = known.heap_sizes(process) {
            known.latest.heap_bytes = Some(arena_bytes + mapped_bytes.unwrap_or(0));
            known.latest.mapped_bytes = mapped_bytes;
        }
        out.push(Observation::Memory(known.id, known.latest));
        Some(known.latest.own_bytes())
    }

    fn survey_the_most_changed(&mut self, cx: &mut Context) -> Option<()> {
        let urgency = |process: &Process| {
            let Known { latest, surveyed, .. } = self.known.get(&process.serial)?;
            let changed = latest.own_bytes().abs_diff(surveyed.unwrap_or_default().own_bytes());
            let is_stale = |then: MemoryReading| {
                latest.own_bytes() >= LARGE_BYTES && latest.at_ns >= then.at_ns + SURVEY_GAP_NS
            };
            (changed >= CHANGED_BYTES || surveyed.map_or(process.is_top, is_stale))
                .then_some(changed)
        };
        let urgent = cx.tracker.targets().filter_map(|process| Some((urgency(process)?, process)));
        let (_, process) = urgent.max_by_key(|(changed, _)| *changed)?;
        let survey = self.known.get_mut(&process.serial)?.survey(process, TURN_NS);
        cx.out.push(Observation::Survey(Box::new(survey)));
        Some(())
    }
}

impl Known {
    fn pages(&self, process: &Process) -> Option<Pages<'static>> {
        Pages::open(process.live_thread()?, self.latest.swapped_bytes > 0)
    }

    fn heap_sizes(&mut self, process: &Process) -> Option<(u64, Option<u64>)> {
        let (region, binary) = process.allocator_file()?;
        let name = &binary.allocator()?.name;
        (CLibrary::of_allocator(name) == Some(CLibrary::Glibc)).then_some(())?;
        let pages = self.pages(process)?;
        self.roots = self.roots.or_else(|| heap::Roots::find(&pages, binary, region.bias));
        Some((self.roots?.arena_bytes(&pages)?, self.roots?.mapped_bytes(&pages)))
    }

    fn survey(&mut self, process: &Process, allowed_ns: u64) -> Memory {
        self.surveyed = Some(self.latest);
        let heap = self.roots.and_then(|roots| {
            heap::survey(&self.pages(process)?, &roots, allowed_ns, &sys::now_ns)
        });
        Memory { process: self.id, heap, room: usage::room(process.pid), ..Memory::default() }
    }
}
