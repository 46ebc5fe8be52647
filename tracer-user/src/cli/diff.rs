//! `diff`: what changed between two captures.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use clap::builder::PossibleValue;

use super::format::{choose_format, emit};
use super::report::create_output;
use super::{names, say, units};
use crate::analysis::diff::{Diff, Per};
use crate::analysis::{Analysis, View};
use crate::render::quantity::percent;
use crate::{capture, render};

const EXCEEDED: u8 = 3;

#[derive(clap::Args)]
pub struct Args {
    /// The capture from before the change
    base: PathBuf,
    /// The capture from after it
    new: PathBuf,
    /// What to write [default: by the extension of -o, else text]
    #[arg(short, long, value_parser = names::name::<Format>())]
    format: Option<Format>,
    /// Which view to compare by function [default: the one that changed most; alloc-calls for JSON and --fail-over]
    #[arg(long, value_parser = names::name::<View>())]
    view: Option<View>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Compare rates, so that lengths may differ, or totals
    #[arg(long, value_parser = names::name::<Per>(), default_value = "second")]
    per: Per,
    /// Exit with status 3 if the view grew by more than this, beyond noise
    #[arg(long, value_name = "PERCENT", value_parser = units::percent, allow_negative_numbers = true)]
    fail_over: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// Totals, then a table by function
    #[value(alias = "txt")]
    Text,
    /// The same for scripts
    Json,
    /// The same with a red and blue flame graph, as one offline file
    #[value(alias = "htm")]
    Html,
    /// That flame graph above the table, as a picture
    Svg,
}

const EXTENSIONS: &[(&str, Format)] = &[
    (".txt", Format::Text),
    (".text", Format::Text),
    (".json", Format::Json),
    (".html", Format::Html),
    (".htm", Format::Html),
    (".svg", Format::Svg),
];

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let format = choose_format(args.format, args.output.as_deref(), EXTENSIONS, Format::Text)?;
    let output = create_output(args.output.as_deref(), [&args.base, &args.new])?;
    let captures = [capture::read(&args.base)?, capture::read(&args.new)?];
    let [base, new] = captures.each_ref().map(Analysis::new);
    // A script must get the same view whatever has changed.
    let is_for_people = format != Format::Json && args.fail_over.is_none();
    let asked =
        args.view.or_else(|| is_for_people.then(|| Diff::most_changed(&base, &new, args.per))?);
    let view = choose_view([(&args.base, &base), (&args.new, &new)], asked)?;
    let diff = Diff::new(&base, &new, view, args.per);
    emit(output.as_ref(), |out| match format {
        Format::Text => render::diff::text(&diff, out),
        Format::Json => render::diff::json(&diff, out),
        Format::Html => render::html::write_diff(&diff, out),
        Format::Svg => render::svg::write_diff(&diff, out),
    })?;

    // The margin keeps a growth of exactly the limit from failing by rounding.
    let growth = diff.growth();
    let Some(limit) = args.fail_over.filter(|limit| growth > limit + 1e-9) else {
        return Ok(ExitCode::SUCCESS);
    };
    let how =
        if growth.is_finite() { format!("by {}", percent(growth)) } else { "from nothing".into() };
    say(format_args!("{view} grew {how}, which is over the limit of {}.", percent(limit)));
    Ok(ExitCode::from(EXCEEDED))
}

fn choose_view(sides: [(&Path, &Analysis); 2], asked: Option<View>) -> anyhow::Result<View> {
    let in_both = |view: &View| sides.iter().all(|(_, side)| view.table(side.capture).is_some());
    let filled = |view: &View| sides.iter().any(|(_, side)| side.samples(*view).next().is_some());
    let shared = || View::by_preference().filter(in_both);
    let view = (asked.or_else(|| shared().find(filled)).or_else(|| shared().next()))
        .context("the two captures have no view in common. Record both with the same flags")?;
    for (path, side) in sides {
        let (name, flags) = (path.display(), view.recorded_by());
        ensure!(
            view.table(side.capture).is_some(),
            "{name} has no {view} view. Record it with {flags}"
        );
        if let Some(reason) = side.total_of(view).and_then(|profile| profile.empty_because) {
            say(format_args!("The {view} view of {name} is empty: {reason}."));
        }
    }
    let [base_exact, new_exact] = sides.map(|(_, side)| side.capture.overhead.budget.is_none());
    if base_exact != new_exact {
        say(
            "Only one capture was recorded with --exact, which slows the target: rates and times differ for that alone.",
        );
    }
    Ok(view)
}

impl ValueEnum for Per {
    fn value_variants<'a>() -> &'a [Self] {
        &[Per::Second, Per::Total]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name()))
    }
}
