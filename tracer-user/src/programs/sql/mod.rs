//! The shapes of SQL statements: keywords, names where the grammar has names, and `?` for the rest.
//!
//! `lex` makes tokens, `parse` fits them to `grammar.txt`, `keep` decides what is safe, and `print`
//! writes that.

mod grammar;
mod keep;
mod lex;
mod parse;
mod print;
#[cfg(test)]
mod tests;

use lex::{Ending, Kind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Postgres,
    MySql,
}

impl Dialect {
    pub const ALL: [Dialect; 2] = [Dialect::Postgres, Dialect::MySql];
}

/// Ends a shape of which the rest was dropped.
const CUT: &str = "…";

/// `None` if the text does not begin like a statement.
pub fn shape(text: &[u8], dialect: Dialect) -> Option<String> {
    let (tokens, ending) = lex::tokens(text, dialect);
    let (is_safe, is_whole) = keep::kept(&tokens, ending);
    tokens.iter().zip(&is_safe).find(|(token, is_safe)| **is_safe && token.kind != Kind::Sign)?;
    Some(print::print(&tokens, &is_safe, is_whole))
}

/// Any part of a statement with `?` for its literals, to search shapes for. It keeps every word, so
/// it is not safe to store.
pub fn search_text(part: &str, dialect: Dialect) -> String {
    let (tokens, ending) = lex::tokens(part.as_bytes(), dialect);
    let is_word = |kind| matches!(kind, Kind::Name | Kind::OddName | Kind::Sign);
    let is_kept: Vec<bool> = tokens.iter().map(|token| is_word(token.kind)).collect();
    print::print(&tokens, &is_kept, ending == Ending::Whole)
}

fn words(shape: &str) -> impl Iterator<Item = &str> {
    let parts = shape.split(|c: char| c.is_whitespace() || "(),;".contains(c));
    parts.filter(|word| !word.is_empty())
}

/// Without its schema and its quotes.
fn bare(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name).trim_matches(['`', '"'])
}

fn is_one_of(word: &str, words: &[&str]) -> bool {
    words.iter().any(|other| word.eq_ignore_ascii_case(other))
}

/// Whether a statement wants its table to itself, so that all later ones queue behind it.
pub fn is_exclusive(shape: &str) -> bool {
    const VERBS: &[&str] = &[
        "alter", "drop", "create", "truncate", "rename", "lock", "flush", "optimize", "repair",
        "reindex", "cluster", "vacuum", "refresh",
    ];
    words(shape).next().is_some_and(|verb| is_one_of(verb, VERBS))
}

/// The table that a statement changes, or else the first that it reads.
pub fn table(shape: &str) -> Option<&str> {
    const BEFORE: &[&str] = &["table", "tables", "update", "into", "from", "truncate", "on"];
    const BETWEEN: &[&str] =
        &["table", "if", "not", "exists", "only", "ignore", "low_priority", "with"];
    let after = words(shape).skip_while(|word| !is_one_of(word, BEFORE)).skip(1);
    let name = after.into_iter().find(|word| !is_one_of(word, BETWEEN))?;
    Some(bare(name)).filter(|name| !is_one_of(name, &["", "?", CUT, "select", "read"]))
}

pub fn mentions(shape: &str, table: &str) -> bool {
    words(shape).any(|word| bare(word).eq_ignore_ascii_case(table))
}
