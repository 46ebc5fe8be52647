//! The interactive report: one file that needs no network. `page/` holds its scripts and styles.

mod columns;
mod diff;
mod document;
mod findings;
mod overview;
mod report;

use std::io::{self, Write};

use crate::capture::Capture;
pub use diff::write_diff;
pub use report::write_opening_on;

pub fn write(capture: &Capture, out: &mut dyn Write) -> io::Result<()> {
    write_opening_on(capture, None, out)
}
