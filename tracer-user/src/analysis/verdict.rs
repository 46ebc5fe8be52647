//! The verdict: how many threads had work, and what they spent it on.

use super::filter::NOT_CHOSEN;
use super::load::{DiskUse, Topic};
use super::quantity::{self, counted, percent};
use super::served::FewWait;
use super::{Analysis, Class, Episode, Finding, Part, View, share};
use crate::capture::BlindSpot;

/// Fewer busy threads than this is no load.
const IDLE_THREADS: f64 = 0.05;
/// With this share of the load unexplained, any other state would be a guess.
const MUCH_UNEXPLAINED: f64 = 0.25;
const MOST_PARTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Stalled,
    Busy,
    Idle,
    Unknown,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stalled => "stalled",
            Self::Busy => "busy",
            Self::Idle => "idle",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub state: State,
    pub text: String,
}

impl Verdict {
    /// "Stalled: 8 of 9 busy threads ..."
    pub fn headline(&self) -> String {
        let (first, rest) = self.state.name().split_at(1);
        format!("{}{rest}: {}", first.to_uppercase(), self.text)
    }
}

impl Analysis<'_> {
    pub(super) fn verdict(&self, findings: &[Finding], episodes: &[Episode]) -> Verdict {
        let (tables, parts, threads) =
            (&self.capture.tables, self.load_parts(), self.busy_threads());
        // That is certain, whatever else could not be recorded.
        let stop = findings.iter().find(|finding| finding.id == "stopped");
        if let Some(stop) = stop.filter(|stop| findings.first() == Some(stop)) {
            return Verdict { state: State::Stalled, text: stop.text.clone() };
        }
        if View::Load.table(self.capture).is_none() {
            let text = "Neither waits nor CPU time were recorded, so the load is not known.";
            return Verdict { state: State::Unknown, text: text.into() };
        }
        let share_of = |is_wanted: fn(&Part) -> bool| {
            parts.iter().filter(|part| is_wanted(part)).map(|part| part.share).sum::<f64>()
        };
        let unexplained = share_of(|part| part.class == Class::Unexplained);
        let few = parts.first().and_then(|first| self.few_wait_on(first.topic));
        let held_up = share_of(|part| match part.topic {
            Topic::Disk(used) => used != DiskUse::Background,
            topic => matches!(
                topic,
                Topic::Lock(_) | Topic::Wait(..) | Topic::Reclaim | Topic::Throttled
            ),
        });
        let frozen_ns: u64 = episodes
            .iter()
            .filter(|episode| episode.topic == Topic::Cpu)
            .map(|episode| episode.cost_ns)
            .sum();
        let mut failed: Vec<&str> = [
            ("waits", &tables.off_cpu),
            ("CPU time", &tables.cpu),
            ("allocations", &tables.allocations),
        ]
        .into_iter()
        .filter(|(_, table)| {
            table.as_ref().is_some_and(|t| {
                t.samples.is_empty()
                    && t.empty_because.as_deref().is_some_and(|why| why != NOT_CHOSEN)
            })
        })
        .map(|(name, _)| name)
        .collect();
        failed.extend(self.telling_blind_spots().map(|spot| spot.aspect.name()));
        failed.sort_unstable();
        failed.dedup();
        let is_partial = tables.off_cpu.is_none() || tables.cpu.is_none();

        let is_opaque = unexplained >= MUCH_UNEXPLAINED && unexplained * threads >= IDLE_THREADS;
        let state = if stop.is_some() {
            State::Stalled
        } else if !failed.is_empty() {
            State::Unknown
        } else if findings.iter().any(Finding::is_stuck)
            || (held_up >= 0.5 && few.is_none() && findings.iter().any(Finding::takes_time))
            || frozen_ns > self.capture.duration_ns / 4
        {
            State::Stalled
        } else if is_opaque || (is_partial && threads < IDLE_THREADS) {
            State::Unknown
        } else if threads < IDLE_THREADS {
            State::Idle
        } else {
            State::Busy
        };
        let mut text = match few {
            Some(FewWait { waiting, served }) => format!(
                "{} waited throughout {}, while {} {} served.",
                counted(waiting, "session"),
                self.phrase(parts[0].topic),
                counted(served, "other"),
                if served == 1 { "was" } else { "were" },
            ),
            None => self.describe_load(&parts, threads),
        };
        text.extend(episodes.first().map(|worst| format!(" {}", self.episode_text(worst))));
        text.extend(stop.map(|stop| format!(" {}", stop.text)));
        if findings.iter().any(|finding| finding.id == "memory-growth") {
            text += " Memory grows.";
        }
        if is_opaque {
            text += &format!(
                " For {} of it, the stacks do not tell work from idling.",
                percent(unexplained)
            );
        }
        for (name, table) in [("Waits were", &tables.off_cpu), ("CPU time was", &tables.cpu)] {
            text.extend(table.is_none().then(|| format!(" {name} not recorded.")));
        }
        if !failed.is_empty() {
            text += &format!(" Its {} could not be recorded in full.", failed.join(" and "));
        }
        Verdict { state, text }
    }

    /// Those that hide something essential of a process that was asked for, or of much of the load.
    fn telling_blind_spots(&self) -> impl Iterator<Item = &BlindSpot> {
        let (capture, loads) = (self.capture, self.by_process(View::Load));
        let tops = capture.processes.iter().filter(|process| process.is_top).count();
        capture.blind_spots.iter().filter(move |spot| {
            let covered =
                loads.iter().filter(|(process, _)| spot.covers(*process)).map(|(_, ns)| ns).sum();
            let own_tops =
                spot.processes.iter().filter(|process| capture[**process].is_top).count();
            spot.aspect.is_essential()
                && (spot.processes.is_empty()
                    || share(covered, self.total(View::Load))
                        .max(share(own_tops as u64, tops as u64))
                        >= MUCH_UNEXPLAINED)
        })
    }

    fn describe_load(&self, parts: &[Part], threads: f64) -> String {
        let Some(first) = parts.first() else { return "No thread had work.".into() };
        let stuck = self.blocked_throughout(first.topic);
        if stuck > 0 && stuck as f64 >= 0.8 * first.share * threads && first.share >= 0.5 {
            let all = (threads.round() as u64).max(stuck);
            let verb = if stuck == 1 { "was" } else { "were" };
            return match first.class {
                Class::Unexplained => format!(
                    "{} {verb} {} throughout.",
                    counted(stuck, "thread"),
                    self.phrase(first.topic)
                ),
                _ if all == 1 => format!(
                    "The one busy thread was blocked throughout, {}.",
                    self.phrase(first.topic)
                ),
                _ => format!(
                    "{stuck} of {all} busy threads {verb} blocked throughout, {}.",
                    self.phrase(first.topic)
                ),
            };
        }
        let shown =
            parts.iter().take(MOST_PARTS).filter(|part| part == &first || part.share >= 0.05);
        let entries: Vec<_> = shown
            .map(|part| format!("{} {}", percent(part.share), self.phrase(part.topic)))
            .collect();
        let amount = if threads < 0.005 { "Under 0.01".into() } else { quantity::threads(threads) };
        let had = if first.class == Class::Unexplained { "may have had" } else { "had" };
        format!("{amount} threads {had} work on average: {}.", entries.join(", "))
    }
}
