//! `report`: a capture in any format.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::ValueEnum;
use clap::builder::PossibleValue;

use super::{Usage, say, to_stdout};
use crate::analysis::{Analysis, View};
use crate::capture::{self, Capture, Output};
use crate::render;

#[derive(clap::Args)]
pub struct Args {
    /// Captures to read; several are merged
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// What to write [default: by the extension of -o, else text]
    #[arg(short, long, ignore_case = true)]
    format: Option<Format>,
    /// Which weight to show on the stacks
    #[arg(long, ignore_case = true)]
    view: Option<View>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// A summary on one screen, or with --view that view's table
    Text,
    /// One line for each stack, for flame graph tools
    Folded,
    /// The interactive report with every view, as one offline file
    Html,
    /// A flame graph of one view
    Svg,
    /// For `go tool pprof` and profile stores: one view, or without --view all of them
    Pprof,
    /// Single waits and slow paths, for Perfetto. Needs `record --timeline`
    Timeline,
}

/// The longest ending comes first.
const EXTENSIONS: &[(&str, Format)] = &[
    (".txt", Format::Text),
    (".text", Format::Text),
    (".folded", Format::Folded),
    (".collapsed", Format::Folded),
    (".html", Format::Html),
    (".htm", Format::Html),
    (".svg", Format::Svg),
    (".pb.gz", Format::Pprof),
    (".pprof.gz", Format::Pprof),
    (".pprof", Format::Pprof),
    (".pftrace", Format::Timeline),
    (".perfetto-trace", Format::Timeline),
    (".perfetto", Format::Timeline),
    (".timeline", Format::Timeline),
];

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let format = choose_format(args.format, args.output.as_deref(), EXTENSIONS, Format::Text)?;
    let binary = matches!(format, Format::Pprof | Format::Timeline);
    if binary && args.output.is_none() && io::stdout().is_terminal() {
        bail!(Usage("this format is binary. Name a file with -o, or redirect the output".into()));
    }
    let output = args.output.as_deref().map(Output::create).transpose()?;
    let captures = args.files.iter().map(|path| capture::read(path));
    let capture = capture::merge(captures.collect::<anyhow::Result<_>>()?)?;
    let view = || choose_view(&capture, args.view);
    let emit = |write: &dyn Fn(&mut dyn Write) -> io::Result<()>| emit(output.as_ref(), write);
    match format {
        Format::Text => emit(&|out| render::summary(&capture, out)),
        Format::Folded => {
            let view = view()?;
            emit(&|out| render::folded::write(&capture, view, out))
        }
        Format::Html => {
            let first = args.view.map(|_| view()).transpose()?;
            emit(&|out| render::html::write_opening_on(&capture, first, out))
        }
        Format::Svg => {
            let view = view()?;
            emit(&|out| render::svg::write(&capture, view, out))
        }
        Format::Pprof => {
            let only = args.view.map(|_| view()).transpose()?;
            emit(&|out| render::pprof::write(&capture, only, out))
        }
        Format::Timeline => {
            let spans = (capture.timeline.as_deref())
                .context("the capture has no timeline. Record it with --timeline")?;
            if spans.is_empty() {
                say("The timeline is empty: no wait or slow path was seen.");
            }
            emit(&|out| render::timeline::write(&capture, spans, out))
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

pub(super) fn emit(
    output: Option<&Output>,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> anyhow::Result<()> {
    match output {
        Some(output) => output.replace(write),
        None => to_stdout(write),
    }
}

/// The format that was asked for, or else the one that the output's name implies.
pub(super) fn choose_format<F: Copy>(
    asked: Option<F>,
    output: Option<&Path>,
    extensions: &[(&str, F)],
    default: F,
) -> Result<F, Usage> {
    let (None, Some(path)) = (asked, output.filter(|path| path.extension().is_some())) else {
        return Ok(asked.unwrap_or(default));
    };
    let name = path.to_string_lossy().to_lowercase();
    let known = extensions.iter().find(|(ending, _)| name.ends_with(ending));
    known.map(|&(_, format)| format).ok_or_else(|| {
        let endings: Vec<_> = extensions.iter().map(|&(ending, _)| ending).collect();
        Usage(format!(
            "the name {} implies no format. Give --format, or end it in one of {}",
            path.display(),
            endings.join(" ")
        ))
    })
}

/// The view that was asked for, or else the most telling one. Says why it is empty, if it is.
fn choose_view(capture: &Capture, asked: Option<View>) -> anyhow::Result<View> {
    let analysis = Analysis::new(capture);
    let view = (asked.or_else(|| analysis.default_view()))
        .context("the capture holds no view. Record it again")?;
    let Some(profile) = analysis.profile(view) else {
        bail!("the capture has no {view} view. Record it with {}", view.recorded_by());
    };
    if let Some(reason) = profile.empty_because {
        say(format_args!("The {view} view is empty: {reason}."));
    }
    Ok(view)
}

impl ValueEnum for View {
    fn value_variants<'a>() -> &'a [Self] {
        &View::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name()).help(self.description()))
    }
}
