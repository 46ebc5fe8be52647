//! The output formats.

mod captions;
pub mod folded;
pub mod html;
mod interner;
mod paths;
pub mod pprof;
pub mod svg;
mod text;
pub mod timeline;

use std::borrow::Cow;

pub use text::summary;

/// `text` with `?` for each character that a terminal would obey rather than show.
pub fn printable(text: &str) -> Cow<'_, str> {
    // Line separators, and the marks that reorder text from right to left.
    let obeyed =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if text.contains(obeyed) { text.replace(obeyed, "?").into() } else { text.into() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_and_reordering_marks_are_not_printable() {
        assert_eq!(super::printable("a\x1b[2J\n\u{9b}\u{202e}é"), "a?[2J???é");
    }
}
