//! The SVG document around the boxes. It reads as well without its script.

use std::fmt::Write as _;
use std::io::{self, Write};

use super::layout::{self, Weighted};
use crate::render::paths::{Label, Paths};
use crate::render::printable;

const SCRIPT: &str = include_str!("zoom.js");
const STYLE: &str = include_str!("picture.css");
const WIDTH_PX: f64 = 1200.0;
const HEADER_PX: usize = 68;
const ROW_PX: usize = 18;
/// `zoom.js` has the same figure.
const NARROWEST_TEXT_PX: f64 = 28.0;

pub struct Captions<'a> {
    pub heading: &'a str,
    pub subheading: &'a str,
    /// Lines that go below the graph, in a font of fixed width.
    pub table: &'a str,
}

/// How a box looks, and what its tooltip says after its name.
pub struct Look {
    pub colour: [u8; 3],
    pub figures: String,
}

pub fn write<T>(
    captions: &Captions,
    paths: &Paths,
    weighted: &mut [Weighted<T>],
    look: impl Fn(Option<&Label>, &[Weighted<T>]) -> Look,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (mut boxes, mut rows) = (String::new(), 0);
    layout::visit(paths, weighted, |found| {
        let label = found.label.map(|label| &paths.labels.values[label as usize]);
        let Look { colour: [red, green, blue], figures } = look(label, found.members);
        let name = escaped(label.map_or("all", |label| &label.name));
        let (left, top, width) = (100.0 * found.left, found.depth * ROW_PX, 100.0 * found.width);
        let hidden =
            if found.width * WIDTH_PX < NARROWEST_TEXT_PX { " display='none'" } else { "" };
        let slant = if label.is_some_and(|l| l.inlined) { " font-style='italic'" } else { "" };
        rows = rows.max(found.depth + 1);
        // An inner `svg` clips its text.
        let _ = writeln!(
            boxes,
            "<svg x='{left:.5}%' y='{top}' width='{width:.5}%' height='17'>\
             <title>{name} ({figures})</title>\
             <rect width='100%' height='17' rx='2' fill='#{red:02x}{green:02x}{blue:02x}'/>\
             <text x='4' y='12.5'{hidden}{slant}>{name}</text></svg>"
        );
    });
    let (heading, subheading) = (escaped(captions.heading), escaped(captions.subheading));
    let (mut table, mut height) = (String::new(), HEADER_PX + (rows + 2) * ROW_PX);
    for line in captions.table.lines().map(escaped) {
        let _ = writeln!(table, "<text x='1%' y='{height}' xml:space='preserve'>{line}</text>");
        height += ROW_PX;
    }
    write!(
        out,
        "<?xml version='1.0' encoding='UTF-8'?>
<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH_PX}' height='{height}'>
<style><![CDATA[{STYLE}]]></style>
<rect width='100%' height='100%' fill='#fff'/>
<text id='heading' x='1%' y='28'>{heading}</text>
<text class='note' x='1%' y='50'>{subheading}</text>
<text id='search' class='note' x='99%' y='28' text-anchor='end'/>
<svg id='boxes' x='1%' y='{HEADER_PX}' width='98%'>
{boxes}</svg>
{table}<script><![CDATA[{SCRIPT}]]></script>
</svg>
"
    )
}

fn escaped(text: &str) -> String {
    let text = printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    // XML has no way to write these two.
    text.replace(['\u{fffe}', '\u{ffff}'], "?")
}
