//! Fits tokens to the grammar, as far as they go, and gives each its role.

use super::grammar::{GRAMMAR, Pattern, Terminal};
use super::lex::{Ending, Kind, Token};

/// These bound the time and the stack that one text takes. Past either, it does not fit.
const MOST_STEPS: u32 = 200_000;
const MOST_DEPTH: u32 = 300;
/// A select list that is cut off before its `FROM` is of columns, if it begins with this many.
const LONG_LIST: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Or a sign.
    Keyword,
    Table,
    /// Any other name.
    Name,
    Function,
    /// A name where a value may stand.
    Operand,
    Value,
}

pub struct Parsed {
    /// Of the tokens before the first that does not fit.
    pub roles: Vec<Role>,
    /// Nothing is left over, and nothing is missing but what was cut off.
    pub fits: bool,
    /// The first token at which a value could have begun.
    pub first_value_place: usize,
}

pub fn parse(tokens: &[Token], ending: Ending) -> Parsed {
    let mut parser = Parser {
        tokens,
        ending,
        roles: Vec::new(),
        furthest: Vec::new(),
        first_value_place: tokens.len(),
        looks_ahead: false,
        steps: 0,
        depth: 0,
    };
    let is_whole = parser.fit(&Pattern::Rule(0)) == Some(true);
    let Parser { roles, furthest, first_value_place, looks_ahead, .. } = parser;
    let is_furthest = is_whole || (!looks_ahead && roles.len() > furthest.len());
    let roles = if is_furthest { roles } else { furthest };
    let fits = is_whole || (ending != Ending::Whole && roles.len() == tokens.len());
    Parsed { roles, fits, first_value_place }
}

struct Parser<'a> {
    tokens: &'a [Token<'a>],
    ending: Ending,
    /// One for each token that has been taken.
    roles: Vec<Role>,
    /// Those of the attempt that got furthest before it failed.
    furthest: Vec<Role>,
    first_value_place: usize,
    looks_ahead: bool,
    steps: u32,
    depth: u32,
}

impl Parser<'_> {
    /// Takes no token unless the pattern fits. `None` ends the parse.
    fn fit(&mut self, pattern: &Pattern) -> Option<bool> {
        let at = self.roles.len();
        self.steps += 1;
        let is_at_cut = at == self.tokens.len() && self.ending != Ending::Whole;
        if self.steps > MOST_STEPS || self.depth > MOST_DEPTH || (is_at_cut && !self.looks_ahead) {
            return None;
        }
        Some(match pattern {
            Pattern::Words(words) => {
                let word = self.tokens.get(at).and_then(|token| token.word);
                let fits = word.is_some_and(|word| words.binary_search(&word).is_ok());
                self.take(fits.then_some(Role::Keyword))
            }
            Pattern::Terminal(terminal) => self.terminal(*terminal),
            Pattern::Rule(rule) => {
                self.depth += 1;
                let fits = self.fit(&GRAMMAR.rules[*rule])?;
                self.depth -= 1;
                fits
            }
            Pattern::Sequence(all) => {
                for pattern in all {
                    if !self.fit(pattern)? {
                        self.go_back(at);
                        return Some(false);
                    }
                }
                true
            }
            Pattern::Choice(all) => {
                for pattern in all {
                    if self.fit(pattern)? {
                        return Some(true);
                    }
                }
                false
            }
            Pattern::Optional(pattern) => self.fit(pattern).map(|_| true)?,
            Pattern::Repeated(pattern) => {
                while self.fit(pattern)? {}
                true
            }
            Pattern::Ahead(pattern, is_wanted) => {
                let looked_ahead = std::mem::replace(&mut self.looks_ahead, true);
                let fits = self.fit(pattern)?;
                self.go_back(at);
                self.looks_ahead = looked_ahead;
                fits == *is_wanted
            }
        })
    }

    fn take(&mut self, role: Option<Role>) -> bool {
        self.roles.extend(role);
        role.is_some()
    }

    fn go_back(&mut self, to: usize) {
        if !self.looks_ahead && self.roles.len() > self.furthest.len() {
            self.furthest.clone_from(&self.roles);
        }
        self.roles.truncate(to);
    }

    fn terminal(&mut self, terminal: Terminal) -> bool {
        let at = self.roles.len();
        if matches!(terminal, Terminal::ValuePlace | Terminal::Any) && !self.looks_ahead {
            self.first_value_place = self.first_value_place.min(at);
        }
        match terminal {
            Terminal::ValuePlace => true,
            Terminal::HasTable => has_table(&self.tokens[at..], self.ending),
            Terminal::End => at == self.tokens.len(),
            _ => self.take(role(terminal, &self.tokens[at..])),
        }
    }
}

/// That of the first token.
fn role(terminal: Terminal, tokens: &[Token]) -> Option<Role> {
    use Kind::*;
    let token = tokens.first()?;
    let is_called = || tokens.get(1).is_some_and(|next| next.is("(") && !next.is_spaced);
    Some(match (terminal, token.kind) {
        (Terminal::Any | Terminal::Value, Sign) if token.is("?") => Role::Keyword,
        (_, Sign) => return None,
        (Terminal::Any, _) | (Terminal::Value, String | Number | NameOrString) => Role::Value,
        (Terminal::Value, _) | (_, String | Number) => return None,
        _ if token.is_reserved() => return None,
        (Terminal::Table, _) => Role::Table,
        (Terminal::Function, Name) if is_called() => Role::Function,
        (Terminal::Function, _) => return None,
        (_, NameOrString) => Role::Value,
        (Terminal::Name, _) | (Terminal::Column, Name) => Role::Name,
        _ => Role::Operand,
    })
}

/// Without a table, a select list has no columns, so its words are values.
fn has_table(list: &[Token], ending: Ending) -> bool {
    let mut depth = 0;
    for (at, token) in list.iter().enumerate() {
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
        if depth < 0 || token.is(";") || (depth == 0 && token.is("select")) {
            return false;
        }
        if depth == 0 && token.is("from") && !(at > 0 && list[at - 1].is("distinct")) {
            return true;
        }
    }
    let leading =
        list.iter().take_while(|token| !matches!(token.kind, Kind::String | Kind::Number));
    ending == Ending::Cut && leading.filter(|token| token.is(",")).count() >= LONG_LIST
}
