//! The latest minutes of the targets, over one recording after another.
//!
//! A recording forgets its old epochs, but no stack, thread or statement. So now and then a new one
//! takes its place, and its last minutes are kept as a capture until they too are old.

use crate::analysis::crop;
use crate::capture::{self, Capture};
use crate::collect::{Detail, Options};
use crate::profile::Settled;
use crate::recorder::{Recording, Started};
use anyhow::Result;
use std::ops::Range;
use std::time::Instant;

/// A capture, with times that count from the start of the watch.
pub struct Excerpt {
    pub capture: Capture,
    pub start_ns: u64,
    pub settled: Settled,
}

impl Excerpt {
    pub fn end_ns(&self) -> u64 {
        self.start_ns + self.capture.duration_ns
    }

    /// It widens to whole slices.
    pub fn crop(&mut self, span_ns: Range<u64>) {
        let started_unix_ns = self.capture.started_unix_ns;
        crop(
            &mut self.capture,
            span_ns.start.saturating_sub(self.start_ns)..span_ns.end.saturating_sub(self.start_ns),
        );
        self.start_ns += self.capture.started_unix_ns - started_unix_ns;
    }
}

pub struct History {
    pub recording: Recording,
    /// When that began.
    pub start_ns: u64,
    origin: Instant,
    keep_ns: u64,
    earlier: Option<Excerpt>,
}

impl History {
    /// `origin` is the start of the watch.
    pub fn open(
        options: &Options,
        origin: Instant,
        announce: impl FnOnce(&Started),
    ) -> Result<History> {
        let mut start_ns = 0;
        let recording = Recording::start(options.clone(), |started| {
            start_ns = origin.elapsed().as_nanos() as u64;
            announce(started);
        })?;
        let keep_ns = options.keep.unwrap_or_default().as_nanos() as u64;
        Ok(History { recording, start_ns, origin, keep_ns, earlier: None })
    }

    pub fn now_ns(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    /// Whether nothing from a time on has been forgotten.
    pub fn holds(&self, from_ns: u64) -> bool {
        self.now_ns() <= from_ns + self.keep_ns
    }

    /// The old recording ends first, since two would take twice the memory and twice the budget.
    pub fn renew(mut self, options: &Options) -> Result<History> {
        let (earlier, origin) = (Some(self.since(0, Detail::Brief)?), self.origin);
        drop(self);
        crate::sys::trim_heap();
        Ok(History { earlier, ..History::open(options, origin, |_| {})? })
    }

    /// From a time on, or as far back as is kept.
    pub fn since(&mut self, from_ns: u64, detail: Detail) -> Result<Excerpt> {
        let (capture, settled) =
            self.recording.recent(from_ns.saturating_sub(self.start_ns), detail)?;
        let Settled { from_ns: kept_ns, until_ns, allocations_until_ns } = settled;
        let [kept_ns, until_ns, allocations_until_ns] =
            [kept_ns, until_ns, allocations_until_ns].map(|ns| self.start_ns + ns);
        let (slice_ns, settled) =
            (capture.slice_ns, Settled { from_ns: kept_ns, until_ns, allocations_until_ns });
        let mut own = Excerpt { capture, start_ns: self.start_ns, settled };
        let oldest_ns = own.end_ns().saturating_sub(self.keep_ns);
        let from_ns = from_ns.max(oldest_ns);
        // The slice in which the oldest epoch began is not whole.
        let whole_ns = self.start_ns + (kept_ns - self.start_ns).next_multiple_of(slice_ns);
        own.crop(from_ns.max(whole_ns)..u64::MAX);

        self.earlier.take_if(|earlier| earlier.end_ns() <= oldest_ns);
        if let Some(earlier) = self.earlier.as_ref().filter(|earlier| from_ns < earlier.end_ns()) {
            let mut before = Excerpt { capture: earlier.capture.clone(), ..*earlier };
            before.crop(from_ns..u64::MAX);
            let (end_ns, gap_ns) = (own.end_ns(), own.start_ns.saturating_sub(before.end_ns()));
            own.capture = capture::join(before.capture, own.capture);
            own.start_ns = end_ns.saturating_sub(own.capture.duration_ns);
            let gap = crate::render::quantity::time(gap_ns as f64);
            own.capture
                .warnings
                .push(format!("The watch renewed itself meanwhile, and saw nothing for {gap}."));
        }
        Ok(own)
    }
}
