//! Keeps each thread's time in a slice within the length of that slice.
//!
//! A short wait is booked where it ended, though it may have begun a slice earlier. So what does not
//! fit into a slice moves to the nearest one that has room. No wait is lost or scaled by that.

use super::estimate::Weight;
use super::weights::{Key, Weights};
use rustc_hash::FxHashMap;
use std::hash::Hash;
use std::ops::Range;

/// The index of the CPU's table. Those before it hold waits.
const CPU: usize = 2;
/// The share by which a thread's waits may be too long: under the census, interrupts count as blocked.
const WAITS_ERROR: f64 = 0.005;
/// CPU samples err by less than this many standard deviations. A greater excess is not theirs.
const DEVIATIONS: f64 = 3.0;

/// With the index of its table.
type Row = (usize, Key, Weight);

/// The time in each slice, by its start: waiting, and on a CPU.
type Load = FxHashMap<u64, [f64; 2]>;

/// `tables` are the times blocked, queued and on a CPU. They get slices of at least `slice_ns`.
pub fn fit_to_slices(mut tables: [&mut Weights; 3], slice_ns: u64, span_ns: &Range<u64>) {
    let slice_ns = tables.iter().map(|table| table.slice_ns()).fold(slice_ns, u64::max);
    tables.iter_mut().for_each(|table| table.coarsen(slice_ns));
    let by_thread = loads(&tables, |key| key.thread);
    let threads = by_thread.len() as f64;
    let plans =
        by_thread.into_iter().map(|(id, load)| (id, Plan::new(&load, 1.0, slice_ns, span_ns)));
    carry_out(&mut tables, plans.collect(), |key| key.thread);

    // To cut each thread's CPU samples to its own room would bias their sum, since one that ran for
    // less than a period has either none or too many. So they are fitted for all threads together.
    let Some(mut all) = loads(&tables, |_| ()).remove(&()) else { return };
    all.values_mut().for_each(|[waits_ns, _]| *waits_ns *= 1.0 - WAITS_ERROR);
    let plan = Plan::new(&all, threads, slice_ns, span_ns);
    let samples = Weight::sum(tables[CPU].rows().map(|(.., weight)| weight)).observations;
    let factor = plan.cpu_scale.max(1.0 - DEVIATIONS / f64::from(samples).sqrt());
    if factor == plan.cpu_scale {
        carry_out(&mut tables[CPU..], [((), plan)].into_iter().collect(), |_| ());
    }
    tables[CPU].update(|_, weight| weight.times(factor));
}

fn loads<G: Eq + Hash>(tables: &[&mut Weights], group: fn(Key) -> G) -> FxHashMap<G, Load> {
    let mut loads = FxHashMap::<G, Load>::default();
    for (index, table) in tables.iter().enumerate() {
        for (key, at_ns, weight) in table.rows() {
            let load = loads.entry(group(key)).or_default();
            load.entry(at_ns).or_default()[usize::from(index == CPU)] += weight.value;
        }
    }
    loads
}

/// How to make a load fit.
struct Plan {
    /// What CPU samples count for. If there are too many in all, they must push no wait aside.
    cpu_scale: f64,
    /// For each slice that is too full: where how much of it goes.
    moves: FxHashMap<u64, Vec<(u64, f64)>>,
}

impl Plan {
    fn new(load: &Load, threads: f64, slice_ns: u64, span_ns: &Range<u64>) -> Plan {
        let first_ns = load.keys().copied().fold(span_ns.start / slice_ns * slice_ns, u64::min);
        let last_ns = load.keys().copied().fold(span_ns.end, u64::max);
        let [waits_ns, cpu_ns] = [0, 1].map(|kind| load.values().map(|ns| ns[kind]).sum::<f64>());
        let length_ns = (span_ns.end - first_ns) as f64;
        // Past the limit of threads, one id stands for many.
        let threads = threads.max(waits_ns / length_ns);
        let cpu_scale = ((threads * length_ns - waits_ns).max(0.0) / cpu_ns).min(1.0);
        let room_ns = |at_ns: u64| {
            let [waits_ns, cpu_ns] = load.get(&at_ns).copied().unwrap_or_default();
            let own_ns = span_ns.end.saturating_sub(at_ns).min(slice_ns) as f64;
            threads * own_ns - waits_ns - cpu_scale * cpu_ns
        };
        let mut plan = Plan { cpu_scale, moves: FxHashMap::default() };
        if load.keys().any(|at_ns| room_ns(*at_ns) <= -1.0) {
            let starts_ns = (first_ns..=last_ns).step_by(slice_ns as usize);
            plan.add_moves(starts_ns.map(|at_ns| (at_ns, room_ns(at_ns))).collect());
        }
        plan
    }

    /// Each slice has its start and its room, which may be negative.
    fn add_moves(&mut self, mut rooms: Vec<(u64, f64)>) {
        let count = rooms.len();
        for from in 0..count {
            let nearest = (1..count).flat_map(|step| [from.wrapping_sub(step), from + step]);
            for to in nearest.filter(|to| *to < count) {
                if rooms[from].1 > -1.0 {
                    break;
                }
                let ns = rooms[to].1.min(-rooms[from].1);
                if ns > 0.0 {
                    (rooms[from].1, rooms[to].1) = (rooms[from].1 + ns, rooms[to].1 - ns);
                    self.moves.entry(rooms[from].0).or_default().push((rooms[to].0, ns));
                }
            }
        }
    }
}

/// The last of the `tables` is the CPU's.
fn carry_out<G: Eq + Hash>(
    tables: &mut [&mut Weights],
    plans: FxHashMap<G, Plan>,
    group: fn(Key) -> G,
) {
    let (mut full, cpu) = (FxHashMap::<(G, u64), Vec<Row>>::default(), tables.len() - 1);
    for (index, table) in tables.iter_mut().enumerate() {
        for (key, at_ns, row) in
            table.extract(|key, at_ns| plans[&group(key)].moves.contains_key(&at_ns))
        {
            full.entry((group(key), at_ns)).or_default().push((index, key, row));
        }
    }
    for ((id, from_ns), mut rows) in full {
        let Plan { cpu_scale, moves } = &plans[&id];
        let size = |(table, _, row): &Row| row.value * if *table == cpu { *cpu_scale } else { 1.0 };
        // Sums of many waits go first, since their times are the least sure, and then CPU samples.
        // The later slices of a whole wait have no count, and go last.
        rows.sort_by_key(|row @ (table, _, own)| {
            (size(row) > 0.0, own.count > 0.0, *table != cpu, own.count as u64)
        });
        for &(to_ns, mut left_ns) in moves[&from_ns].iter().chain(&[(from_ns, f64::INFINITY)]) {
            while let Some(row @ (table, key, weight)) = rows.pop_if(|_| left_ns > 0.0) {
                let share = (left_ns / size(&row)).min(1.0);
                left_ns -= size(&row);
                rows.extend((share < 1.0).then(|| (table, key, weight.share(1.0 - share))));
                let observations = if share < 1.0 { 0 } else { weight.observations };
                tables[table].add(key, to_ns, Weight { observations, ..weight.share(share) });
            }
        }
    }
}
