//! The governor on real probes. What they cost in time is for the benchmark to say.

use rustix::process::Signal;
use serde_json::{Value, json};
use skillspy_tests::{
    load::{Load, seen_share},
    server::Server,
    skillspy::{Recorder, binary, blind_spots, items},
    terminal::Terminal,
    wait_for,
};

fn coverage(report: &Value, key: &str, group: &str) -> f64 {
    report["coverage"][key][group].as_f64().unwrap_or(0.0)
}

#[test]
fn a_saturated_server_is_seen_whole_and_followed_in_windows() {
    let server = Server::start("24", "basic.mjs", &[]);
    let load = Load::saturating(&server, "echo");
    let recording = Recorder::start(server.pid(), &["--duration", "12s"]).wait();
    load.stop();
    let report = recording.json();
    let figure = |key: &str| report["coverage"][key].as_f64().unwrap();
    assert_eq!((seen_share(&report), figure("lost_events")), (1.0, 0.0));
    let always_on =
        ["wire", "gc", "samples"].map(|group| coverage(&report, "probes_cost_ns", group));
    let allowed = 0.05f64.max(1.5 * always_on.iter().sum::<f64>() / 12e9 + 0.01);
    assert!((0.001..allowed).contains(&figure("peak_overhead_share")), "{}", report["coverage"]);
    assert!((0.0005..0.9).contains(&figure("attributed_share")), "{}", report["coverage"]);
    assert!(coverage(&report, "probes_windows", "owners") > 1.0);
    assert!(blind_spots(&report).contains("the owner probes were on for"));
    assert!(recording.report("folded").contains("(unknown request);"));

    // No slice reaches across the time between two windows.
    let took = |request: &Value| {
        request["end_ns"].as_u64().unwrap() - request["start_ns"].as_u64().unwrap()
    };
    for request in items(&report, "requests").iter().filter(|request| request["end_ns"].is_u64()) {
        assert!(request["cpu_ns"].as_u64().unwrap() < took(request) + 100_000_000, "{request}");
    }
}

#[test]
fn a_budget_that_the_wire_alone_exceeds_is_said_to_be() {
    let server = Server::start("24", "basic.mjs", &[]);
    let recorder = Recorder::start(server.pid(), &["--budget", "0.01"]);
    let load = Load::saturating(&server, "echo");
    load.await_calls(5000);
    load.stop();
    assert!(blind_spots(&recorder.stop().json()).contains("over the budget"));
}

/// With the tracer stopped, only the kernel side can end a flood.
fn flood(tool: &str, count: u64, group: &str) -> Value {
    // An inlined call counts for its caller, and when V8 inlines depends on the machine's load.
    let mut node = std::process::Command::new(skillspy_tests::node("24"));
    node.args(["--no-turbo-inlining", "--no-maglev-inlining"]);
    let server = Server::run(node.arg(skillspy_tests::fixture("basic.mjs")));
    let mut client = server.client("alice");
    let recorder = Recorder::start(server.pid(), &[]);
    let all = server.breakpoints().len();
    recorder.process.signal(Signal::STOP);
    assert_eq!(client.call(tool, json!({ "count": count })), true);
    recorder.process.signal(Signal::CONT);
    wait_for("its breakpoints to go", || (server.breakpoints().len() < all).then_some(()));
    let report = recorder.stop().json();
    assert_eq!(report["coverage"]["lost_events"], 0);
    assert!(
        report["requests"][0]["random_calls"].is_null()
            && coverage(&report, "probes_cost_ns", group) > 1e8
    );
    report
}

#[test]
fn a_flood_of_random_calls_is_cut_off_and_still_shows() {
    let _isolation = skillspy_tests::isolation::saturating();
    let report = flood("hot", 1_000_000, "random");
    let site = &report["random"][0];
    assert_eq!(site["function"], "pickColour");
    assert!((100..500_000).contains(&site["calls"].as_u64().unwrap()));
    assert!(blind_spots(&report).contains("more calls than were counted"));
}

#[test]
fn a_flood_of_promises_is_cut_off() {
    let _isolation = skillspy_tests::isolation::saturating();
    assert!(
        blind_spots(&flood("promises", 400_000, "owners")).contains("the owner probes were on for")
    );
}

#[test]
fn a_watchpoint_comes_off_a_variable_in_a_hot_loop() {
    let _isolation = skillspy_tests::isolation::saturating();
    const SPINS: u64 = 50_000_000;
    let server = Server::start("24", "basic.mjs", &[]);
    let mut client = server.client("alice");
    let recorder = Recorder::start(server.pid(), &[]);
    let cost = || coverage(&recorder.recording.json(), "probes_cost_ns", "watchpoints");
    wait_for("a watchpoint to be hit", || {
        assert_eq!(client.call("spin", json!({ "count": SPINS })), true);
        (cost() > 0.0).then_some(())
    });
    // Each trap costs microseconds, so nearly all spins had none.
    assert!(cost() < 20.0 * SPINS as f64);
}

#[test]
fn ctrl_z_takes_the_probes_off_first() {
    let server = Server::start("24", "basic.mjs", &[]);
    let recorder = Recorder::start(server.pid(), &[]);
    // The Map probes come and go with the traffic, so they are left out of these.
    let lasting = server.breakpoints();
    let (mut alice, mut bob) = (server.client("alice"), server.client("bob"));
    recorder.process.signal(Signal::TSTP);
    wait_for("the tracer to stop", || recorder.process.is_stopped().then_some(()));
    assert!(server.breakpoints().is_empty());
    alice.call("echo", json!({}));

    recorder.process.signal(Signal::CONT);
    wait_for("the probes to come back", || {
        let now = server.breakpoints();
        lasting.iter().all(|address| now.contains(address)).then_some(())
    });
    bob.call("note", json!({}));
    let recording = recorder.stop();
    let report = recording.json();
    let tools: Vec<&Value> =
        items(&report, "requests").iter().map(|request| &request["tool"]).collect();
    assert_eq!(json!(tools), json!([null, null, "note"]));
    assert!(
        report["requests"][2]["random_calls"] == 1
            && blind_spots(&report).contains("paused 1 time")
    );
    assert_eq!(
        recording.report_command(&["--fail-on", "high"]).output().unwrap().status.code(),
        Some(3)
    );
}

#[test]
fn top_gives_the_terminal_back_at_ctrl_z_and_shows_what_is_on() {
    let server = Server::start("24", "basic.mjs", &[]);
    let terminal = Terminal::run("bash --norc -i");
    terminal.press(&format!("{} top --pid {}\n", binary().display(), server.pid()));
    terminal.expect(&["0 requests", "cost 0."]);
    terminal.press("C-z");
    terminal.expect(&["Stopped"]);
    assert!(server.breakpoints().is_empty());
    terminal.press("fg\n");
    terminal.expect(&["skillspy", "live"]);
    terminal.press("8");
    terminal.expect(&["owners", " 2 ", "on"]);
    terminal.expect(&["paused 1 time"]);
}
