//! Which threads, statements, sessions and times the user means.

use crate::analysis::Selection;
use crate::capture::{Capture, Thread};
use crate::programs::is_listed;
use crate::programs::sql::{self, Dialect};
use crate::render::quantity::{counted, time};
use anyhow::{Result, bail, ensure};

/// The kernel keeps this many bytes of a thread's name.
const THREAD_NAME_BYTES: usize = 15;

#[derive(Default)]
pub struct Filter {
    /// A name, a tid, a part of a name, or a pattern with `*`.
    pub thread: Option<String>,
    /// A part of its text.
    pub statement: Option<String>,
    pub session: Option<String>,
    pub from_ns: Option<u64>,
    pub to_ns: Option<u64>,
}

impl Filter {
    /// Afterwards the capture's times count from the start of the range, and a warning says
    /// what was kept.
    pub fn apply(&self, capture: &mut Capture) -> Result<()> {
        let Filter { thread, statement, session, from_ns, to_ns } = self;
        ensure!(
            (statement.is_none() && session.is_none()) || !capture.sessions.is_empty(),
            "this capture has no statements or sessions. They are read from the database servers \
             that `stalltrace check -p PID` recognises, unless --no-statements is given"
        );
        let selection = Selection {
            statements: statement.as_ref().map(|typed| statements(capture, typed)).transpose()?,
            sessions: session.as_ref().map(|typed| sessions(capture, typed)).transpose()?,
            threads: thread
                .as_ref()
                .map(|typed| threads(&capture.threads, typed.trim()))
                .transpose()?,
        };
        if selection.has_all_requests() && thread.is_none() && from_ns.or(*to_ns).is_none() {
            return Ok(());
        }
        let (from_ns, duration_ns) = (from_ns.unwrap_or(0), capture.duration_ns);
        ensure!(
            from_ns < duration_ns.max(1),
            "--from {} is past the end: the capture lasts {}. Times count from its start",
            time(from_ns as f64),
            time(duration_ns as f64),
        );
        let kept_ns = selection.narrow(capture, from_ns..to_ns.unwrap_or(duration_ns));

        let amount = |chosen: &Option<Vec<bool>>, noun| {
            Some(counted(chosen.as_ref()?.iter().filter(|own| **own).count() as u64, noun))
        };
        let kinds = [
            amount(&selection.statements, "statement"),
            amount(&selection.sessions, "session"),
            amount(&selection.threads, "thread").or(Some("all threads".into())),
        ];
        let note = format!(
            "This shows {} from {} to {}. Longest times and histograms may reach beyond that.",
            kinds.into_iter().flatten().collect::<Vec<_>>().join(" of "),
            if kept_ns.start == 0 { "the start".into() } else { time(kept_ns.start as f64) },
            if kept_ns.end == duration_ns { "the end".into() } else { time(kept_ns.end as f64) },
        );
        capture.warnings.insert(0, note);
        Ok(())
    }
}

/// The strictest reading of `typed` that matches any thread decides.
fn threads(threads: &[Thread], typed: &str) -> Result<Vec<bool>> {
    let lower = typed.to_lowercase();
    let pattern = if lower.contains('*') { lower.clone() } else { format!("*{lower}*") };
    let readings: [&dyn Fn(&Thread) -> bool; 5] = [
        &|thread| thread.name == typed,
        &|thread| typed.parse() == Ok(thread.tid),
        &|thread| thread.name.len() == THREAD_NAME_BYTES && typed.starts_with(&thread.name),
        &|thread| thread.name.to_lowercase() == lower,
        &|thread| !typed.is_empty() && is_listed(&[&pattern], &thread.name.to_lowercase()),
    ];
    if let Some(reading) = readings.iter().find(|reading| threads.iter().any(reading)) {
        return Ok(threads.iter().map(reading).collect());
    }
    let mut names: Vec<&str> = threads.iter().map(|thread| thread.name.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    let more = if names.len() > 20 { ", …" } else { "" };
    names.truncate(20);
    bail!("no thread matches '{typed}'. Give a tid, or one of: {}{more}", names.join(", "))
}

/// Without case, spaces, quotes, or the marks at which a report cuts a statement.
fn plain(text: &str) -> String {
    let text = text.trim_end_matches(|c: char| c.is_whitespace() || ";…`".contains(c));
    text.to_lowercase().replace(|c: char| c.is_whitespace() || "`\"".contains(c), "")
}

/// A part of a shape, or else a statement as it was sent, with its literals.
fn statements(capture: &Capture, typed: &str) -> Result<Vec<bool>> {
    ensure!(!plain(typed).is_empty(), "--statement is empty. Give a part of a statement's text");
    let shapes: Vec<String> = capture.statements.iter().map(|shape| plain(shape)).collect();
    let shaped = Dialect::ALL.map(|dialect| sql::search_text(typed, dialect));
    let parts = std::iter::once(typed.to_owned()).chain(shaped).map(|part| plain(&part));
    // A shape may lack some of its statement's words.
    let whole =
        Dialect::ALL.into_iter().filter_map(|dialect| sql::shape(typed.as_bytes(), dialect));
    let whole = whole.map(|own| plain(&own));
    let mut readings = parts
        .filter(|part| part.contains(char::is_alphabetic) || *part == plain(typed))
        .map(|part| shapes.iter().map(|shape| shape.contains(&part)).collect::<Vec<_>>())
        .chain(whole.map(|own| shapes.iter().map(|shape| *shape == own).collect()));
    match readings.find(|chosen| chosen.contains(&true)) {
        Some(chosen) => Ok(chosen),
        None => bail!("no statement has '{typed}' in it. `--view load` lists the heaviest"),
    }
}

/// A number, alone or as a report writes it.
fn sessions(capture: &Capture, typed: &str) -> Result<Vec<bool>> {
    let lower = typed.to_lowercase();
    let number = lower.trim().trim_start_matches("pid").trim_start_matches("connection");
    let Ok(id) = number.trim().parse::<u32>() else {
        bail!("'{typed}' is not a session. Give a connection's id, or a backend's pid")
    };
    let by_id: Vec<bool> = capture.sessions.iter().map(|session| session.id == id).collect();
    let by_pid = capture.sessions.iter().map(|session| session.is_process && session.pid == id);
    match [by_id, by_pid.collect()].into_iter().find(|chosen| chosen.contains(&true)) {
        Some(chosen) => Ok(chosen),
        None => bail!("no session has the id {id}. `--view load` lists the heaviest"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{Analysis, View};
    use crate::capture::builder::{MS, SECOND, troubled};

    fn filtered(
        thread: Option<&str>,
        from_ms: Option<u64>,
        to_ms: Option<u64>,
    ) -> anyhow::Result<Capture> {
        let mut capture = troubled();
        let (from_ns, to_ns) = (from_ms.map(|ms| ms * MS), to_ms.map(|ms| ms * MS));
        Filter { statement: None, session: None, thread: thread.map(Into::into), from_ns, to_ns }
            .apply(&mut capture)?;
        Ok(capture)
    }

    #[test]
    fn a_time_range_keeps_whole_slices_and_drops_the_findings_outside_it() {
        let capture = filtered(None, Some(2500), Some(4100)).unwrap();
        let analysis = Analysis::new(&capture);
        assert_eq!(capture.duration_ns, 3 * SECOND);
        assert_eq!(analysis.total(View::AllocCalls), 3 * 401_000);
        assert_eq!(analysis.sizes()["my_malloc"], [(6, 1_200_000)]);
        assert_eq!(capture.slow_paths[0].max_ns, 0);
        assert!(
            analysis
                .diagnose()
                .findings
                .iter()
                .all(|finding| finding.id() != "fastbin-consolidation")
        );
        assert_eq!(capture.timeline, Some(Vec::new()));
        assert!(
            filtered(None, Some(10_000), None).unwrap_err().to_string().contains("lasts 10.0 s")
        );
    }

    #[test]
    fn threads_are_chosen_by_name_tid_part_or_pattern() {
        for typed in ["worker", "101", " Worker ", "work", "w*r"] {
            let capture = filtered(Some(typed), None, None).unwrap();
            assert_eq!(Analysis::new(&capture).total(View::OffCpu), 8200 * MS, "{typed}");
        }
        for typed in ["", "nobody", "w*x"] {
            let error = filtered(Some(typed), None, None).unwrap_err().to_string();
            assert!(error.ends_with("db, idle, worker"), "{error}");
        }
    }
}
