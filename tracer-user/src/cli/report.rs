//! `report`: a capture in any format.

use std::io::{self, IsTerminal};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{bail, ensure};
use clap::ValueEnum;
use clap::builder::PossibleValue;

use super::filter::Filter;
use super::format::{EXTENSIONS, Format, choose_format};
use super::moment::{self, Moment};
use super::{Usage, names};
use crate::analysis::View;
use crate::binary;
use crate::capture::{self, Capture, Output};

#[derive(clap::Args)]
pub struct Args {
    /// Captures to read, or - for standard input; several are merged
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// What to write [default: by the extension of -o, else text]
    #[arg(short, long, value_parser = names::name::<Format>())]
    format: Option<Format>,
    /// Which weight to show on the stacks
    #[arg(long, value_parser = names::name::<View>())]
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
    /// Report on the service of this process, which the recording followed a stall into
    #[arg(long, value_name = "PID")]
    pid: Option<u32>,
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
    let is_whole = [&args.thread, &args.statement, &args.session].iter().all(|own| own.is_none())
        && args.from.or(args.to).is_none()
        && args.pid.is_none();
    let file = match &args.files[..] {
        [only] if is_whole && only.is_file() => Some(only.as_path()),
        _ => None,
    };
    format.write(&load(&args)?, file, args.view, output.as_ref())?;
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
    if let Some(pid) = args.pid.filter(|pid| !capture.has_pid(*pid)) {
        let service = capture.with_followed().into_iter().rfind(|own| own.has_pid(pid));
        let Some(service) = service else {
            bail!("pid {pid} is not in this capture. Its summary lists those that were followed")
        };
        capture = service.while_followed();
    }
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

impl ValueEnum for View {
    fn value_variants<'a>() -> &'a [Self] {
        &View::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name()).help(self.description()))
    }
}
