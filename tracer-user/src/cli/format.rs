//! The formats of a report: their names, their extensions, and the writing of one.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, bail};
use clap::ValueEnum;

use super::{Usage, say, to_stdout};
use crate::analysis::{Analysis, View};
use crate::capture::{Capture, Output};
use crate::render;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Format {
    /// A summary on one screen, or with --view that view's table
    #[value(aliases = ["txt"])]
    Text,
    /// Totals, sites, locks and findings, for scripts
    Json,
    /// The interactive report, in one file
    #[value(aliases = ["htm"])]
    Html,
    /// A flame graph of one view
    Svg,
    /// One line for each stack, for flame graph tools
    #[value(aliases = ["collapsed"])]
    Folded,
    /// A profile for `go tool pprof`
    #[value(aliases = ["pprof.gz", "pb.gz"])]
    Pprof,
    /// The same within the rules and limits of Pyroscope and Parca
    PprofStore,
    /// Functions with children and self percentages, and their callers
    Tree,
    /// A trace for Perfetto, from a capture recorded with --timeline
    #[value(aliases = ["pftrace", "perfetto", "perfetto-trace"])]
    Timeline,
}

pub const EXTENSIONS: &[(&str, Format)] = &[
    (".txt", Format::Text),
    (".text", Format::Text),
    (".json", Format::Json),
    (".html", Format::Html),
    (".htm", Format::Html),
    (".svg", Format::Svg),
    (".folded", Format::Folded),
    (".collapsed", Format::Folded),
    (".pprof", Format::Pprof),
    (".pprof.gz", Format::Pprof),
    (".pb.gz", Format::Pprof),
    (".tree", Format::Tree),
    (".pftrace", Format::Timeline),
    (".perfetto", Format::Timeline),
    (".perfetto-trace", Format::Timeline),
    (".timeline", Format::Timeline),
];

impl Format {
    /// To standard output, if there is no other. A summary names `file` as the one to report on next.
    pub fn write(
        self,
        capture: &Capture,
        file: Option<&Path>,
        view: Option<View>,
        output: Option<&Output>,
    ) -> anyhow::Result<()> {
        let asked = view.map(|view| checked(&Analysis::new(capture), view)).transpose()?;
        let one_view = || asked.map_or_else(|| default_view(capture), Ok);
        match (self, asked) {
            (Format::Text, None) => emit(output, |out| render::summary(capture, file, out)),
            (Format::Text, Some(view)) => {
                emit(output, |out| render::text::view(capture, view, out))
            }
            (Format::Json, _) => emit(output, |out| render::json::write(capture, out)),
            (Format::Html, _) => {
                emit(output, |out| render::html::write_opening_on(capture, asked, out))
            }
            (Format::Pprof, _) => emit(output, |out| render::pprof::write(capture, asked, out)),
            (Format::PprofStore, _) => {
                emit(output, |out| render::pprof::write_for_stores(capture, asked, out))
            }
            (Format::Svg | Format::Folded | Format::Tree, _) => {
                let view = one_view()?;
                emit(output, |out| match self {
                    Format::Svg => render::svg::write(capture, view, out),
                    Format::Tree => render::tree::write(capture, view, out),
                    _ => render::folded::write(capture, view, out),
                })
            }
            (Format::Timeline, _) => {
                let spans = capture.timeline.as_deref();
                let spans =
                    spans.context("the capture has no timeline. Record it with --timeline")?;
                if spans.is_empty() {
                    say("The timeline is empty: no wait or slow path was recorded.");
                }
                emit(output, |out| render::timeline::write(capture, spans, out))
            }
        }
    }
}

pub fn emit(
    output: Option<&Output>,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> anyhow::Result<()> {
    match output {
        Some(output) => output.replace(write),
        None => to_stdout(write),
    }
}

/// The format that was asked for, or else the one that the output's name implies.
pub fn choose_format<F: Copy>(
    asked: Option<F>,
    output: Option<&Path>,
    extensions: &[(&str, F)],
    default: F,
) -> Result<F, Usage> {
    let (None, Some(path)) = (asked, output.filter(|path| path.extension().is_some())) else {
        return Ok(asked.unwrap_or(default));
    };
    let known = extensions.iter().find(|(ending, _)| without_ending(path, ending).is_some());
    known.map(|&(_, format)| format).ok_or_else(|| {
        let endings: Vec<_> = extensions.iter().map(|&(ending, _)| ending).collect();
        Usage(format!(
            "the name {} implies no format. Give --format, or end it in one of {}",
            path.display(),
            endings.join(" ")
        ))
    })
}

/// The rest of a path that has this ending, in any case.
pub fn without_ending<'a>(path: &'a Path, ending: &str) -> Option<&'a Path> {
    let bytes = path.as_os_str().as_bytes();
    let (rest, end) = bytes.split_at(bytes.len().checked_sub(ending.len())?);
    end.eq_ignore_ascii_case(ending.as_bytes()).then(|| OsStr::from_bytes(rest).as_ref())
}

fn default_view(capture: &Capture) -> anyhow::Result<View> {
    let analysis = Analysis::new(capture);
    let view = analysis.default_view().context("the capture holds no view. Record it again")?;
    say(format_args!("Showing the {view} view; `report --view` chooses another."));
    checked(&analysis, view)
}

/// Fails if `view` was not recorded, and says why it is empty, if it is.
fn checked(analysis: &Analysis, view: View) -> anyhow::Result<View> {
    let Some(profile) = analysis.total_of(view) else {
        bail!("the capture has no {view} view. Record it with {}", view.recorded_by());
    };
    if let Some(reason) = profile.empty_because {
        say(format_args!("The {view} view is empty: {}.", reason.trim_end_matches('.')));
    }
    Ok(view)
}
