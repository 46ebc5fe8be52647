//! Where a watch saves its captures, within a bound.

use crate::capture::{self, Capture, Output};
use crate::{render, sys};
use anyhow::{Context, Result, anyhow};
use std::fs;
use std::path::{Path, PathBuf};

const PREFIX: &str = "watch-";

pub struct Directory {
    path: PathBuf,
    most_bytes: u64,
}

/// `watch-20261230-140211.stall`, perhaps with a number before the ending, or its report.
fn is_ours(name: &str) -> bool {
    let stem = name
        .strip_suffix(".stall")
        .or(name.strip_suffix(".html"))
        .and_then(|own| own.strip_prefix(PREFIX));
    let numbers: Vec<_> = stem.unwrap_or_default().split('-').collect();
    numbers.iter().all(|number| number.bytes().all(|byte| byte.is_ascii_digit()))
        && matches!(
            numbers.iter().map(|number| number.len()).collect::<Vec<_>>()[..],
            [8, 6] | [8, 6, 1..=9]
        )
}

fn write(
    path: &Path,
    content: impl FnOnce(&mut dyn std::io::Write) -> std::io::Result<()>,
) -> Result<()> {
    Output::create(path).and_then(|output| output.replace(content)).map_err(for_dir)
}

fn for_dir(error: anyhow::Error) -> anyhow::Error {
    anyhow!(error.to_string().replace("with -o", "with --dir"))
}

impl Directory {
    pub fn open(path: &Path, most_bytes: u64) -> Result<Directory> {
        if !path.is_dir() {
            fs::create_dir_all(path).with_context(|| {
                format!("cannot make the directory {}. Give another with --dir", path.display())
            })?;
            if let Some((uid, gid)) = sys::process::sudo_caller() {
                // Some filesystems refuse, and the files matter more than their owner.
                let _ = std::os::unix::fs::lchown(path, Some(uid), Some(gid));
            }
        }
        Output::create(&path.join("watch.stall")).map_err(for_dir)?;
        Ok(Directory { path: path.into(), most_bytes })
    }

    /// Gives the capture's path, and what else went wrong. `stamp` is a date and a time.
    pub fn save(&self, capture: &Capture, stamp: &str) -> Result<(PathBuf, Result<()>)> {
        let numbered = (2..).map(|number| format!("-{number}"));
        let mut paths = std::iter::once(String::new())
            .chain(numbered)
            .map(|n| self.path.join(format!("{PREFIX}{stamp}{n}.stall")));
        let is_free = |path: &PathBuf| {
            [path, &path.with_extension("html")].iter().all(|own| own.symlink_metadata().is_err())
        };
        let path = paths.find(is_free).unwrap_or_default();
        write(&path, |out| capture::write(capture, out))?;
        let report = write(&path.with_extension("html"), |out| render::html::write(capture, out));
        let pruned = self
            .prune(&path)
            .with_context(|| format!("cannot delete old captures in {}", self.path.display()));
        Ok((path, report.and(pruned)))
    }

    /// Deletes our oldest captures with their reports, and at last the newest's report, until the rest fit.
    fn prune(&self, newest: &Path) -> std::io::Result<()> {
        let mut saves = std::collections::BTreeMap::<PathBuf, Vec<(PathBuf, fs::Metadata)>>::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            let about = entry.metadata().ok().filter(|about| about.is_file());
            if let Some(about) = about.filter(|_| entry.file_name().to_str().is_some_and(is_ours)) {
                saves
                    .entry(entry.path().with_extension("stall"))
                    .or_default()
                    .push((entry.path(), about));
            }
        }
        let mut total_bytes: u64 = saves.values().flatten().map(|(_, about)| about.len()).sum();
        let mut saves: Vec<_> = saves.into_iter().collect();
        saves.sort_by_key(|(path, files)| (path == newest, files[0].1.modified().ok()));
        for (_, files) in saves {
            if total_bytes <= self.most_bytes {
                break;
            }
            for (path, about) in files.into_iter().filter(|(path, _)| path != newest) {
                fs::remove_file(path)?;
                total_bytes -= about.len();
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_names_are_ours() {
        assert!(
            ["watch-20261230-140211.stall", "watch-20261230-140211-12.html"]
                .into_iter()
                .all(is_ours)
        );
        let others = [
            "watch-20261230-140211-keep.stall",
            "watch-20261230-140211.txt",
            "db-20261230-140211.stall",
            "watch-.stall",
            "watch-20261230-140211-.html",
        ];
        assert!(!others.into_iter().any(is_ours));
    }
}
