//! How the weight of waits without a stack is divided among the examples of their class.

use crate::capture::{Cause, Request, StackId};
use crate::profile::weights::{Key, Weight};
use rustc_hash::FxHashMap;

/// A row is split if it has more than one part in this many of its class's weight or count.
const PARTS: f64 = 512.0;

pub type Row = (Key, u64, Weight);

/// How much an example stands for: by the odds against which it was taken, and on its own.
#[derive(Clone, Copy, Default)]
pub struct Claim {
    pub value: [f64; 2],
    pub count: [f64; 2],
}

pub type Example = (StackId, Cause, Request);
pub type Examples = FxHashMap<Example, Claim>;

pub struct Share {
    pub stack: StackId,
    pub cause: Cause,
    pub request: Request,
    pub value: f64,
    pub count: f64,
}

/// An example that was sure to be taken stands for nothing else, unless there is no other.
pub fn shares(examples: &Examples) -> Vec<Share> {
    let is_sure = |claim: &Claim| claim.count[0] == 0.0 && claim.value[0] == 0.0;
    let which = usize::from(examples.values().all(is_sure));
    let counts: f64 = examples.values().map(|claim| claim.count[which]).sum();
    let values: f64 = examples.values().map(|claim| claim.value[which]).sum();
    let part = |own: f64, all: f64| (all > 0.0).then(|| own / all);
    let share = |(&(stack, cause, request), claim): (_, &Claim)| {
        // An example from a census may have time and, after rounding, no count.
        let (count, value) = (part(claim.count[which], counts), part(claim.value[which], values));
        let count = count.or(value).unwrap_or(1.0 / examples.len() as f64);
        Share { stack, cause, request, count, value: value.unwrap_or(count) }
    };
    examples.iter().map(share).filter(|share| share.count + share.value > 0.0).collect()
}

/// Divides rows by the shares. Thousands of short-lived processes times dozens of stacks would make
/// too many rows, so a slight one gives all its time to the share that has fallen furthest behind,
/// and all its count likewise.
pub fn deal(rows: &[Row], shares: &[Share], mut give: impl FnMut(&Row, &Share, Weight)) {
    let mut counts =
        Dealer::new(rows.iter().map(|row| row.2.count), shares.iter().map(|s| s.count));
    let mut values =
        Dealer::new(rows.iter().map(|row| row.2.value), shares.iter().map(|s| s.value));
    for row in rows {
        let parts = counts.deal(row.2.count).iter().zip(values.deal(row.2.value));
        for (share, (&count, &value)) in shares.iter().zip(parts) {
            if count > 0.0 || value > 0.0 {
                give(row, share, Weight { count, value, ..Weight::default() }.inferred());
            }
        }
    }
}

struct Dealer {
    slight: f64,
    shares: Vec<f64>,
    owed: Vec<f64>,
    parts: Vec<f64>,
}

impl Dealer {
    fn new(amounts: impl Iterator<Item = f64>, shares: impl Iterator<Item = f64>) -> Dealer {
        let shares: Vec<f64> = shares.collect();
        let zeros = vec![0.0; shares.len()];
        Dealer { slight: amounts.sum::<f64>() / PARTS, shares, owed: zeros.clone(), parts: zeros }
    }

    /// What each share gets of an amount.
    fn deal(&mut self, amount: f64) -> &[f64] {
        self.parts.iter_mut().zip(&self.shares).for_each(|(part, share)| *part = amount * share);
        if amount <= self.slight {
            let parts = self.parts.iter_mut().map(std::mem::take);
            self.owed.iter_mut().zip(parts).for_each(|(owed, part)| *owed += part);
            let behind =
                (0..self.owed.len()).max_by(|a, b| self.owed[*a].total_cmp(&self.owed[*b]));
            if let Some(behind) = behind {
                (self.parts[behind], self.owed[behind]) = (amount, self.owed[behind] - amount);
            }
        }
        &self.parts
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::ThreadId;

    /// The number of rows that result, and each stack's count and value.
    fn dealt(threads: u32) -> (usize, [[f64; 2]; 3]) {
        let row = |thread| {
            let weight = Weight::seen(4, 1000 + u64::from(thread % 7) * 500);
            (Key::plain(ThreadId(thread), StackId(0)), 0, weight)
        };
        let share = |(stack, count, value)| Share {
            stack: StackId(stack),
            cause: Cause::None,
            request: Request::default(),
            count,
            value,
        };
        let shares = [(0, 0.5, 0.1), (1, 0.3, 0.2), (2, 0.2, 0.7)].map(share);
        let (mut rows, mut totals) = (0, [[0.0; 2]; 3]);
        deal(&(0..threads).map(row).collect::<Vec<_>>(), &shares, |_, share, weight| {
            rows += 1;
            totals[share.stack.0 as usize][0] += weight.count;
            totals[share.stack.0 as usize][1] += weight.value;
        });
        (rows, totals)
    }

    #[test]
    fn a_few_rows_are_each_split() {
        assert_eq!(dealt(1), (3, [[2.0, 100.0], [1.2, 200.0], [0.8, 700.0]]));
    }

    #[test]
    fn many_rows_stay_whole_and_keep_the_shares_to_within_one_of_them() {
        let (rows, totals) = dealt(7000);
        assert!(rows < 2 * 7000, "{rows}");
        assert_eq!(totals.iter().map(|total| total[1]).sum::<f64>(), 17.5e6);
        for (total, due) in totals.iter().zip([[14e3, 1.75e6], [8.4e3, 3.5e6], [5.6e3, 12.25e6]]) {
            assert!(
                (total[0] - due[0]).abs() <= 4.0 && (total[1] - due[1]).abs() <= 4e3,
                "{totals:?}"
            );
        }
    }

    #[test]
    fn an_example_with_time_and_no_count_keeps_its_share_of_the_time() {
        let sums = |claims: &[(f64, f64)]| {
            let example = |(&(count, value), stack)| {
                let claim = Claim { count: [count; 2], value: [value; 2] };
                ((StackId(stack), Cause::None, Request::default()), claim)
            };
            let shares = shares(&claims.iter().zip(0..).map(example).collect());
            shares.iter().fold((0.0, 0.0), |sum, share| (sum.0 + share.count, sum.1 + share.value))
        };
        assert_eq!(sums(&[(1.0, 100.0), (0.0, 300.0)]), (1.0, 1.0));
        assert_eq!(sums(&[(0.0, 300.0)]), (1.0, 1.0));
        assert_eq!(sums(&[(0.0, 0.0)]), (1.0, 1.0));
    }
}
