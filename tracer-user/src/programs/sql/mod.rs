//! The shapes of SQL statements: their words and signs, with `?` for each literal or list of them.

mod lex;
#[cfg(test)]
mod tests;

use lex::{Kind, Piece};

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
/// Statements that may carry a password, quoted or not.
const ADMINISTRATIVE: &[&str] = &["create", "alter", "set", "grant", "change", "start"];
const BEFORE_SECRETS: &[&str] = &["password", "identified", "master_password", "source_password"];

/// `None` if the text does not begin like a statement.
pub fn shape(text: &[u8], dialect: Dialect) -> Option<String> {
    let (pieces, mut is_cut) = lex::pieces(text, dialect);
    pieces.iter().find(|piece| piece.text != "(").filter(|first| first.begins_statement)?;
    let mut kept: Vec<Piece> = Vec::new();
    let mut verb = 0;
    for mut piece in pieces {
        let (in_statement, last) = (&kept[verb.min(kept.len())..], kept.last());
        let began_with = |words: &[&str]| in_statement.first().is_some_and(|p| p.is_any(words));
        let follows = |words: &[&str]| last.is_some_and(|last| last.is_any(words));
        if began_with(ADMINISTRATIVE) && follows(BEFORE_SECRETS) {
            is_cut = true;
            break;
        }
        // A setting's value needs no quotes.
        let sets = began_with(&["set"]) || (began_with(&["alter"]) && has(in_statement, "set"));
        let is_setting = sets
            && (follows(&["=", ":=", "to"])
                || matches!(in_statement, [.., value, _] if value.is_value() && follows(&[",", "."])));
        let is_constant = piece.is_any(&["true", "false", "null"]) && !follows(&["is", "not"]);
        if piece.kind != Kind::Sign && (is_setting || is_constant) {
            piece = piece.as_value();
        }
        if piece.text == ";" {
            verb = kept.len() + 1;
        }
        push(&mut kept, piece);
    }
    // Where a list was cut must not make a shape of its own.
    let is_loose =
        |p: &mut Piece| p.text == ";" || (is_cut && (p.is_value() || p.is_any(&[",", "("])));
    while kept.pop_if(is_loose).is_some() {}
    let spaced =
        kept.iter().flat_map(|piece| [if piece.is_spaced { " " } else { "" }, &piece.text]);
    let shape: String = spaced.chain(is_cut.then_some([" ", CUT]).into_iter().flatten()).collect();
    Some(shape.trim_start().to_owned())
}

fn has(pieces: &[Piece], word: &str) -> bool {
    pieces.iter().any(|piece| piece.is_any(&[word]))
}

/// Adds a piece, and folds what it completes.
fn push(kept: &mut Vec<Piece>, mut piece: Piece) {
    if piece.is_value() {
        if let [.., before, sign] = &kept[..]
            && sign.is_any(&["-", "+"])
            && (before.kind == Kind::Sign && !before.is_any(&[")", "]"])
                || before.is_before_operand())
        {
            piece.is_spaced = sign.is_spaced;
            kept.pop();
        }
        match &kept[..] {
            [.., value] if value.is_value() => return,
            [.., value, comma] if value.is_value() && comma.text == "," => return drop(kept.pop()),
            _ => {}
        }
    }
    kept.push(piece);
    if let Some(start) = group_start(kept)
        && let ([earlier @ .., comma], group) = kept.split_at(start)
        && comma.text == ","
        && group.iter().any(Piece::is_value)
        && earlier.len() >= group.len()
        && earlier.iter().rev().zip(group.iter().rev()).all(|(a, b)| a.text == b.text)
    {
        kept.truncate(start - 1);
    }
}

/// Where the parenthesis opened that the last piece closes.
fn group_start(pieces: &[Piece]) -> Option<usize> {
    pieces.last().filter(|last| last.text == ")")?;
    let mut depth = 0;
    pieces.iter().rposition(|piece| {
        depth += i32::from(piece.text == ")") - i32::from(piece.text == "(");
        depth == 0
    })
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
