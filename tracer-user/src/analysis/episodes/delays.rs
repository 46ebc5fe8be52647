//! What kept threads from their work in one slice of time, and whether that is enough for a stall.

use crate::analysis::share;
use std::ops::Range;

/// The shortest episode, and the shortest single wait that counts as long.
pub const SHORTEST_NS: u64 = 300_000_000;
/// A capture lists only the longest waits of each stack. With this many, the rest are taken to be like them.
const MANY_WAITS: usize = 16;

/// One part of the load that holds work up, over time.
pub struct Waits {
    /// Such as `lock: relation`. It is the same in every capture.
    pub name: String,
    pub slices_ns: Vec<u64>,
    /// Its longest single waits.
    pub longest_ns: Vec<Range<u64>>,
    /// An episode of it lasts at least this long.
    least_ns: u64,
}

/// The time that threads lost to one thing in one slice.
#[derive(Clone, Debug)]
pub struct Delay {
    pub name: String,
    pub ns: u64,
    /// When it was, as closely as that is known.
    pub span_ns: Range<u64>,
    /// A single wait lasted long enough to be a stall.
    pub is_long: bool,
    /// It may be part of a stall.
    pub is_suspect: bool,
    /// An episode of it lasts at least this long.
    pub least_ns: u64,
}

pub struct Slice {
    pub span_ns: Range<u64>,
    pub delays: Vec<Delay>,
}

impl Waits {
    pub fn new(name: String, slices_ns: Vec<u64>, least_ns: u64) -> Waits {
        Waits { name, slices_ns, longest_ns: Vec::new(), least_ns }
    }

    /// The longest single wait, if it covers nine tenths of a span. A report gives its times for the
    /// episode, so that the episode and the longest wait are one figure.
    pub(super) fn whole_of(&self, span_ns: &Range<u64>) -> Option<&Range<u64>> {
        let covers = |common: Range<u64>| length(&common) >= length(span_ns) / 10 * 9;
        let whole =
            self.longest_ns.iter().filter(|wait| overlap(wait, span_ns).is_some_and(covers));
        whole.max_by_key(|wait| length(wait))
    }

    fn delay(&self, index: usize, slice_ns: &Range<u64>) -> Option<Delay> {
        let ns = Some(self.slices_ns[index]).filter(|ns| *ns > 0)?;
        let inside =
            || self.longest_ns.iter().filter_map(|wait| Some((wait, overlap(wait, slice_ns)?)));
        // Single waits give the exact times, if they are most of the part.
        let are_most = inside().count() >= MANY_WAITS
            || inside().map(|(_, common)| length(&common)).sum::<u64>() >= ns / 2;
        let exact_ns = inside().map(|(_, common)| common).reduce(union).filter(|_| are_most);
        Some(Delay {
            name: self.name.clone(),
            ns,
            span_ns: exact_ns.unwrap_or(slice_ns.clone()),
            is_long: are_most && inside().any(|(wait, _)| length(wait) >= SHORTEST_NS),
            is_suspect: false,
            least_ns: self.least_ns,
        })
    }
}

impl Slice {
    /// The slice of `parts` with this index. `load_ns` is its whole load, theirs included.
    pub fn new<'a>(
        index: usize,
        span_ns: Range<u64>,
        parts: impl IntoIterator<Item = &'a Waits>,
        load_ns: u64,
    ) -> Slice {
        let mut delays: Vec<_> =
            parts.into_iter().filter_map(|own| own.delay(index, &span_ns)).collect();
        mark_suspect(&mut delays, load_ns, length(&span_ns));
        Slice { span_ns, delays }
    }
}

/// Marks the heaviest delay, if together they have half of the load and half a thread. A slice can be
/// much longer than a stall, so for long waits that need only hold while they last.
fn mark_suspect(delays: &mut [Delay], load_ns: u64, slice_ns: u64) {
    for only_long in [false, true] {
        let is_counted = |delay: &Delay| delay.is_long || !only_long;
        let held_ns: u64 = delays.iter().filter(|own| is_counted(own)).map(|own| own.ns).sum();
        let counted = delays.iter_mut().filter(|own| is_counted(own));
        let Some(heaviest) = counted.max_by_key(|own| own.ns) else { return };
        let during_ns = if only_long { length(&heaviest.span_ns) } else { slice_ns };
        let rest_ns = (load_ns - held_ns) as f64 * share(during_ns, slice_ns);
        if held_ns >= (during_ns / 2).max(rest_ns as u64) {
            heaviest.is_suspect = true;
            return;
        }
    }
}

pub fn length(span_ns: &Range<u64>) -> u64 {
    span_ns.end - span_ns.start
}

/// The shortest span that holds both.
pub fn union(a: Range<u64>, b: Range<u64>) -> Range<u64> {
    a.start.min(b.start)..a.end.max(b.end)
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> Option<Range<u64>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|common| !common.is_empty())
}
