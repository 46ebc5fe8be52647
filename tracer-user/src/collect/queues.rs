//! Looks at all the sessions of a server, for as long as some of them wait for each other's locks.

use super::requests::Seen;
use super::shapes::ShapeKey;
use super::unexplained::{self, Unexplained};
use super::{Collector, Sink};
use crate::capture::{Aspect, LockKind, SessionId};
use crate::observation::{Member, Observation, Queues};
use crate::process::memory::Live;
use crate::process::{Process, Serial, procfs};
use crate::programs::{Reader, Seat, Sessions};
use crate::sys;
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::records::Thread;
use stalltrace_common::requests::TEXT_BYTES;
use std::collections::BTreeMap;

const SHORTEST_GAP_NS: u64 = 150_000_000;
/// The gap after a look is this many times its cost, so looks take 0.25% of one CPU at most.
const GAP_PER_COST: u64 = 400;
const LONGEST_GAP_NS: u64 = 5_000_000_000;
/// Each wait that has nobody in front costs a read of `/proc` to confirm.
const MOST_UNEXPLAINED: usize = 8;

#[derive(Default)]
pub struct Looks {
    pub is_wanted: bool,
    last_ns: u64,
    due_ns: u64,
    /// What each thread was doing at the last look, as a hash, and whether it waited.
    before: FxHashMap<u32, (u64, bool)>,
    /// By the server's family.
    unexplained: FxHashMap<Serial, Unexplained>,
}

/// A thread to look at. It has no record if its process is not traced.
struct Place {
    tid: u32,
    record: Option<Thread>,
    awaits: Option<LockKind>,
}

struct Found {
    seat: Seat<'static>,
    /// It has no statement until it is known to be in a queue.
    member: Member,
    shape: Option<ShapeKey>,
    /// A hash of what it is doing.
    doing: u64,
}

impl Collector {
    pub(super) fn look_at_queues_if_due(&mut self, now_ns: u64, sink: &mut dyn Sink) -> Result<()> {
        if now_ns < self.looks.due_ns { Ok(()) } else { self.look_at_queues(sink) }
    }

    pub(super) fn look_at_queues(&mut self, sink: &mut dyn Sink) -> Result<()> {
        if !self.looks.is_wanted || !self.options.statements {
            return Ok(());
        }
        let (now_ns, began_ns) = (sys::now_ns(), sys::thread_cpu_ns());
        let mut families = BTreeMap::<Serial, Vec<Place>>::new();
        for thread in self.maps.threads()? {
            let Some(family) = self.tracker.process(thread.who).map(|p| p.family) else { continue };
            let is_blocked = thread.since_ns != 0 && thread.woken_ns < thread.since_ns;
            let awaits = is_blocked.then(|| self.awaited_lock(&thread, sink)).flatten();
            let awaits = awaits.filter(|kind| kind.is_transactional());
            let place = Place { tid: thread.who.tid, record: Some(thread), awaits };
            families.entry(family).or_default().push(place);
        }
        families.retain(|_, places| places.iter().any(|place| place.awaits.is_some()));
        self.looks.is_wanted = !families.is_empty();
        let mut seen = FxHashMap::default();
        for places in families.into_values() {
            let queues = self.look_at_server(places, now_ns, &mut seen);
            self.translator.out.extend(queues.map(Observation::Queues));
        }
        self.flush(sink);
        let gap_ns = GAP_PER_COST * (sys::thread_cpu_ns() - began_ns);
        self.looks.due_ns = now_ns + gap_ns.clamp(SHORTEST_GAP_NS, LONGEST_GAP_NS);
        (self.looks.last_ns, self.looks.before) = (now_ns, seen);
        Ok(())
    }

    fn look_at_server(
        &mut self,
        mut places: Vec<Place>,
        now_ns: u64,
        seen: &mut FxHashMap<u32, (u64, bool)>,
    ) -> Option<Queues> {
        let Collector { tracker, translator, looks, sleepers, start_ns, .. } = self;
        let waiter = places.iter().find(|place| place.awaits.is_some())?.record?;
        let first = tracker.process(waiter.who)?;
        let (sessions, bias) = translator.servers.sessions(first)?;
        // The holder need not be among the backends that the user has chosen.
        if let Some(parent) = procfs::stat(first.pid).map(|stat| stat.parent)
            && sessions.are_processes()
            && tracker.current(parent).is_none()
        {
            let others = procfs::with_descendants(&[parent]).into_iter();
            let others = others.filter(|pid| tracker.current(*pid).is_none());
            places.extend(others.map(|tid| Place { tid, record: None, awaits: None }));
        }
        let (mut seats, mut members, mut shapes) = (Vec::new(), Vec::new(), Vec::new());
        for place in &places {
            let process = place.record.and_then(|thread| tracker.process(thread.who));
            let reader = Reader { memory: Live::of(place.tid), bias };
            let Some(Found { mut seat, mut member, shape, doing }) =
                translator.find(&*sessions, process.unwrap_or(first), reader, place)
            else {
                continue;
            };
            let before = looks.before.get(&place.tid);
            seat.is_steady = before.is_some_and(|before| before.0 == doing);
            if let Some(thread) = place.record.filter(|_| place.awaits.is_some()) {
                // A server wakes its waiters now and then, and they sleep anew.
                let went_on = before == Some(&(doing, true));
                let since_ns =
                    if went_on || thread.last_switch_ns == 0 { 0 } else { thread.since_ns };
                member.waited_ns =
                    now_ns.saturating_sub(since_ns.max(looks.last_ns).max(*start_ns));
            }
            seen.insert(place.tid, (doing, place.awaits.is_some()));
            seats.push(seat);
            members.push(member);
            shapes.push(shape);
        }
        for (member, queue) in members.iter_mut().zip(sessions.queues(&seats)) {
            (member.behind, member.object) = (queue.behind, queue.object);
            member.is_partial = queue.is_partial;
        }
        if sessions.knows_holders() {
            let behind = seats.iter().zip(&members).filter(|(_, member)| !member.behind.is_empty());
            let explained: FxHashSet<u32> =
                behind.map(|(seat, _)| seat.reader.memory.tid).collect();
            let others =
                places.iter().filter(|p| p.awaits.is_some() && !explained.contains(&p.tid));
            let others = others.filter_map(|place| place.record).take(MOST_UNEXPLAINED);
            let asleep = others.filter(|thread| sleepers.is_still_asleep(thread));
            let waits = asleep.map(|thread| (thread.who.tid, thread.since_ns)).collect();
            let server = looks.unexplained.entry(first.family).or_default();
            if server.add_look(waits, !explained.is_empty()) {
                translator.miss(Aspect::Statements, unexplained::WHY);
            }
        }
        let (is_kept, known) = (are_in_queues(&members), &mut translator.requests.shapes);
        let waited_ns = members.iter().map(|member| member.waited_ns).sum();
        for ((member, shape), _) in
            members.iter_mut().zip(shapes).zip(&is_kept).filter(|all| *all.1)
        {
            member.statement = shape.and_then(|shape| {
                known.favour(shape, waited_ns, &mut translator.out);
                known.id(shape)
            });
        }
        let members = only(members, is_kept);
        Some(Queues { at_ns: now_ns, certain: sessions.knows_holders(), members })
    }
}

impl super::translate::Translator {
    fn find(
        &mut self,
        of: &dyn Sessions,
        process: &Process,
        reader: Reader<'static>,
        place: &Place,
    ) -> Option<Found> {
        let read = || {
            let seen =
                Seen::of(of, reader, place.record.map_or(0, |thread| thread.thread_pointer))?;
            let standing = of.standing(reader, &seen.located)?;
            let last = standing.last_text.filter(|_| seen.located.text == 0);
            Some((seen, standing, last.and_then(|at| reader.memory.text(at, TEXT_BYTES))))
        };
        // A thread that runs may free or overwrite its text while that is read.
        let ((seen, standing, last), again) = (read()?, read()?);
        if (seen.hash(), &last) != (again.0.hash(), &again.2) {
            return None;
        }
        let thread = place.record.map(|_| {
            self.threads.thread(process, (place.tid, u64::MAX), &mut self.servers, &mut self.out)
        });
        let session = self.session(of, process, reader, &seen.located)?;
        self.set_state(session, standing.state);
        let running = self.statement(of, &seen.text, 0);
        let shape = match seen.located.text {
            0 => self.last_statement(of, session, last),
            _ => running,
        };
        let slept_ns = place.record.filter(|_| seen.located.text == 0).map_or(0, |t| t.since_ns);
        let statement = running.and_then(|key| self.requests.shapes.text(key)).map(String::from);
        Some(Found {
            seat: Seat { reader, standing, statement, awaits: place.awaits, is_steady: false },
            member: Member {
                session,
                thread,
                state: standing.state.into(),
                transaction_age_ns: standing.transaction_age_ns,
                ending: standing.ending,
                ..Member::default()
            },
            shape,
            doing: seen.hash() ^ slept_ns,
        })
    }

    /// From the server's own copy if it keeps one, or else as our samples saw it.
    fn last_statement(
        &mut self,
        of: &dyn Sessions,
        session: SessionId,
        text: Option<Vec<u8>>,
    ) -> Option<ShapeKey> {
        match text {
            Some(text) => self.statement(of, &text, 0),
            None => self.requests.last_statement(session),
        }
    }
}

fn are_in_queues(members: &[Member]) -> Vec<bool> {
    let mut is_kept: Vec<bool> = members.iter().map(|member| !member.behind.is_empty()).collect();
    members.iter().flat_map(|member| &member.behind).for_each(|front| is_kept[*front] = true);
    is_kept
}

fn only(members: Vec<Member>, is_kept: Vec<bool>) -> Vec<Member> {
    let count_before = |count: &mut usize, is_kept: &bool| {
        Some(std::mem::replace(count, *count + usize::from(*is_kept)))
    };
    let places: Vec<usize> = is_kept.iter().scan(0, count_before).collect();
    let kept = members.into_iter().zip(is_kept).filter(|(_, is_kept)| *is_kept);
    kept.map(|(member, _)| Member {
        behind: member.behind.iter().map(|front| places[*front]).collect(),
        ..member
    })
    .collect()
}
