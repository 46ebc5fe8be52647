//! What the kernel programs and userspace must agree on: map records, unwind rows, and the
//! step from one frame to the next.
#![cfg_attr(not(test), no_std)]

pub mod control;
pub mod descriptors;
pub mod events;
pub mod fingerprint;
pub mod records;
pub mod requests;
pub mod rule;
pub mod shared;
pub mod unwind;
