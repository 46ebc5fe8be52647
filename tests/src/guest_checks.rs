//! What every kernel must get right, recorded in a guest and judged on the host.

use crate::guest::Guest;
use crate::*;
use std::fs;
use std::path::Path;
use tempfile::TempDir;

/// Attaches to a fixture once it is ready, lets it work, and keeps what both printed.
const ATTACH: &str = r#"
attach() {
    name=$1 flags=$2
    shift 2
    mkdir "$name"
    mkfifo "/tmp/$name"
    "$@" <"/tmp/$name" >"$name/truth" &
    target=$!
    exec 3>"/tmp/$name"
    until grep -qs ready "$name/truth"; do sleep 0.1; done
    STALLTRACE_JOURNAL=$name/capture.journal stalltrace record -p $target $flags -o "$name/capture.stall" 2>"$name/log" 3>&- &
    tracer=$!
    until grep -qs ^Tracing "$name/log" || ! kill -0 $tracer; do sleep 0.1; done
    echo >&3
    until grep -q done "$name/truth" || ! kill -0 $target; do sleep 0.1; done
    kill -TERM $tracer
    wait $tracer || { cat "$name/log"; false; }
    exec 3>&-
    wait $target
    cat "$name/log"
    rm "$name/capture.html"
}
"#;

/// Takes one of the recordings that a guest left.
pub fn recording(files: &TempDir, name: &str) -> (Recording, Truth) {
    let dir = scratch();
    fs::rename(files.path().join(name), &dir).unwrap();
    let truth = Truth::parse(&fs::read_to_string(dir.path().join("truth")).unwrap_or_default());
    (Recording { stdout: String::new(), stderr: String::new(), dir }, truth)
}

/// Exact counts with whole stacks, a lock with its holder, a census, a consolidation, a heap's figures,
/// requests that a peer holds, and no breakpoint left behind where disarming is slow.
pub fn assert_traces(guest: &Guest) {
    for source in ["counts.c", "locks.c", "heap.c", "memory.c", "switches.c", "connections.c"] {
        let mut fixture = Fixture::new(source);
        if guest.arm64 {
            fixture =
                fixture.compiler("aarch64-linux-gnu-gcc").flags("-mbranch-protection=standard");
        }
        guest.add_program(&fixture.build());
    }
    // An emulated CPU switches so slowly that the hooks might fit into the default budget.
    let script = "attach counts --exact counts
                  attach locks '' locks mutex_convoy 3
                  attach heap '' heap freed_earlier
                  attach memory '' memory at_rest 300
                  attach census '--budget 0.5' switches lesser_lock 3
                  ip link set lo up
                  attach tcp '' connections held 4
                  attach unix '' connections held 4 /tmp
                  for i in $(seq 12); do sleep 600 2>/dev/null | counts >/dev/null 2>&1 & done
                  sleep 1
                  stalltrace record -n counts -d 1 -o /tmp/many.stall >/dev/null
                  if dmesg | grep 'leaking uprobe'; then false; fi";
    let files = guest.run(&format!("{ATTACH}{script}")).expect("the guest's script failed");

    let (counts, truth) = recording(&files, "counts");
    expect::c_counts(&counts, &truth);

    let (locks, _) = recording(&files, "locks");
    let lock = &locks.json().locks[0];
    assert_eq!((lock.name.as_str(), lock.kind.as_str()), ("cache_lock", "mutex"));
    assert!(lock.holders[0].stack.has("evict"), "{lock:#?}");
    locks.folded("lock-wait").assert_has("reader;lookup");
    locks.folded("off-cpu").assert_has("idle_worker");

    let (census, truth) = recording(&files, "census");
    expect::census_totals(&census, &truth);

    let (memory, truth) = recording(&files, "memory");
    expect::heap_at_rest(&memory.json(), &truth);

    for (name, directory) in [("tcp", None), ("unix", Some(Path::new("/tmp")))] {
        let (connections, truth) = recording(&files, name);
        expect::held_requests(&connections.json(), &truth, directory);
    }

    let (heap, _) = recording(&files, "heap");
    heap.folded("slow-path")
        .under("malloc_consolidate")
        .assert_has("main;freed_earlier;build_reply");
}
