//! Tells our own files from all others, by what they hold.
//!
//! A mark of ours would not do: earlier releases set none, and a file keeps its attributes when
//! somebody writes over it. `tests/tests/saved/report.rs` holds each format to these signs.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::MetadataExt;

use prost::Message;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::capture::file::{GZIP_MAGIC, MAGIC};

/// Holds the signs of each format that has them at its start.
const HEAD_BYTES: u64 = 8 << 10;
/// No report is larger, and a user's dump of a database may be.
const MOST_BYTES: u64 = 256 << 20;
/// Perfetto's packet that clears the state of sequence 1, and says nothing else.
const TIMELINE_START: &[u8] = b"\x0a\x04\x50\x01\x68\x01";

/// How a text begins, and the phrases of which its head has one. Each gap counts as one space.
const TEXTS: &[(&[&str], &[&str])] = &[
    (&["<!doctype html>"], &["<title>stalltrace</title> <link rel=\"icon\" href=\"data:,\">"]),
    (&["<?xml version='1.0' encoding='UTF-8'?> <svg "], &["#boxes svg:hover rect {"]),
    (
        &["Stalled: ", "Busy: ", "Idle: ", "Unknown: "],
        &[", overhead ~", ", every event recorded (--exact)"],
    ),
    (&["base: "], &[" change view, per second ", " change view, in total "]),
    (&["# "], &["# Below a function are the callers of its self weight."]),
];

/// An empty file counts too, as `mktemp` leaves one: it has nothing to lose.
pub fn is_ours(mut file: File) -> io::Result<bool> {
    let mut head = Vec::new();
    file.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    let text = String::from_utf8_lossy(&head);
    if head.is_empty()
        || head.starts_with(MAGIC)
        || head.starts_with(TIMELINE_START)
        || is_known_text(&text)
        || is_table_of_a_view(&text)
    {
        return Ok(true);
    }
    let is_private = file.metadata()?.mode() & 0o777 == super::PRIVATE.bits();
    file.rewind()?;
    let whole = BufReader::new(file.take(MOST_BYTES));
    Ok(match () {
        () if head.starts_with(GZIP_MAGIC) => is_pprof(whole),
        () if head.starts_with(b"{\n") => is_json(whole),
        () => is_folded(whole, is_private),
    })
}

/// Undoes the wrapping of lines and the padding of columns.
fn in_one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn is_known_text(head: &str) -> bool {
    let head = in_one_line(head);
    TEXTS.iter().any(|(starts, phrases)| {
        starts.iter().any(|start| head.starts_with(start))
            && phrases.iter().any(|phrase| head.contains(phrase))
    })
}

/// A line on what was recorded, and then a paragraph on the view.
fn is_table_of_a_view(head: &str) -> bool {
    let (subject, rest) = head.split_once('\n').unwrap_or_default();
    let about = in_one_line(rest.split("\n\n").next().unwrap_or_default());
    let (_, after_name) = about.split_once(' ').unwrap_or_default();
    (subject.contains(" (pid ") || subject.starts_with("no process, "))
        && (after_name.starts_with("is empty: ") || after_name.contains("% with complete stacks"))
}

fn is_json(whole: impl Read) -> bool {
    /// Keys are never renamed. The first two are a report's, and the next two a diff's.
    #[derive(Deserialize)]
    struct Keys {
        tool_version: Option<IgnoredAny>,
        slow_paths: Option<IgnoredAny>,
        base_total: Option<IgnoredAny>,
        new_total: Option<IgnoredAny>,
        schema: Option<u32>,
    }
    serde_json::from_reader(whole).is_ok_and(|keys: Keys| {
        let pairs = [keys.tool_version.and(keys.slow_paths), keys.base_total.and(keys.new_total)];
        keys.schema.is_some() && pairs.iter().any(Option::is_some)
    })
}

/// Our addresses are those of ELF files, so each mapping spans all of memory, as no real one does.
fn is_pprof(whole: impl BufRead) -> bool {
    #[derive(Message)]
    struct Profile {
        #[prost(message, repeated, tag = "1")]
        sample_types: Vec<()>,
        #[prost(message, repeated, tag = "2")]
        samples: Vec<()>,
        #[prost(message, repeated, tag = "3")]
        mappings: Vec<Mapping>,
        #[prost(string, repeated, tag = "6")]
        strings: Vec<String>,
    }
    #[derive(Message)]
    struct Mapping {
        #[prost(uint64, tag = "3")]
        memory_limit: u64,
    }
    let mut bytes = Vec::new();
    if flate2::bufread::GzDecoder::new(whole).take(MOST_BYTES).read_to_end(&mut bytes).is_err() {
        return false;
    }
    Profile::decode(&bytes[..]).is_ok_and(|profile| {
        let has_our_label = profile.strings.iter().any(|text| text == "process");
        !profile.sample_types.is_empty()
            && profile.mappings.iter().all(|mapping| mapping.memory_limit == u64::MAX)
            && (has_our_label || profile.samples.is_empty())
    })
}

/// Other tools write this format too, mostly sorted by name. Ours has the heaviest line first. In
/// a few lines, or in lines that are sorted both ways, that may be chance, so those count only in
/// a file that still has the mode which we gave it.
fn is_folded(whole: impl BufRead, is_private: bool) -> bool {
    const TELLING_LINES: usize = 3;
    let (mut lines, mut has_stack, mut is_by_name) = (0, false, true);
    let (mut last_line, mut last_weight) = (String::new(), u64::MAX);
    for line in whole.lines() {
        let Ok(line) = line else { return false };
        let weight = line.rsplit_once(' ').and_then(|(_, weight)| weight.parse::<u64>().ok());
        let Some(weight) = weight.filter(|weight| *weight <= last_weight) else { return false };
        lines += 1;
        has_stack |= line.contains(';');
        is_by_name &= last_line <= line;
        (last_line, last_weight) = (line, weight);
    }
    has_stack && (is_private || (lines >= TELLING_LINES && !is_by_name))
}
