//! The command that was probably meant by one that does not parse.

use super::{Cli, with_default_command};
use crate::analysis::View;
use clap::{CommandFactory, Parser};
use std::path::Path;

/// The first of the likely slips whose mending gives a command that parses.
pub fn meant(typed: &[String]) -> Option<String> {
    let typed = with_nearest_view(typed);
    let inserted =
        |at: usize, word: &str| [&typed[..at], &[word.to_owned()], &typed[at..]].concat();
    let is_capture = |word: &String| word.ends_with(".stall");
    let is_command = |word: &String| Cli::command().find_subcommand(word).is_some();
    let places =
        || (0..typed.len()).filter(|at| !typed[*at].starts_with('-') && !is_command(&typed[*at]));

    let mut tries = vec![typed.clone()];
    tries.extend(typed.iter().any(is_capture).then(|| inserted(0, "report")));
    tries.extend(
        places().filter(|at| typed[*at].parse::<u32>().is_ok()).map(|at| inserted(at, "-p")),
    );
    let runs = |word: &String| word.contains('/') || Path::new("/usr/bin").join(word).is_file();
    tries.extend(places().filter(|at| runs(&typed[*at])).map(|at| inserted(at, "--")));
    // A view is chosen in a report, which needs a file.
    if typed.first().is_some_and(|first| first.starts_with("--view")) {
        tries.push([&["report".to_owned(), "FILE".to_owned()], &typed[..]].concat());
    }
    let parses = |words: &Vec<String>| {
        let line = ["stalltrace"].into_iter().chain(words.iter().map(String::as_str));
        Cli::try_parse_from(with_default_command(line.map(Into::into).collect())).is_ok()
    };
    let quoted = |word: String| if word.contains(' ') { format!("'{word}'") } else { word };
    Some(tries.into_iter().find(parses)?.into_iter().map(quoted).collect::<Vec<_>>().join(" "))
}

fn with_nearest_view(typed: &[String]) -> Vec<String> {
    let nearest = |word: &str| {
        let likeness = |view: &View| strsim::jaro_winkler(&word.to_lowercase(), view.name());
        let best = View::ALL.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        best.filter(|view| likeness(view) >= 0.7)
            .map_or(word.to_owned(), |view| view.name().to_owned())
    };
    let mend = |(at, word): (usize, &String)| match word.strip_prefix("--view=") {
        Some(view) => format!("--view={}", nearest(view)),
        None if at > 0 && typed[at - 1] == "--view" => nearest(word),
        None => word.clone(),
    };
    typed.iter().enumerate().map(mend).collect()
}
