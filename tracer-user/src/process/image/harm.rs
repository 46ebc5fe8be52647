//! What a reader may meet in the memory of a process that runs on.

use super::{Image, PAGE_BYTES};
use fastrand::Rng;
use proptest::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Harm {
    /// One of the words that a reader can check.
    Overwritten,
    /// A few pages.
    Unmapped,
    /// It turns into another state between two reads.
    Changed,
    /// It goes back and forth between two states.
    Flickering,
    /// Each word is from either of two states.
    Mixed,
    /// Any of the words that were put, from one to most of them.
    Scrambled,
    /// Every word of every page.
    Random,
}

/// Each with a seed.
pub fn harms() -> impl Strategy<Value = (Harm, u64)> {
    use Harm::*;
    let kind = prop_oneof![
        8 => Just(Overwritten), 2 => Just(Unmapped), 2 => Just(Changed), 2 => Just(Flickering),
        2 => Just(Mixed), 8 => Just(Scrambled), 1 => Just(Random),
    ];
    (kind, any::<u64>())
}

impl Image {
    /// `other` is another well-formed state of the same process.
    pub fn harmed(mut self, (harm, seed): (Harm, u64), other: Image) -> Image {
        let rng = &mut Rng::with_seed(seed);
        let words = [&self.checked[..], &self.trusted].concat();
        let pick = |rng: &mut Rng, among: &[u64]| among[rng.usize(..among.len())];
        // Random bits would fail a reader's first check, so most values look like real ones.
        let value = |image: &Image, rng: &mut Rng, at: u64| match rng.u8(..8) {
            0 => rng.u64(..),
            1 => pick(rng, &[0, u64::MAX, u64::MAX - 15, 1 << 46]),
            2 => rng.u64(..300) << rng.u8(..12),
            3 => image.word(at) ^ 1 << rng.u8(..24),
            4 => pick(rng, &words) - 8 * rng.u64(..4),
            5 => at - 8 * rng.u64(..4),
            _ => image.word(pick(rng, &words)),
        };
        let overwritten: Vec<u64> = match harm {
            Harm::Overwritten => vec![pick(rng, &self.checked)],
            Harm::Scrambled => (0..1 << rng.u8(..8)).map(|_| pick(rng, &words)).collect(),
            _ => Vec::new(),
        };
        for at in overwritten {
            self.write(at, &value(&self, rng, at).to_ne_bytes());
        }
        match harm {
            Harm::Overwritten | Harm::Scrambled => {}
            Harm::Unmapped => (0..rng.u8(1..4)).for_each(|_| self.unmap(pick(rng, &words))),
            Harm::Changed => return self.changing_to(other, vec![rng.u64(..60)]),
            Harm::Flickering => {
                return self.changing_to(other, (0..20).map(|_| rng.u64(..200)).collect());
            }
            Harm::Mixed => {
                for at in other.checked.iter().chain(&other.trusted).filter(|_| rng.bool()) {
                    self.write(*at, &other.word(*at).to_ne_bytes());
                }
            }
            Harm::Random => self.pages.values_mut().for_each(|page| rng.fill(page)),
        }
        self
    }

    fn word(&self, address: u64) -> u64 {
        let page = &self.pages[&(address / PAGE_BYTES)];
        bytemuck::pod_read_unaligned(&page[(address % PAGE_BYTES) as usize..][..8])
    }
}
