//! The screen of `top`: a function of the latest capture and of the keys pressed so far.

mod draw;
mod panes;
#[cfg(test)]
mod tests;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::capture::Capture;
use panes::{Contents, Row};

/// What a key asks of whoever runs the recording.
#[derive(Debug, PartialEq)]
pub enum Request {
    Save,
    Quit,
}

#[derive(Default)]
pub struct Screen {
    capture: Capture,
    contents: Contents,
    /// Rates since the start, instead of recent ones.
    whole: bool,
    paused: bool,
    pane: usize,
    row: usize,
    /// Whether the cursor follows its row's name as the rows change places. Until a key moves
    /// it, it stays on the heaviest.
    following: bool,
    opened: Option<Opened>,
    /// The recording is over, and the figures are its last.
    pub ended: bool,
    /// Shown in place of the keys, until the next one.
    pub notice: Option<String>,
}

/// A row's stacks as they were when it was opened, so that they hold still to be read.
struct Opened {
    row: Row,
    stack: usize,
    first_frame: usize,
}

impl Screen {
    /// Shows a newer capture, unless the screen is paused.
    pub fn update(&mut self, capture: Capture) {
        if !self.paused {
            self.capture = capture;
            self.rebuild();
        }
    }

    fn rebuild(&mut self) {
        let followed = self.rows().get(self.row).map(|row| row.name.clone());
        self.contents = Contents::new(&self.capture, self.whole);
        let followed = followed.filter(|_| self.following);
        let moved_to =
            followed.and_then(|name| self.rows().iter().position(|row| row.name == name));
        self.row = moved_to.unwrap_or_else(|| moved(self.row, 0, self.rows().len()));
    }

    fn rows(&self) -> &[Row] {
        self.contents.panes.get(self.pane).map_or(&[], |pane| &pane.rows)
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Request> {
        self.notice = None;
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return Some(Request::Quit);
            }
            KeyCode::Char('q') => return Some(Request::Quit),
            KeyCode::Char('s') => return Some(Request::Save),
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace => self.opened = None,
            code => match &mut self.opened {
                Some(opened) => opened.press(code),
                None => self.press_in_tables(code),
            },
        }
        None
    }

    fn press_in_tables(&mut self, code: KeyCode) {
        let panes = self.contents.panes.len().max(1);
        match code {
            KeyCode::Tab => self.focus((self.pane + 1) % panes),
            KeyCode::BackTab => self.focus((self.pane + panes - 1) % panes),
            KeyCode::Char(digit @ '1'..='9') if digit as usize - ('1' as usize) < panes.max(4) => {
                self.focus(digit as usize - '1' as usize)
            }
            KeyCode::Char('p' | ' ') => self.paused = !self.paused,
            KeyCode::Char('a') => {
                self.whole = !self.whole;
                self.rebuild();
            }
            KeyCode::Enter | KeyCode::Right => {
                let row = self.rows().get(self.row).cloned();
                self.opened = row.map(|row| Opened { row, stack: 0, first_frame: 0 });
            }
            code => {
                let rows = line_step(code) + page_step(code);
                self.row = moved(self.row, rows, self.rows().len());
                self.following |= rows != 0;
            }
        }
    }

    fn focus(&mut self, pane: usize) {
        (self.pane, self.row, self.following) = (pane, 0, false);
    }
}

impl Opened {
    fn press(&mut self, code: KeyCode) {
        if line_step(code) != 0 {
            self.stack = moved(self.stack, line_step(code), self.row.stacks.len());
            self.first_frame = 0;
        }
        let frames = self.row.stacks.get(self.stack).map_or(0, |stack| stack.frames.len());
        self.first_frame = moved(self.first_frame, page_step(code), frames);
    }
}

fn line_step(code: KeyCode) -> isize {
    match code {
        KeyCode::Up | KeyCode::Char('k') => -1,
        KeyCode::Down | KeyCode::Char('j') => 1,
        _ => 0,
    }
}

fn page_step(code: KeyCode) -> isize {
    match code {
        KeyCode::PageUp => -8,
        KeyCode::PageDown => 8,
        _ => 0,
    }
}

/// An index into a list of `length`, moved as far as it can go.
fn moved(index: usize, step: isize, length: usize) -> usize {
    index.saturating_add_signed(step).min(length.saturating_sub(1))
}
