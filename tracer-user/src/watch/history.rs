//! The latest minutes of the targets, over one recording after another.
//!
//! A recording forgets its old epochs, but no stack, thread or statement. So now and then a new one
//! takes its place, and its last minutes are kept as a capture until they too are old. The two overlap
//! for some seconds, so that one of them has the whole of any brief stall.

use crate::analysis::crop;
use crate::capture::{self, Capture};
use crate::collect::{Detail, Options};
use crate::profile::Settled;
use crate::recorder::{Recording, Started};
use anyhow::Result;
use std::ops::Range;
use std::time::Instant;

const RENEWED: &str = "The watch renewed itself meanwhile";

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
    /// The recording that is to take over, and when it began.
    successor: Option<(Recording, u64)>,
}

impl History {
    /// `origin` is the start of the watch.
    pub fn open(
        options: &Options,
        origin: Instant,
        announce: impl FnOnce(&Started),
    ) -> Result<History> {
        let (recording, start_ns) = record(options, origin, announce)?;
        let keep_ns = options.keep.unwrap_or_default().as_nanos() as u64;
        Ok(History { recording, start_ns, origin, keep_ns, earlier: None, successor: None })
    }

    pub fn now_ns(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    /// Whether nothing from a time on has been forgotten.
    pub fn holds(&self, from_ns: u64) -> bool {
        self.now_ns() <= from_ns + self.keep_ns
    }

    pub fn start_successor(&mut self, options: &Options) -> Result<()> {
        self.successor = Some(record(options, self.origin, |_| {})?);
        Ok(())
    }

    pub fn successor_start_ns(&self) -> Option<u64> {
        self.successor.as_ref().map(|(_, start_ns)| *start_ns)
    }

    /// Ends the recording, if another is ready to take its place.
    pub fn hand_over(&mut self) -> Result<()> {
        let Some((recording, start_ns)) = self.successor.take() else { return Ok(()) };
        let mut earlier = self.since(0, Detail::Brief)?;
        earlier.crop(0..start_ns);
        (self.recording, self.start_ns, self.earlier) = (recording, start_ns, Some(earlier));
        crate::sys::trim_heap();
        Ok(())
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
        if let Some(earlier) = self.earlier.as_ref().filter(|_| from_ns < self.start_ns) {
            let mut before = Excerpt { capture: earlier.capture.clone(), ..*earlier };
            before.crop(from_ns..u64::MAX);
            let end_ns = own.end_ns();
            own.capture = capture::join(before.capture, own.capture);
            own.start_ns = end_ns.saturating_sub(own.capture.duration_ns);
            let slice = crate::render::quantity::time(own.capture.slice_ns as f64);
            own.capture.warnings.retain(|warning| !warning.starts_with(RENEWED));
            own.capture.warnings.push(format!("{RENEWED}, so up to {slice} may be here twice."));
        }
        Ok(own)
    }
}

/// Also gives the time at which it began.
fn record(
    options: &Options,
    origin: Instant,
    announce: impl FnOnce(&Started),
) -> Result<(Recording, u64)> {
    let mut start_ns = 0;
    let recording = Recording::start(options.clone(), |started| {
        start_ns = origin.elapsed().as_nanos() as u64;
        announce(started);
    })?;
    Ok((recording, start_ns))
}
