//! A statement's tokens, up to the first point at which its server might read it otherwise.
//!
//! Nothing here may depend on what the kernel's fingerprint passes over: the digits of a number,
//! and the inside of a string or a comment before its first backslash.

use super::Dialect;
use super::grammar::{GRAMMAR, Word};
use memchr::{memchr, memmem};
use stalltrace_common::requests::may_be_cut;

const LONGEST_SIGN_BYTES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A keyword, or a name with its qualifiers. It has only letters, digits and underscores.
    Name,
    /// A quoted name that has other characters too.
    OddName,
    /// MySQL's `"word"`, which is a name only under `ANSI_QUOTES`.
    NameOrString,
    String,
    /// Or a numbered parameter.
    Number,
    Sign,
}

pub struct Token<'a> {
    pub kind: Kind,
    /// Empty for a literal.
    pub text: &'a str,
    pub word: Option<Word>,
    pub is_spaced: bool,
    pub follows_comment: bool,
}

impl Token<'_> {
    pub fn is(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text)
    }

    pub fn is_reserved(&self) -> bool {
        self.word.is_some_and(|word| GRAMMAR.is_reserved(word))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Whole,
    /// The rest was not read, or its meaning depends on the session's settings or encoding.
    Cut,
    /// A quote is missing or stray, so what came before may be inside a literal too.
    Broken,
}

pub fn tokens(text: &[u8], dialect: Dialect) -> (Vec<Token<'_>>, Ending) {
    let text = &text[..memchr(0, text).unwrap_or(text.len())];
    let is_cut = may_be_cut(text.len());
    let unclosed = if is_cut { Ending::Cut } else { Ending::Broken };
    let mut lexer = Lexer { rest: text, is_mysql: dialect == Dialect::MySql, unclosed };
    let mut tokens = Vec::new();
    let ending = match lexer.read_into(&mut tokens, is_cut) {
        Ok(()) if is_cut => Ending::Cut,
        Ok(()) => Ending::Whole,
        Err(ending) => ending,
    };
    (tokens, ending)
}

struct Lexer<'a> {
    rest: &'a [u8],
    is_mysql: bool,
    /// What it means if the text ends inside a token.
    unclosed: Ending,
}

fn begins_word(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || byte >= 0x80
}

fn is_in_word(byte: u8) -> bool {
    begins_word(byte) || byte.is_ascii_digit() || byte == b'$'
}

fn run_of(bytes: &[u8], belongs: impl Fn(u8) -> bool) -> usize {
    bytes.iter().position(|byte| !belongs(*byte)).unwrap_or(bytes.len())
}

fn is_plain(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_$".contains(c))
}

impl<'a> Lexer<'a> {
    fn read_into(&mut self, tokens: &mut Vec<Token<'a>>, is_cut: bool) -> Result<(), Ending> {
        loop {
            let before = self.rest.len();
            let follows_comment = self.skip_blanks()?;
            let (start, is_spaced) = (self.rest, self.rest.len() < before);
            let Some(&first) = start.first() else { return Ok(()) };
            let is_loose = |token: &Token| token.kind == Kind::Sign || token.is_reserved();
            let token = self.token().map(|(kind, text)| {
                let word = GRAMMAR.word(text.as_bytes());
                Token { kind, text, word, is_spaced, follows_comment }
            });
            // Names and literals touch only where a quote is wrong, as in 'O'Brien'.
            let is_tight = token.as_ref().map_or(b"'\"`".contains(&first), |own| !is_loose(own));
            if !is_spaced && is_tight && tokens.pop_if(|last| !is_loose(last)).is_some() {
                return Err(Ending::Broken);
            }
            let token = token?;
            // It may be the first half of a word, or a literal's prefix.
            if !(is_cut && self.rest.is_empty()) {
                tokens.push(token);
            }
        }
    }

    fn take(&mut self, length: usize) -> &'a [u8] {
        let taken;
        (taken, self.rest) = self.rest.split_at(length);
        taken
    }

    /// Whether there was a comment among them.
    fn skip_blanks(&mut self) -> Result<bool, Ending> {
        let mut has_comment = false;
        loop {
            self.take(run_of(self.rest, |byte| byte.is_ascii_whitespace()));
            let length = match self.rest {
                // To MySQL these are two signs, whatever the client meant.
                [b'-', b'-', b'!'..=u8::MAX, ..] if self.is_mysql => return Err(Ending::Cut),
                [b'-', b'-', ..] => self.line_comment()?,
                [b'#', ..] if self.is_mysql => self.line_comment()?,
                [b'/', b'*', ..] => self.block_comment()?,
                _ => return Ok(has_comment),
            };
            self.take(length);
            has_comment = true;
        }
    }

    /// Only PostgreSQL ends it at a lone carriage return.
    fn line_comment(&self) -> Result<usize, Ending> {
        let line = &self.rest[..run_of(self.rest, |byte| byte != b'\n')];
        if line.trim_ascii_end().contains(&b'\r') { Err(Ending::Cut) } else { Ok(line.len()) }
    }

    fn block_comment(&self) -> Result<usize, Ending> {
        let (mut at, mut depth) = (2, 1);
        while depth > 0 {
            (at, depth) = match &self.rest[at..] {
                [] => return Err(self.unclosed),
                // MySQL nests some comments, in some versions.
                [b'/', b'*', ..] if self.is_mysql => return Err(Ending::Cut),
                [b'/', b'*', ..] => (at + 2, depth + 1),
                [b'*', b'/', ..] => (at + 2, depth - 1),
                _ => (at + 1, depth),
            };
        }
        match &self.rest[2..at - 2] {
            [b'!' | b'+' | b'M', code @ ..] if self.is_mysql && !is_closed(code) => {
                Err(Ending::Cut)
            }
            _ => Ok(at),
        }
    }

    fn token(&mut self) -> Result<(Kind, &'a str), Ending> {
        let word = &self.rest[..run_of(self.rest, is_in_word)];
        let is_prefix = matches!(word, [] | [b'_', ..])
            || matches!(word, [letter] if b"bBeEnNxX".contains(letter));
        if is_prefix && self.rest.get(word.len()) == Some(&b'\'') {
            self.take(word.len());
            return self.quoted().map(|_| (Kind::String, ""));
        }
        match *self.rest {
            [b'0'..=b'9', ..] | [b'.' | b'$', b'0'..=b'9', ..] => self.number(),
            // Some versions of MySQL quote with dollars, and others begin names with them.
            [b'$', ..] if self.is_mysql => Err(Ending::Cut),
            [b'$', ..] => self.dollar_quoted(),
            [b'`', ..] if !self.is_mysql => Err(Ending::Broken),
            [b'"' | b'`', ..] => self.name(0),
            [b'@', b'@', first, ..] if self.is_mysql && begins_word(first) => self.name(2),
            [b'@', first, ..] if self.is_mysql && begins_word(first) => self.name(1),
            [first, ..] if begins_word(first) => self.name(0),
            _ => self.sign(),
        }
    }

    /// What stands between the quotes.
    fn quoted(&mut self) -> Result<&'a [u8], Ending> {
        let (quote, mut at) = (self.rest[0], 1);
        loop {
            at += memchr(quote, &self.rest[at..]).ok_or(self.unclosed)?;
            // Whether it escapes the quote depends on the session's settings. And in SJIS, GBK or
            // BIG5, it or one before it may be the second half of a character.
            if self.rest[at - 1] == b'\\' {
                return Err(Ending::Cut);
            }
            if self.rest.get(at + 1) != Some(&quote) {
                return Ok(&self.take(at + 1)[1..at]);
            }
            at += 2;
        }
    }

    fn dollar_quoted(&mut self) -> Result<(Kind, &'a str), Ending> {
        let end = 1 + run_of(&self.rest[1..], |byte| is_in_word(byte) && byte != b'$');
        if *self.rest.get(end).ok_or(self.unclosed)? != b'$' {
            return Err(Ending::Broken);
        }
        let tag = self.take(end + 1);
        self.take(memmem::find(self.rest, tag).ok_or(self.unclosed)? + tag.len());
        Ok((Kind::String, ""))
    }

    /// With all the letters that touch it, as in `0x1f` and `1e-3`.
    fn number(&mut self) -> Result<(Kind, &'a str), Ending> {
        let mut at = 1;
        loop {
            at += match self.rest[at..] {
                [b'$', ..] => return Err(Ending::Broken),
                [b'e' | b'E', b'-' | b'+', b'0'..=b'9', ..] => 3,
                [byte, ..] if is_in_word(byte) || byte == b'.' => 1,
                _ => break,
            };
        }
        self.take(at);
        Ok((Kind::Number, ""))
    }

    /// With its qualifiers, and the `@` of a variable.
    fn name(&mut self, sigil_bytes: usize) -> Result<(Kind, &'a str), Ending> {
        let start = self.rest;
        self.take(sigil_bytes);
        let mut kind = self.part()?;
        while kind != Kind::String && self.rest.first() == Some(&b'.') {
            self.take(1);
            kind = match self.part()? {
                Kind::String => return Err(Ending::Broken),
                own if own == Kind::OddName || kind == Kind::OddName => Kind::OddName,
                _ => Kind::Name,
            };
        }
        let text = if kind == Kind::String { &[] } else { &start[..start.len() - self.rest.len()] };
        Ok((kind, str::from_utf8(text).map_err(|_| Ending::Cut)?))
    }

    fn part(&mut self) -> Result<Kind, Ending> {
        match *self.rest {
            [] => Err(self.unclosed),
            [b'*', ..] => {
                self.take(1);
                Ok(Kind::Name)
            }
            [b'"', ..] => Ok(match str::from_utf8(self.quoted()?) {
                Ok(name) if self.is_mysql && is_plain(name) => Kind::NameOrString,
                Ok(name) if !self.is_mysql => kind_of_quoted(name),
                _ => Kind::String,
            }),
            // In other encodings, a backtick too may be the second half of a character.
            [b'`', ..] if self.is_mysql => {
                str::from_utf8(self.quoted()?).map(kind_of_quoted).map_err(|_| Ending::Cut)
            }
            [first, ..] if begins_word(first) => {
                let word = self.take(run_of(self.rest, is_in_word));
                let word = str::from_utf8(word).map_err(|_| Ending::Cut)?;
                // A last dollar would be that of a closing tag.
                if is_plain(word) && !word.ends_with('$') {
                    Ok(Kind::Name)
                } else {
                    Err(Ending::Broken)
                }
            }
            _ => Err(Ending::Broken),
        }
    }

    fn sign(&mut self) -> Result<(Kind, &'a str), Ending> {
        if self.rest.starts_with(b"*/") && !self.rest.starts_with(b"*/*") {
            return Err(Ending::Broken);
        }
        let is_sign = |byte: u8| byte.is_ascii_punctuation() && !(self.is_mysql && byte == b'#');
        let most = run_of(&self.rest[..self.rest.len().min(LONGEST_SIGN_BYTES)], is_sign);
        let length = (1..=most).rev().find(|length| GRAMMAR.word(&self.rest[..*length]).is_some());
        let sign = self.take(length.ok_or(Ending::Broken)?);
        Ok((Kind::Sign, str::from_utf8(sign).map_err(|_| Ending::Broken)?))
    }
}

/// Once a quote is missing, what lies between two names looks like one. It then ends as the text
/// before a name does, with a space or a sign.
fn kind_of_quoted(name: &str) -> Kind {
    if is_plain(name) {
        Kind::Name
    } else if name.ends_with(char::is_alphanumeric) && !name.contains(['\'', '"', '`', '=', '$']) {
        Kind::OddName
    } else {
        Kind::String
    }
}

/// Whether a comment that MySQL may run as code ends at the same place if it does.
fn is_closed(code: &[u8]) -> bool {
    let mut open = None;
    for (at, &byte) in code.iter().enumerate() {
        match (open, byte) {
            (_, b'\\' | 0x80..) | (None, b'#' | b'$') => return false,
            (None, b'-') if code.get(at + 1) == Some(&b'-') => return false,
            (None, b'\'' | b'"' | b'`') => open = Some(byte),
            (Some(quote), _) if quote == byte => open = None,
            _ => {}
        }
    }
    open.is_none()
}
