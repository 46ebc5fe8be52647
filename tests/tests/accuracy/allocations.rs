//! The views of allocations under default flags, against what each load truly did.

use stalltrace_tests::allocation_loads::{Estimate, Measured, measure};
use stalltrace_tests::database::Redis;
use stalltrace_tests::*;

fn assert_holds(own: &Estimate) {
    assert!(own.holds(), "{:?}, for {}", own.view.interval, own.true_total());
}

/// One run, whose intervals must hold the truth.
fn record(load: &str) -> Measured {
    let run = measure(load, 1).remove(0);
    run.views.iter().for_each(assert_holds);
    assert_at_most("stated overhead", run.overhead, 0.02);
    run
}

fn assert_factor(what: &str, ratio: f64, most: f64) {
    assert_at_most(&format!("the factor by which {what} is off"), ratio.max(1.0 / ratio), most);
}

/// The bar of 1.5 is for the median of many runs, which `cargo xtask bench intervals` gives.
fn has_its_heaviest_site(load: &str) -> Measured {
    let run = record(load);
    for own in &run.views {
        assert!(own.has_true_leader(), "{:#?}", own.view.sites);
        assert_factor(own.true_leader(), own.ratio(own.true_leader()), 2.0);
    }
    run
}

fn has_its_totals_and_shares(load: &str) -> Measured {
    let run = record(load);
    for own in &run.views {
        assert_at_most("error of a total", (own.total_ratio() - 1.0).abs(), 0.2);
        assert_at_most("error of a share", own.share_error(), 0.05);
    }
    run
}

macro_rules! heaviest_sites {
    ($($load:ident)*) => {$(
        #[test]
        fn $load() {
            has_its_heaviest_site(stringify!($load));
        }
    )*};
}

heaviest_sites!(demo bulk_load bursts phases lone_burst tight_burst);

#[test]
fn rare_large() {
    let run = has_its_heaviest_site("rare_large");
    assert_factor("export_table", run.views[1].ratio("export_table"), 1.02);
}

#[test]
fn short_lived_children() {
    // To follow so many forks can cost more than the budget by itself.
    measure("children", 1)[0].views.iter().for_each(assert_holds);
}

#[test]
fn mariadb() {
    has_its_totals_and_shares("mariadb");
}

#[test]
fn redis() {
    assert_factor(
        "jemalloc's total",
        has_its_totals_and_shares("redis").views[1].total_ratio(),
        1.05,
    );
}

#[test]
fn db_bench() {
    has_its_totals_and_shares("db_bench");
}

#[test]
fn sqlite() {
    // Its phases are too dense for more than a dozen windows, which tell no more than this.
    record("sqlite").views.iter().for_each(|own| assert_factor("a total", own.total_ratio(), 2.0));
}

#[test]
fn cpython() {
    record("cpython").views.iter().for_each(|own| assert_factor("a total", own.total_ratio(), 2.0));
}

/// A pause of the tracer's rightly loses a few, so this is no test for CI.
#[test]
fn each_large_request_counts_once_while_small_ones_are_sampled() {
    let on = |suite| Fixture::new("allocations.c").on_glibc_of(suite);
    let on_jemalloc = command(Fixture::new("allocations.c").flags("-ljemalloc").build(), [""; 0]);
    for mut program in [on("bullseye"), on("bookworm"), on("trixie"), on_jemalloc] {
        let (recording, _) = trace(&mut Target::spawn(program.arg("large_requests")), &[]);
        assert!(recording.json().views["alloc-calls"].estimated);
        let calls = recording.folded("alloc-calls");
        calls.assert_exactly("huge_by_malloc;malloc", 200);
        for entry in ["malloc", "calloc", "realloc", "alignment"] {
            calls.assert_exactly(&format!("large_by_{entry}"), 200);
        }
    }
}

#[test]
fn most_of_the_bytes_of_a_redis_are_in_its_few_large_values() {
    let db = Redis::start(&[]);
    let socket = db.0.dir().join("s.sock").display().to_string();
    let sets = |options: &str| {
        let mut benchmark = command("redis-benchmark", ["-s", &socket, "-q", "-t", "set"]);
        benchmark.args(options.split(' '));
        benchmark
    };
    let _small = Process::in_background(&mut sets("-n 1000000000 -r 10000"));
    let tracer = Tracer::attach(db.0.pid(), &[]);
    for _ in 0..25 {
        sleep_ms(200);
        run(&mut sets("-n 1 -c 1 -d 4000000"));
    }
    let report = tracer.stop().json();
    let view = &report.views["alloc-bytes"];
    assert_within("all bytes", view.total, report.counted_bytes.unwrap(), 0.05);
    let is_large = |site: &&json::Site| site.sizes.iter().any(|size| size.max_bytes > 1 << 20);
    let has_large =
        report.views["alloc-calls"].sites.iter().filter(is_large).map(|site| &site.name);
    let sites = has_large.filter_map(|name| view.sites.iter().find(|site| site.name == *name));
    assert_at_least("large values", sites.map(|site| site.value as f64).sum(), 25.0 * 4e6);
}
