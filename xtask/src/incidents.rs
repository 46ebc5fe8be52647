//! Stages incidents on real servers and programs, and grades the diagnosis of each. Needs root.

use crate::dist;
use crate::shell::root;
use anyhow::{Context, Result, ensure};
use stalltrace_tests::incidents::{INCIDENTS, Incident, Stage};
use std::fs;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::time::Instant;

#[derive(clap::Args)]
pub struct Options {
    /// Stage only the incidents with these names, or with one of these in their names
    names: Vec<String>,
    /// List the incidents, and stage nothing
    #[arg(long)]
    list: bool,
    /// Stage each incident this many times
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Do not apply the remedies
    #[arg(long)]
    no_remedy: bool,
    /// Stage only the incidents in our own native programs, with their functions renamed f1, f2, ...
    #[arg(long)]
    renamed: bool,
    /// The tracer [default: a release build of the checkout]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// Where captures and reports go [default: target/incidents]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let mut incidents = select(&options.names)?;
    incidents.retain(|incident| !options.renamed || incident.is_native());
    ensure!(
        !incidents.is_empty(),
        "--renamed is only for the incidents in our own native programs"
    );
    if options.list {
        incidents.into_iter().for_each(describe);
        return Ok(());
    }
    dist::put_under_test(options.binary.as_deref())?;
    let out = options.out.clone().unwrap_or_else(|| root().join("target/incidents"));
    fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;
    let out = out.canonicalize()?;

    let (start, mut stage) = (Instant::now(), Stage::new(options.renamed));
    let infix = if options.renamed { ".renamed" } else { "" };
    let (total, mut passed) = (incidents.len() * options.runs as usize, 0);
    for incident in incidents {
        for number in 1..=options.runs {
            let (name, start) = (format!("{}{infix}.{number}", incident.name), Instant::now());
            let result = play(&mut stage, incident, &out.join(&name), options);
            passed += usize::from(result.is_ok());
            let (Ok(line) | Err(line)) = result;
            println!("{name:<39} {:>3} s  {line}", start.elapsed().as_secs());
        }
    }
    let seconds = start.elapsed().as_secs();
    println!("{passed} of {total} runs passed in {seconds} s; the files are in {}", out.display());
    ensure!(passed == total, "{} of {total} runs failed", total - passed);
    Ok(())
}

/// A whole name selects only that incident, though it may be a part of another's.
fn select(names: &[String]) -> Result<Vec<&'static Incident>> {
    let selects = |name: &str, incident: &Incident| {
        let is_whole = INCIDENTS.iter().any(|other| other.name == name);
        if is_whole { incident.name == name } else { incident.name.contains(name) }
    };
    for name in names {
        let is_known = INCIDENTS.iter().any(|incident| selects(name, incident));
        ensure!(is_known, "no incident has `{name}` in its name; --list shows them");
    }
    let is_wanted = |incident: &&Incident| names.iter().any(|name| selects(name, incident));
    Ok(INCIDENTS.iter().filter(|incident| names.is_empty() || is_wanted(incident)).collect())
}

fn describe(incident: &Incident) {
    let expectation = &incident.expectation;
    let nothing = expectation.is_healthy.then_some("no finding");
    let findings: Vec<_> = nothing
        .into_iter()
        .chain(expectation.ids.iter().chain(expectation.names).copied())
        .collect();
    let remedy = incident.remedy.map(|remedy| format!("; remedy: {remedy}")).unwrap_or_default();
    println!("{:<29} {}{remedy}", incident.name, findings.join(" or "));
}

/// The line for one run. A staging that panics fails its run, and the others go on.
fn play(
    stage: &mut Stage,
    incident: &Incident,
    stem: &Path,
    options: &Options,
) -> Result<String, String> {
    let remedy = !options.no_remedy;
    match panic::catch_unwind(AssertUnwindSafe(|| stage.play(incident, stem, remedy))) {
        Ok(outcome) if outcome.faults.is_empty() => Ok(format!("pass ({})", outcome.evidence)),
        Ok(outcome) => Err(format!("FAIL: {} ({})", outcome.faults.join("; "), outcome.evidence)),
        Err(panic) => {
            *stage = Stage::new(options.renamed);
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let text = formatted.or(panic.downcast_ref::<&str>().copied());
            let message = text.and_then(|text| text.lines().next());
            Err(format!("NOT STAGED: {}", message.unwrap_or("see the panic above")))
        }
    }
}
