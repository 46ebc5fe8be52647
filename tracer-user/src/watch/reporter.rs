//! Checks the latest seconds for stalls and ended processes, and prints and saves each.

use super::Console;
use super::directory::{Directory, Saved};
use super::exits::{Exit, Exits};
use super::history::{Excerpt, History};
use super::judge::{Judge, Stall};
use super::metrics::Metrics;
use super::saved_causes::{Occurrence, SavedCauses};
use super::snapshot::Snapshot;
use crate::analysis::Analysis;
use crate::analysis::episodes::length;
use crate::capture::Capture;
use crate::collect::Detail;
use crate::render::quantity::{counted, lasting, time};
use crate::render::words::{Wording, headline, time_of_day};
use anyhow::Result;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

const SECOND: u64 = 1_000_000_000;
/// A snapshot begins this long before what is new, so that it has the whole of a stall that began there.
const OVERLAP_NS: u64 = SECOND;
/// The verdict on less time than this would be left to chance.
const SHORTEST_SNAPSHOT_NS: u64 = 5 * SECOND;
/// What a capture holds around its episode.
const BEFORE_NS: u64 = 20 * SECOND;
const AFTER_NS: u64 = 5 * SECOND;
/// A process that ends sooner than this after its start is in a loop of crashes.
const SHORT_LIFE_NS: u64 = 60 * SECOND;
const DATED: &str = "%Y-%m-%d %H:%M:%S %Z";
const STAMPED: &str = "%Y%m%d-%H%M%S";

pub struct Reporter<'a> {
    pub metrics: Metrics,
    pub console: &'a Console,
    directory: Directory,
    judge: Judge,
    exits: Exits,
    saved: SavedCauses,
    judged_ns: u64,
    /// The causes of the ends that have been told.
    ends: BTreeSet<String>,
}

fn local(unix_ns: u64, format: &str) -> String {
    time_of_day(&Capture::default(), unix_ns, format)
}

impl<'a> Reporter<'a> {
    pub fn new(directory: Directory, metrics: Metrics, console: &'a Console) -> Reporter<'a> {
        let (judge, saved, judged_ns, ends) = Default::default();
        Reporter { metrics, console, directory, judge, exits: Exits::new(), saved, judged_ns, ends }
    }

    /// Whether the next check should come soon.
    pub fn is_urgent(&self) -> bool {
        self.judge.is_news_under_way()
    }

    /// Whether the next checks can do without what was seen before a time.
    pub fn needs_nothing_before(&self, at_ns: u64) -> bool {
        at_ns <= self.judged_ns.saturating_sub(OVERLAP_NS).min(self.judge.needs_from_ns())
    }

    pub fn check(&mut self, history: &mut History) -> Result<()> {
        let capture = self.judge_latest(history, false)?;
        if self.judge.is_under_way() {
            history.recording.sample_densely();
        }
        if history.recording.is_over() {
            return Ok(());
        }
        let exits = self.exits.find(&capture.processes, history.now_ns());
        for Exit { pid, name, seen_ns, is_by_oom_killer } in exits {
            let how = ended(is_by_oom_killer);
            let why = format!("{name} (pid {pid}) {how}");
            self.tell_end(history, &why, format!("{name} {how}"), seen_ns)?;
        }
        Ok(())
    }

    /// Checks a last time, and tells what is under way.
    pub fn finish(&mut self, history: &mut History) -> Result<()> {
        self.judge_latest(history, true).map(drop)
    }

    fn judge_latest(&mut self, history: &mut History, is_last: bool) -> Result<Capture> {
        let from_ns = self.judged_ns.max(history.start_ns);
        let usual_ns = (from_ns.saturating_sub(OVERLAP_NS))
            .min(history.now_ns().saturating_sub(SHORTEST_SNAPSHOT_NS))
            .max(history.start_ns);
        let Excerpt { capture, start_ns, settled } =
            history.since(usual_ns.min(self.judge.needs_from_ns()), Detail::Brief)?;
        let slices = |until_ns: u64| {
            until_ns.saturating_sub(start_ns).min(capture.duration_ns) as f64
                / capture.slice_ns as f64
        };
        let (first, end) = (slices(from_ns).round() as usize, slices(settled.until_ns) as usize);
        let analysis = &Analysis::new(&capture);
        let snapshot = Snapshot {
            analysis,
            series: &analysis.load_series(),
            start_ns,
            new: first.min(end)..end,
        };
        self.judged_ns = from_ns.max(snapshot.span_of(0..end).end);
        self.metrics.add(&snapshot);
        for stall in self.judge.judge(&snapshot, is_last) {
            self.tell(&stall, history)?;
        }
        Ok(capture)
    }

    fn tell(&mut self, stall: &Stall, history: &mut History) -> Result<()> {
        let Stall { span_ns, finding, cause, is_new, goes_on, .. } = stall;
        if *is_new {
            self.metrics.count_episode(finding);
        }
        let how_long = match length(span_ns) as f64 {
            ns @ ..1e12 => time(ns),
            ns => lasting(ns / 1e9),
        };
        let (so_far, text) = match (is_new, goes_on) {
            (true, true) => (" so far", &*stall.text),
            (true, false) => ("", &*stall.text),
            (false, true) => (" so far", "It goes on."),
            (false, false) => ("", "It has ended."),
        };
        let at = local(stall.began_unix_ns, DATED);
        let line = format!("{at}, for {how_long}{so_far}: {finding}: {text}");

        let now = Occurrence { began_ns: span_ns.start, cost_ns: stall.cost_ns };
        match self.saved.find(cause, now, Path::exists) {
            Some(known) if known.occurrence.began_ns != now.began_ns => {
                known.times += u64::from(*is_new);
                (self.console.tell)(&format!("{line} {}", seen(known.times, &known.path)));
            }
            // It was saved while it went on. That capture is rewritten if the history still has its start.
            Some(known) => {
                known.occurrence = now;
                if history.holds(span_ns.start.saturating_sub(BEFORE_NS)) {
                    let renewed = self.directory.renew(&known.path, &around(stall, history)?);
                    crate::sys::trim_heap();
                    renewed.unwrap_or_else(|error| self.console.warn_of(&error));
                }
                (self.console.tell)(&format!("{line} Saved as {}", known.path.display()));
            }
            None => {
                if let Some(path) = self.save(&around(stall, history)?, stall.began_unix_ns, &line)
                {
                    self.saved.add(cause.clone(), now, path);
                }
            }
        }
        Ok(())
    }

    /// A failure costs this capture, and not the watch.
    fn save(&mut self, capture: &Capture, unix_ns: u64, line: &str) -> Option<PathBuf> {
        let saved = self.directory.save(capture, &local(unix_ns, STAMPED));
        crate::sys::trim_heap();
        self.metrics.count_capture(saved.is_ok());
        let (path, rest) = match saved {
            Ok(Saved { path, rest }) => (Some(path), rest),
            Err(error) => (None, Err(error)),
        };
        let place = path
            .as_ref()
            .map_or("Not saved.".into(), |path| format!("Saved as {}", path.display()));
        (self.console.tell)(&format!("{line} {place}"));
        rest.unwrap_or_else(|error| self.console.warn_of(&error));
        path
    }

    pub fn save_all(&mut self, history: &mut History, why: &str) -> Result<Option<PathBuf>> {
        let capture = history.since(0, Detail::Full)?.capture;
        let analysis = Analysis::new(&capture);
        let diagnosis = analysis.diagnose();
        let state = match diagnosis.findings.first() {
            Some(first) => format!("{}: {}", first.id(), Wording::of(&capture, first).text()),
            None => headline(&analysis, &diagnosis),
        };
        let unix_ns = capture.started_unix_ns + capture.duration_ns;
        Ok(self.save(&capture, unix_ns, &format!("{}: {why}. {state}", local(unix_ns, DATED))))
    }

    pub fn note_end(&mut self, history: &mut History) -> Result<()> {
        self.metrics.set_up(false);
        self.finish(history)?;
        let why = format!("the target {}", ended(self.exits.was_short_of_memory()));
        (self.judge, self.exits) = (Judge::default(), Exits::new());
        let began_ns = history.start_ns;
        self.tell_end(history, &why, why.clone(), began_ns)
    }

    /// Each end is saved, but a loop of crashes only twice, since its captures would push out all others.
    fn tell_end(
        &mut self,
        history: &mut History,
        why: &str,
        cause: String,
        born_ns: u64,
    ) -> Result<()> {
        let now = Occurrence { began_ns: history.now_ns(), cost_ns: 1 };
        let is_in_loop = !self.ends.insert(cause.clone()) && now.began_ns < born_ns + SHORT_LIFE_NS;
        if let Some(known) = self.saved.find(&cause, now, Path::exists).filter(|_| is_in_loop) {
            known.times += 1;
            let at = local(crate::sys::unix_ns(), DATED);
            (self.console.tell)(&format!("{at}: {why}. {}", seen(known.times, &known.path)));
        } else if let Some(path) = self.save_all(history, why)?.filter(|_| is_in_loop) {
            self.saved.add(cause, now, path);
        }
        Ok(())
    }
}

fn ended(is_by_oom_killer: bool) -> &'static str {
    if is_by_oom_killer { "ended as the OOM killer struck" } else { "ended" }
}

fn seen(times: u64, path: &Path) -> String {
    format!("Seen {}, first in {}", counted(times, "time"), path.display())
}

/// The capture that leads with a stall.
fn around(Stall { span_ns, .. }: &Stall, history: &mut History) -> Result<Capture> {
    let from_ns = span_ns.start.saturating_sub(BEFORE_NS);
    let mut excerpt = history.since(from_ns, Detail::Full)?;
    excerpt.crop(from_ns..span_ns.end + AFTER_NS);
    let own = |at_ns: u64| at_ns.saturating_sub(excerpt.start_ns).min(excerpt.capture.duration_ns);
    let focus_ns = Some(own(span_ns.start)..own(span_ns.end)).filter(|span| !span.is_empty());
    Ok(Capture { focus_ns, ..excerpt.capture })
}
