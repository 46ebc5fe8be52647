//! Draws the screen, in the terminal's own colours so that it suits light and dark ones.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, List, ListState, Paragraph, Row, Table, TableState, Wrap};

use super::panes::{Pane, StackRow};
use super::{Opened, Screen};
use crate::render::printable;
use crate::render::quantity;

const TABLE_KEYS: &[[&str; 2]] = &[
    ["↑↓", "row"],
    ["Tab", "table"],
    ["Enter", "stacks"],
    ["a", "all/recent"],
    ["p", "pause"],
    ["s", "save"],
    ["q", "quit"],
];
const STACK_KEYS: &[[&str; 2]] =
    &[["↑↓", "stack"], ["PgUp/PgDn", "frames"], ["Esc", "back"], ["s", "save"], ["q", "quit"]];

impl Screen {
    pub fn draw(&self, frame: &mut Frame) {
        let contents = &self.contents;
        if contents.status.is_empty() {
            return frame.render_widget("Collecting the first figures; q quits.", frame.area());
        }
        // Wrapping at words leaves about a tenth of each line empty.
        let per_line = usize::from(frame.area().width) * 9 / 10 + 1;
        let lines = |text: &str, most: usize| match self.opened {
            Some(_) => 0,
            None => text.chars().count().div_ceil(per_line).min(most) as u16,
        };
        let (verdict_lines, alert_lines) = (lines(&contents.verdict, 2), lines(&contents.alert, 3));
        let [head, verdict, alert, body, foot] = Layout::vertical([
            Length(1),
            Length(verdict_lines),
            Length(alert_lines),
            Fill(1),
            Length(1),
        ])
        .areas(frame.area());

        let mode = match self {
            Self { ended: true, .. } => " ended ".reversed(),
            Self { paused: true, .. } => " paused ".reversed(),
            _ => "stalltrace".bold(),
        };
        let title = format!(" {} ", contents.title).bold().cyan();
        frame.render_widget(Line::from(vec![mode, title, contents.status.as_str().into()]), head);
        frame.render_widget(
            Paragraph::new(contents.verdict.as_str()).bold().wrap(Wrap { trim: true }),
            verdict,
        );
        let finding = Paragraph::new(contents.alert.as_str()).yellow().wrap(Wrap { trim: true });
        frame.render_widget(finding, alert);
        match &self.opened {
            Some(opened) => draw_stacks(frame, opened, body),
            None => self.draw_panes(frame, body),
        }
        frame.render_widget(self.footer(), foot);
    }

    fn draw_panes(&self, frame: &mut Frame, area: Rect) {
        // Each table gets its borders, its headings and a row. The chosen one has what the others leave.
        let most = (area.height / self.contents.panes.len() as u16).max(4);
        let panes = self.contents.panes.iter().enumerate();
        let heights = panes.map(|(index, pane)| match pane.rows.len() as u16 {
            _ if index == self.pane => Fill(1),
            0 => Length(3),
            rows => Length((rows + 3).min(most)),
        });
        let areas = Layout::vertical(heights).split(area).to_vec();
        for (index, (pane, area)) in self.contents.panes.iter().zip(areas).enumerate() {
            draw_pane(frame, pane, (index == self.pane).then_some(self.row), area);
        }
    }

    fn footer(&self) -> Line<'_> {
        if let Some(notice) = &self.notice {
            return printable(notice).bold().into();
        }
        let keys = if self.opened.is_some() { STACK_KEYS } else { TABLE_KEYS };
        keys.iter().flat_map(|[key, action]| [key.bold(), format!(" {action}  ").dim()]).collect()
    }
}

fn boxed(title: &str, focused: bool) -> Block<'static> {
    let border = if focused { Style::new().cyan() } else { Style::new().dim() };
    Block::bordered().border_style(border).title(format!(" {title} ").bold().not_dim())
}

fn draw_pane(frame: &mut Frame, pane: &Pane, cursor: Option<usize>, area: Rect) {
    let block = boxed(pane.title, cursor.is_some());
    if pane.rows.is_empty() {
        return frame
            .render_widget(Paragraph::new(pane.if_empty.as_str().dim()).block(block), area);
    }
    let right = |text: &str| Line::from(text.to_owned()).right_aligned();
    let rows = pane.rows.iter().map(|row| {
        let name = Line::from(vec![row.name.as_str().bold(), row.context.as_str().into()]);
        Row::new(row.figures.iter().map(|figure| right(figure)).chain([name]))
    });
    let [figure_headings @ .., name_heading] = pane.headings;
    let headings = figure_headings.map(right).into_iter().chain([name_heading.into()]);
    let widest = |column: usize| {
        let widths = pane.rows.iter().map(|row| row.figures[column].chars().count());
        Length(widths.fold(9, usize::max) as u16)
    };
    let table = Table::new(rows, [widest(0), widest(1), widest(2), Fill(1)])
        .header(Row::new(headings).dim())
        .column_spacing(2)
        .row_highlight_style(Style::new().reversed())
        .block(block);
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(cursor));
}

fn draw_stacks(frame: &mut Frame, opened: &Opened, area: Rect) {
    let stacks = &opened.row.stacks;
    let list_lines = (stacks.len() as u16 + 2).min(area.height / 3);
    let [above, below] = Layout::vertical([Length(list_lines), Fill(1)]).areas(area);
    let list = List::new(stacks.iter().map(summary))
        .highlight_style(Style::new().reversed())
        .block(boxed(&format!("Stacks of {}", opened.row.name), true));
    let mut cursor = ListState::default().with_selected(Some(opened.stack));
    frame.render_stateful_widget(list, above, &mut cursor);

    let Some(stack) = stacks.get(opened.stack) else { return };
    let frames = stack.frames.iter().enumerate().skip(opened.first_frame);
    let lines = frames.map(|(index, (name, source))| {
        let name = if index == stack.site { name.as_str().bold().cyan() } else { Span::raw(name) };
        Line::from(vec![format!("{index:>3} ").dim(), name, format!("  {source}").dim()])
    });
    let title =
        format!("{}, innermost first", quantity::counted(stack.frames.len() as u64, "frame"));
    frame.render_widget(List::new(lines).block(boxed(&title, false)), below);
}

fn summary(stack: &StackRow) -> String {
    let outward = stack.frames.iter().skip(stack.site).take(6).map(|(name, _)| name.as_str());
    let share = quantity::percent(stack.share);
    format!("{:<6} {share:>6}  {}", stack.role, outward.collect::<Vec<_>>().join(" ← "))
}
