//! Judges the window, and saves what is worth keeping.

use super::Voice;
use super::directory::Directory;
use super::episodes::{Episodes, Troubles};
use super::judge::{Judge, Look, Surge};
use super::metrics::Metrics;
use super::window::{Stretch, Window};
use crate::analysis::quantity::{counted, time};
use crate::analysis::{Analysis, time_of_day};
use crate::capture::Capture;
use crate::collect::Detail;
use crate::target::{procfs, usage};
use anyhow::Result;
use std::path::PathBuf;

const SECOND: u64 = 1_000_000_000;
/// A look begins this long before what is new, so that it has the whole of a stall that began there.
const OVERLAP_NS: u64 = SECOND;
/// What a capture holds around its episode.
const BEFORE_NS: u64 = 20 * SECOND;
const AFTER_NS: u64 = 5 * SECOND;
/// A target that ends sooner than this after its start is in a loop of crashes.
const SHORT_LIFE_NS: u64 = 60 * SECOND;
const DATED: &str = "%Y-%m-%d %H:%M:%S %Z";

pub struct Keeper<'a> {
    pub metrics: Metrics,
    pub voice: &'a Voice,
    directory: Directory,
    judge: Judge,
    episodes: Episodes,
    troubles: Troubles,
    judged_ns: u64,
    /// The host's count of kills for lack of memory, and the targets, at the last look.
    oom_kills: u64,
    processes: Vec<(u32, String)>,
    has_ended_before: bool,
}

impl<'a> Keeper<'a> {
    pub fn new(directory: Directory, metrics: Metrics, voice: &'a Voice) -> Keeper<'a> {
        let (judge, episodes, troubles, judged_ns, processes) = Default::default();
        Keeper {
            metrics,
            voice,
            directory,
            judge,
            episodes,
            troubles,
            judged_ns,
            oom_kills: usage::oom_kills(),
            processes,
            has_ended_before: false,
        }
    }

    /// Whether the next look should come soon.
    pub fn is_alert(&self) -> bool {
        self.episodes.is_under_way() || !self.judge.is_ready()
    }

    pub fn look(&mut self, window: &mut Window) -> Result<()> {
        let from_ns = self.judged_ns.max(window.start_ns);
        let stretch =
            window.since(from_ns.saturating_sub(OVERLAP_NS).max(window.start_ns), Detail::Brief)?;
        let Stretch { capture, start_ns, settled } = &stretch;
        let slices = |until_ns: u64| {
            until_ns.saturating_sub(*start_ns).min(capture.duration_ns) as f64
                / capture.slice_ns as f64
        };
        let (first, end) = (slices(from_ns).round() as usize, slices(settled.until_ns) as usize);
        let analysis = &Analysis::new(capture);
        let look = Look {
            analysis,
            series: &analysis.load_series(),
            start_ns: *start_ns,
            new: first.min(end)..end,
        };
        self.judged_ns = from_ns.max(start_ns + end as u64 * capture.slice_ns);
        self.metrics.add(&look);
        for episode in self.episodes.add(self.judge.surges(&look), self.judged_ns) {
            self.tell(&episode, window)?;
        }
        if self.episodes.is_under_way() {
            window.recording.sample_densely();
        }
        let now: Vec<_> =
            capture.processes.iter().map(|process| (process.pid, process.name.clone())).collect();
        let known = std::mem::replace(&mut self.processes, now);
        // The kernel counts a kill at once, and its victim takes a while to end. So the count is
        // left for a later look until then.
        let is_dying = |(pid, _): &(u32, _)| procfs::was_killed(*pid) && !procfs::has_ended(*pid);
        // A server outlives the process that the kernel kills, which is its largest as a rule.
        if !window.recording.is_over()
            && self.oom_kills < usage::oom_kills()
            && !self.processes.iter().any(is_dying)
            && self.was_short_of_memory()
            && let Some((pid, name)) =
                known.iter().chain(&self.processes).find(|(pid, _)| procfs::has_ended(*pid))
        {
            self.save_all(window, &format!("{name} (pid {pid}) ended as the OOM killer struck"))?;
        }
        Ok(())
    }

    fn was_short_of_memory(&mut self) -> bool {
        std::mem::replace(&mut self.oom_kills, usage::oom_kills()) < self.oom_kills
    }

    /// Looks a last time, and tells an episode that is under way.
    pub fn finish(&mut self, window: &mut Window) -> Result<()> {
        self.look(window)?;
        self.episodes.cut_short().map_or(Ok(()), |episode| self.tell(&episode, window))
    }

    /// An episode whose cause is not found is no stall that we can speak of.
    fn tell(&mut self, episode: &Surge, window: &mut Window) -> Result<()> {
        let around = |window: &mut Window, detail| -> Result<Capture> {
            let from_ns = episode.span_ns.start.saturating_sub(BEFORE_NS);
            let mut stretch = window.since(from_ns, detail)?;
            stretch.crop(from_ns..episode.span_ns.end + AFTER_NS);
            let own = |at_ns: u64| {
                at_ns.saturating_sub(stretch.start_ns).min(stretch.capture.duration_ns)
            };
            let focus_ns = Some(own(episode.span_ns.start)..own(episode.span_ns.end))
                .filter(|span| !span.is_empty());
            Ok(Capture { focus_ns, ..stretch.capture })
        };
        let capture = around(window, Detail::Brief)?;
        let (analysis, focus_ns) =
            (Analysis::new(&capture), capture.focus_ns.clone().unwrap_or_default());
        let Some(finding) =
            analysis.diagnose().findings.into_iter().next().filter(|found| found.is_of_focus)
        else {
            return Ok(());
        };
        self.metrics.count_episode(finding.id);
        let mut roots = analysis
            .roots()
            .filter(|root| root.from_ns < focus_ns.end && root.to_ns > focus_ns.start);
        let statement = roots.next().and_then(|root| root.statement).map_or("", |id| &capture[id]);
        let cause = format!("{}\n{}\n{statement}", finding.id, episode.name);
        let (at, length) = (
            time_of_day(&capture, focus_ns.start, DATED),
            time((focus_ns.end - focus_ns.start) as f64),
        );
        let text = finding.text.split_once(": ").map_or(&*finding.text, |(_, text)| text);
        let line = format!("{at}, for {length}: {}: {text}", finding.id);
        self.save_once(cause, episode, &line, || {
            Ok((around(window, Detail::Full)?, focus_ns.start))
        })
    }

    /// `take` gives the capture, and the time in it by which it is to be named.
    fn save_once(
        &mut self,
        cause: String,
        surge: &Surge,
        line: &str,
        take: impl FnOnce() -> Result<(Capture, u64)>,
    ) -> Result<()> {
        if let Some(known) = self.troubles.repeat(&cause, surge, |known| known.path.exists()) {
            let times = counted(known.times, "time");
            (self.voice.tell)(&format!("{line} Seen {times}, first in {}", known.path.display()));
        } else {
            let (capture, at_ns) = take()?;
            self.save(&capture, at_ns, line)
                .into_iter()
                .for_each(|path| self.troubles.add(cause.clone(), surge, path));
        }
        Ok(())
    }

    /// A failure costs this capture, and not the watch.
    fn save(&self, capture: &Capture, at_ns: u64, line: &str) -> Option<PathBuf> {
        let saved = self.directory.save(capture, &time_of_day(capture, at_ns, "%Y%m%d-%H%M%S"));
        crate::sys::trim_heap();
        self.metrics.count_capture(saved.is_ok());
        let (path, rest) =
            saved.map_or_else(|error| (None, Err(error)), |(path, rest)| (Some(path), rest));
        let place = path
            .as_ref()
            .map_or("Not saved.".into(), |path| format!("Saved as {}", path.display()));
        (self.voice.tell)(&format!("{line} {place}"));
        rest.unwrap_or_else(|error| (self.voice.warn)(&format!("warning: {error:#}")));
        path
    }

    fn all_with_line(window: &mut Window, why: &str) -> Result<(Capture, String)> {
        let capture = window.since(0, Detail::Full)?.capture;
        let diagnosis = Analysis::new(&capture).diagnose();
        let state = diagnosis
            .findings
            .first()
            .map_or(diagnosis.verdict.headline(), |f| format!("{}: {}", f.id, f.text));
        let line = format!("{}: {why}. {state}", time_of_day(&capture, capture.duration_ns, DATED));
        Ok((capture, line))
    }

    pub fn save_all(&mut self, window: &mut Window, why: &str) -> Result<()> {
        let (capture, line) = Self::all_with_line(window, why)?;
        self.save(&capture, capture.duration_ns, &line);
        Ok(())
    }

    pub fn note_end(&mut self, window: &mut Window, now_ns: u64) -> Result<()> {
        self.metrics.set_up(false);
        self.finish(window)?;
        (self.judge, self.episodes) = Default::default();
        let why = if self.was_short_of_memory() {
            "the target ended as the OOM killer struck"
        } else {
            "the target ended"
        };
        let (capture, line) = Self::all_with_line(window, why)?;
        let cause = if now_ns < window.start_ns + SHORT_LIFE_NS && self.has_ended_before {
            why.into()
        } else {
            format!("{why} at {now_ns}")
        };
        self.has_ended_before = true;
        let (surge, end_ns) = (
            Surge { span_ns: now_ns..now_ns, name: why.into(), cost_ns: 1, least_ns: 0 },
            capture.duration_ns,
        );
        self.save_once(cause, &surge, &line, || Ok((capture, end_ns)))
    }
}
