//! Writes the tokens that are kept, with one `?` for each value or list of them.

use super::lex::{Kind, Token};
use super::{CUT, is_one_of};

const VALUE: &str = "?";

struct Piece<'a> {
    text: &'a str,
    is_sign: bool,
    is_spaced: bool,
}

impl Piece<'_> {
    fn is_value(&self) -> bool {
        self.text == VALUE
    }

    fn is_any(&self, words: &[&str]) -> bool {
        is_one_of(self.text, words)
    }

    /// A sign after it belongs to the number that follows.
    fn is_before_operand(&self) -> bool {
        (self.is_sign && !self.is_any(&[")", "]", VALUE]))
            || self.is_any(&["select", "between", "and", "or", "when", "then", "else"])
    }
}

/// Writes as many tokens as `is_safe` has entries.
pub fn print(tokens: &[Token], is_safe: &[bool], is_whole: bool) -> String {
    let mut kept: Vec<Piece> = Vec::new();
    for (token, is_safe) in tokens.iter().zip(is_safe) {
        let is_constant = is_one_of(token.text, &["true", "false", "null"])
            && !kept.last().is_some_and(|last| last.is_any(&["is", "not"]));
        let text = if *is_safe && !is_constant { token.text } else { VALUE };
        push(
            &mut kept,
            Piece { text, is_sign: token.kind == Kind::Sign, is_spaced: token.is_spaced },
        );
    }
    // Where a list was cut must not make a shape of its own.
    let is_loose = |p: &mut Piece| p.text == ";" || (!is_whole && p.is_any(&[VALUE, ",", "("]));
    while kept.pop_if(is_loose).is_some() {}
    let spaced = kept.iter().flat_map(|piece| [if piece.is_spaced { " " } else { "" }, piece.text]);
    let shape: String =
        spaced.chain((!is_whole).then_some([" ", CUT]).into_iter().flatten()).collect();
    shape.trim_start().to_owned()
}

/// Adds a piece, and folds what it completes.
fn push<'a>(kept: &mut Vec<Piece<'a>>, mut piece: Piece<'a>) {
    if piece.is_value() {
        if let [.., before, sign] = &kept[..]
            && sign.is_any(&["-", "+"])
            && before.is_before_operand()
        {
            piece.is_spaced = sign.is_spaced;
            kept.pop();
        }
        match &kept[..] {
            [.., value] if value.is_value() => return,
            [.., value, comma] if value.is_value() && comma.text == "," => {
                kept.pop();
                return;
            }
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
