//! Joins slices of time into episodes.
//!
//! A suspect delay belongs to the calm time if that usually has much of it too. If not, it belongs
//! to a lasting episode that has, or else it begins a new one. Each keeps its own measure of what is
//! usual. So no stall makes the next one usual, and one that never ends hides no other.

use super::delays::{Delay, Slice, length, union};
use crate::analysis::share;
use std::collections::BTreeMap;
use std::ops::Range;

const SECOND: u64 = 1_000_000_000;
/// An episode has ended once this long has passed without it.
pub const CALM_NS: u64 = SECOND;
/// One that goes on is judged when it has lasted this long.
pub const LASTING_NS: u64 = 15 * SECOND;
/// A delay stands out at this many times its usual threads.
const USUAL_TIMES: f64 = 4.0;
/// What is usual is a mean over about this long.
const MEMORY_NS: u64 = 60 * SECOND;
/// Fewer threads than this are forgotten.
const FEWEST_THREADS: f64 = 0.01;

/// For each name, the mean number of threads in any of its waits, and in its long ones.
#[derive(Default)]
struct Usual {
    threads: BTreeMap<String, [f64; 2]>,
    seen_ns: u64,
}

impl Usual {
    fn covers(&self, delay: &Delay, slice_ns: u64) -> bool {
        let usual =
            self.threads.get(&delay.name).map_or(0.0, |own| own[usize::from(delay.is_long)]);
        share(delay.ns, slice_ns) < USUAL_TIMES * usual
    }

    fn add(&mut self, slice: &Slice) {
        let slice_ns = length(&slice.span_ns);
        self.seen_ns = self.seen_ns.min(MEMORY_NS) + slice_ns;
        let weight = share(slice_ns, self.seen_ns);
        self.threads.values_mut().flatten().for_each(|threads| *threads *= 1.0 - weight);
        for delay in &slice.delays {
            let own = self.threads.entry(delay.name.clone()).or_default();
            let counted = &mut own[..=usize::from(delay.is_long)];
            counted.iter_mut().for_each(|threads| *threads += weight * share(delay.ns, slice_ns));
        }
        let is_present = |name: &str| slice.delays.iter().any(|delay| delay.name == name);
        self.threads.retain(|name, [any, _]| *any >= FEWEST_THREADS || is_present(name));
    }

    /// Takes the higher of each figure.
    fn include(&mut self, other: Usual) {
        for (name, theirs) in other.threads {
            let ours = self.threads.entry(name).or_default();
            ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours = ours.max(theirs));
        }
        self.seen_ns = self.seen_ns.max(other.seen_ns);
    }
}

/// An episode, as far as the detector has followed it.
pub struct Detection {
    pub span_ns: Range<u64>,
    /// The time that threads lost, by the name of the delay.
    costs_ns: BTreeMap<String, u64>,
    /// It is a stall if it lasts this long without a break.
    least_ns: u64,
    usual: Usual,
    /// The calm time since its last slice.
    calm_ns: u64,
}

impl Detection {
    fn begin(first: &Delay) -> Detection {
        let (costs_ns, usual, calm_ns) = Default::default();
        let (span_ns, least_ns) = (first.span_ns.clone(), first.least_ns);
        Detection { span_ns, costs_ns, least_ns, usual, calm_ns }
    }

    /// That of its costliest delay.
    pub fn name(&self) -> &str {
        self.costs_ns.iter().max_by_key(|(_, ns)| **ns).map_or("", |(name, _)| name)
    }

    pub fn cost_ns(&self) -> u64 {
        self.costs_ns.values().sum()
    }

    fn add(&mut self, slice: &Slice, own: &[&Delay]) {
        for delay in own {
            self.span_ns.end = self.span_ns.end.max(delay.span_ns.end);
            self.least_ns = self.least_ns.min(delay.least_ns);
            *self.costs_ns.entry(delay.name.clone()).or_default() += delay.ns;
        }
        self.usual.add(slice);
        self.calm_ns = 0;
    }

    fn join(mut self, later: Detection) -> Detection {
        self.span_ns = union(self.span_ns, later.span_ns);
        later
            .costs_ns
            .into_iter()
            .for_each(|(name, ns)| *self.costs_ns.entry(name).or_default() += ns);
        self.usual.include(later.usual);
        Detection { calm_ns: 0, ..self }
    }
}

/// A lasting episode comes with what the caller has noted of it.
pub struct Detector<Note> {
    calm: Usual,
    /// Slices in a row that are too few yet to be a stall.
    tentative: Option<Detection>,
    /// It has not been judged.
    young: Option<Detection>,
    /// The oldest first.
    lasting: Vec<(Detection, Note)>,
}

impl<Note> Default for Detector<Note> {
    fn default() -> Self {
        Detector { calm: Usual::default(), tentative: None, young: None, lasting: Vec::new() }
    }
}

impl<Note> Detector<Note> {
    /// As if the delay of this name had had so many threads for as long as is remembered.
    pub fn with_usual(name: &str, threads: f64) -> Self {
        let calm = Usual { threads: [(name.into(), [threads; 2])].into(), seen_ns: MEMORY_NS };
        Detector { calm, ..Detector::default() }
    }

    /// Gives the episodes that have ended.
    pub fn add(&mut self, slice: &Slice) -> Vec<(Detection, Option<Note>)> {
        let slice_ns = length(&slice.span_ns);
        let stands_out = |delay: &&Delay| delay.is_suspect && !self.calm.covers(delay, slice_ns);
        let mut rest: Vec<&Delay> = slice.delays.iter().filter(stands_out).collect();
        if rest.is_empty() {
            self.calm.add(slice);
        }
        for (episode, _) in &mut self.lasting {
            // It may merely be hidden by a later episode.
            episode.calm_ns += if rest.is_empty() { slice_ns } else { 0 };
            let own: Vec<_> =
                rest.extract_if(.., |delay| episode.usual.covers(delay, slice_ns)).collect();
            if !own.is_empty() {
                episode.add(slice, &own);
            }
        }
        self.add_new(slice, &rest);

        let is_over = |episode: &Detection| {
            episode.calm_ns >= CALM_NS || episode.span_ns.end + MEMORY_NS <= slice.span_ns.start
        };
        let lasting = self.lasting.extract_if(.., |(episode, _)| is_over(episode));
        let young = self.young.take_if(|episode| is_over(episode)).map(|episode| (episode, None));
        lasting.map(|(episode, note)| (episode, Some(note))).chain(young).collect()
    }

    fn add_new(&mut self, slice: &Slice, delays: &[&Delay]) {
        let Some(first) = delays.iter().min_by_key(|delay| delay.span_ns.start) else {
            self.tentative = None;
            self.young.iter_mut().for_each(|young| young.calm_ns += length(&slice.span_ns));
            return;
        };
        if let Some(young) = self.young.as_mut().filter(|young| young.calm_ns == 0) {
            return young.add(slice, delays);
        }
        self.tentative.get_or_insert_with(|| Detection::begin(first)).add(slice, delays);
        let counts = |own: &mut Detection| length(&own.span_ns).min(own.cost_ns()) >= own.least_ns;
        if let Some(later) = self.tentative.take_if(counts) {
            self.young = self.young.take().into_iter().chain([later]).reduce(Detection::join);
        }
    }

    /// The young episode, if it has lasted long enough to be judged. Keep it or dismiss it.
    pub fn take_lasting(&mut self) -> Option<Detection> {
        self.young.take_if(|young| length(&young.span_ns) >= LASTING_NS)
    }

    pub fn keep(&mut self, episode: Detection, note: Note) {
        self.lasting.push((episode, note));
    }

    /// It was no stall, so its like is usual from now on.
    pub fn dismiss(&mut self, episode: Detection) {
        self.calm.include(episode.usual);
    }

    /// Ends them all.
    pub fn close(&mut self) -> Vec<(Detection, Option<Note>)> {
        let lasting = self.lasting.drain(..).map(|(episode, note)| (episode, Some(note)));
        lasting.chain(self.young.take().map(|young| (young, None))).collect()
    }

    pub fn young(&self) -> Option<&Detection> {
        self.young.as_ref()
    }

    /// When the oldest slice began that has yet to be judged.
    pub fn unjudged_from_ns(&self) -> Option<u64> {
        self.young.as_ref().or(self.tentative.as_ref()).map(|episode| episode.span_ns.start)
    }

    /// When the last slice of an open episode ended.
    pub fn open_until_ns(&self) -> u64 {
        let lasting = self.lasting.iter().map(|(episode, _)| episode);
        lasting.chain(&self.young).map(|episode| episode.span_ns.end).max().unwrap_or(0)
    }

    /// Whether a delay of this name is part of an open episode.
    pub fn has(&self, name: &str) -> bool {
        let mut all = self.lasting.iter().map(|(episode, _)| episode).chain(&self.young);
        all.any(|episode| episode.costs_ns.contains_key(name))
    }

    /// How much calm time its measure of the usual rests on.
    pub fn calm_seen_ns(&self) -> u64 {
        self.calm.seen_ns
    }
}
