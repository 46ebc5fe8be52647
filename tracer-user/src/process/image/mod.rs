//! A process's memory as a test lays it out. It counts what is read of it, and keeps time by that
//! count, so that no test of a reader depends on a clock.

mod harm;

pub use harm::{Harm, harms};

use super::Pages;
use super::memory::{Live, Source};
use super::pages::{PRESENT, PageMap};
use std::cell::Cell;
use std::collections::BTreeMap;

pub const PAGE_BYTES: u64 = 4096;
pub const READ_NS: u64 = 1000;

#[derive(Clone, Default)]
pub struct Image {
    pages: BTreeMap<u64, Vec<u8>>,
    /// The addresses of the words that were written by [`Image::put`], and by [`Image::put_trusted`].
    checked: Vec<u64>,
    trusted: Vec<u64>,
    /// Another state, and the counts of reads at which the two change places.
    other: Option<(Box<Image>, Vec<u64>)>,
    most_reads: Option<u64>,
    /// A look at the clock, or at one page's entry in the page map, counts as a read.
    pub reads: Cell<u64>,
    pub bytes: Cell<u64>,
    /// The reads that met a page that is not there.
    pub misses: Cell<u64>,
}

impl Image {
    /// The pages that the bytes touch come to exist.
    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        let at = (address % PAGE_BYTES) as usize;
        let (first, rest) = bytes.split_at(bytes.len().min(PAGE_BYTES as usize - at));
        let page = self.pages.entry(address / PAGE_BYTES);
        page.or_insert_with(|| vec![0; PAGE_BYTES as usize])[at..][..first.len()]
            .copy_from_slice(first);
        if !rest.is_empty() {
            self.write(address + first.len() as u64, rest);
        }
    }

    /// Words of which a reader must notice a change, or else take no figure from them.
    pub fn put(&mut self, address: u64, words: &[u64]) {
        self.write(address, bytemuck::cast_slice(words));
        self.checked.extend((address..).step_by(8).take(words.len()));
    }

    /// Words that a reader has to believe, since nothing else in memory repeats them.
    pub fn put_trusted(&mut self, address: u64, words: &[u64]) {
        self.write(address, bytemuck::cast_slice(words));
        self.trusted.extend((address..).step_by(8).take(words.len()));
    }

    pub fn unmap(&mut self, address: u64) {
        self.pages.remove(&(address / PAGE_BYTES));
    }

    /// The two states change places at each of these counts of reads.
    pub fn changing_to(self, other: Image, at_reads: Vec<u64>) -> Image {
        Image { other: Some((other.into(), at_reads)), ..self }
    }

    /// One more read panics, so a walk that would never end fails its test at once.
    pub fn allowing(self, most_reads: u64) -> Image {
        Image { most_reads: Some(most_reads), ..self }
    }

    pub fn live(&self) -> Live<'_> {
        Live { tid: 0, source: self }
    }

    pub fn pages(&self, has_swap: bool) -> Pages<'_> {
        Pages { memory: self.live(), map: Box::new(self), has_swap, page_bytes: PAGE_BYTES }
    }

    pub fn now_ns(&self) -> u64 {
        self.count_read();
        self.reads.get() * READ_NS
    }

    /// Returns the state that this read sees.
    fn count_read(&self) -> &Image {
        let before = self.reads.replace(self.reads.get() + 1);
        assert!(self.most_reads.is_none_or(|most| before < most), "more than {before} reads");
        match &self.other {
            Some((other, at)) if at.iter().filter(|at| **at <= before).count() % 2 == 1 => other,
            _ => self,
        }
    }
}

impl Source for Image {
    fn copy(&self, _: u32, address: u64, into: &mut [u8]) -> Option<usize> {
        let (state, mut done) = (self.count_read(), 0);
        self.bytes.update(|bytes| bytes + into.len() as u64);
        while done < into.len() {
            let at = address + done as u64;
            let Some(page) = state.pages.get(&(at / PAGE_BYTES)) else {
                self.misses.update(|misses| misses + 1);
                return (done > 0).then_some(done);
            };
            let rest = &page[(at % PAGE_BYTES) as usize..];
            let length = rest.len().min(into.len() - done);
            into[done..][..length].copy_from_slice(&rest[..length]);
            done += length;
        }
        Some(done)
    }
}

impl PageMap for &Image {
    fn fill(&self, first_page: u64, entries: &mut [u64]) -> Option<()> {
        for (page, entry) in (first_page..).zip(entries) {
            *entry = if self.count_read().pages.contains_key(&page) { PRESENT } else { 0 };
        }
        Some(())
    }
}
