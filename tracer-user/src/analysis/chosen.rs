//! Which statements and sessions the user means.

use crate::capture::{Capture, Request};
use crate::programs::sql::{self, Dialect};
use anyhow::{Result, bail, ensure};

/// For each of the capture's, whether it is meant. `None` where none was asked for.
pub struct Chosen {
    statements: Option<Vec<bool>>,
    sessions: Option<Vec<bool>>,
}

impl Chosen {
    pub fn of(capture: &Capture, statement: Option<&str>, session: Option<&str>) -> Result<Chosen> {
        ensure!(
            statement.or(session).is_none() || !capture.sessions.is_empty(),
            "this capture has no statements or sessions. They are read from the database servers \
             that `stalltrace check -p PID` recognises, unless --no-statements is given"
        );
        Ok(Chosen {
            statements: statement.map(|typed| statements(capture, typed)).transpose()?,
            sessions: session.map(|typed| sessions(capture, typed)).transpose()?,
        })
    }

    pub fn is_all(&self) -> bool {
        self.statements.is_none() && self.sessions.is_none()
    }

    pub fn has(&self, Request { statement, session }: Request) -> bool {
        let has = |chosen: &Option<Vec<bool>>, id: Option<u32>| {
            chosen.as_ref().is_none_or(|chosen| id.is_some_and(|id| chosen[id as usize]))
        };
        has(&self.statements, statement.map(|id| id.0))
            && has(&self.sessions, session.map(|id| id.0))
    }

    /// How many there are of each kind that was asked for.
    pub fn counts(&self) -> impl Iterator<Item = (u64, &'static str)> {
        let count = |chosen: &[bool]| chosen.iter().filter(|is_chosen| **is_chosen).count() as u64;
        let kinds = [(&self.statements, "statement"), (&self.sessions, "session")];
        kinds.into_iter().filter_map(move |(chosen, noun)| Some((count(chosen.as_ref()?), noun)))
    }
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
