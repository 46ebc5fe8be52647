//! A hash of a statement that passes over its numbers, strings and comments. By it the kernel sums
//! like statements together, and sends only the first of them to be tokenized.
//!
//! Two statements with one hash must have one shape. So wherever dialects differ on what is a
//! literal, all that follows is hashed. Each byte is one step in a table, which leaves the verifier
//! no branches to follow.

use crate::requests::may_be_cut;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Fingerprint {
    hash: u64,
    state: u64,
}

impl Fingerprint {
    #[inline(always)]
    pub fn add(&mut self, byte: u8) {
        let step = u64::from(STEPS[self.state as usize % STATES][usize::from(byte)]);
        self.hash = self.hash.wrapping_mul(step >> 16).wrapping_add(step >> 8 & 0xff);
        self.state = step & 0xff;
    }

    /// A text that was cut has another shape than one that ends there.
    #[inline(always)]
    pub fn finish(&self, length_bytes: usize) -> u64 {
        self.hash ^ u64::from(may_be_cut(length_bytes)) << 63
    }

    /// Nothing after a 0 counts.
    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.state == u64::from(ENDED)
    }
}

const BETWEEN: u32 = 0;
const WORD: u32 = 1;
const NUMBER: u32 = 2;
const STRING: u32 = 3;
const DOUBLE_QUOTED: u32 = 4;
const BACKQUOTED: u32 = 5;
const DASH: u32 = 6;
const DOLLAR: u32 = 7;
const SLASH: u32 = 8;
const OPENED: u32 = 9;
const COMMENT: u32 = 10;
const COMMENT_STAR: u32 = 11;
const COMMENT_SLASH: u32 = 12;
const VERBATIM: u32 = 13;
const ENDED: u32 = 14;
const STATES: usize = 16;

/// Each step holds a factor, a byte to add and the next state.
static STEPS: [[u32; 256]; STATES] = {
    let (mut steps, mut index) = ([[0; 256]; STATES], 0);
    while index < STATES * 256 {
        steps[index / 256][index % 256] = step(index as u32 / 256, index as u8);
        index += 1;
    }
    steps
};

const fn hashed(byte: u8, next: u32) -> u32 {
    0x9e35 << 16 | (byte as u32) << 8 | next
}

const fn passed(next: u32) -> u32 {
    1 << 16 | next
}

const fn step(state: u32, byte: u8) -> u32 {
    match (state, byte) {
        (ENDED, _) | (_, 0) => passed(ENDED),
        (VERBATIM, _) | (_, b'\\') => hashed(byte, VERBATIM),

        (STRING, b'\'') | (DOUBLE_QUOTED, b'"') | (BACKQUOTED, b'`') => hashed(byte, BETWEEN),
        (STRING, _) => passed(STRING),
        (DOUBLE_QUOTED | BACKQUOTED, _) => hashed(byte, state),

        (SLASH, b'*') => hashed(byte, OPENED),
        (OPENED, b'!' | b'+' | b'M') | (COMMENT_SLASH, b'*') => hashed(byte, VERBATIM),
        (COMMENT_STAR, b'/') => hashed(byte, BETWEEN),
        (OPENED..=COMMENT_SLASH, b'*') => passed(COMMENT_STAR),
        (OPENED..=COMMENT_SLASH, b'/') => passed(COMMENT_SLASH),
        (OPENED..=COMMENT_SLASH, _) => passed(COMMENT),

        (NUMBER, b'0'..=b'9') => passed(NUMBER),
        (WORD, b'0'..=b'9') => hashed(byte, WORD),
        (_, b'0'..=b'9') => hashed(b'0', NUMBER),
        (DOLLAR, _) | (DASH, b'-') | (_, b'#') => hashed(byte, VERBATIM),
        (WORD, b'$') | (_, b'a'..=b'z' | b'A'..=b'Z' | b'_' | 0x80..) => hashed(byte, WORD),
        (_, b'\'') => hashed(byte, STRING),
        (_, b'"') => hashed(byte, DOUBLE_QUOTED),
        (_, b'`') => hashed(byte, BACKQUOTED),
        (_, b'-') => hashed(byte, DASH),
        (_, b'$') => hashed(byte, DOLLAR),
        (_, b'/') => hashed(byte, SLASH),
        _ => hashed(byte, BETWEEN),
    }
}

pub fn fingerprint(text: &[u8]) -> u64 {
    let mut print = Fingerprint::default();
    text.iter().for_each(|byte| print.add(*byte));
    print.finish(text.iter().position(|byte| *byte == 0).unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use super::fingerprint;

    fn are_alike(one: &str, other: &str) -> bool {
        fingerprint(one.as_bytes()) == fingerprint(other.as_bytes())
    }

    #[test]
    fn literals_and_comments_make_no_difference() {
        assert!(are_alike("select 1, 'a' /* id='x' */ from t", "select 23, 'bc' /**/ from t"));
    }

    #[test]
    fn a_text_that_fills_the_buffer_is_not_one_that_ends_there() {
        let with = |length| format!("select '{}' from t", "a".repeat(length));
        assert!(are_alike(&with(1), &with(900)) && !are_alike(&with(1), &with(1007)));
    }

    #[test]
    fn names_do_wherever_they_stand() {
        for pattern in [
            "select * from tN",
            "select 'a', `N`",
            "select \"it's\" from tN where a = ''",
            r"select 'it\'s' from tN where a = ''",
            "select -- it's\n * from tN where a = ''",
            "select # it's\n * from tN where a = ''",
            "select $$it's$$ from tN where a = ''",
            "select @$$it's$$ from tN where a = ''",
            "select /* /* */ it's */ * from tN where a = ''",
        ] {
            assert!(
                !are_alike(&pattern.replace('N', "1"), &pattern.replace('N', "2")),
                "{pattern}"
            );
        }
    }
}
