//! Several captures as one, laid side by side from a common start.

use anyhow::anyhow;
use rustc_hash::FxHashMap;

use super::validate::validate;
use super::*;

/// The result lasts as long as the longest capture, so its rates are those of all hosts together.
pub fn merge(captures: Vec<Capture>) -> anyhow::Result<Capture> {
    let slice_ns = captures.iter().map(|capture| capture.slice_ns).max().unwrap_or(1).max(1);
    if captures.len() <= 1 {
        return Ok(captures.into_iter().next().unwrap_or_default());
    }
    let mut captures =
        captures.into_iter().map(|capture| resliced(with_own_spots(capture), slice_ns));
    let mut merged = captures.next().unwrap_or_default();

    captures.for_each(|capture| append(&mut merged, capture));
    if let Some(timeline) = &mut merged.timeline {
        timeline.sort_by_key(|span| span.start_ns);
    }
    validate(&merged).map_err(|why| anyhow!("cannot merge the captures: {why}. Give fewer"))?;
    Ok(merged)
}

/// Keeps one capture of each recording: the longest, since another may be its checkpoint.
pub fn without_repeats(captures: Vec<Capture>) -> Vec<Capture> {
    let recording = |capture: &Capture| {
        (capture.started_unix_ns, capture.processes.first().map(|p| (p.host.clone(), p.pid)))
    };
    let (given, mut kept) = (captures.len(), Vec::<Capture>::new());
    for capture in captures {
        match kept.iter_mut().find(|known| recording(known) == recording(&capture)) {
            Some(known) if known.duration_ns < capture.duration_ns => *known = capture,
            Some(_) => {}
            None => kept.push(capture),
        }
    }
    if kept.len() < given {
        kept[0].warnings.push("A recording was given more than once, and counts once.".into());
    }
    kept
}

/// What holds for all of one capture's processes does not hold for another's.
fn with_own_spots(mut capture: Capture) -> Capture {
    for spot in capture.blind_spots.iter_mut().filter(|spot| spot.processes.is_empty()) {
        spot.processes = (0..capture.processes.len() as u32).map(ProcessId).collect();
    }
    capture
}

pub(super) fn resliced(mut capture: Capture, slice_ns: u64) -> Capture {
    let reslice =
        |slice: &mut u32| *slice = (u64::from(*slice) * capture.slice_ns / slice_ns) as u32;
    for table in capture.tables.slots_mut().flatten() {
        table.samples.iter_mut().for_each(|sample| reslice(&mut sample.slice));
        table.unsampled.iter_mut().for_each(reslice);
        table.unsampled.dedup();
        // Beside another capture's samples, these must say for themselves that they are estimates.
        if table.estimated && table.samples.iter().all(|sample| sample.inferred_percent == 0) {
            table.samples.iter_mut().for_each(|sample| sample.inferred_percent = 100);
        }
    }
    Capture { slice_ns, ..capture }
}

pub(super) fn append(into: &mut Capture, mut from: Capture) {
    let places: Vec<_> = from.slow_paths.iter().map(|path| place_of(into, path)).collect();
    let new_statements = renumber(&mut from, into, &places);
    for (path, place) in std::mem::take(&mut from.slow_paths).into_iter().zip(places) {
        let totals_ns = [path_ns(into, place), path_ns(&from, place)];
        join_paths(&mut into.slow_paths[place.0 as usize], path, totals_ns);
    }

    into.focus_ns = None;
    into.started_unix_ns = into.started_unix_ns.min(from.started_unix_ns);
    into.duration_ns = into.duration_ns.max(from.duration_ns);
    into.cpus = into.cpus.max(from.cpus);
    into.partial |= from.partial;
    into.overhead.estimated = into.overhead.estimated.max(from.overhead.estimated);
    into.overhead.budget =
        into.overhead.budget.into_iter().chain(from.overhead.budget).reduce(f64::max);
    let mut uneven = false;
    for (ours, theirs) in into.tables.slots_mut().zip(from.tables.slots_mut()) {
        uneven |= ours.is_some() != theirs.is_some();
        let Some(theirs) = theirs.take() else { continue };
        let ours = ours.get_or_insert_default();
        ours.samples.extend(theirs.samples);
        ours.estimated |= theirs.estimated;
        ours.burst_room_percent = ours.burst_room_percent.max(theirs.burst_room_percent);
        ours.window_slowdown_percent =
            ours.window_slowdown_percent.max(theirs.window_slowdown_percent);
        ours.unsampled.extend(theirs.unsampled);
        ours.unsampled.sort_unstable();
        ours.unsampled.dedup();
        ours.lost = ours.lost.saturating_add(theirs.lost);
        ours.empty_because = ours.empty_because.take().or(theirs.empty_because);
    }
    if uneven {
        from.warnings.push("Some views were recorded in only some of the merged captures.".into());
    }
    into.blind_spots.extend(from.blind_spots);
    into.processes.extend(from.processes);
    into.threads.extend(from.threads);
    into.modules.extend(from.modules);
    into.frames.extend(from.frames);
    into.stacks.extend(from.stacks);
    into.labels.extend(from.labels);
    into.statements.extend(new_statements);
    into.sessions.extend(from.sessions);
    into.blockers.extend(from.blockers);
    into.blockers.sort_by_key(|blocker| std::cmp::Reverse(blocker.wait_ns));
    into.holds.extend(from.holds);
    into.gauges.extend(from.gauges);
    into.memory.extend(from.memory);
    into.sizes.extend(from.sizes);
    into.locks.extend(from.locks);
    into.dependencies.extend(from.dependencies);
    into.long_waits.extend(from.long_waits);
    into.runs.extend(from.runs);
    into.stops.extend(from.stops);
    into.endpoints.extend(from.endpoints);
    into.followed.extend(from.followed);
    into.deadlocks.extend(from.deadlocks);
    if let Some(spans) = from.timeline {
        into.timeline.get_or_insert_default().extend(spans);
    }
    from.warnings.retain(|warning| !into.warnings.contains(warning));
    into.warnings.extend(from.warnings);
}

/// Moves the ids of `from` past those of `into`. A statement is the same on every host, so this gives
/// only those that `into` lacks.
fn renumber(from: &mut Capture, into: &Capture, paths: &[SlowPathId]) -> Vec<String> {
    let known: FxHashMap<&String, u32> = into.statements.iter().zip(0..).collect();
    let mut new = Vec::new();
    let place = |text: String| {
        known.get(&text).copied().unwrap_or_else(|| {
            new.push(text);
            (into.statements.len() + new.len() - 1) as u32
        })
    };
    let places: Vec<u32> = std::mem::take(&mut from.statements).into_iter().map(place).collect();
    from.visit_ids(|list, id| {
        let before = match list {
            List::Statements => return *id = places[*id as usize],
            List::SlowPaths => return *id = paths[*id as usize].0,
            List::Processes => into.processes.len(),
            List::Threads => into.threads.len(),
            List::Modules => into.modules.len(),
            List::Frames => into.frames.len(),
            List::Stacks => into.stacks.len(),
            List::Locks => into.locks.len(),
            List::Labels => into.labels.len(),
            List::Sessions => into.sessions.len(),
        };
        *id += before as u32;
    });
    new
}

fn place_of(into: &mut Capture, path: &SlowPath) -> SlowPathId {
    let place = into.slow_paths.iter().position(|ours| ours.name == path.name);
    SlowPathId(place.unwrap_or_else(|| {
        let (name, note) = (path.name.clone(), path.note.clone());
        into.slow_paths.push(SlowPath { name, note, status: path.status, ..SlowPath::default() });
        into.slow_paths.len() - 1
    }) as u32)
}

fn path_ns(capture: &Capture, id: SlowPathId) -> f64 {
    let samples = capture.tables.slow_paths.iter().flat_map(|table| &table.samples);
    samples.filter(|sample| sample.cause == Cause::SlowPath(id)).map(|s| s.value as f64).sum()
}

fn join_paths(ours: &mut SlowPath, theirs: SlowPath, [our_ns, their_ns]: [f64; 2]) {
    // A sum is an estimate if any part is.
    let rank = |status| match status {
        SlowPathStatus::NotApplicable => 0,
        SlowPathStatus::NotFound => 1,
        SlowPathStatus::Traced => 2,
        SlowPathStatus::Sampled => 3,
    };
    if rank(theirs.status) > rank(ours.status) {
        (ours.status, ours.note) = (theirs.status, theirs.note);
    }
    if theirs.max_ns > ours.max_ns {
        (ours.max_ns, ours.max_stack) = (theirs.max_ns, theirs.max_stack);
    }
    ours.bytes = ours.bytes.saturating_add(theirs.bytes);
    for new in theirs.triggers {
        match ours.triggers.iter_mut().find(|known| known.trigger == new.trigger) {
            Some(known) => {
                known.calls = known.calls.saturating_add(new.calls);
                known.total_ns = known.total_ns.saturating_add(new.total_ns);
            }
            None => ours.triggers.push(new),
        }
    }
    let their_part = if our_ns + their_ns > 0.0 { their_ns / (our_ns + their_ns) } else { 0.5 };
    ours.freed_by.iter_mut().for_each(|freed| freed.share *= 1.0 - their_part);
    let scaled = |freed: FreedBy| FreedBy { share: freed.share * their_part, ..freed };
    ours.freed_by.extend(theirs.freed_by.into_iter().map(scaled));
    ours.freed_by.sort_by(|a, b| b.share.total_cmp(&a.share));
}
