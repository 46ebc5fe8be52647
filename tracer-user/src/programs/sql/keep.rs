//! Which of a statement's tokens are known to be safe.

use super::lex::{Ending, Kind, Token};
use super::parse::{Parsed, Role, parse};

/// Rows that a statement may name without declaring them.
const IMPLICIT_TABLES: &[&str] = &["excluded", "new", "old"];

/// For each of the leading tokens that stay, whether its text does. Also whether they are all.
pub fn kept(tokens: &[Token], ending: Ending) -> (Vec<bool>, bool) {
    let Parsed { mut roles, fits, first_value_place } = parse(tokens, ending);
    let is_whole = fits && ending == Ending::Whole;
    if !is_whole {
        // A word is shown to be a name by what follows it.
        roles.pop_if(|last| *last == Role::Name);
    }
    // By the time that something does not fit, the words of a value may have passed for SQL.
    let end = match (fits, ending) {
        (true, Ending::Whole | Ending::Cut) => roles.len(),
        // The quotes are in order, and the fault may be our grammar's. So the table is kept.
        (false, Ending::Whole) => {
            let table = roles.iter().position(|role| *role == Role::Table);
            first_worded_value(tokens, &roles, table.unwrap_or(0))
        }
        (false, Ending::Cut) => first_worded_value(tokens, &roles, 0),
        (_, Ending::Broken) => {
            let comment = tokens.iter().skip(1).position(|token| token.follows_comment);
            first_value_place.min(comment.map_or(usize::MAX, |before| before + 1))
        }
    };
    roles.truncate(end);
    (safe(tokens, &roles), is_whole)
}

/// The place of a string, or of a word that is taken for a value.
fn first_worded_value(tokens: &[Token], roles: &[Role], from: usize) -> usize {
    let is_safe = safe(tokens, roles);
    let is_worded = |at: &usize| !is_safe[*at] && tokens[*at].kind != Kind::Number;
    (from..roles.len()).find(is_worded).unwrap_or(roles.len())
}

fn safe(tokens: &[Token], roles: &[Role]) -> Vec<bool> {
    let all = || tokens.iter().zip(roles);
    let names = all().filter(|(_, role)| matches!(role, Role::Table | Role::Name));
    let names: Vec<&str> =
        names.flat_map(|(name, _)| parts(name)).chain(IMPLICIT_TABLES.iter().copied()).collect();
    let is_named = |part: &str| names.iter().any(|name| name.eq_ignore_ascii_case(part));
    let is_safe = |(token, role): (&Token, &Role)| match role {
        // A column is known by its qualifiers, or without any by itself.
        Role::Operand => {
            let is_qualified = token.text.contains('.');
            token.kind == Kind::Name && parts(token).skip(is_qualified.into()).all(is_named)
        }
        Role::Value => false,
        _ => true,
    };
    all().map(is_safe).collect()
}

/// From the last to the first.
fn parts<'a>(name: &Token<'a>) -> impl Iterator<Item = &'a str> {
    name.text.rsplit('.').map(|part| part.trim_matches(['"', '`']))
}
