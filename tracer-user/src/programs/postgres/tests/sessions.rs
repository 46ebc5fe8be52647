//! What a backend's entry says of its session.

use super::server::{ENTRY, backends, bias};
use crate::binary::tests::fixtures::seeded;
use crate::process::image::{Harm, Image, harms};
use crate::programs::{Reader, Sessions, Status};
use proptest::prelude::*;
use std::time::{Duration, UNIX_EPOCH};

const AT: u64 = 0x70_0f80;
const TEXT: u64 = 0x80_0ff8;
const PID: u32 = 4711;
/// The start of 2020, in microseconds from that of 2000.
const BEGAN: u64 = 631_152_000_000_000;
const STATES: [&str; 7] = [
    "idle",
    "idle",
    "active",
    "idle in transaction",
    "fastpath function call",
    "idle in transaction (aborted)",
    "not tracked",
];

fn entry(changes: u64, state: usize, began: u64) -> Image {
    let mut image = Image::default();
    image.put(bias(0) + ENTRY, &[AT]);
    image.put_trusted(AT, &[u64::from(PID) << 32 | changes, 0, 0, began]);
    image.put_trusted(AT + 232, &[state as u64, 0, TEXT]);
    image.write(TEXT, b"select * from accounts where id = 7\0");
    image.allowing(10)
}

/// Its pid, its status and the shape of the statement that it runs.
fn read(image: &Image) -> Option<(u32, Status, Option<String>)> {
    let (sessions, mut memory) = (backends(), image.live());
    let located = sessions.layout(bias(0)).locate(0, &mut memory)?;
    let text = memory.text(located.text, located.most_bytes as usize);
    let status = sessions.status(Reader { memory, bias: bias(0) }, &located)?;
    Some((located.id, status, text.and_then(|text| sessions.shape(&text, 0))))
}

#[test]
fn each_state_has_its_name_and_only_an_active_session_a_statement() {
    for (state, name) in STATES.into_iter().enumerate().skip(1) {
        let (pid, status, shape) = read(&entry(2, state, 0)).unwrap();
        assert_eq!((pid, status.state, status.last_text), (PID, name, Some(TEXT)));
        assert_eq!((status.in_transaction, status.transaction_age_ns), (false, None));
        let expected = (name == "active").then_some("select * from accounts where id = ?");
        assert_eq!(shape.as_deref(), expected);
    }
}

#[test]
fn a_transaction_has_its_age_unless_it_begins_in_the_future() {
    let age = || (UNIX_EPOCH + Duration::from_secs(1_577_836_800)).elapsed().unwrap().as_secs();
    let (least, (_, status, _), most) = (age(), read(&entry(2, 3, BEGAN)).unwrap(), age());
    assert!(status.in_transaction);
    assert!((least..=most).contains(&(status.transaction_age_ns.unwrap() / 1_000_000_000)));
    assert_eq!(read(&entry(2, 3, u64::MAX)).unwrap().1.transaction_age_ns, None);
}

#[test]
fn an_entry_that_is_being_changed_or_has_no_known_state_is_no_session() {
    assert!(read(&entry(3, 2, 0)).is_none());
    assert!(read(&entry(2, STATES.len(), 0)).is_none());
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_harmed_entry_invents_no_statement(states in [1..7usize, 1..7usize], harm in harms()) {
        let image = entry(2, states[0], BEGAN).harmed(harm, entry(4, states[1], 0));
        if let Some((pid, status, shape)) = read(&image) {
            prop_assert_ne!(harm.0, Harm::Random);
            prop_assert!(shape.is_none_or(|shape| shape == "select * from accounts where id = ?"));
            if !matches!(harm.0, Harm::Overwritten | Harm::Scrambled) {
                prop_assert_eq!(pid, PID);
                prop_assert!(states.iter().any(|state| STATES[*state] == status.state));
            }
        }
    }
}
