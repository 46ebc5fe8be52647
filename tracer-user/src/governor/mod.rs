//! Keeps the overhead inside the budget, and turns what windows saw into estimates. Nothing
//! here touches the system; `docs/overhead.md` has the reasoning.

mod calibration;
mod duty;
mod estimate;
mod pacer;
mod plan;
mod thinning;

pub use calibration::{Activity, Calibration};
pub use duty::{Counting, Duty};
pub use estimate::{CpuWindow, Observed, TrapCosts, Window};
pub use pacer::Pacer;
pub use plan::{LaneCosts, Plan, SHORTEST_WINDOW_NS};
pub use thinning::THINNEST;
