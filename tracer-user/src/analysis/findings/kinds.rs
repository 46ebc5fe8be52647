//! The kinds of finding that there are, and which of them tell of a stall.

use super::{Finding, Rank};

impl Finding {
    /// Every id, as in the tables of `docs/findings.md`.
    pub const IDS: &[&str] = &[
        "allocation-churn",
        "arena-contention",
        "cpu-starvation",
        "cpu-throttling",
        "deadlock",
        "disk-wait",
        "event-loop-stall",
        "fastbin-consolidation",
        "hang",
        "heap-fragmentation",
        "heap-trim",
        "hot-thread",
        "lock-contention",
        "long-wait",
        "memory-growth",
        "memory-pressure",
        "mmap-churn",
        "page-faults",
        "stopped",
    ];

    /// Whether something keeps the threads from their work. If not, that work is only costly, or
    /// more than the CPUs can do.
    pub fn is_stall(&self) -> bool {
        self.takes_time()
            && self.rank != Rank::Symptom
            && !matches!(self.id, "allocation-churn" | "hot-thread")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn the_ids_are_those_of_the_manual() {
        let manual = include_str!("../../../../docs/findings.md");
        let tables = manual.split("\n| id |").skip(1);
        let rows = tables.flat_map(|table| table.lines().skip(2).take_while(|row| !row.is_empty()));
        let listed: BTreeSet<&str> = rows.filter_map(|row| row.split('`').nth(1)).collect();
        assert_eq!(listed, Finding::IDS.iter().copied().collect());
    }
}
