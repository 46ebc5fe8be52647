//! Who waits behind whom, and for which table.

use super::server::*;
use crate::binary::tests::fixtures::seeded;
use crate::process::image::{Harm, harms};
use crate::programs::Queue;
use proptest::prelude::*;

const FEW_READS: u64 = 50 * BACKENDS as u64;

/// A long query, an `ALTER TABLE` behind it, and two queries behind that.
fn pile_up() -> Server {
    let waits = |mode| Backend { awaits: Some((0, mode)), ..Backend::default() };
    let holder = Backend { holds: [Some(1), None], ..Backend::default() };
    Server { version: 13, backends: vec![holder, waits(8), waits(1), waits(1)] }
}

fn fronts(queues: Vec<Queue>) -> Vec<Vec<usize>> {
    queues.into_iter().map(|queue| queue.behind).collect()
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn the_queues_are_those_of_pg_blocking_pids(server in servers()) {
        prop_assert_eq!(server.read(&server.build().allowing(FEW_READS)), server.truth());
    }

    #[test]
    fn harmed_locks_invent_no_blocker_and_no_table(server in servers(), later in servers(), harm in harms()) {
        // A stray pointer may lead to a page of pointers, which is then searched as a segment.
        let image = server.build().harmed(harm, later.build()).allowing(10 * FEW_READS);
        let has_lock = |place: &usize| [&server, &later].iter().any(|state| {
            state.backends[*place].holds != [None; 2] || state.backends[*place].awaits.is_some()
        });
        for (place, (found, truth)) in server.read(&image).into_iter().zip(server.truth()).enumerate() {
            let is_held = match harm.0 {
                Harm::Overwritten => found.behind.is_empty() || found.behind == truth.behind,
                Harm::Unmapped => found.behind.iter().all(|front| truth.behind.contains(front)),
                Harm::Changed | Harm::Flickering | Harm::Mixed => found.behind.iter().all(has_lock),
                Harm::Scrambled => found.behind.iter().all(|front| *front < BACKENDS),
                Harm::Random => found.behind.is_empty(),
            };
            prop_assert!(is_held && !found.behind.contains(&place), "{place}: {found:?}, not {truth:?}");
            if let Some(name) = found.object {
                let table = TABLES.iter().position(|(_, own)| *own == name);
                prop_assert!(table.is_some(), "{name}");
                if matches!(harm.0, Harm::Overwritten | Harm::Unmapped) {
                    prop_assert_eq!(table, server.backends[place].awaits.map(|(lock, _)| lock));
                }
            }
        }
    }
}

#[test]
fn version_19_has_the_same_queues_though_it_moved_their_links() {
    let server = Server { version: 19, ..pile_up() };
    assert_eq!(fronts(server.read(&server.build())), [vec![], vec![0], vec![1], vec![1]]);
}

#[test]
fn a_parallel_query_blocks_as_its_leader_and_never_itself() {
    let mut server = pile_up();
    server.backends.push(Backend::default());
    server.backends[0].leader = Some(4);
    server.backends[3].leader = Some(1);
    assert_eq!(fronts(server.read(&server.build())), [vec![], vec![4], vec![1], vec![], vec![]]);
}

#[test]
fn a_backend_whose_leader_is_torn_is_not_behind_itself() {
    let mut server = pile_up();
    server.backends[0].leader = Some(1);
    server.backends[1].leader = Some(2);
    assert_eq!(server.read(&server.build())[1], Queue::default());
}

#[test]
fn a_ring_that_runs_in_a_circle_or_skips_a_link_gives_no_queue() {
    let server = pile_up();
    assert_eq!(fronts(server.read(&server.build())), [vec![], vec![0], vec![1], vec![1]]);
    let hold = |backend| hold_link(backend, 0);
    let waiters = [(3, 3), (3, 1), (1, 3)].map(|(from, to)| (record(from), record(to)));
    let holds = [(3, 3), (3, 0), (0, 2)].map(|(from, to)| (hold(from), hold(to)));
    for (from, to) in waiters.into_iter().chain(holds) {
        let mut image = server.build().allowing(FEW_READS);
        image.put(from + 8, &[to]);
        assert_eq!(server.read(&image), vec![Queue::default(); 4], "{from:x} to {to:x}");
    }
}

/// The links of the other lock's ring all agree, but never lead back to the first lock.
#[test]
fn waiters_that_move_to_another_lock_are_not_followed_round_its_ring() {
    let (server, mut later) = (pile_up(), pile_up());
    later.backends[1..].iter_mut().for_each(|backend| backend.awaits = Some((1, 5)));
    for reads in 0..60 {
        let image = server.build().changing_to(later.build(), vec![reads]).allowing(FEW_READS);
        assert_eq!(server.read(&image)[0], Queue::default());
    }
}

#[test]
fn a_cache_of_nothing_but_circles_costs_no_more_than_a_full_one() {
    let server = pile_up();
    // Two backends' caches are searched, each of 64 segments of 256 buckets. A chain is read one
    // element past its limit of 16.
    let mut image = server.build().allowing(2 * 64 * 256 / 16 * 17 + 2 * FEW_READS);
    image.put(DIRECTORY, &[SEGMENT; 256]);
    image.put(SEGMENT, &[ELEMENTS + 32; 256]);
    image.put(ELEMENTS + 32, &[ELEMENTS + 32]);
    assert_eq!(server.read(&image)[1], Queue { behind: vec![0], ..Queue::default() });
}

#[test]
fn a_name_that_overruns_its_field_is_no_name() {
    let server = pile_up();
    let object = |length| {
        let mut image = server.build();
        image.write(name_at(0), &vec![b'x'; length]);
        server.read(&image).swap_remove(1).object
    };
    assert_eq!([object(63), object(64)], [Some("x".repeat(63)), None]);
}
