//! The output formats.

pub mod calls;
mod captions;
pub mod diff;
mod finding;
pub mod folded;
pub mod html;
mod interner;
pub mod json;
pub mod live;
mod memory;
mod paths;
pub mod pprof;
pub mod quantity;
pub mod svg;
#[cfg(test)]
mod tests;
pub mod text;
pub mod timeline;
pub mod tree;
pub mod words;

use std::borrow::Cow;
use std::collections::BTreeSet;

pub use text::summary;

use crate::analysis::Analysis;
use crate::capture::Module;

/// `text` with `?` for each character that a terminal would obey rather than show.
pub fn printable(text: &str) -> Cow<'_, str> {
    if text.contains(is_obeyed) { text.replace(is_obeyed, "?").into() } else { text.into() }
}

/// Controls, line separators, and the marks that reorder text from right to left.
fn is_obeyed(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// What a reader should know beside the figures: what was not seen, warnings, and how to get names.
fn notes(analysis: &Analysis) -> Vec<String> {
    let capture = analysis.capture;
    let partial =
        "This is a checkpoint: the recording had not ended, and its last part is missing.";
    let partial = capture.partial.then(|| partial.to_owned());
    let spots: BTreeSet<_> =
        capture.blind_spots.iter().map(|spot| (spot.aspect, &spot.why)).collect();
    partial
        .into_iter()
        .chain(spots.into_iter().map(|(_, why)| why.clone()))
        .chain(capture.warnings.iter().cloned())
        .chain(analysis.modules_lacking_names().into_iter().filter_map(naming_hint))
        .collect()
}

/// What would name the functions of a file.
fn naming_hint(module: &Module) -> Option<String> {
    let source = match (&module.debug_package, &module.build_id) {
        (Some(package), Some(id)) => format!("install {package} (build id {id})"),
        (Some(package), None) => format!("install {package}"),
        (None, Some(id)) => format!("give --debug-dir the debug file of build id {id}"),
        (None, None) => return None,
    };
    Some(format!("To name the {}+0x… frames, {source} and report again.", module.name))
}
