//! The lines that the summary and the tables of single views share.

use super::layout::{WIDTH, clip, width};
use crate::analysis::{
    Analysis, Class, LockRow, Part, Site, SlowPathRow, Trust, Unit, View, share, shorten,
};
use crate::render::quantity::{self, counted, percent, time};
use crate::render::words::awaited;

/// What stands before the name in a row, and so before the lines that continue it.
pub const INDENT: &str = "                        ";

/// Said of a site that only CPU samples saw.
pub const NO_SIZES: &str = "sizes not known";

/// `   figure  share  text`
pub fn row(figure: &str, part: f64, text: &str) -> String {
    format!("{figure:>16} {:>5}  {text}", percent(part))
}

/// `site < caller < its caller`, with as many callers as fit in `room`.
pub fn chain(site: &Site, room: usize) -> String {
    let mut text = shorten(site.name).into_owned();
    for caller in site.callers.iter().map(|caller| shorten(caller)) {
        if width(&text) + 3 + width(&caller) > room {
            break;
        }
        text += &format!(" < {caller}");
    }
    text
}

/// A site with its figure and share, and `remark` at the end.
pub fn site_row(analysis: &Analysis, view: View, site: &Site, total: u64, remark: &str) -> String {
    let figure = match site.interval {
        Some(interval) => interval.figure(view.unit(), site.value),
        None => {
            Trust::new(analysis.estimated(view), site.lower_bound).figure(view.unit(), site.value)
        }
    };
    let start = row(&figure, share(site.value, total), "");
    format!("{start}{}{remark}", chain(site, WIDTH.saturating_sub(width(&start) + width(remark))))
}

/// `2.10 threads  26%  lock: cache_lock, in lookup < serve`
pub fn load_part(analysis: &Analysis, part: &Part) -> String {
    let threads = share(part.ns, analysis.capture.duration_ns);
    let start = row(&format!("{threads:.2} threads"), part.share, &part.title());
    let site = analysis.part_site(part).filter(|_| part.class != Class::RunQueue);
    let room = WIDTH.saturating_sub(width(&start) + width(", most in "));
    match site {
        Some(site) if site.name == part.name => {
            let callers = chain(&site, room + width(&shorten(site.name)));
            format!("{start}{}", &callers[shorten(site.name).len()..])
        }
        Some(site) if site.value >= part.ns / 2 => {
            format!("{start}, most in {}", chain(&site, room))
        }
        _ => start,
    }
}

pub fn lock(analysis: &Analysis, lock: &LockRow, total_ns: u64) -> String {
    let trust = Trust::new(analysis.estimated(View::LockWait), false);
    let figures = format!(
        " ({}{}), {}, longest {}",
        if lock.idle { "idle " } else { "" },
        lock.lock.kind.name(),
        trust.mark(counted(trust.round(lock.waits), "wait")),
        time(lock.lock.max_wait_ns as f64),
    );
    let room = WIDTH.saturating_sub(INDENT.len() + width(&figures));
    let text = clip(&lock.short_name(), room) + &figures;
    row(&trust.mark(time(lock.wait_ns as f64)), share(lock.wait_ns, total_ns), &text)
}

/// `label  share  site < caller`, under a lock or a slow path.
pub fn detail(label: &str, part: f64, site: &Site) -> String {
    let start = format!("{INDENT}{label:<8} {:>5}  ", percent(part.min(1.0)));
    format!("{start}{}", chain(site, WIDTH - start.len()))
}

/// The heaviest `limit` waiters and holders of a lock, and what the holder waited for.
pub fn lock_parties(analysis: &Analysis, lock: &LockRow, limit: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for (label, parties) in [("waiter", &lock.waiters), ("holder", &lock.holders)] {
        let sites = analysis.party_sites(parties, limit);
        lines.extend(sites.iter().map(|site| detail(label, share(site.value, lock.wait_ns), site)));
    }
    if let Some((wait, part)) = lock.holder_blocked() {
        lines.push(format!(
            "{INDENT}{:8} {:>5}  while the holder waited for {}",
            "",
            percent(part),
            awaited(&wait.what)
        ));
    }
    lines
}

pub fn slow_path(path: &SlowPathRow, total_ns: u64) -> String {
    let trust = path.trust();
    let text = format!(
        "{}, {}{}, longest {}{}",
        path.path.name,
        trust.mark(counted(trust.round(path.calls), "call")),
        path.calls_interval.remark(Unit::Calls),
        path.longest().trust.mark(time(path.path.max_ns as f64)),
        if trust == Trust::Exact { "" } else { " (sampled)" },
    );
    row(&trust.mark(time(path.total_ns as f64)), share(path.total_ns, total_ns), &text)
}

/// The heaviest `limit` sites that paid for a slow path, and that caused it.
pub fn slow_path_parties(analysis: &Analysis, path: &SlowPathRow, limit: usize) -> Vec<String> {
    let payers = analysis.paying_sites(path, limit);
    let payers =
        payers.iter().map(|site| detail("paid by", share(site.value, path.total_ns), site));
    let causes = analysis.freeing_sites(path.path);
    payers
        .chain(causes.iter().take(limit).map(|(site, part)| detail("freed by", *part, site)))
        .collect()
}

/// `≤64 B 80%, ≤4 KiB 20%`: the classes that hold a hundredth or more.
pub fn histogram(classes: impl Iterator<Item = (String, u64)> + Clone) -> String {
    let total = classes.clone().map(|(_, amount)| amount).sum();
    let shown = classes.filter(|&(_, amount)| share(amount, total) >= 0.01);
    let entry = |(bound, amount)| format!("≤{bound} {}", percent(share(amount, total)));
    shown.map(entry).collect::<Vec<_>>().join(", ")
}

/// The size class of the median allocation.
pub fn typical_size(classes: &[(u8, u64)]) -> Option<String> {
    let (total, mut seen) = (classes.iter().map(|&(_, calls)| calls).sum::<u64>(), 0);
    let median = classes.iter().find(|&&(_, calls)| {
        seen += calls;
        seen * 2 >= total
    });
    median.map(|&(bucket, _)| quantity::size_class(bucket))
}

/// `condition 10.0 s, lock 2.10 s`: as many of the reasons as fit in `room`.
pub fn waits(analysis: &Analysis, room: usize) -> String {
    let trust = Trust::new(analysis.estimated(View::OffCpu), false);
    let mut text = String::new();
    for (reason, wait_ns) in analysis.waits() {
        let entry = format!("{reason} {}", trust.mark(time(wait_ns as f64)));
        if width(&text) + width(&entry) + width(", …") > room {
            return text + "…";
        }
        text = text + &entry + ", ";
    }
    text.trim_end_matches(", ").into()
}

/// `1.20 s waiting for a CPU, 300 ms throttled`
pub fn run_queue(analysis: &Analysis) -> String {
    let (sums, trust) =
        (analysis.run_queue(), Trust::new(analysis.estimated(View::RunQueue), false));
    let waiting = format!("{} waiting for a CPU", trust.mark(time(sums.waiting_ns as f64)));
    match sums.throttled_ns {
        0 => waiting,
        ns => format!("{waiting}, {} throttled by the cgroup", trust.mark(time(ns as f64))),
    }
}
