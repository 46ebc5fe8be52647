//! The verdict and the episodes.

use super::clock::{clock, during};
use super::finding::Wording;
use super::names::{freeze, phrase, threads_were};
use super::peers;
use crate::analysis::findings::Kind;
use crate::analysis::{Activity, Analysis, Diagnosis, Episode, FewWait, Gist, Topic};
use crate::render::quantity::{self, counted, percent, time};

/// `Stalled: 8 of 9 busy threads ...`
pub fn headline(analysis: &Analysis, diagnosis: &Diagnosis) -> String {
    let (first, rest) = diagnosis.verdict.state.name().split_at(1);
    format!("{}{rest}: {}", first.to_uppercase(), verdict(analysis, diagnosis))
}

pub fn verdict(analysis: &Analysis, Diagnosis { verdict, findings, .. }: &Diagnosis) -> String {
    let capture = analysis.capture;
    let stop = findings.iter().find(|finding| matches!(finding.kind, Kind::Stopped { .. }));
    let stop = stop.map(|finding| Wording::of(capture, finding).because);
    let mut text = during(capture, &verdict.focus_ns);
    text.extend(verdict.clients.as_ref().and_then(peers::in_flight));
    text += &match &verdict.gist {
        Gist::Stopped => return text + &stop.unwrap_or_default(),
        Gist::NotRecorded => {
            return text + "Neither waits nor CPU time were recorded, so the load is not known.";
        }
        // Shares of next to no load would mislead.
        _ if let Some(first) =
            findings.first().filter(|own| own.is_beside_load() && own.share >= Some(0.5)) =>
        {
            match &first.kind {
                Kind::Peer(end) => {
                    format!("Most waited for an answer from {}.", peers::party(&end.endpoint))
                }
                Kind::Overflow { .. } => "The kernel drops new connections.".into(),
                Kind::Nagle { .. } => "Small writes wait for Nagle's algorithm.".into(),
                _ => "Its threads do not get to them.".into(),
            }
        }
        own => gist(own),
    };
    text.extend(verdict.episode.iter().map(|worst| format!(" {}", episode(analysis, worst))));
    text.extend(stop.map(|stop| format!(" {stop}")));
    if findings.iter().any(|finding| matches!(finding.kind, Kind::Growth { .. })) {
        text += " Memory grows.";
    }
    text.extend(verdict.unexplained.map(|share| {
        format!(" For {} of it, the stacks do not tell work from idling.", percent(share))
    }));
    let tables = &capture.tables;
    for (name, table) in [("Waits were", &tables.off_cpu), ("CPU time was", &tables.cpu)] {
        text.extend(table.is_none().then(|| format!(" {name} not recorded.")));
    }
    let mut blind_to: Vec<_> = verdict.blind_to.iter().map(|aspect| aspect.name()).collect();
    blind_to.sort_unstable();
    if !blind_to.is_empty() {
        text += &format!(" Its {} could not be recorded in full.", blind_to.join(" and "));
    }
    text
}

/// What the load comes down to.
pub(super) fn gist(gist: &Gist) -> String {
    let was = |count: u64| if count == 1 { "was" } else { "were" };
    match gist {
        Gist::Stopped | Gist::NotRecorded => "The load is not known.".into(),
        Gist::NoWork => "No thread had work.".into(),
        Gist::FewWait(FewWait { waiting, served }, on) => format!(
            "{} waited throughout {}, while {} {} served.",
            counted(*waiting, "session"),
            phrase(on),
            counted(*served, "other"),
            was(*served),
        ),
        Gist::Throughout { blocked, on, .. } if is_unexplained(on) => {
            format!("{} {} throughout.", threads_were(*blocked as f64), phrase(on))
        }
        Gist::Throughout { busy: 1, on, .. } => {
            format!("The one busy thread was blocked throughout, {}.", phrase(on))
        }
        Gist::Throughout { blocked, busy, on } => {
            format!(
                "{blocked} of {busy} busy threads {} blocked throughout, {}.",
                was(*blocked),
                phrase(on)
            )
        }
        Gist::Mixed { threads, parts } => mixed(*threads, parts),
    }
}

fn is_unexplained(activity: &Activity) -> bool {
    matches!(activity.topic, Topic::Unexplained(_))
}

fn mixed(threads: f64, parts: &[(Activity, f64)]) -> String {
    let entry = |(on, share): &(Activity, f64)| format!("{} {}", percent(*share), phrase(on));
    let amount = match quantity::threads(threads).as_str() {
        "0.00" => "Under 0.01 threads".into(),
        "1.0" => "1 thread".into(),
        number => format!("{number} threads"),
    };
    let had = if parts.first().is_some_and(|own| is_unexplained(&own.0)) {
        "may have had"
    } else {
        "had"
    };
    format!(
        "{amount} {had} work on average: {}.",
        parts.iter().map(entry).collect::<Vec<_>>().join(", ")
    )
}

/// With its time of day, and its cause.
pub fn episode(analysis: &Analysis, episode: &Episode) -> String {
    let what = match &episode.freeze {
        Some(own) => format!("the event loop froze in {}", freeze(own)),
        None => {
            let how = if episode.topic == Topic::Queue { "" } else { "held up " };
            format!(
                "{} {how}{}",
                threads_were(episode.threads()),
                phrase(&analysis.activity(episode.topic))
            )
        }
    };
    let length = time((episode.to_ns - episode.from_ns) as f64);
    format!("At {}, for {length}, {what}.", clock(analysis.capture, episode.from_ns))
}
