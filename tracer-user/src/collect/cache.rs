//! A map of bounded size.

use rustc_hash::FxHashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// The key that stands for a value.
pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// Forgets what has not been asked for while a generation of newer entries came.
pub struct Cache<V, const GENERATION: usize>([FxHashMap<u64, V>; 2]);

impl<V, const GENERATION: usize> Default for Cache<V, GENERATION> {
    fn default() -> Self {
        Cache(Default::default())
    }
}

impl<V, const GENERATION: usize> Cache<V, GENERATION> {
    pub fn get(&mut self, key: u64) -> Option<&mut V> {
        if !self.0[0].contains_key(&key) {
            let value = self.0[1].remove(&key)?;
            self.insert(key, value);
        }
        self.0[0].get_mut(&key)
    }

    pub fn insert(&mut self, key: u64, value: V) {
        if self.0[0].len() >= GENERATION {
            self.0[1] = std::mem::take(&mut self.0[0]);
        }
        self.0[0].insert(key, value);
    }

    pub fn remove(&mut self, key: u64) -> Option<V> {
        self.0.iter_mut().find_map(|generation| generation.remove(&key))
    }
}
