//! `top`: a recording that is shown while it runs.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::record::{TargetArgs, announce, default_path, end_with_command};
use super::{Usage, say};
use crate::capture::{self, Output};
use crate::collect::Options;
use crate::process::Selector;
use crate::recorder::Recording;
use crate::render::live::{Request, Screen};
use terminal::{Input, Terminal};

mod terminal;

const REFRESH: Duration = Duration::from_secs(1);
/// Refreshes are spaced so that they take no more than one part in this many of the time.
const REFRESH_DUTY: u32 = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Read no statements or sessions from a database's memory
    #[arg(long)]
    no_statements: bool,
    /// Keep to the target, and do not record the processes that it waits for
    #[arg(long)]
    no_follow: bool,
    #[command(flatten)]
    target: TargetArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(
        io::stdout().is_terminal(),
        Usage("top needs a terminal. To write to a file or a pipe, use `stalltrace record`".into())
    );
    let options = Options {
        statements: !args.no_statements,
        follow_peers: !args.no_follow,
        ..Options::new(args.target.selector())
    };
    let pids = options.selector.resolve()?;
    let recording = Recording::start(options.clone(), |at| announce(&options, at))?;
    let mut top = Top { recording, selector: options.selector, pids, saved: Vec::new() };
    let shown = top.show();
    top.saved.iter().for_each(|path| say(format_args!("Capture: {}", path.display())));
    shown?;
    top.recording.finish()?;
    end_with_command(&mut top.recording)
}

struct Top {
    recording: Recording,
    selector: Selector,
    pids: Vec<u32>,
    saved: Vec<PathBuf>,
}

impl Top {
    /// Returns with the terminal as it was.
    fn show(&mut self) -> Result<()> {
        let mut terminal = Terminal::take()?;
        let mut screen = Screen::default();

        let (mut due, mut last_cost) = (Instant::now() + REFRESH, None);
        loop {
            if Instant::now() >= due && !screen.ended {
                let (began, ended) = (Instant::now(), self.recording.is_over());
                screen.update(self.recording.snapshot()?);
                screen.ended = ended;
                // One slow refresh says little: the first reads the targets' symbols.
                let cost = began.elapsed();
                let usual_cost =
                    last_cost.replace(cost).map_or(Duration::ZERO, |last| cost.min(last));
                due = Instant::now() + REFRESH.max(usual_cost * REFRESH_DUTY);
            }
            // A launched command may have written over the screen.
            terminal.draw(&screen, matches!(self.selector, Selector::Command(_)))?;
            // If SIGHUP is ignored, only a drawing that fails tells that the terminal has gone.
            let timeout = if screen.ended { REFRESH } else { due - Instant::now() };
            let request = match terminal.next_input(timeout) {
                Some(Input::Key(key)) => screen.press(key),
                Some(Input::Stop) => Some(Request::Quit),
                Some(Input::Resized) | None => None,
            };
            match request {
                Some(Request::Quit) => return Ok(()),
                Some(Request::Save) => {
                    screen.notice = Some(self.save().unwrap_or_else(|error| format!("{error:#}")));
                }
                None => {}
            }
        }
    }

    fn save(&mut self) -> Result<String> {
        let path = default_path(&self.selector, &self.pids);
        let mut capture = self.recording.snapshot()?;
        // It is all that was asked for, not the checkpoint of a recording that was cut short.
        capture.partial = false;
        Output::create(&path)?.replace(|out| capture::write(&capture, out))?;
        let notice = format!("Saved {} for `stalltrace report`", path.display());
        self.saved.push(path);
        Ok(notice)
    }
}
