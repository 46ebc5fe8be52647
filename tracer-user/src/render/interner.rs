//! Numbers for values that a format stores once and refers to many times.

use std::hash::Hash;

use rustc_hash::FxHashMap;

pub struct Interner<T> {
    ids: FxHashMap<T, u32>,
    /// In the order of their ids.
    pub values: Vec<T>,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { ids: FxHashMap::default(), values: Vec::new() }
    }
}

impl<T: Clone + Eq + Hash> Interner<T> {
    /// One in which `first` has the id 0.
    pub fn starting_with(first: T) -> Self {
        let mut interner = Self::default();
        interner.id(first);
        interner
    }

    pub fn id(&mut self, value: T) -> u32 {
        *self.ids.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() as u32 - 1
        })
    }
}
