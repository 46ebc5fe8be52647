//! Repeats each statistical claim of `tests/tests/accuracy`, and judges its pass rate. Needs root.

use crate::dist;
use crate::shell::{self, Run, root};
use anyhow::{Context, Result, ensure};
use stalltrace_tests::kept;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

const SUITE: &str = "accuracy";
/// The share of its runs that a claim must pass. A 95% interval reaches it in 98 of 100 sets of five.
const LEAST_RATE_PERCENT: u32 = 80;

#[derive(clap::Args)]
pub struct Options {
    /// Judge only the claims with one of these in their names
    names: Vec<String>,
    /// List the claims, and run none
    #[arg(long)]
    list: bool,
    /// Run each claim this many times
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// The tracer [default: a release build of the checkout]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let suite = build_suite()?;
    let listing = shell::command(&suite).args(["--list", "--format=terse"]).read()?;
    let all: Vec<_> = listing.lines().filter_map(|line| line.strip_suffix(": test")).collect();
    let claims = select(&all, &options.names)?;
    if options.list {
        println!("{}", claims.join("\n"));
        return Ok(());
    }
    dist::put_under_test(options.binary.as_deref())?;
    let out = root().join("target").join(SUITE);
    fs::remove_dir_all(&out).ok();
    fs::create_dir_all(&out)?;

    // In rounds, so that one noisy minute does not take all the runs of one claim.
    let (start, mut passes) = (Instant::now(), vec![0; claims.len()]);
    for round in 1..=options.runs {
        for (claim, passes) in claims.iter().zip(&mut passes) {
            let start = Instant::now();
            let stem = out.join(format!("{}.{round}", claim.replace("::", ".")));
            let failure = run_once(&suite, claim, &stem)?;
            *passes += u32::from(failure.is_none());
            let result = failure.map_or("pass".into(), |why| format!("FAIL: {why:.160}"));
            println!("{round} {:>3} s  {claim}  {result}", start.elapsed().as_secs());
        }
    }

    println!();
    for (claim, passes) in claims.iter().zip(&passes).filter(|(_, passes)| **passes < options.runs)
    {
        let verdict = if holds(*passes, options.runs) { "holds" } else { "FAILS" };
        println!("{verdict}  {passes} of {}  {claim}", options.runs);
    }
    let held = passes.iter().filter(|passes| holds(**passes, options.runs)).count();
    let (total, seconds) = (claims.len(), start.elapsed().as_secs());
    println!("{held} of {total} claims hold, in {seconds} s; the files are in {}", out.display());
    ensure!(held == total, "{} passed less than {LEAST_RATE_PERCENT}% of their runs", total - held);
    Ok(())
}

fn holds(passes: u32, runs: u32) -> bool {
    passes * 100 >= runs * LEAST_RATE_PERCENT
}

fn select<'a>(all: &[&'a str], names: &[String]) -> Result<Vec<&'a str>> {
    for name in names {
        let is_known = all.iter().any(|claim| claim.contains(name));
        ensure!(is_known, "no claim has `{name}` in its name; --list shows them");
    }
    let is_wanted =
        |claim: &&str| names.is_empty() || names.iter().any(|name| claim.contains(name));
    Ok(all.iter().copied().filter(is_wanted).collect())
}

fn build_suite() -> Result<PathBuf> {
    let messages = shell::cargo()
        .args(["test", "--locked", "--no-run", "--message-format=json-render-diagnostics"])
        .args(["--workspace", "--test", SUITE])
        .read()?;
    let executable = |line: &str| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    messages.lines().find_map(executable).context("cargo built no tests")
}

/// Gives the reason of a failure. The output goes to `STEM.log`, and a failed run's journals to `STEM/`.
fn run_once(suite: &Path, claim: &str, stem: &Path) -> Result<Option<String>> {
    let path = stem.with_added_extension("log");
    let log = fs::File::create(&path)?;
    let mut test = shell::command(suite);
    test.args(["--exact", "--nocapture", claim]).stdout(log.try_clone()?).stderr(log);
    if test.status()?.success() {
        return Ok(None);
    }
    // There are none if it failed before it recorded.
    fs::rename(kept::dir_of(SUITE, claim), stem).ok();
    let log = String::from_utf8_lossy(&fs::read(path)?).into_owned();
    let reason = log.lines().skip_while(|line| !line.contains("panicked at")).nth(1);
    Ok(Some(reason.unwrap_or("it was killed").into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_holds_from_four_runs_in_five() {
        assert!(holds(4, 5) && holds(16, 20) && holds(1, 1));
        assert!(!holds(3, 5) && !holds(15, 20) && !holds(2, 3) && !holds(0, 1));
    }

    #[test]
    fn a_name_selects_by_a_part_and_an_unknown_one_is_refused() {
        let all = ["locks::parking_lot", "waits::disk"];
        assert_eq!(select(&all, &[]).unwrap(), all);
        assert_eq!(select(&all, &["disk".into()]).unwrap(), ["waits::disk"]);
        assert!(select(&all, &["disk".into(), "gpu".into()]).is_err());
    }
}
