//! CPU samples and Math.random's call sites.

use serde_json::json;
use skillspy_tests::{
    fixture,
    server::Server,
    skillspy::{Recorder, items},
};
use std::thread;

fn line_of(text: &str) -> usize {
    skillspy_tests::line_of("basic.mjs", text)
}

fn three_times_the_cpu_shows_as_such(node: &str) {
    let _isolation = skillspy_tests::isolation::timing_sensitive();
    let server = Server::start(node, "basic.mjs", &[]);
    let recorder = Recorder::start(server.pid(), &[]);
    thread::scope(|scope| {
        for (user, ms) in [("heavy", 90), ("light", 30)] {
            let mut client = server.client(user);
            scope.spawn(move || {
                (0..15).for_each(|_| drop(client.call("burn", json!({ "ms": ms }))))
            });
        }
    });
    let recording = recorder.stop();

    let folded = recording.report("folded");
    let samples = |root: &str| -> f64 {
        let stacks = folded
            .lines()
            .filter(|line| line.starts_with(root) && line.contains(";burn (basic.mjs:"));
        stacks.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    let ratio = samples("heavy;burn;") / samples("light;burn;");
    assert!((2.4..=3.6).contains(&ratio), "{ratio}\n{folded}");
    assert!(samples("(") < 0.02 * samples(""), "{folded}");
    assert!(folded.contains("node::") && folded.contains("v8::internal::"), "no native frames");

    let report = recording.json();
    let cpu = |index: usize| items(&report, "users")[index]["cpu_ns"].as_f64().unwrap();
    assert!((2.4..=3.6).contains(&(cpu(0) / cpu(1))), "{}", report["users"]);
    let svg = recording.report("flamegraph");
    assert!(svg.contains("<title>heavy (") && svg.contains("<title>burn (basic.mjs:"));
}
on_each_node!(three_times_the_cpu_shows_as_such, long);

fn calls_are_counted_in_every_tier(node: &str) {
    let tiers: [&[&str]; 4] = [
        &["--max-lazy", "--max-optimized-bytecode-size=0", "--no-sparkplug"],
        &["--always-sparkplug"],
        &["--maglev", "--no-turbofan"],
        &[],
    ];
    for (flags, warm_up) in tiers.into_iter().zip([0, 0, 5_000_000, 5_000_000]) {
        let server = Server::run(
            std::process::Command::new(skillspy_tests::node(node))
                .args(flags)
                .arg(fixture("basic.mjs")),
        );
        let mut client = server.client("alice");
        client.call("hot", json!({ "count": warm_up }));
        let recorder = Recorder::start(server.pid(), &[]);
        client.call("hot", json!({ "count": 200 }));
        let report = recorder.stop().json();

        assert_eq!(report["requests"][0]["random_calls"], 200, "{flags:?}");
        let site = &report["random"][0];
        assert_eq!(
            json!([site["function"], site["line"], site["calls"]]),
            json!(["pickColour", line_of("Math.random();"), 200]),
            "{flags:?} {}",
            report["random"]
        );
        // That build's V8 keeps no positions for Maglev, where a caller has the line of its start.
        let lacks_positions = node == "musl" && flags.contains(&"--maglev");
        let caller = &site["stack"][1];
        let is_placed = caller["line"] == line_of("sum += pickColour")
            || (lacks_positions && caller["line"] == line_of("function hotLoop"));
        assert!(caller["function"] == "hotLoop" && is_placed, "{flags:?} {caller}");
    }
}
on_each_node!(calls_are_counted_in_every_tier, long);

#[test]
fn names_from_the_target_stay_text() {
    let server = Server::start("24", "basic.mjs", &[]);
    let recorder = Recorder::start(server.pid(), &["--user-from", "arg:user"]);
    server.client("x").call("burn", json!({ "ms": 100, "user": "<b>;\u{1b}[2J\n1" }));
    let recording = recorder.stop();
    assert!(recording.report("folded").contains("\n<b>\\u{3b}\\u{1b}[2J\\n1;burn;"));
    assert!(!recording.report("text").contains('\u{1b}'));
    let svg = recording.report("flamegraph");
    assert!(svg.contains("&lt;b&gt;") && !svg.contains("<b>"));
}
