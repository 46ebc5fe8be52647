//! Serves orders for profiles from the history, as far as a share of the budget allows.

use super::history::History;
use super::server::{Order, Refusal};
use crate::analysis::View;
use crate::budget::Allowance;
use crate::collect::Detail;
use crate::render::pprof::{Series, write_next_for_stores};
use crate::sys;
use hyper::StatusCode;
use std::collections::BTreeMap;

const SHARE_OF_BUDGET: f64 = 0.2;
const SAVED_NS: u64 = 300_000_000;
/// A profile ends when its weights are complete, which is at most this long ago: for the views that
/// come from probes' windows, and for the others.
const LAGS_NS: [u64; 2] = [17_000_000_000, 2_000_000_000];

pub struct Profiles {
    allowance: Allowance,
    series: BTreeMap<View, Series>,
}

impl Profiles {
    pub fn new(budget: f64) -> Profiles {
        let cpus = SHARE_OF_BUDGET * budget * sys::online_cpu_count() as f64;
        Profiles { allowance: Allowance::new(cpus, SAVED_NS), series: BTreeMap::new() }
    }

    pub fn serve(&mut self, order: Order, history: &mut History) {
        let began_ns = sys::process_cpu_ns();
        let profile = match self.allowance.available_ns(sys::now_ns()) {
            0 => Err((
                StatusCode::TOO_MANY_REQUESTS,
                "profiles have used up their share of the budget. Ask less often".into(),
            )),
            _ => take(&order, history, self.series.entry(order.view).or_default()),
        };
        if profile.is_ok() {
            self.allowance.spend(sys::process_cpu_ns() - began_ns);
        }
        // Its client may have left.
        let _ = order.reply.send(profile);
    }
}

fn take(
    &Order { view, length, .. }: &Order,
    history: &mut History,
    series: &mut Series,
) -> Result<Vec<u8>, Refusal> {
    if matches!(view, View::Temporary | View::LiveBytes) {
        return Err((
            StatusCode::NOT_FOUND,
            format!("{view} takes `stalltrace record {}`", view.recorded_by()),
        ));
    }
    let failed = |error: anyhow::Error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"));
    let (length_ns, has_windows) = (length.as_nanos() as u64, view.has_windows());
    let now_ns = history.now_ns();
    let from_ns = now_ns.saturating_sub(length_ns + LAGS_NS[usize::from(!has_windows)]);
    let mut excerpt = history.since(from_ns, Detail::Brief).map_err(failed)?;
    let until_ns =
        if has_windows { excerpt.settled.allocations_until_ns } else { excerpt.settled.until_ns };
    let until_ns = until_ns - until_ns.saturating_sub(excerpt.start_ns) % excerpt.capture.slice_ns;
    excerpt.crop(until_ns.saturating_sub(length_ns)..until_ns);
    let mut profile = Vec::new();
    series.advance(now_ns);
    write_next_for_stores(&excerpt.capture, Some(view), series, &mut profile)
        .map_err(|error| failed(error.into()))?;
    Ok(profile)
}
