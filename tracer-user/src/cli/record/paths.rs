//! What the capture and the report of a recording are called.

use crate::capture;
use crate::cli::format::{EXTENSIONS, Format, without_ending};
use crate::process::{Selector, procfs};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const CAPTURE: &str = ".stall";
const PAGE: &str = ".html";
/// For a page whose usual name belongs to another capture.
const SECOND_PAGE: &str = ".report.html";

#[derive(Debug, PartialEq)]
pub struct Paths {
    pub capture: PathBuf,
    pub report: PathBuf,
    pub format: Format,
}

impl Paths {
    /// `named` is the report if it ends as a format does, and otherwise the capture. The other
    /// file's name is of our choosing, so it is never that of another recording's file.
    pub fn of(named: &Path) -> Paths {
        let as_report = EXTENSIONS
            .iter()
            .find_map(|(ending, format)| Some((without_ending(named, ending)?, *format)));
        match as_report {
            Some((stem, format)) => {
                Paths { capture: capture_beside(named, stem), report: named.into(), format }
            }
            None => {
                Paths { capture: named.into(), report: page_beside(named), format: Format::Html }
            }
        }
    }
}

/// `r.stall` for `r.json`. If that is there before the report is, it is of another recording.
fn capture_beside(report: &Path, stem: &Path) -> PathBuf {
    let usual = ending_in(without_ending(stem, CAPTURE).unwrap_or(stem), CAPTURE);
    let second = ending_in(report, CAPTURE);
    let is_taken = capture::is_capture(&usual) && !is_filled(report);
    if is_taken || capture::is_capture(&second) { second } else { usual }
}

/// `db.html` for `db.stall`, and `db.before.html` for `db.before`. Of `db` and `db.stall`, the
/// first to be recorded has `db.html`.
fn page_beside(capture: &Path) -> PathBuf {
    let (stem, rival) = match without_ending(capture, CAPTURE) {
        Some(stem) => (stem, stem.to_owned()),
        None => (capture, ending_in(capture, CAPTURE)),
    };
    let (usual, second) = (ending_in(stem, PAGE), ending_in(capture, SECOND_PAGE));
    let is_taken = is_filled(&usual)
        && capture::is_capture(&rival)
        && !is_filled(&ending_in(&rival, SECOND_PAGE));
    if is_taken || is_filled(&second) { second } else { usual }
}

fn ending_in(path: &Path, ending: &str) -> PathBuf {
    let mut longer = path.to_owned();
    longer.as_mut_os_string().push(ending);
    longer
}

fn is_filled(path: &Path) -> bool {
    path.metadata().is_ok_and(|about| about.len() > 0)
}

fn is_free(path: &Path) -> bool {
    path.symlink_metadata().is_err()
}

/// `db.stall`, then `db-2.stall`, `db-3.stall` and so on.
fn numbered(path: &Path) -> impl Iterator<Item = PathBuf> {
    let name = path.file_name().unwrap_or_default().as_bytes();
    let (stem, ending) = name.split_at(memchr::memrchr(b'.', name).unwrap_or(name.len()));
    let later = (2..).map(move |number| [stem, format!("-{number}").as_bytes(), ending].concat());
    std::iter::once(path.into())
        .chain(later.map(|name| path.with_file_name(OsStr::from_bytes(&name))))
}

/// The path itself, or with a number if that is taken.
pub fn free_path(path: &Path) -> PathBuf {
    numbered(path).find(|path| is_free(path)).unwrap_or_default()
}

/// `NAME-DATE-TIME.stall`, with a number if that or its page is taken.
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
    let first = format!("{name}-{}{CAPTURE}", jiff::ZonedDateTime::now().strftime("%Y%m%d-%H%M%S"));
    let mut paths = numbered(first.as_ref());
    paths.find(|path| is_free(path) && is_free(&page_beside(path))).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::{self, File};

    /// For each `-o` in turn, in one directory: the names of the capture and of the report.
    fn recorded(names: &[&str]) -> Vec<String> {
        let directory = tempfile::tempdir().unwrap();
        let record = |name: &&str| {
            let Paths { capture, report, .. } = Paths::of(&directory.path().join(name));
            capture::write(&Default::default(), &mut File::create(&capture).unwrap()).unwrap();
            fs::write(&report, "report").unwrap();
            [capture, report].map(|path| path.file_name().unwrap().display().to_string()).join(" ")
        };
        names.iter().map(record).collect()
    }

    #[test]
    fn the_name_is_the_reports_if_it_ends_as_a_format_does() {
        assert_eq!(
            recorded(&["a.stall", "b.STALL", "c.before", "d", "e.Html", "f.pb.gz", "g.stall.json"]),
            [
                "a.stall a.html",
                "b.STALL b.html",
                "c.before c.before.html",
                "d d.html",
                "e.stall e.Html",
                "f.stall f.pb.gz",
                "g.stall g.stall.json",
            ]
        );
    }

    #[test]
    fn no_recording_takes_the_file_of_another_and_each_finds_its_own_again() {
        for (names, files) in [
            (["db", "db.stall"], ["db db.html", "db.stall db.stall.report.html"]),
            (["db.stall", "db"], ["db.stall db.html", "db db.report.html"]),
            (["db.stall", "db.json"], ["db.stall db.html", "db.json.stall db.json"]),
            (["r.json", "r.html"], ["r.stall r.json", "r.html.stall r.html"]),
        ] {
            assert_eq!(recorded(&[names, names].concat()), [files, files].concat());
        }
    }
}
