//! `stalltrace calls`.

use stalltrace_tests::calls::Calls;
use stalltrace_tests::database::Postgres;
use stalltrace_tests::*;

fn run_fixture(args: &[&str], flags: &[&str]) -> (String, Truth) {
    let program = Fixture::new("calls.cpp").flags("-foptimize-sibling-calls").build();
    let mut target = Target::start(&program, args);
    let calls = Calls::attach(target.pid(), &[&["--function", "step_*"], flags].concat());
    let truth = target.work();
    let text = calls.stop();
    target.exit();
    (text, truth)
}

/// The lines of the trees, with their indents and without their timestamps.
fn events(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| {
        let (seconds, event) = line.trim_start().split_once("  ")?;
        seconds.parse::<f64>().is_ok().then_some(event)
    })
}

/// The entries and the ends, without their durations.
fn shape(text: &str) -> Vec<String> {
    let calls = events(text).filter(|event| event.contains("-> ") || event.contains("<- "));
    let plain = |event: &str| match event.rsplit_once("  ").filter(|_| event.contains("<- ")) {
        Some((call, rest)) if rest.ends_with("(inferred)") => format!("{call} (inferred)"),
        Some((call, _)) => call.to_owned(),
        None => event.to_owned(),
    };
    calls.map(plain).collect()
}

/// The longest duration that follows `prefix`.
fn longest_ns(text: &str, prefix: &str) -> u64 {
    let duration = |event: &str| {
        let mut words = event.trim_start().strip_prefix(prefix)?.split_whitespace();
        let number: f64 = words.next()?.parse().ok()?;
        let units = [("ns", 1.0), ("µs", 1e3), ("ms", 1e6), ("s", 1e9)];
        let unit = words.next()?;
        Some((number * units.iter().find(|(name, _)| *name == unit)?.1) as u64)
    };
    events(text).filter_map(duration).max().unwrap_or_else(|| panic!("no {prefix}"))
}

#[test]
fn every_way_to_end_has_its_nesting_and_its_duration() {
    let (text, truth) = run_fixture(&["endings"], &[]);
    let expected = "\
-> step_outer
  -> step_inner
  <- step_inner
<- step_outer
-> step_recurse
  -> step_recurse
    -> step_recurse
    <- step_recurse
  <- step_recurse
<- step_recurse
-> step_jumper
  -> step_target
  <- step_target
<- step_jumper (inferred)
-> step_napper
<- step_napper (inferred)
-> step_catcher
  -> step_thrower
  <- step_thrower (inferred)
<- step_catcher
-> step_escaper
<- step_escaper (inferred)
-> step_fiber
<- step_fiber (inferred)
-> step_between
<- step_between
-> step_fiber (inferred)
<- step_fiber (inferred)";
    assert_eq!(shape(&text).join("\n"), expected);
    let names = ["outer", "inner", "recurse", "jumper", "napper", "thrower", "escaper"];
    for (name, sleep_ms) in names.into_iter().zip([100, 60, 50, 80, 80, 70, 60]) {
        let name = format!("step_{name}");
        let reported_ns = longest_ns(&text, &format!("<- {name} "));
        assert_between(&name, reported_ns, sleep_ms * 1_000_000, truth[&name]);
    }
    let inner: Vec<_> = events(&text).skip_while(|event| *event != "  -> step_inner").collect();
    let wait = inner.iter().position(|event| event.starts_with("    waits for a timer")).unwrap();
    let allocator = inner[1..wait].iter().filter(|event| !event.contains("slow path"));
    assert_eq!(allocator.collect::<Vec<_>>(), [&"    malloc  4,321 bytes", &"    free"]);
}

#[test]
fn a_signals_handler_nests_in_the_call_that_it_interrupts() {
    let shape = shape(&run_fixture(&["signalled"], &[]).0);
    let shape: Vec<_> = shape.iter().map(|line| line.trim_end_matches(" (inferred)")).collect();
    assert_eq!(
        shape,
        ["-> step_signalled", "  -> step_handler", "  <- step_handler", "<- step_signalled"]
    );
}

#[test]
fn slower_than_keeps_whole_outermost_calls_and_the_timeline_has_them() {
    let dir = scratch();
    let (capture, trace) = (dir.path().join("calls.stall"), dir.path().join("calls.trace"));
    let flags = ["--slower-than", "95ms", "-o", capture.to_str().unwrap()];
    let (text, _) = run_fixture(&["endings"], &flags);
    assert_eq!(
        shape(&text)[..4],
        ["-> step_outer", "  -> step_inner", "  <- step_inner", "<- step_outer"]
    );
    assert!(!text.contains("step_between") && !text.contains("step_fiber"));
    run(stalltrace().arg("report").arg(&capture).args(["--format", "timeline", "-o"]).arg(&trace));
    assert_mentions(
        &String::from_utf8_lossy(&std::fs::read(trace).unwrap()),
        &["step_outer", "step_inner"],
    );
}

#[test]
fn a_call_that_was_open_at_the_start_is_inferred() {
    let (text, _) = run_fixture(&["open_at_start"], &[]);
    assert_eq!(shape(&text), ["-> step_waiting (inferred)", "<- step_waiting (inferred)"]);
    assert_mentions(&text, &["  waits for a pipe"]);
}

#[test]
fn recursion_deeper_than_a_stack_is_kept_still_nests() {
    let (text, _) = run_fixture(&["deep"], &[]);
    let shape = shape(&text);
    assert_eq!(shape.len(), 800);
    assert!(shape[399].ends_with("[399] -> step_recurse") && !text.contains("inferred"));
}

#[test]
fn a_function_that_breaks_the_budget_is_disarmed_and_the_rest_go_on() {
    let (text, _) = run_fixture(&["hot"], &["--slower-than", "10ms"]);
    assert_mentions(&text, &["step_hot broke the budget, and was disarmed", "<- step_target"]);
}

#[test]
fn no_all_clear_is_given_for_a_function_that_was_disarmed() {
    let (text, _) = run_fixture(&["hot"], &["--slower-than", "5s"]);
    assert_mentions(&text, &["is not known, since step_hot was disarmed"]);
    assert!(!text.contains("No call"), "{text}");
}

#[test]
fn rust_down_to_jemalloc() {
    let program = Fixture::rust("hello", "--features jemalloc");
    let text = run(stalltrace().args(["calls", "--function", "hello::*", "--"]).arg(program));
    println!("{text}");
    assert_eq!(
        shape(&text),
        ["-> hello::main", "  -> hello::greeting", "  <- hello::greeting", "<- hello::main"]
    );
    assert_mentions(&text, &["Hello, world!", "    _rjem_malloc  77 bytes", "  _rjem_sdallocx"]);
}

#[test]
fn go_switches_goroutines_and_moves_stacks_unharmed() {
    let mut target = Target::start(&Fixture::go(false, ""), &[]);
    let calls = Calls::attach(target.pid(), &["--exact", "--function", "main.deepen", "main.burn"]);
    let truth = target.work();
    let shape = shape(&calls.stop());
    target.exit();
    let seen = shape.iter().filter(|event| event.ends_with("-> main.burn")).count();
    assert_eq!(seen as u64, truth["rounds"]);
}

#[test]
fn postgres_shows_the_blocked_statement_and_no_fast_one() {
    let db = Postgres::start(&[]);
    let (mut holder, mut waiter) = (db.session(), db.session());
    let calls =
        Calls::attach(db.0.pid(), &["--function", "standard_ExecutorRun", "--slower-than", "1s"]);
    let update = "update pgbench_branches set bbalance = bbalance + 1";
    let waiter_pid = waiter.query("select pg_backend_pid()").remove(0);
    (0..200).for_each(|_| drop(waiter.query(update)));
    holder.query(&format!("begin; {update}"));
    let blocked = holder.block(&mut waiter, update, || db.lock_waiters() == 1);
    let text = calls.stop();
    assert_eq!(shape(&text), ["-> standard_ExecutorRun", "<- standard_ExecutorRun"]);
    assert_mentions(&text, &[&format!("(pid {waiter_pid},")]);
    let wait_ns = longest_ns(&text, "waits for transactionid (postgres-lock)");
    assert_between("the lock wait", wait_ns, blocked.start, blocked.end);
}

#[test]
fn a_pattern_that_matches_nothing_or_too_much_is_refused() {
    let target = Target::fixture("calls.cpp", &["deep"]);
    let with = |pattern| {
        let mut command = stalltrace();
        command.args(["calls", "-p", &target.pid().to_string(), "--function", pattern]);
        command
    };
    assert_fails(&mut with("step_otuer"), 1, &["no function matches", "are: step_outer"]);
    assert_fails(&mut with("*"), 1, &["too many functions", "200"]);
}
