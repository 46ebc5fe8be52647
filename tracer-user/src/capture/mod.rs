//! The data model of a recording, and its file.

mod blind_spots;
#[cfg(test)]
pub mod builder;
mod calls;
mod endpoints;
mod file;
mod followed;
mod ids;
mod join;
mod memory;
mod merge;
mod model;
mod names;
mod output;
mod sessions;
mod stops;
#[cfg(test)]
mod tests;
mod validate;

pub use blind_spots::{Aspect, BlindSpot};
pub use calls::{CallEvent, CallLine, CallReport, CallTree, Happening};
pub use endpoints::{Awaits, EndKind, Endpoint, Owner, Traffic};
pub use file::{is_capture, read, write};
pub use followed::{MOST_HOPS, Standing};
pub use ids::List;
pub use join::join;
pub use memory::{Arena, Heap, Kept, Memory, MemoryReading, Rise, Room};
pub use merge::{merge, without_repeats};
pub use model::*;
pub use output::{NotOurs, Output};
pub use sessions::{Blocker, Ending, Held, Hold, Queued, Request, Session};
pub use stops::{Stop, Stopper};

impl Tables {
    /// The tables that were recorded.
    pub fn recorded(&self) -> impl Iterator<Item = &Table> {
        let Tables {
            allocations,
            frees,
            temporary,
            live,
            slow_paths,
            page_faults,
            off_cpu,
            holders,
            wakers,
            run_queue,
            cpu,
            heap_growth,
        } = self;
        let allocator = [allocations, frees, temporary, live, slow_paths, page_faults];
        allocator
            .into_iter()
            .chain([off_cpu, holders, wakers, run_queue, cpu, heap_growth])
            .flatten()
    }

    /// Every table's place, recorded or not, always in the same order.
    pub fn slots_mut(&mut self) -> impl Iterator<Item = &mut Option<Table>> {
        let Tables {
            allocations,
            frees,
            temporary,
            live,
            slow_paths,
            page_faults,
            off_cpu,
            holders,
            wakers,
            run_queue,
            cpu,
            heap_growth,
        } = self;
        let allocator = [allocations, frees, temporary, live, slow_paths, page_faults];
        allocator.into_iter().chain([off_cpu, holders, wakers, run_queue, cpu, heap_growth])
    }
}
