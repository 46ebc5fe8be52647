use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode::{self, Char, Down, Enter, Esc, PageDown, Tab};

use super::{Request, Screen};
use crate::capture::Capture;
use crate::capture::builder::{Builder, troubled};

fn showing(capture: Capture, keys: &[KeyCode]) -> Screen {
    let mut screen = Screen::default();
    screen.update(capture);
    for &key in keys {
        assert_eq!(screen.press(key.into()), None);
    }
    screen
}

fn picture(screen: &Screen, width: u16, height: u16) -> TestBackend {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame)).unwrap();
    terminal.backend().clone()
}

/// Ten seconds in which two sites allocate, `early` only in the first.
fn two_sites(early_calls: u64, steady_calls: u64) -> Capture {
    let mut builder = Builder::default();
    builder.allocate("main;early;malloc", early_calls, 8);
    for slice in 0..10 {
        builder.slice = slice;
        builder.allocate("main;steady;malloc", steady_calls, 8);
    }
    builder.capture
}

#[test]
fn the_tables_and_a_locks_stacks_fit_a_small_terminal() {
    insta::assert_snapshot!("tables", picture(&showing(troubled(), &[Char('a')]), 80, 24));
    let opened = showing(troubled(), &[Char('a'), Tab, Enter, Down]);
    insta::assert_snapshot!("stacks", picture(&opened, 80, 16));
}

#[test]
fn it_opens_on_the_load() {
    let screen = showing(troubled(), &[Char('a')]);
    let first = &screen.rows()[0];
    assert_eq!((first.name.as_str(), first.figures[0].as_str()), ("cache_lock", "0.80"));
    assert!(
        screen.contents.verdict.starts_with("Stalled: 1.1 threads"),
        "{}",
        screen.contents.verdict
    );
}

#[test]
fn rates_are_recent_unless_all_are_asked_for() {
    let rates = |keys: &[KeyCode]| {
        let screen = showing(two_sites(7000, 300), &[keys, &[Char('4')]].concat());
        screen.rows().iter().map(|r| format!("{} {}", r.name, r.figures[0])).collect::<Vec<_>>()
    };
    assert_eq!(rates(&[]), ["steady 300"]);
    assert_eq!(rates(&[Char('a')]), ["early 700", "steady 300"]);
}

#[test]
fn rates_leave_out_the_second_that_a_running_recording_has_yet_to_deliver() {
    let running = Capture { partial: true, duration_ns: 11_000_000_000, ..two_sites(1, 300) };
    assert_eq!(showing(running, &[Char('4')]).rows()[0].figures[0], "300");
}

#[test]
fn the_cursor_follows_its_row_and_a_pause_holds_the_figures() {
    let mut screen = showing(two_sites(7000, 300), &[Char('a'), Char('4'), Down]);
    screen.update(two_sites(7000, 900));
    assert_eq!((screen.row, screen.rows()[0].name.as_str()), (0, "steady"));
    screen.press(Char('p').into());
    screen.update(two_sites(7000, 5));
    assert_eq!(screen.rows()[0].figures[0], "900");
}

#[test]
fn hostile_names_stay_text_at_any_size() {
    let mut capture = troubled();
    let names = capture.frames.iter_mut().map(|frame| &mut frame.name);
    let names = names.chain(capture.processes.iter_mut().map(|process| &mut process.name));
    let names = names.chain(capture.locks.iter_mut().flat_map(|lock| &mut lock.name));
    names.for_each(|name| name.insert_str(0, "\x1b]0;x\x07\u{202e}"));
    let mut screen = showing(capture, &[Char('a')]);
    for key in [Enter, PageDown, Esc, Tab, Enter, Down, Esc, Tab, Down, Enter] {
        screen.press(key.into());
        let shown = picture(&screen, 120, 30).to_string();
        assert!(shown.contains("?]0;x??") && !shown.contains(['\x1b', '\x07', '\u{202e}']));
        for (width, height) in [(0, 0), (1, 1), (12, 4), (200, 3)] {
            picture(&screen, width, height);
        }
    }
}

#[test]
fn an_empty_capture_says_so_and_still_takes_keys() {
    let mut screen = showing(Capture::default(), &[Down, Enter, Tab, Esc]);
    assert_eq!(picture(&screen, 80, 24).to_string().matches("not recorded").count(), 4);
    assert_eq!(screen.press(Char('s').into()), Some(Request::Save));
    assert_eq!(screen.press(Char('q').into()), Some(Request::Quit));
}
