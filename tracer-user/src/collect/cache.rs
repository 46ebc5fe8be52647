//! Maps of bounded size.

use lru::LruCache;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::num::NonZeroUsize;

/// The key that stands for a value.
pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// Keeps the `most` entries that were used last, and takes memory only as it fills.
pub fn of_size<K: Hash + Eq, V>(most: usize) -> LruCache<K, V> {
    LruCache::sparse(NonZeroUsize::new(most).unwrap_or(NonZeroUsize::MIN))
}
