//! The ledger, the census, and traces with no probes.

use crate::refusals::refused;
use serde_json::{Value, json};
use skillspy_tests::{
    client::Client,
    contained, fixture, line_of,
    load::Load,
    node,
    server::Server,
    skillspy::{Recorder, Recording, binary, command, dump, items, stdout_of},
    terminal::Terminal,
    wait_for,
};
use std::{
    fs,
    path::PathBuf,
    process::Command,
    thread,
    time::{Duration, Instant},
};

const LEAKS: &str = "memory/leaks.mjs";

fn start(node: &str) -> (Server, Client) {
    let server = Server::start(node, LEAKS, &[]);
    let client = server.client("alice");
    (server, client)
}

#[track_caller]
fn assert_near(found: &Value, truth: &Value, share: f64) {
    let (found, truth) = (found.as_f64().unwrap(), truth.as_f64().unwrap());
    assert!((found - truth).abs() <= share * truth, "{found} is not {truth}");
}

fn kind<'a>(memory: &'a Value, name: &str) -> &'a Value {
    items(&memory["census"], "kinds")
        .iter()
        .find(|kind| kind["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {memory}"))
}

/// Each leak is larger than all before it, and is the first answer in its turn.
fn each_leak_gets_its_answer(node: &str) {
    let (server, mut client) = start(node);
    let mut counts = Vec::new();
    for (tool, count, name, part, from, path, text) in [
        ("listeners", 3000, "onChange", "heap", "listener", "bus._events", "const bus"),
        ("timers", 4500, "Timeout", "heap", "timer", "(timer)", "function refresh"),
        ("records", 120_000, "Receipt", "heap", "module", "receipts[*]", "const receipts"),
        ("buffers", 10_000, "Buffer", "external", "module", "uploads[*]", "const uploads"),
    ] {
        client.call(tool, json!({ "count": count }));
        let usage = client.call("usage", json!({}));
        let memory = &dump(server.pid(), &[])["memory"];
        assert_near(&memory["heap_bytes"], &usage["heapUsed"], 0.1);
        assert_near(&memory["external_bytes"], &usage["external"], 0.1);
        assert_eq!(memory["heap_limit_bytes"], usage["limit"]);
        let (answer, holder) = (&memory["answer"], &memory["answer"]["holder"]);
        assert_eq!(
            json!([answer["part"], holder["from"], holder["line"]]),
            json!([part, from, line_of(LEAKS, text)]),
            "{answer}"
        );
        assert_eq!(
            answer["text"].as_str().unwrap().contains("outside the JavaScript heap"),
            part != "heap"
        );
        assert!(
            kind(memory, name)["paths"][0]["path"].as_str().unwrap().starts_with(path)
                && memory["named_share"].as_f64() > Some(0.5),
            "{memory}"
        );
        assert_near(&holder["count"], &json!(count), 0.01);
        counts.push((name, kind(memory, name)["count"].clone()));
    }
    if node == "24" {
        counts.iter().for_each(|(name, count)| {
            assert_near(count, &client.call("inSnapshot", json!({ "name": name })), 0.05)
        });
    }
}
on_each_node!(each_leak_gets_its_answer, long);

#[test]
fn other_builds_and_workers_have_a_ledger_too() {
    for node in ["shared", "debian"] {
        let (server, mut client) = start(node);
        client.call("timers", json!({ "count": 3000 }));
        let usage = client.call("usage", json!({}));
        let memory = &dump(server.pid(), &[])["memory"];
        assert_near(&memory["heap_bytes"], &usage["heapUsed"], 0.1);
        assert_eq!(memory["answer"]["holder"]["function"]["function"], "refresh", "{node}");
    }
    let server = Server::start("24", "deployed/threads.mjs", &[]);
    wait_for("the Worker's heap", || {
        (dump(server.pid(), &[])["memory"]["worker_bytes"].as_u64() > Some(2_000_000)).then_some(())
    });
}

#[test]
fn children_and_orphans_are_the_answer_beside_a_small_heap() {
    let server =
        Server::run(contained(r#""$1" --expose-gc "$2"; exit"#).args([node("24"), fixture(LEAKS)]));
    server.client("alice").call("children", json!({ "count": 8 }));
    let memory = wait_for("the children", || {
        let memory = dump(server.pid(), &[])["memory"].take();
        (memory["children"]["count"] == 8
            && memory["children"]["bytes"].as_u64() > Some(200_000_000))
        .then_some(memory)
    });
    let text = memory["answer"]["text"].as_str().unwrap();
    assert!(
        text.contains("outside the JavaScript heap, in child processes")
            && text.contains("8 child processes, 4 of them orphaned, mostly node"),
        "{text}"
    );
}

#[test]
fn since_shows_what_has_grown_and_not_what_is_largest() {
    let (server, mut client) = start("22");
    let (folder, pid) = (tempfile::tempdir().unwrap(), server.pid().to_string());
    let file = folder.path().join("earlier.json");
    let since = |earlier: String| {
        fs::write(&file, earlier).unwrap();
        command(&["dump", "--pid", &pid, "--since", file.to_str().unwrap()])
    };
    client.call("buffers", json!({ "count": 4000 }));
    let mut earlier = dump(server.pid(), &[]);
    client.call("records", json!({ "count": 20_000 }));
    let later: Value = serde_json::from_str(&stdout_of(
        since(format!("\u{feff}{earlier:#}\r\n")).args(["--format", "json"]),
    ))
    .unwrap();
    let (memory, state) = (&later["memory"], &later["state"][0]);
    assert_eq!(
        json!([
            memory["answer"]["holder"]["path"],
            kind(memory, "Receipt")["count_change"],
            state["path"],
            state["size_first"],
            state["size_last"]
        ]),
        json!(["receipts[*]", 20_000, "receipts", 0, 20_000])
    );
    let text = stdout_of(&mut since(earlier.to_string()));
    assert!(
        ["The growth is in the JavaScript heap", "+20000", "At this rate"]
            .iter()
            .all(|part| text.contains(part)),
        "{text}"
    );

    earlier["memory"] = json!({ "rss_bytes": 1 });
    assert!(
        stdout_of(&mut since(earlier.to_string())).contains("+20000"),
        "a dump from before the ledger"
    );
    earlier["target"]["pid"] = json!(1);
    refused(&mut since(earlier.to_string()), &["of process 1", "--since"]);
    refused(&mut since(text), &["not a dump", "--format json"]);
}

#[test]
fn a_ring_of_a_million_links_is_counted_and_searched() {
    let (server, mut client) = start("24");
    client.call("list", json!({ "count": 1_000_000 }));
    let memory = &dump(server.pid(), &[])["memory"];
    let holder = &memory["answer"]["holder"];
    assert_eq!(
        json!([holder["path"], memory["census"]["is_partial"]]),
        json!(["chain.next…", false])
    );
    assert_near(&holder["count"], &json!(1_000_000), 0.01);
    assert_eq!(
        crate::search::find(&server, "at-the-far-end")["matches"][0]["path"],
        "chain.next….note"
    );
}

#[test]
fn a_heap_that_keeps_moving_gives_the_right_path_and_says_approximate() {
    for flag in ["--no-compact", "--compact-on-every-full-gc"] {
        let server = Server::run(
            Command::new(node("24")).args(["--max-semi-space-size=1", flag]).arg(fixture(LEAKS)),
        );
        server.client("alice").call("records", json!({ "count": 100_000 }));
        let load = Load::saturating(&server, "churn");
        let census = dump(server.pid(), &[])["memory"]["census"].take();
        load.stop();
        let receipts = items(&census, "kinds").iter().find(|kind| kind["name"] == "Receipt");
        let paths = receipts.map_or(&[][..], |kind| items(kind, "paths"));
        assert!(
            census["is_approximate"] == true
                && paths.iter().all(|held| held["path"] == "receipts[*]"),
            "{flag}, partial {}: {paths:?}",
            census["is_partial"]
        );
        if flag == "--no-compact" || census["is_partial"] == false {
            assert_near(&paths[0]["count"], &json!(100_000), 0.05);
        }
    }
}

/// A memory cgroup of the test's own, in whichever version the machine has.
struct Limited(PathBuf);

impl Limited {
    fn to(bytes: u64) -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (parent, files) = match own.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, path)) => (
                format!("/sys/fs/cgroup/memory{path}"),
                [("memory.limit_in_bytes", bytes), ("memory.swappiness", 0)],
            ),
            None => ("/sys/fs/cgroup".into(), [("memory.max", bytes), ("memory.swap.max", 0)]),
        };
        let group = Self(format!("{parent}/skillspy-test-{:x}", fastrand::u64(..)).into());
        fs::create_dir(&group.0).expect("the test needs to make a memory cgroup");
        files.iter().for_each(|(name, value)| {
            fs::write(group.0.join(name), value.to_string()).expect(name)
        });
        group
    }
}

impl Drop for Limited {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
fn without_probes_it_foresees_the_limit_and_ends_with_the_oom_kill() {
    let _isolation = skillspy_tests::isolation::timing_sensitive();
    const LIMIT: u64 = 400 << 20;
    let group = Limited::to(LIMIT);
    let enter = r#"echo $$ >"$0/cgroup.procs"; exec "$1" --expose-gc "$2""#;
    let mut server = Server::run(Command::new("sh").args(["-ec", enter]).args([
        group.0.clone(),
        node("24"),
        fixture(LEAKS),
    ]));
    let mut reader = Command::new("setpriv");
    reader.args(["--inh-caps=-all", "--bounding-set=-all,+sys_ptrace"]).arg(binary());
    let (mut client, recorder) =
        (server.client("alice"), Recorder::start_with(reader, server.pid(), &["--no-probes"]));
    let terminal =
        Terminal::run(&format!("{} top --no-probes --pid {}", binary().display(), server.pid()));
    // 10 MB a second, by the clock.
    let (started, mut buffers, mut midway) = (Instant::now(), 0, None);
    while server.is_alive() {
        let due = (started.elapsed().as_secs_f64() * 500.0) as u64;
        let call = skillspy_tests::client::tool_call(
            due,
            "buffers",
            json!({ "count": due - std::mem::replace(&mut buffers, due) }),
        );
        client.write(client.encode(&call.to_string()).as_bytes());
        thread::sleep(Duration::from_millis(100));
        if midway.is_none() && started.elapsed() > Duration::from_secs(23) {
            assert!(server.breakpoints().is_empty());
            terminal.expect(&["The growth is outside the JavaScript heap"]);
            midway = Some((
                Recording::of(fs::read(recorder.recording.path()).unwrap()),
                started.elapsed(),
            ));
        }
    }
    let (early, at) = midway.expect("it was killed too soon");
    let (lasted, early) = ((started.elapsed() - at).as_secs_f64(), early.json());
    let (memory, deadline) = (&early["memory"], &early["memory"]["time_to_limit"]);
    assert_eq!(
        json!([memory["limit_bytes"], deadline["limit"], memory["answer"]["holder"]["path"]]),
        json!([LIMIT, "cgroup", "uploads[*]"]),
        "{memory}"
    );
    assert_near(&memory["growth"][0]["bytes_per_second"], &json!(1e7), 0.1);
    assert_near(&deadline["seconds"], &json!(lasted), 0.4);
    assert!(deadline["earliest_seconds"].as_f64() < deadline["latest_seconds"].as_f64());

    terminal.expect(&["counted an OOM kill"]);
    let recording = recorder.wait();
    let report = recording.json();
    assert_eq!(
        json!([
            report["memory"]["oom_kill"],
            report["findings"][0]["state"],
            report["verdict"]["level"]
        ]),
        json!([true, "uploads", "blind"])
    );
    assert!(report["memory"]["external_bytes"].as_u64() > Some(LIMIT / 2));
    let lines = recording.decompressed();
    let last = lines
        .lines()
        .rev()
        .take(3)
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["event"].take());
    assert_eq!(last.collect::<Vec<_>>(), ["end", "death", "ledger"]);
    assert!(
        ["text", "html"]
            .iter()
            .all(|format| recording.report(format).contains("its cgroup counted an OOM kill"))
    );
    assert!(!recording.report("html").contains("No MCP request was seen"), "it would look idle");
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn garbage_is_no_growth_and_a_plain_exit_no_oom_kill() {
    let _isolation = skillspy_tests::isolation::timing_sensitive();
    let (server, _) = start("24");
    let load = Load::at_rate(&server, "churn", 40.0);
    let recorder = Recorder::start(server.pid(), &["--no-probes"]);
    load.await_calls(500);
    load.stop();
    drop(server);
    let memory = recorder.wait().json()["memory"].take();
    let grows = |part: &str| items(&memory, "growth").iter().any(|growth| growth["part"] == part);
    assert!(
        !grows("heap")
            && !grows("external")
            && memory["has_exited"] == true
            && memory["oom_kill"] != true,
        "{}",
        memory["answer"]
    );
}
