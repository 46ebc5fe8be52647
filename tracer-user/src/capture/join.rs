//! Two recordings of the same processes as one, one after the other.

use super::merge::{append, resliced};
use super::*;
use rustc_hash::FxHashMap;

/// What both name becomes one.
pub fn join(earlier: Capture, later: Capture) -> Capture {
    let slice_ns = earlier.slice_ns.max(later.slice_ns).max(1);
    let [mut all, mut later] = [earlier, later].map(|capture| resliced(capture, slice_ns));
    let delay_ns = later.started_unix_ns.saturating_sub(all.started_unix_ns).max(all.duration_ns);
    delay(&mut later, delay_ns.next_multiple_of(slice_ns));
    (all.started_unix_ns, all.partial) = (later.started_unix_ns, false);
    all.memory.iter_mut().for_each(|memory| memory.site_unknown = None);
    all.stops.iter_mut().for_each(|stop| stop.lasts = false);
    append(&mut all, later);

    all.shorten(
        List::Processes,
        |c| &mut c.processes,
        |c, id| (c.processes[id].pid, c.processes[id].name.clone()),
    );
    all.shorten(
        List::Threads,
        |c| &mut c.threads,
        |c, id| {
            let Thread { process, tid, name } = c.threads[id].clone();
            (process, tid, name)
        },
    );
    all.shorten(
        List::Sessions,
        |c| &mut c.sessions,
        |c, id| (c.sessions[id].process, c.sessions[id].id),
    );
    all.shorten(
        List::Modules,
        |c| &mut c.modules,
        |c, id| (c.modules[id].path.clone(), c.modules[id].build_id.clone()),
    );
    all.shorten(List::Frames, |c| &mut c.frames, |c, id| c.frames[id].clone());
    all.shorten(List::Stacks, |c| &mut c.stacks, |c, id| c.stacks[id].clone());
    all.shorten(List::Labels, |c| &mut c.labels, |c, id| c.labels[id].clone());
    join_locks(&mut all);
    join_gauges(&mut all.gauges);
    let key = |own: &Endpoint| (own.process, own.kind as u8, own.address.clone());
    all.endpoints.sort_by_key(key);
    all.endpoints.dedup_by(|later, kept| {
        let is_same = key(later) == key(kept);
        if is_same {
            kept.readings.append(&mut later.readings);
            kept.owners.splice(..0, later.owners.drain(..));
        }
        is_same
    });
    all.memory.sort_by_key(|memory| memory.process);
    all.memory.dedup_by(|later, kept| {
        let is_same = later.process == kept.process;
        if is_same {
            later.readings.splice(..0, kept.readings.drain(..));
            std::mem::swap(later, kept);
        }
        is_same
    });
    all
}

fn join_locks(all: &mut Capture) {
    let key = |own: &Lock| (own.process, own.kind, own.address, own.name.clone());
    let mut firsts = FxHashMap::default();
    let firsts: Vec<usize> =
        all.locks.iter().zip(0..).map(|(own, id)| *firsts.entry(key(own)).or_insert(id)).collect();
    for (id, &first) in firsts.iter().enumerate().filter(|(id, first)| id != *first) {
        let later = std::mem::take(&mut all.locks[id]);
        let kept = &mut all.locks[first];
        kept.max_wait_ns = kept.max_wait_ns.max(later.max_wait_ns);
        kept.histogram.resize(kept.histogram.len().max(later.histogram.len()), 0);
        kept.histogram.iter_mut().zip(later.histogram).for_each(|(sum, waits)| *sum += waits);
        kept.holder_waits.extend(later.holder_waits);
    }
    all.visit_ids(|list, id| {
        if list == List::Locks {
            *id = firsts[*id as usize] as u32;
        }
    });
    all.keep(List::Locks, |c| &mut c.locks, |id| firsts[id] == id);
}

fn join_gauges(gauges: &mut Vec<Gauge>) {
    gauges.sort_by(|a, b| (&a.name, &a.subject).cmp(&(&b.name, &b.subject)));
    gauges.dedup_by(|later, kept| {
        let is_same = (&later.name, &later.subject) == (&kept.name, &kept.subject);
        if is_same {
            // Each recording counts this one from its own start.
            let base = if kept.name == Gauge::NEIGHBOUR_CPU_NS { kept.latest() } else { 0 };
            kept.readings.extend(later.readings.iter().map(|(at_ns, own)| (*at_ns, base + own)));
        }
        is_same
    });
}

/// As if the recording had begun so much earlier.
fn delay(capture: &mut Capture, by_ns: u64) {
    let slices = (by_ns / capture.slice_ns.max(1)) as u32;
    capture.followed.iter_mut().for_each(|followed| delay(followed, by_ns));
    capture.shift_following(|from_ns| from_ns + by_ns);
    let readings = capture.endpoints.iter_mut().flat_map(|endpoint| &mut endpoint.readings);
    readings.for_each(|reading| reading.to_ns += by_ns);
    for table in capture.tables.slots_mut().flatten() {
        let own = table.samples.iter_mut().map(|sample| &mut sample.slice);
        own.chain(&mut table.unsampled).for_each(|slice| *slice += slices);
    }
    let Capture { gauges, memory, long_waits, runs, stops, blockers, holds, duration_ns, .. } =
        capture;
    let blockers = blockers.iter_mut().chain(holds.iter_mut().map(|own| &mut own.holder));
    let times = (gauges.iter_mut().flat_map(|gauge| &mut gauge.readings).map(|(at_ns, _)| at_ns))
        .chain(memory.iter_mut().flat_map(|Memory { readings, heap, .. }| {
            readings
                .iter_mut()
                .map(|r| &mut r.at_ns)
                .chain(heap.iter_mut().map(|heap| &mut heap.at_ns))
        }))
        .chain(long_waits.iter_mut().map(|wait| &mut wait.start_ns))
        .chain(runs.iter_mut().map(|run| &mut run.start_ns))
        .chain(stops.iter_mut().flat_map(|stop| [&mut stop.from_ns, &mut stop.to_ns]))
        .chain(blockers.flat_map(|blocker| [&mut blocker.from_ns, &mut blocker.to_ns]));
    times.chain([duration_ns]).for_each(|at_ns| *at_ns += by_ns);
    capture.started_unix_ns = capture.started_unix_ns.saturating_sub(by_ns);
}
