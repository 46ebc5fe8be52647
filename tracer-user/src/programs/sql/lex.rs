//! A statement's tokens, up to the first point at which its server might read it otherwise.
//!
//! Only words and signs keep their text. Whatever else the tokenizer finds, now or in a later
//! version, is a value.

use super::{Dialect, is_one_of};
use sqlparser::dialect::{self, MySqlDialect, PostgreSqlDialect};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, Tokenizer, Whitespace};
use stalltrace_common::requests::TEXT_BYTES;

/// A server that cuts a text leaves out a character that does not fit whole.
const LONGEST_CHARACTER_BYTES: usize = 4;
/// First words that are no keywords to the tokenizer.
const RARE_VERBS: &[&str] = &[
    "autovacuum",
    "checkpoint",
    "checksum",
    "do",
    "handler",
    "move",
    "reassign",
    "reindex",
    "xa",
    "base_backup",
    "start_replication",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Word,
    Sign,
    Value,
}

pub struct Piece {
    pub kind: Kind,
    pub text: String,
    pub is_spaced: bool,
    pub begins_statement: bool,
}

impl Piece {
    pub fn as_value(&self) -> Piece {
        Piece { kind: Kind::Value, text: "?".into(), ..*self }
    }

    pub fn is_value(&self) -> bool {
        self.kind == Kind::Value
    }

    pub fn is_any(&self, words: &[&str]) -> bool {
        is_one_of(&self.text, words)
    }

    /// A sign after this word belongs to the number that follows.
    pub fn is_before_operand(&self) -> bool {
        self.is_any(&["select", "between", "and", "or", "when", "then", "else"])
    }
}

/// Also whether some of the text was dropped.
pub fn pieces(text: &[u8], dialect: Dialect) -> (Vec<Piece>, bool) {
    let certain = certain_part(text);
    let mut is_cut =
        certain.len() < text.len() || text.len() + LONGEST_CHARACTER_BYTES >= TEXT_BYTES;
    let rules: &dyn dialect::Dialect = match dialect {
        Dialect::Postgres => &PostgreSqlDialect {},
        Dialect::MySql => &MySqlDialect {},
    };
    // The tokenizer would take such a comment for code, which only some versions of MySQL do.
    let (source, mut tokens) = (certain.replace("/*!", "/*+"), Vec::new());
    is_cut |= Tokenizer::new(rules, &source).tokenize_with_location_into_buf(&mut tokens).is_err();

    let (mut pieces, mut is_spaced) = (Vec::<Piece>::new(), false);
    for token in tokens.iter().map(|token| &token.token) {
        let joined = pieces.last().filter(|_| !is_spaced);
        if is_doubtful(token, joined) {
            return (pieces, true);
        }
        if matches!(token, Token::Whitespace(_)) {
            is_spaced = true;
            continue;
        }
        let piece = piece_of(token, std::mem::take(&mut is_spaced));
        // The rest of a number in a form that the tokenizer does not know, such as 0b101.
        let goes_on = piece.kind == Kind::Word && joined.is_some_and(Piece::is_value);
        pieces.push(if goes_on { piece.as_value() } else { piece });
    }
    if is_cut && !is_spaced {
        // It may be the first half of a word, or a literal's prefix.
        pieces.pop_if(|last| last.kind == Kind::Word);
    }
    (pieces, is_cut)
}

/// Whether a backslash escapes a quote depends on the session's settings. And in some encodings,
/// which are not UTF-8, it may be the second half of a character.
fn certain_part(text: &[u8]) -> &str {
    let valid = text.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let doubts = ["\\'", "\\\"", "\0"].into_iter().filter_map(|doubt| valid.find(doubt));
    &valid[..doubts.min().unwrap_or(valid.len())]
}

fn is_doubtful(token: &Token, joined: Option<&Piece>) -> bool {
    match token {
        // A server that runs this comment would not end it inside a string.
        Token::Whitespace(Whitespace::MultiLineComment(text)) => {
            text.starts_with(['+', 'M'])
                && ['\'', '"'].iter().any(|q| text.matches(*q).count() % 2 == 1)
        }
        Token::Whitespace(_) => false,
        // Quotes inside a name mean that we have lost count of them.
        Token::Word(word) if word.quote_style.is_some() => word.value.contains(['\'', '"', '=']),
        // MySQL quotes the bodies of some routines with dollars.
        Token::Word(word) => word.value.starts_with('$'),
        Token::Backslash | Token::Char(_) | Token::CopyData { .. } => true,
        // The tokenizer lets an operator run on into a comment.
        _ => sign_of(token).is_some_and(|sign| {
            let signs = joined.map_or("", |last| &last.text).to_owned() + &sign;
            signs.contains("--") || signs.contains("/*")
        }),
    }
}

fn sign_of(token: &Token) -> Option<String> {
    let is_sign = |c: char| c.is_ascii_punctuation() && !"'\"`$".contains(c);
    Some(token.to_string()).filter(|text| text.chars().all(is_sign) && text != "?")
}

fn piece_of(token: &Token, is_spaced: bool) -> Piece {
    let (kind, text) = match token {
        Token::Word(word) if word.quote_style.is_some() => (Kind::Word, token.to_string()),
        Token::Word(word) if !word.value.starts_with(|c: char| c.is_ascii_digit()) => {
            (Kind::Word, token.to_string())
        }
        _ => sign_of(token).map_or((Kind::Value, "?".into()), |sign| (Kind::Sign, sign)),
    };
    let is_keyword = matches!(token, Token::Word(word) if word.keyword != Keyword::NoKeyword);
    Piece { kind, begins_statement: is_keyword || is_one_of(&text, RARE_VERBS), text, is_spaced }
}
