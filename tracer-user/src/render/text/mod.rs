//! Reports for a terminal.

use std::io::{self, Write};

use super::printable;
use crate::analysis::{Analysis, View};
use crate::capture::Capture;

/// The whole capture on one screen.
pub fn summary(capture: &Capture, out: &mut dyn Write) -> io::Result<()> {
    let analysis = Analysis::new(capture);
    for view in View::recorded(capture) {
        writeln!(out, "{view}: {}", view.unit().format(analysis.total(view) as f64))?;
        for site in analysis.sites(view, 2) {
            writeln!(out, "  {} {}", view.unit().format(site.value as f64), printable(site.name))?;
        }
    }
    Ok(())
}
