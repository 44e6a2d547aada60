//! skillspy for arm64, on an emulated arm64 machine. Its recordings are read by this host's skillspy.

use crate::{check::assert_faults_of_the_demo, faults::alarms, owners::KINDS, state};
use serde_json::Value;
use skillspy_tests::{
    bundle, fixture,
    guest::{Console, Guest},
    root,
    skillspy::items,
};
use std::fs;

const CALLS: u64 = 224;
/// `start` runs Node and sets `pid` and `port`. `trace` records it until `stop`.
const FUNCTIONS: &str = r#"
start() {
    rm -f /tmp/port; tail -f /dev/null | node --expose-gc "$1" >/tmp/port 2>&1 & pid=$!
    until port=$(grep -Em1 '^[0-9]+$' /tmp/port); do sleep 1; kill -0 $pid || { cat /tmp/port; exit; }; done
}
trace() {
    rm -f /tmp/said; skillspy record --pid $pid --budget 100 --duration 20m -o "$1" 2>/tmp/said & tracer=$!
    until [ -s /tmp/said ]; do sleep 1; done
}
stop() { kill $tracer; wait $tracer; cat /tmp/said; }
"#;

fn guest(pages: &str, major: &str) -> Guest {
    let guest = Guest::arm64(pages, major);
    // The SDK is one file there, since an emulated Node takes long over hundreds.
    bundle("lib/serve.cjs", &guest.path("lib/serve.cjs"), &[]);
    let states = ["main.mjs", "exported.mjs", "legacy.cjs"].map(|name| format!("state/{name}"));
    for name in states.iter().map(String::as_str).chain(["owners.mjs", "lib/owners-callers.mjs"]) {
        fs::copy(fixture(name), guest.path(name)).unwrap();
    }
    fs::copy(fixture("state/shelf.cjs"), guest.path("node_modules/shelf/shelf.cjs")).unwrap();
    for name in ["twin.mjs", "mcp.mjs", "tools.mjs", "users.mjs"] {
        fs::copy(root().join("tracer/demo").join(name), guest.path(name)).unwrap();
    }
    guest
}

fn run(guest: Guest, script: &str) -> Console {
    guest.run(&format!("{FUNCTIONS}{script}"))
}

fn check_owners_and_state(pages: &str, major: &str) -> Console {
    let script = format!(
        r#"skillspy doctor; grep -m1 KernelPageSize /proc/self/smaps | tr -s ' '
        echo "the heap's limit is $(node -p 'v8.getHeapStatistics().heap_size_limit')"
        start /owners.mjs; trace owners.spy
        node /lib/owners-callers.mjs $port {CALLS} {}; sleep 2; stop; kill $pid
        export SHELF=/node_modules/shelf/shelf.cjs; start /state/main.mjs
        skillspy dump --format json --pid $pid >state.json"#,
        KINDS.join(" ")
    );
    let console = run(guest(pages, major), &script);
    console.assert_printed(&["accepts every program", &format!("{CALLS} calls were answered")]);
    let recording = console.recording("owners.spy");
    let (report, text) = (recording.json(), recording.report("text"));
    let calls = items(&report, "requests").iter().filter(|request| request["tool"].is_string());
    let is_right = |request: &&Value| {
        let id: u64 = request["rpc_id"].as_str().unwrap().parse().unwrap();
        request["user"] == format!("user-{}", id % 16) && request["random_calls"] == 1 + id % 7
    };
    let (right, wrong): (Vec<_>, Vec<_>) = calls.partition(is_right);
    assert_eq!(right.len() as u64, CALLS, "{} wrong, as {:?}\n{text}", wrong.len(), wrong.first());
    assert_eq!(report["random"][0]["function"], "draw", "{text}");
    let [used, limit] = ["heap_bytes", "heap_limit_bytes"].map(|key| &report["memory"][key]);
    assert!((5 << 20..100 << 20).contains(&used.as_u64().unwrap()), "{used}");
    console.assert_printed(&[&format!("the heap's limit is {limit}\n")]);
    state::check_expectations(&serde_json::from_slice(&console.file("state.json")).unwrap());
    console
}

macro_rules! owners_and_state {
    ($($test:ident $major:literal $version:literal $($long:ident)?),*) => {
        mod owners_and_state_are_exact {
            $(#[test]
            #[ignore = "it boots a kernel: run `cargo xtask test-arm64`"]
            fn $test() { super::check_owners_and_state("4k", $major); })*
        }
    };
}
xtask::with_official_nodes!(owners_and_state!());

#[test]
#[ignore = "it boots a kernel: run `cargo xtask test-arm64`"]
fn pages_may_have_16k() {
    check_owners_and_state("16k", "24").assert_printed(&["KernelPageSize: 16 kB"]);
}

#[test]
#[ignore = "it boots a kernel: run `cargo xtask test-arm64`"]
fn the_demo_has_its_faults_and_its_twin_is_quiet() {
    let console = run(
        guest("4k", "24"),
        "skillspy demo --duration 100s --budget 100 -o demo.spy
        start /twin.mjs; trace twin.spy; sleep 100 | node /users.mjs $port; stop",
    );
    let demo = console.recording("demo.spy");
    assert_faults_of_the_demo(&demo);
    // Only a watchpoint can prove a race.
    let is_proven =
        |finding: &Value| finding["state"] == "traveller" && finding["confidence"] == "proven";
    assert!(alarms(&demo.json()).any(is_proven), "{}", demo.report("text"));
    let twin = console.recording("twin.spy");
    let report = twin.json();
    let is_quiet = alarms(&report).count() == 0 && items(&report, "requests").len() > 100;
    assert!(is_quiet, "{}", twin.report("text"));
}

#[test]
#[ignore = "it boots a kernel: run `cargo xtask test-arm64`"]
fn the_target_survives_kill_9_of_the_tracer() {
    let script = format!(
        r#"start /owners.mjs
        # It prints a digest of the code of Node, as the target has it in memory.
        code() {{
            set -- $(grep -m1 'r-xp.*bin/node' /proc/$pid/maps | tr - ' ')
            dd if=/proc/$pid/mem bs=4096 skip=$((0x$1 / 4096)) count=$(((0x$2 - 0x$1) / 4096)) 2>/dev/null | md5sum
        }}
        before=$(code)
        node /lib/owners-callers.mjs $port {CALLS} {} & callers=$!
        for wait in 0 1 3; do
            rm -f /tmp/killed.spy; trace /tmp/killed.spy; sleep $wait
            [ $wait = 3 ] && [ "$(code)" != "$before" ] && echo 'the code had probes'
            kill -9 $tracer; wait $tracer
        done
        wait $callers; sleep 3
        kill -0 $pid && [ "$(code)" = "$before" ] && echo 'the code is restored'"#,
        KINDS.join(" ")
    );
    run(guest("4k", "24"), &script).assert_printed(&[
        "the code had probes",
        &format!("{CALLS} calls were answered"),
        "the code is restored",
    ]);
}
