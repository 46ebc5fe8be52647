//! `stalltrace calls`.

use stalltrace_tests::calls::{Calls, events, longest_ns, shape};
use stalltrace_tests::traces::Text;
use stalltrace_tests::*;

/// Under a budget, a CPU that is held up for some 50 ms can take the probes out, which leaves a gap.
const EVERY_CALL: &[&str] = &["--exact", "--no-children"];

fn run_fixture(args: &[&str], flags: &[&str]) -> (String, Truth) {
    let program = Fixture::new("calls.cpp").flags("-foptimize-sibling-calls").build();
    let mut target = Target::start(&program, args);
    let calls = Calls::attach(target.pid(), &[&["--function", "step_*"], flags].concat());
    let truth = target.work();
    let text = calls.stop();
    target.exit();
    (text, truth)
}

#[test]
fn every_way_to_end_has_its_nesting_and_its_duration() {
    let (text, truth) = run_fixture(&["endings"], EVERY_CALL);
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
    let shape = shape(&run_fixture(&["signalled"], EVERY_CALL).0);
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
    let (text, _) = run_fixture(&["endings"], &[EVERY_CALL, &flags].concat());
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
    let (text, _) = run_fixture(&["open_at_start"], EVERY_CALL);
    assert_eq!(shape(&text), ["-> step_waiting (inferred)", "<- step_waiting (inferred)"]);
    assert_mentions(&text, &["  waits for a pipe"]);
}

#[test]
fn recursion_deeper_than_a_stack_is_kept_still_nests() {
    let (text, _) = run_fixture(&["deep"], EVERY_CALL);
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

/// The first of two calls ends, and the second begins, while a stopped tracer has no probes.
fn stop_between_turns(flags: &[&str]) -> String {
    let program = Fixture::new("calls.cpp").build();
    let mut target = Target::start(&program, &["turns"]);
    let (pid, text) = (target.pid(), Text::of(target.pid()));
    let calls = Calls::attach(pid, &[&["--function", "step_waiting"], flags].concat());
    let probed = text.changes(pid).len();
    target.go();
    target.stdout.until("ready");
    calls.process.signal(libc::SIGSTOP);
    wait_until("the probes are out", || text.changes(pid).is_empty());
    target.go();
    target.stdout.until("ready");
    calls.process.signal(libc::SIGCONT);
    wait_until("the probes are back", || text.changes(pid).len() >= probed);
    target.work();
    calls.stop()
}

#[test]
fn two_calls_are_not_measured_as_one_when_the_tracer_was_stopped() {
    let text = stop_between_turns(&[]);
    assert_mentions(&text, &["<- step_waiting", "Note: the tracer was stopped or starved"]);
    assert!(!shape(&text).contains(&"<- step_waiting".to_owned()), "{text}");
}

#[test]
fn no_all_clear_is_given_when_the_tracer_was_stopped() {
    let text = stop_between_turns(&["--slower-than", "1h"]);
    assert_mentions(&text, &["is not known, since the tracer was stopped or starved"]);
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
    calls::blocked_statement(&["--exact"]);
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
