//! The capture and the report that a recording leaves.

use super::paths::{Paths, free_path};
use crate::capture::{self, Capture, NotOurs, Output};
use crate::cli::console::say;
use crate::cli::format::Format;
use anyhow::{Context, Result, bail};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct Files {
    capture: Place,
    /// A capture that goes to a device or a pipe has nothing to lie beside.
    report: Option<(Place, Format)>,
}

/// Where one file goes. It gives way to a file of somebody else's that appears there.
struct Place {
    output: Output,
    /// The path that it has left for that reason.
    given_up: Option<PathBuf>,
}

impl Place {
    /// An error says why we came to a path that was not `named`.
    fn create(path: &Path, what: &str, named: &Path) -> Result<Place> {
        let output = match Output::create(path) {
            output if path == named => output,
            output => output.with_context(|| format!("{what} goes beside {}", named.display())),
        };
        Ok(Place { output: output?, given_up: None })
    }

    fn write(&mut self, write: impl Fn(&Output) -> Result<()>) -> Result<()> {
        match write(&self.output) {
            Err(error) if error.is::<NotOurs>() => {
                let taken = self.given_up.get_or_insert_with(|| self.output.path().into());
                self.output = Output::create(&free_path(taken))?;
                write(&self.output)
            }
            written => written,
        }
    }
}

impl Files {
    /// Fails if either file cannot be written, or would replace one that we did not write.
    pub fn create(named: &Path) -> Result<Files> {
        let Paths { capture, report, format } = Paths::of(named);
        let capture = Place::create(&capture, "the capture", named)?;
        let has_report = report == named || !capture.output.is_stream();
        let report = has_report.then(|| Place::create(&report, "the report", named)).transpose()?;
        Ok(Files { capture, report: report.map(|place| (place, format)) })
    }

    fn places(&self) -> impl Iterator<Item = &Place> {
        std::iter::once(&self.capture).chain(self.report.iter().map(|(place, _)| place))
    }

    pub fn needs_timeline(&self) -> bool {
        matches!(self.report, Some((_, Format::Timeline)))
    }

    pub fn takes_checkpoints(&self) -> bool {
        !self.capture.output.is_stream()
    }

    /// The capture's, unless it goes to a stream.
    pub fn file(&self) -> Option<PathBuf> {
        self.takes_checkpoints().then(|| self.capture.output.path().into())
    }

    pub fn uses_stdout(&self) -> bool {
        let identity = |path: &Path| path.metadata().ok().map(|about| (about.dev(), about.ino()));
        let mut streams = self.places().map(|place| &place.output).filter(|own| own.is_stream());
        streams.any(|own| {
            own.path() == "-" || identity(own.path()) == identity("/dev/stdout".as_ref())
        })
    }

    pub fn checkpoint(&mut self, capture: &Capture) -> Result<()> {
        self.capture.write(|output| output.replace(|out| capture::write(capture, out)))
    }

    /// If the capture cannot be written it goes somewhere else: the incident may not come again.
    pub fn save(&mut self, capture: &Capture) -> Saved {
        let written = self.checkpoint(capture);
        let rescue = |directory: PathBuf| {
            let path =
                free_path(&directory.join(format!("stalltrace-{}.stall", std::process::id())));
            Output::create(&path)
                .ok()?
                .replace(|out| capture::write(capture, out))
                .ok()
                .map(|()| path)
        };
        let elsewhere = [std::env::temp_dir(), "/var/tmp".into(), "/dev/shm".into()];
        let rescued = written.is_err().then(|| elsewhere.into_iter().find_map(rescue)).flatten();
        let file = self.file().filter(|_| written.is_ok());
        let report = self.report.iter_mut().try_for_each(|(place, format)| {
            place.write(|output| format.write(capture, file.as_deref(), None, Some(output)))
        });
        Saved { capture: written, rescued, report }
    }

    /// Names the files that were written, and fails if one is not where a script would look for it.
    pub fn announce(&self, saved: Saved) -> Result<()> {
        if let Some(path) = saved.rescued {
            say(format_args!("The capture was saved to {} instead.", path.display()));
        }
        saved.capture?;
        say(format_args!("Capture: {}", self.capture.output.path().display()));
        saved.report?;
        if let Some((place, _)) = &self.report {
            say(format_args!("Report:  {}", place.output.path().display()));
        }
        for place in self.places() {
            if let Some(taken) = &place.given_up {
                bail!(
                    "another program wrote {} during the recording, so it was left as it is. Use {}",
                    taken.display(),
                    place.output.path().display()
                );
            }
        }
        Ok(())
    }
}

pub struct Saved {
    pub capture: Result<()>,
    rescued: Option<PathBuf>,
    report: Result<()>,
}
