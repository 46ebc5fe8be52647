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
/// Short waits are booked a little late, so a recording's first slices are thin. Its predecessor serves for those.
const RUN_IN_NS: u64 = 500_000_000;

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
    /// When that began, and when it took over.
    began_ns: u64,
    pub start_ns: u64,
    origin: Instant,
    keep_ns: u64,
    /// What is left of the recordings before it, oldest first.
    earlier: Vec<Excerpt>,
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
        let (began_ns, earlier) = (start_ns, Vec::new());
        Ok(History { recording, began_ns, start_ns, origin, keep_ns, earlier, successor: None })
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
        self.successor.as_ref().map(|(_, began_ns)| began_ns + RUN_IN_NS)
    }

    /// Ends the recording, if another is ready to take its place.
    pub fn hand_over(&mut self) -> Result<()> {
        let Some((recording, began_ns)) = self.successor.take() else { return Ok(()) };
        let mut last = self.own_since(0, Detail::Brief)?;
        (self.recording, self.began_ns, self.start_ns) =
            (recording, began_ns, began_ns + RUN_IN_NS);
        last.crop(0..self.start_ns);
        self.earlier.push(last);
        crate::sys::trim_heap();
        Ok(())
    }

    /// From a time on, or as far back as is kept.
    pub fn since(&mut self, from_ns: u64, detail: Detail) -> Result<Excerpt> {
        let mut all = self.own_since(from_ns, detail)?;
        let (end_ns, oldest_ns) = (all.end_ns(), all.end_ns().saturating_sub(self.keep_ns));
        let from_ns = from_ns.max(oldest_ns);
        self.earlier.retain(|earlier| earlier.end_ns() > oldest_ns);
        let mut next_ns = self.start_ns;
        for earlier in self.earlier.iter().rev() {
            if std::mem::replace(&mut next_ns, earlier.start_ns) <= from_ns {
                break;
            }
            let mut before = Excerpt { capture: earlier.capture.clone(), ..*earlier };
            before.crop(from_ns..u64::MAX);
            all.capture = capture::join(before.capture, all.capture);
            all.start_ns = end_ns.saturating_sub(all.capture.duration_ns);
            let slice = crate::render::quantity::time(all.capture.slice_ns as f64);
            all.capture.warnings.retain(|warning| !warning.starts_with(RENEWED));
            all.capture.warnings.push(format!("{RENEWED}, so up to {slice} may be here twice."));
        }
        Ok(all)
    }

    /// The same, of the present recording alone.
    fn own_since(&mut self, from_ns: u64, detail: Detail) -> Result<Excerpt> {
        let (capture, settled) =
            self.recording.recent(from_ns.saturating_sub(self.began_ns), detail)?;
        let Settled { from_ns: kept_ns, until_ns, allocations_until_ns } = settled;
        let [kept_ns, until_ns, allocations_until_ns] =
            [kept_ns, until_ns, allocations_until_ns].map(|ns| self.began_ns + ns);
        let (slice_ns, settled) =
            (capture.slice_ns, Settled { from_ns: kept_ns, until_ns, allocations_until_ns });
        let mut own = Excerpt { capture, start_ns: self.began_ns, settled };
        let oldest_ns = own.end_ns().saturating_sub(self.keep_ns);
        let from_ns = from_ns.max(oldest_ns).max(self.start_ns);
        // The slice in which the oldest epoch began is not whole.
        let whole_ns = self.began_ns + (kept_ns - self.began_ns).next_multiple_of(slice_ns);
        own.crop(from_ns.max(whole_ns)..u64::MAX);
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
