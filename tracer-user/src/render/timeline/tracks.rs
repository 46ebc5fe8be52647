//! The slices of a track must nest. One that straddles the end of another goes to a further row.

#[derive(Debug, PartialEq)]
pub enum Edge {
    Begin {
        span: usize,
        row: usize,
    },
    /// Ends the row's innermost open slice.
    End {
        at_ns: u64,
        row: usize,
    },
}

/// Takes `(start_ns, end_ns)` by start, and of equal starts the longest first.
pub fn edges(spans: impl Iterator<Item = (u64, u64)>) -> Vec<Edge> {
    let mut edges = Vec::new();
    // For each row, the ends of its open slices, outermost first.
    let mut rows: Vec<Vec<u64>> = Vec::new();
    for (span, (start_ns, end_ns)) in spans.enumerate() {
        for row in 0.. {
            rows.resize(rows.len().max(row + 1), Vec::new());
            let open = &mut rows[row];
            while let Some(at_ns) = open.pop_if(|&mut open_end_ns| open_end_ns <= start_ns) {
                edges.push(Edge::End { at_ns, row });
            }
            if open.last().is_none_or(|&outer_end_ns| end_ns <= outer_end_ns) {
                open.push(end_ns);
                edges.push(Edge::Begin { span, row });
                break;
            }
        }
    }
    for (row, open) in rows.into_iter().enumerate() {
        edges.extend(open.into_iter().rev().map(|at_ns| Edge::End { at_ns, row }));
    }
    edges
}

#[cfg(test)]
mod tests {
    use super::Edge::{Begin, End};

    #[test]
    fn a_straddling_span_keeps_its_length_in_another_row() {
        let edges = super::edges([(0, 10), (2, 4), (8, 12), (10, 11)].into_iter());
        let expected = [
            Begin { span: 0, row: 0 },
            Begin { span: 1, row: 0 },
            End { at_ns: 4, row: 0 },
            Begin { span: 2, row: 1 },
            End { at_ns: 10, row: 0 },
            Begin { span: 3, row: 0 },
            End { at_ns: 11, row: 0 },
            End { at_ns: 12, row: 1 },
        ];
        assert_eq!(edges, expected);
    }
}
