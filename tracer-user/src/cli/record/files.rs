//! The capture and the HTML report that a recording leaves.

use crate::capture::{self, Capture, Output};
use crate::cli::console::say;
use crate::render;
use crate::target::{Selector, procfs};
use anyhow::Result;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct Files {
    capture: Output,
    /// A capture that goes to a device or a pipe has nothing to lie beside.
    html: Option<Output>,
}

/// `NAME-DATE-TIME.stall`, with a number if that is taken.
pub fn default_path(selector: &Selector, pids: &[u32]) -> PathBuf {
    let base_name = |path: &Path| Some(path.file_name()?.to_string_lossy().into_owned());
    let name = match selector {
        Selector::All => Some("all".to_owned()),
        Selector::Cgroup(path) => base_name(path),
        Selector::Command(words) => words.first().and_then(|program| base_name(program.as_ref())),
        _ => pids.first().and_then(|pid| procfs::thread_name(*pid, *pid)),
    };
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
    let name = name.unwrap_or_default().replace(|c| !is_plain(c), "_");
    let name = Some(name.trim_start_matches(['-', '.']))
        .filter(|name| !name.is_empty())
        .unwrap_or("process");
    let stem = format!("{name}-{}", jiff::ZonedDateTime::now().strftime("%Y%m%d-%H%M%S"));
    let numbered = (2..).map(|number| format!("{stem}-{number}.stall"));
    let mut paths = std::iter::once(format!("{stem}.stall")).chain(numbered).map(PathBuf::from);
    paths.find(|path| path.symlink_metadata().is_err()).unwrap_or_default()
}

impl Files {
    pub fn create(path: &Path) -> Result<Files> {
        let capture = Output::create(path)?;
        let mut html = path.with_extension("html");
        if html == path {
            html.as_mut_os_string().push(".html");
        }
        Ok(Files {
            html: (!capture.is_stream()).then(|| Output::create(&html)).transpose()?,
            capture,
        })
    }

    pub fn takes_checkpoints(&self) -> bool {
        !self.capture.is_stream()
    }

    pub fn uses_stdout(&self) -> bool {
        let identity = |path: &Path| path.metadata().ok().map(|about| (about.dev(), about.ino()));
        self.capture.is_stream()
            && identity(self.capture.path()) == identity("/dev/stdout".as_ref())
    }

    pub fn checkpoint(&self, capture: &Capture) -> Result<()> {
        self.capture.replace(|out| capture::write(capture, out))
    }

    /// If the capture cannot be written it goes somewhere else: the incident may not come again.
    pub fn save(&self, capture: &Capture) -> Saved {
        let written = self.checkpoint(capture);
        let rescue = |directory: PathBuf| {
            let path = directory.join(format!("stalltrace-{}.stall", std::process::id()));
            Output::create(&path)
                .ok()?
                .replace(|out| capture::write(capture, out))
                .ok()
                .map(|()| path)
        };
        let elsewhere = [std::env::temp_dir(), "/var/tmp".into(), "/dev/shm".into()];
        let rescued = written.is_err().then(|| elsewhere.into_iter().find_map(rescue)).flatten();
        let html = self
            .html
            .iter()
            .try_for_each(|html| html.replace(|out| render::html::write(capture, out)));
        Saved { capture: written, rescued, html }
    }

    /// Names the files that were written, and fails if one was not.
    pub fn announce(&self, saved: Saved) -> Result<()> {
        if let Some(path) = saved.rescued {
            say(format_args!("The capture was saved to {} instead.", path.display()));
        }
        saved
            .capture
            .inspect(|()| say(format_args!("Capture: {}", self.capture.path().display())))?;
        saved.html?;
        self.html.iter().for_each(|html| say(format_args!("Report:  {}", html.path().display())));
        Ok(())
    }
}

pub struct Saved {
    pub capture: Result<()>,
    rescued: Option<PathBuf>,
    html: Result<()>,
}
