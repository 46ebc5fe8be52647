//! The list of the files that watches have written to a directory. No others are deleted or replaced.
//!
//! A name proves nothing, nor does content: a user may copy a capture, or write a report over ours.
//! So a file is ours only while it has the size and the time of change that it was listed with.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

pub const NAME: &str = ".stalltrace-watch";
const HEADER: &str = "# The files that `stalltrace watch` wrote here, and may delete.\n";
const MOST_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    pub modified_ns: i128,
    pub size_bytes: u64,
}

impl Stamp {
    fn of(path: &Path) -> Option<Stamp> {
        let about = path.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
        let modified_ns =
            i128::from(about.mtime()) * 1_000_000_000 + i128::from(about.mtime_nsec());
        Some(Stamp { modified_ns, size_bytes: about.len() })
    }
}

/// By the files' names.
#[derive(Default)]
pub struct Manifest(pub BTreeMap<String, Stamp>);

impl Manifest {
    pub fn add(&mut self, directory: &Path, name: &str) {
        self.0.extend(Stamp::of(&directory.join(name)).map(|stamp| (name.to_owned(), stamp)));
    }

    pub fn has(&self, directory: &Path, name: &str) -> bool {
        self.0.get(name).is_some_and(|stamp| Stamp::of(&directory.join(name)) == Some(*stamp))
    }

    /// Takes in what other watches have listed, and drops what has changed. False if a file that is
    /// no such list has its name.
    pub fn refresh(&mut self, directory: &Path) -> bool {
        let text = match read(&directory.join(NAME)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => HEADER.to_owned(),
            text => text.unwrap_or_default(),
        };
        let lines = text.strip_prefix(HEADER).unwrap_or_default().lines();
        let listed = std::mem::take(&mut self.0).into_iter().chain(lines.filter_map(parse));
        self.0 = listed
            .filter(|(name, stamp)| Stamp::of(&directory.join(name)) == Some(*stamp))
            .collect();
        text.starts_with(HEADER)
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(HEADER.as_bytes())?;
        self.0.iter().try_for_each(|(name, stamp)| {
            writeln!(out, "{name} {} {}", stamp.size_bytes, stamp.modified_ns)
        })
    }
}

/// Others may write to the directory, so this follows no link and waits for no pipe.
fn read(path: &Path) -> io::Result<String> {
    let mut options = fs::File::options();
    let file = options.read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    io::read_to_string(file.take(MOST_BYTES))
}

fn parse(line: &str) -> Option<(String, Stamp)> {
    let mut words = line.split(' ');
    let name = words.next().filter(|name| name.starts_with("watch-") && !name.contains('/'))?;
    let (size_bytes, modified_ns) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
    Some((name.to_owned(), Stamp { modified_ns, size_bytes }))
}
