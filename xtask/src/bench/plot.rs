//! Throughput under each tracer, as bars with their confidence intervals.

use super::row::Row;

const WIDTH: f64 = 760.0;
const LEFT: f64 = 230.0;
/// The width of a bar at the untraced throughput.
const FULL: f64 = 420.0;
const ROW: f64 = 20.0;
const TOP: f64 = 56.0;

fn x(ratio: f64) -> f64 {
    LEFT + FULL * ratio.min(1.1)
}

fn text(x: f64, y: f64, attributes: &str, content: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' {attributes}>{content}</text>\n")
}

pub fn throughput(rows: &[Row]) -> String {
    let (mut bars, mut y) = (String::new(), TOP);
    for group in rows.chunk_by(|a, b| a.workload == b.workload) {
        bars += &text(16.0, y + 14.0, "font-weight='bold'", &group[0].workload.name());
        for row in group {
            y += ROW;
            bars += &bar(row, y);
        }
        y += 1.4 * ROW;
    }

    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {y}' width='{WIDTH}' \
         font-family='sans-serif' font-size='12' fill='#222'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    let title = "Throughput while traced, against untraced, with 95% confidence intervals";
    svg += &text(16.0, 24.0, "font-size='14' font-weight='bold'", title);
    for tick in [0.0, 0.25, 0.5, 0.75, 1.0] {
        svg += &format!("<path d='M{} {TOP}V{}' stroke='#ddd'/>\n", x(tick), y - 8.0);
        svg += &text(x(tick), TOP - 6.0, "text-anchor='middle' fill='#666'", &tick.to_string());
    }
    svg + &bars + "</svg>\n"
}

fn bar(row: &Row, y: f64) -> String {
    let Some(ratio) = row.throughput() else { return String::new() };
    let colour = if row.mode.flags().is_some() { "#2a6fbb" } else { "#b0b6bd" };
    let (low, high) = ratio.interval.unwrap_or((ratio.mean, ratio.mean));
    let length = x(ratio.mean) - LEFT;
    text(LEFT - 8.0, y + 12.0, "text-anchor='end'", &row.mode.label())
        + &format!("<rect x='{LEFT}' y='{y}' width='{length:.1}' height='15' fill='{colour}'/>\n")
        + &format!("<path d='M{:.1} {}H{:.1}' stroke='#222'/>\n", x(low), y + 7.5, x(high))
        + &text(x(high) + 6.0, y + 12.0, "", &format!("{:.3}", ratio.mean))
}
