//! Fitting text to a terminal. All that passes through here comes out printable.

use unicode_width::UnicodeWidthChar;

use crate::render::printable;

pub const WIDTH: usize = 100;

/// Counts a combining mark too, so that no run of them makes a line endless.
fn columns(c: char) -> usize {
    c.width().unwrap_or(1).max(1)
}

pub fn width(text: &str) -> usize {
    text.chars().map(columns).sum()
}

/// The longest start of `text` that fits, and the rest.
fn split(text: &str, room: usize) -> (&str, &str) {
    let mut used = 0;
    let overflow = text.char_indices().find(|&(_, c)| {
        used += columns(c);
        used > room
    });
    text.split_at(overflow.map_or(text.len(), |(at, _)| at))
}

/// At most `room` columns, ending in `…` if something was cut.
pub fn clip(text: &str, room: usize) -> String {
    let text = printable(text);
    match split(&text, room) {
        (all, "") => all.into(),
        _ => format!("{}…", split(&text, room.saturating_sub(1)).0),
    }
}

/// Exactly `room` columns.
pub fn fit(text: &str, room: usize) -> String {
    let text = clip(text, room);
    format!("{text}{}", " ".repeat(room.saturating_sub(width(&text))))
}

/// Lines of at most [`WIDTH`] columns: the first after `lead`, the others indented as far.
pub fn wrap(lead: &str, text: &str) -> Vec<String> {
    let (indent, text) = (" ".repeat(width(lead)), printable(text));
    let (mut lines, mut rest) = (Vec::new(), text.trim());
    while !rest.is_empty() {
        let (fitting, beyond) = split(rest, WIDTH - indent.len());
        let mut gaps =
            rest.bytes().enumerate().take(fitting.len() + 1).rev().filter(|&(_, b)| b == b' ');
        let gap = gaps.find(|&(at, _)| !follows_number(&rest[..at]) && !beyond.is_empty());
        let end = gap.map_or(fitting.len(), |(at, _)| at);
        lines.push(format!("{}{}", if lines.is_empty() { lead } else { &indent }, &rest[..end]));
        rest = rest[end..].trim_start();
    }
    lines
}

/// A line does not end between a number and its unit.
fn follows_number(before: &str) -> bool {
    let word = before.rsplit(' ').next().unwrap_or(before);
    word.ends_with(|c: char| c.is_ascii_digit()) && !word.contains(char::is_alphabetic)
}

/// As [`wrap`], but cut after `max_lines`.
pub fn wrap_within(lead: &str, text: &str, max_lines: usize) -> Vec<String> {
    let mut lines = wrap(lead, text);
    if lines.len() > max_lines {
        lines.truncate(max_lines);
        if let Some(last) = lines.last_mut() {
            *last = clip(&format!("{last} …"), WIDTH);
        }
    }
    lines
}

/// Lines that compete for a screen.
#[derive(Default)]
pub struct Screen {
    blocks: Vec<(u8, Vec<String>)>,
}

impl Screen {
    /// Adds lines that stay or go together. Those of the highest `rank` go first; rank 0 stays.
    pub fn add(&mut self, rank: u8, lines: impl IntoIterator<Item = String>) {
        let lines = lines.into_iter().map(|line| clip(line.trim_end(), WIDTH));
        self.blocks.push((2 * rank, lines.collect()));
    }

    /// Adds lines that go only when all of a rank have gone.
    pub fn add_title(&mut self, lines: Vec<String>) {
        self.blocks.push((1, lines));
    }

    /// Adds lines that always stay, and are not cut.
    pub fn add_whole(&mut self, lines: Vec<String>) {
        self.blocks.push((0, lines));
    }

    pub fn contains(&self, text: &str) -> bool {
        self.blocks.iter().flat_map(|(_, lines)| lines).any(|line| line.contains(text))
    }

    pub fn lines(mut self, max_lines: usize) -> Vec<String> {
        while self.blocks.iter().map(|(_, lines)| lines.len()).sum::<usize>() > max_lines {
            let least = (0..self.blocks.len()).max_by_key(|&index| self.blocks[index].0);
            let Some(index) = least.filter(|&index| self.blocks[index].0 > 0) else { break };
            self.blocks.remove(index);
        }
        self.blocks.into_iter().flat_map(|(_, lines)| lines).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_characters_take_two_columns() {
        assert_eq!(clip("数据库线程", 7), "数据库…");
        assert_eq!(fit("数据库线程", 8), "数据库… ");
        assert_eq!(clip("exact", 5), "exact");
    }

    #[test]
    fn a_number_stays_with_its_unit() {
        assert_eq!(wrap("", &format!("{} 64 KiB", "a".repeat(96)))[1], "64 KiB");
    }

    #[test]
    fn wrapping_keeps_every_word_and_breaks_only_an_endless_one() {
        let text = format!("{} {} end", "a".repeat(95), "b".repeat(100));
        let b = "b".repeat(97);
        assert_eq!(
            wrap("1. ", &text),
            [format!("1. {}", &text[..95]), format!("   {b}"), "   bbb end".into()]
        );
    }
}
