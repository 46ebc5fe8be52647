//! A map of bounded size.

use lru::LruCache;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::num::NonZeroUsize;

/// The key that stands for a value.
pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// Keeps the `MOST` entries that were used last, and takes memory only as it fills.
pub struct Cache<K, V, const MOST: usize> {
    pub entries: LruCache<K, V>,
}

impl<K: Hash + Eq, V, const MOST: usize> Default for Cache<K, V, MOST> {
    fn default() -> Self {
        Cache { entries: LruCache::sparse(const { NonZeroUsize::new(MOST).unwrap() }) }
    }
}
