//! Memory, for scripts and for the summary.

use crate::analysis::{Analysis, Trust};
use crate::capture::{Arena, Capture, Heap, Memory, MemoryReading};
use crate::render::quantity::{bytes, counted};
use serde_json::{Value, json};

/// Largest first.
pub fn by_size(all: &[Memory]) -> Vec<&Memory> {
    let mut sorted: Vec<_> = all.iter().filter(|memory| !memory.readings.is_empty()).collect();
    sorted.sort_by_key(|memory| {
        std::cmp::Reverse(memory.readings.last().map(MemoryReading::own_bytes))
    });
    sorted
}

pub fn to_json(capture: &Capture, memory: &Memory) -> Value {
    let [first, last] =
        [memory.readings.first(), memory.readings.last()].map(|r| r.copied().unwrap_or_default());
    let (heap, room) = (memory.heap.as_ref(), memory.room.as_ref());
    let sum = |figure: fn(&Arena) -> u64| heap.map(|heap| heap.sum(figure));
    let cgroup = room.and_then(|room| room.cgroup.as_ref());
    let arena = |arena: &Arena| {
        let mut entry = json!(arena);
        entry["used_bytes"] = arena.size_bytes.saturating_sub(arena.free_bytes).into();
        entry
    };
    json!({
        "pid": capture[memory.process].pid,
        "name": capture[memory.process].name,
        "rss_start_bytes": first.resident_bytes,
        "rss_end_bytes": last.resident_bytes,
        "anonymous_bytes": last.anonymous_bytes,
        "shared_bytes": last.shared_bytes,
        "swapped_bytes": last.swapped_bytes,
        "huge_bytes": last.huge_bytes,
        "transparent_huge_bytes": memory.transparent_huge_bytes,
        "growth_bytes_per_s": memory.rise().map(|rise| rise.bytes_per_second().round()),
        "net_growth_bytes": memory.net_change(&(first.at_ns..last.at_ns)).map(|bytes| bytes as i64),
        "room_bytes": room.map(|room| room.bytes),
        "cgroup": cgroup.map(|(path, limit_bytes)| json!({"path": path, "limit_bytes": limit_bytes})),
        "heap_bytes": heap.map(Heap::size_bytes).or(last.heap_bytes),
        "used_bytes": heap.map(Heap::used_bytes),
        "mapped_bytes": heap.map(|heap| heap.mapped_bytes),
        "free_bytes": sum(|arena| arena.free_bytes),
        "trimmable_bytes": sum(|arena| arena.trimmable_bytes),
        "pinned_bytes": sum(|arena| arena.pinned_bytes),
        "fast_chunks": sum(|arena| arena.fast_chunks),
        "fast_bytes": sum(|arena| arena.fast_bytes),
        "estimated": heap.map(Heap::is_estimated),
        "arenas": heap.map(|heap| heap.arenas.iter().map(arena).collect::<Value>()),
        "readings": memory.readings,
    })
}

/// "120 MiB to 480 MiB resident; heap 450 MiB in 9 arenas, 12 MiB of it free"
pub fn summary(analysis: &Analysis) -> Option<String> {
    let [start, end] = analysis.resident_ends()?.map(|size| bytes(size as f64));
    let mut text =
        if start == end { format!("{end} resident") } else { format!("{start} to {end} resident") };
    let all = &analysis.capture.memory;
    let swapped: u64 =
        all.iter().filter_map(|memory| Some(memory.readings.last()?.swapped_bytes)).sum();
    text.extend((swapped > 0).then(|| format!(", {} in swap", bytes(swapped as f64))));
    let largest = *by_size(all).first()?;
    if let Some(heap) = &largest.heap {
        let whose =
            (all.len() > 1).then(|| format!(" of pid {}", analysis.capture[largest.process].pid));
        text += &format!(
            "; heap{} {} in {}, {} of it free",
            whose.unwrap_or_default(),
            bytes(heap.size_bytes() as f64),
            counted(heap.arenas.len() as u64, "arena"),
            Trust::new(heap.is_estimated(), swapped > 0)
                .mark(bytes(heap.sum(|arena| arena.free_bytes) as f64)),
        );
    }
    Some(text)
}
