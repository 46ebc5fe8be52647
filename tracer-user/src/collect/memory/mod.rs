//! How much memory the targets take, and which blocks of their heaps stay.

pub mod blocks;
pub mod byte_counts;
pub mod sizes;
