//! `report`: a capture in any format.

use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use clap::ValueEnum;
use clap::builder::PossibleValue;

use super::moment::{self, Moment};
use super::{Usage, say, to_stdout};
use crate::analysis::{Analysis, Filter, View};
use crate::capture::{self, Capture, Output};
use crate::{binary, render};

#[derive(clap::Args)]
pub struct Args {
    /// Captures to read, or - for standard input; several are merged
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
    /// Only these threads: a name or a part of one, a pattern with *, or a tid
    #[arg(long, value_name = "NAME")]
    thread: Option<String>,
    /// Only the statements that have this text in them
    #[arg(long, value_name = "TEXT")]
    statement: Option<String>,
    /// Only this session: a connection's id, or a backend's pid
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Only from this time on, counted from the start of the capture or as a time of day
    #[arg(long, value_name = "TIME", value_parser = Moment::parse, allow_negative_numbers = true)]
    from: Option<Moment>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", value_parser = Moment::parse, allow_negative_numbers = true)]
    to: Option<Moment>,
    /// Look here too for debug files that name frames; may be repeated
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// A summary on one screen, or with --view that view's table
    Text,
    /// Totals, sites, locks and findings, for scripts
    Json,
    /// The interactive report, in one file
    Html,
    /// A flame graph of one view
    Svg,
    /// One line for each stack, for flame graph tools
    Folded,
    /// A profile for `go tool pprof`
    Pprof,
    /// The same within the rules and limits of Pyroscope and Parca
    PprofStore,
    /// Functions with children and self percentages, and their callers
    Tree,
    /// A trace for Perfetto, from a capture recorded with --timeline
    Timeline,
}

const EXTENSIONS: &[(&str, Format)] = &[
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

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let format = choose_format(args.format, args.output.as_deref(), EXTENSIONS, Format::Text)?;
    let is_binary = matches!(format, Format::Pprof | Format::PprofStore | Format::Timeline);
    if is_binary && args.output.is_none() && io::stdout().is_terminal() {
        bail!(Usage("this format is binary, and would garble the terminal. Give -o FILE".into()));
    }
    if let (Moment::After(from), Some(Moment::After(to))) =
        (args.from.unwrap_or(Moment::After(Default::default())), args.to)
        && from >= to
    {
        bail!(Usage("--from must be before --to. Both count from the start of the capture".into()));
    }
    let output = create_output(args.output.as_deref(), &args.files)?;
    let capture = &load(&args)?;
    let asked = args.view.map(|view| checked(&Analysis::new(capture), view)).transpose()?;
    let one_view = || asked.map_or_else(|| default_view(capture), Ok);
    let output = output.as_ref();
    match (format, asked) {
        (Format::Text, None) => emit(output, |out| render::summary(capture, out)),
        (Format::Text, Some(view)) => emit(output, |out| render::text::view(capture, view, out)),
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
            emit(output, |out| match format {
                Format::Svg => render::svg::write(capture, view, out),
                Format::Tree => render::tree::write(capture, view, out),
                _ => render::folded::write(capture, view, out),
            })
        }
        (Format::Timeline, _) => {
            let spans = capture.timeline.as_deref();
            let spans = spans.context("the capture has no timeline. Record it with --timeline")?;
            if spans.is_empty() {
                say("The timeline is empty: no wait or slow path was recorded.");
            }
            emit(output, |out| render::timeline::write(capture, spans, out))
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

fn load(args: &Args) -> anyhow::Result<Capture> {
    for directory in &args.debug_dir {
        let name = directory.display();
        ensure!(
            directory.is_dir(),
            "{name} is not a directory. --debug-dir takes one with debug files"
        );
    }
    let captures = args.files.iter().map(|path| capture::read(path));
    let mut capture =
        capture::merge(capture::without_repeats(captures.collect::<anyhow::Result<_>>()?))?;
    let [from_ns, to_ns] = moment::range_ns([args.from, args.to], &capture)?;
    let (statement, session) = (args.statement.clone(), args.session.clone());
    Filter { thread: args.thread.clone(), statement, session, from_ns, to_ns }
        .apply(&mut capture)?;
    binary::resymbolize(&mut capture, &args.debug_dir);
    Ok(capture)
}

/// Opens `-o`, unless it names one of the captures that are read.
pub(super) fn create_output<'a>(
    path: Option<&Path>,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> anyhow::Result<Option<Output>> {
    let Some(path) = path else { return Ok(None) };
    let identity = |path: &Path| {
        path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
    };
    if identity(path).is_some_and(|own| inputs.into_iter().any(|i| identity(i) == Some(own))) {
        bail!(Usage(format!(
            "-o would overwrite the capture {}. Give another name",
            path.display()
        )));
    }
    Output::create(path).map(Some)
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

fn default_view(capture: &Capture) -> anyhow::Result<View> {
    let analysis = Analysis::new(capture);
    let view = analysis.default_view().context("the capture holds no view. Record it again")?;
    say(format_args!("Showing the {view} view; --view chooses another."));
    checked(&analysis, view)
}

/// Fails if `view` was not recorded, and says why it is empty, if it is.
fn checked(analysis: &Analysis, view: View) -> anyhow::Result<View> {
    let Some(profile) = analysis.profile(view) else {
        bail!("the capture has no {view} view. Record it with {}", view.recorded_by());
    };
    if let Some(reason) = profile.empty_because {
        say(format_args!("The {view} view is empty: {}.", reason.trim_end_matches('.')));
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
