//! The terminal, from taking it over to giving it back.

use std::io;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyEvent};
use ratatui::crossterm::terminal::{
    BeginSynchronizedUpdate, Clear, ClearType, EndSynchronizedUpdate,
};
use ratatui::crossterm::{execute, queue};

use crate::recorder::{Signals, runtime};
use crate::render::live::Screen;

/// How soon the keyboard is let go after the screen has closed.
const KEY_POLL: Duration = Duration::from_millis(200);

pub enum Input {
    Key(KeyEvent),
    Resized,
    /// A signal came, or the terminal is gone.
    Stop,
}

/// Dropping it restores the terminal, and so does a panic.
pub struct Terminal {
    /// Its own `drop` panics on a terminal that has hung up.
    inner: ManuallyDrop<DefaultTerminal>,
    inputs: Receiver<Input>,
    /// Keys are read for as long as this lives.
    _reading: Arc<()>,
}

impl Terminal {
    pub fn take() -> Result<Self> {
        let (sender, inputs) = mpsc::channel();
        forward_signals(sender.clone())?;
        let inner = (ratatui::try_init().inspect_err(|_| ratatui::restore()))
            .context("cannot take over the terminal. Use `stalltrace record` instead")?;
        let reading = Arc::new(());
        let wanted = Arc::downgrade(&reading);
        // On a thread of its own, because reading may never return from a terminal that hung up.
        thread::spawn(move || {
            while wanted.strong_count() > 0 && forward_key(&sender).is_ok() {}
            let _ = sender.send(Input::Stop);
        });
        Ok(Self { inner: ManuallyDrop::new(inner), inputs, _reading: reading })
    }

    /// Writes the cells that changed, or `afresh` all of them.
    pub fn draw(&mut self, screen: &Screen, afresh: bool) -> io::Result<()> {
        queue!(io::stdout(), BeginSynchronizedUpdate)?;
        if afresh {
            queue!(io::stdout(), Clear(ClearType::All))?;
            self.inner.swap_buffers();
        }
        self.inner.draw(|frame| screen.draw(frame))?;
        execute!(io::stdout(), EndSynchronizedUpdate)
    }

    pub fn next_input(&self, timeout: Duration) -> Option<Input> {
        self.inputs.recv_timeout(timeout).ok()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.inner.show_cursor();
        let _ = ratatui::try_restore();
    }
}

fn forward_key(sender: &Sender<Input>) -> Result<()> {
    match event::poll(KEY_POLL)?.then(event::read).transpose()? {
        Some(Event::Key(key)) => sender.send(Input::Key(key))?,
        Some(Event::Resize(..)) => sender.send(Input::Resized)?,
        _ => {}
    }
    Ok(())
}

/// The recorder stops listening when its targets end, but the screen stays.
fn forward_signals(sender: Sender<Input>) -> Result<()> {
    let runtime = runtime()?;
    let mut signals = runtime.block_on(async { Signals::listen() })?;
    thread::spawn(move || {
        runtime.block_on(signals.next());
        sender.send(Input::Stop)
    });
    Ok(())
}
