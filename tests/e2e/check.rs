//! `skillspy check`. What was called is known from the servers, and what is faulty from their source.

use crate::faults::alarms;
use rustix::process::Signal;
use serde_json::{Value, json};
use skillspy_tests::{
    Process,
    check::{Checked, Users, user},
    client::Client,
    isolate_network, node, root,
    server::Server,
    skillspy::{Recording, items},
    wait_for,
};
use std::{
    collections::BTreeSet,
    fs,
    process::{Command, Stdio},
    thread,
};

const PORT: u16 = 3001;
const URL: &str = "http://127.0.0.1:3001/mcp";
const TOKENS: [&str; 2] = ["valid-4be07a19c3d2f865", "valid-91c5e3d80f7a2b64"];
const WORKFLOW: &str = "[[workflow]]\nsteps = [\"start_booking\", \"pay\", \"issue_ticket\"]\n";
/// Each of the demo's faults, with its place.
const FAULTS: [(&str, &str); 8] = [
    ("SA-SKL-SESS-001", "traveller"),
    ("SA-SKL-SESS-002", "bookings"),
    ("SA-SKL-SESS-003", "makeBookingId"),
    ("SA-SKL-SESS-004", "sessions"),
    ("SA-SKL-MEM-001", "lastSearch"),
    ("SA-SKL-MEM-002", "carts"),
    ("SA-SKL-MEM-003", "guides"),
    ("SA-SKL-MEM-004", "feedback"),
];
/// Names that say nothing, and that differ between a reply and the argument that takes it.
const RENAMED: [(&str, &str); 17] = [
    ("check_in", "t1"),
    ("refine_search", "t3"),
    ("search(", "t2("),
    ("search:", "t2:"),
    ("open_cart", "t4"),
    ("close_cart", "t5"),
    ("start_booking", "t6"),
    ("pay(", "t7("),
    ("pay:", "t7:"),
    ("\"pay\"", "\"t7\""),
    ("issue_ticket", "t8"),
    ("city_guide", "t9"),
    ("send_feedback", "t10"),
    ("return { cartId }", "return { made: cartId }"),
    ("cartId", "basket"),
    ("bookingId", "slip"),
    ("passport", "paper"),
];

/// For a trace of the demo's own users.
pub fn assert_faults_of_the_demo(recording: &Recording) {
    let (report, text) = (recording.json(), recording.report("text"));
    let is_at = |finding: &Value, place| finding["function"] == place || finding["place"] == place;
    for (rule, place) in FAULTS {
        let is_found = items(&report, "findings")
            .iter()
            .any(|finding| finding["rule"] == rule && is_at(finding, place));
        assert!(is_found, "no {rule} at {place}: {text}");
    }
    let is_known = |finding| FAULTS.iter().any(|&(_, place)| is_at(finding, place));
    assert!(alarms(&report).all(is_known), "{text}");
}

/// Runs one of the demo's scripts, and checks it with every tool allowed.
fn check_demo(script: &str, renamed: &[(&str, &str)], is_traced: bool) -> (Checked, Users) {
    isolate_network();
    let read = |name: &str| fs::read_to_string(root().join("tracer/demo").join(name)).unwrap();
    let rename =
        |text: String| renamed.iter().fold(text, |text, (old, new)| text.replace(old, new));
    let users = Users::of(&read("users.toml"));
    for name in [script, "mcp.mjs", "tools.mjs"] {
        fs::write(users.file(name), rename(read(name))).unwrap();
    }
    fs::write(users.file("config.toml"), rename(WORKFLOW.into())).unwrap();
    let server = Server::run_on(
        PORT,
        Command::new(node("24")).arg(users.file(script)).env("PORT", PORT.to_string()),
    );
    let pid = server.pid().to_string();
    let traced: &[&str] = if is_traced { &["--pid", &pid] } else { &[] };
    let flags = ["--allow-all", "--config", "config.toml", "--format", "json", "-o", "check.spy"];
    (users.check(URL, &[traced, &flags].concat()), users)
}

fn the_demo_fails_and_its_twin_passes(renamed: &[(&str, &str)]) {
    let _isolation = skillspy_tests::isolation::timing_sensitive();
    let [(faulty, users), (twin, _)] = thread::scope(|scope| {
        ["skill.mjs", "twin.mjs"]
            .map(|script| scope.spawn(move || check_demo(script, renamed, true)))
            .map(|run| run.join().unwrap())
    });
    let recording = Recording::of(fs::read(users.file("check.spy")).unwrap());
    let (report, text) = (faulty.json(), recording.report("text"));
    assert_eq!((faulty.status, items(&report["check"], "tested").len()), (1, 11), "{text}");
    let name = |finding: &Value| {
        finding["function"].as_str().or(finding["place"].as_str()).map(str::to_owned)
    };
    for (rule, place) in FAULTS {
        let found = alarms(&report)
            .find(|finding| finding["rule"] == rule && name(finding).as_deref() == Some(place));
        let found = found.unwrap_or_else(|| panic!("no {rule} at {place}: {text}"));
        let reproduction = &found["reproduction"];
        assert!(
            found["line"].is_number()
                && reproduction["is_confirmed"] == true
                && items(reproduction, "calls").len() <= 4,
            "{rule}: {text}"
        );
    }
    // The carts and the bookings also work for strangers, and a cart's id can be counted to.
    let is_known =
        |finding: &Value| FAULTS.iter().any(|(_, place)| name(finding).as_deref() == Some(place));
    assert!(alarms(&report).all(is_known) && text.contains("To see it again:"), "{text}");
    let report = twin.json();
    assert_eq!(
        (twin.status, alarms(&report).count(), items(&report["check"], "tested").len()),
        (0, 0, 11),
        "{}{}",
        report["findings"],
        twin.stderr
    );
}

#[test]
fn it_finds_the_demos_faults_and_passes_its_twin() {
    the_demo_fails_and_its_twin_passes(&[]);
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn so_it_does_with_other_names() {
    the_demo_fails_and_its_twin_passes(&RENAMED);
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn with_no_pid_it_finds_the_wrong_replies_and_says_what_it_cannot_see() {
    let [faulty, twin] = thread::scope(|scope| {
        ["skill.mjs", "twin.mjs"]
            .map(|script| scope.spawn(move || check_demo(script, &[], false).0))
            .map(|run| run.join().unwrap())
    });
    let report = faulty.json();
    let tools = BTreeSet::from_iter(
        items(&report, "exposures").iter().map(|row| row["tool"].as_str().unwrap()),
    );
    assert!(
        ["check_in", "refine_search", "city_guide", "send_feedback", "close_cart"]
            .iter()
            .all(|tool| tools.contains(tool)),
        "{tools:?}"
    );
    assert_eq!([faulty.status, twin.status], [1, 0], "{}", twin.stderr);
    assert!(twin.json()["coverage"]["gaps"].to_string().contains("client-view"));
}

fn bearers(rest: &str) -> Users {
    let users = ["odile", "pavel"].into_iter().zip(TOKENS);
    Users::of(
        &(String::from_iter(
            users.map(|(name, token)| user(name, &[("Authorization", format!("Bearer {token}"))])),
        ) + rest),
    )
}

fn url(server: &Server, path: &str) -> String {
    format!("http://127.0.0.1:{}{path}", server.port)
}

#[test]
fn it_speaks_each_revision_with_no_privileges_and_knows_a_baseline() {
    let check = |transport: &str, path: &str| {
        let server = Server::start("24", "check/note.mjs", &[("TRANSPORT", transport)]);
        let users =
            bearers("[[call]]\ntool = \"save\"\narguments = { text = \"private {marker}\" }\n");
        let direct =
            users.command(&url(&server, path), &["--allow-all", "--rate", "200", "-o", "old.spy"]);
        let mut unprivileged = Command::new("setpriv");
        unprivileged
            .args(["--inh-caps=-all", "--bounding-set=-all"])
            .arg(direct.get_program())
            .args(direct.get_args());
        let output = unprivileged.current_dir(users.0.path()).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert_eq!(
            output.status.code(),
            Some(1),
            "{transport}: {text}{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let calls = [
            r#"calls save {"text":"<from its [[call]]>"}"#,
            "calls show {}",
            "CRITICAL SPY-LEAK-001",
            "To see it again:",
        ];
        assert!(calls.iter().all(|part| text.contains(part)), "{transport}: {text}");
        if transport == "http" {
            let again = users.check(
                &url(&server, path),
                &["--allow-all", "--rate", "200", "--baseline", "old.spy", "--format", "sarif"],
            );
            assert_eq!(
                (again.status, &again.json()["runs"][0]["results"][0]["ruleId"]),
                (0, &json!("SPY-LEAK-001")),
                "{}",
                again.stderr
            );
        }
    };
    thread::scope(|scope| {
        for (transport, path) in
            [("http", "/mcp"), ("sse", "/mcp"), ("sse", "/mcp/sse"), ("2026", "/mcp")]
        {
            scope.spawn(move || check(transport, path));
        }
    });
}

fn awkward(limit: &str) -> Server {
    Server::start("24", "check/awkward.mjs", &[("LIMIT", limit)])
}

fn seen(server: &Server) -> Value {
    let mut client = Client::connect(server.port, &[]);
    client.write(b"GET /seen HTTP/1.1\r\nHost: localhost\r\n\r\n");
    client.response().message()
}

fn called(seen: &Value) -> BTreeSet<&str> {
    items(seen, "calls").iter().map(|call| call["name"].as_str().unwrap()).collect()
}

fn untested(report: &Value) -> Value {
    Value::from_iter(
        items(&report["check"], "untested")
            .iter()
            .map(|row| (row["tool"].as_str().unwrap(), row["reason"].clone())),
    )
}

#[test]
fn by_default_it_calls_only_read_only_tools_and_lists_the_rest() {
    let (server, users) = (awkward("2"), bearers(""));
    let checked = users.check(&url(&server, "/moved"), &["--format", "json", "-o", "check.spy"]);
    let (seen, report) = (seen(&server), checked.json());
    assert_eq!(
        (checked.status, called(&seen), &seen["sessions"]),
        (0, ["fetch_page", "get_order"].into(), &json!(0)),
        "{}",
        checked.stderr
    );
    assert!(
        checked.stderr.contains("It will call 2 tools: fetch_page and get_order"),
        "{}",
        checked.stderr
    );
    assert_eq!(
        untested(&report),
        json!({ "get_order": "every_call_failed", "walk_tree": "recursive_schema", "bulk": "huge_schema", "wipe": "not_allowed", "save": "not_allowed", "hang": "not_allowed" })
    );
    for call in items(&seen, "calls").iter().filter(|call| call["name"] == "fetch_page") {
        assert!(
            ["url", "host"].iter().all(|name| call["input"][name]
                .as_str()
                .unwrap()
                .trim_end_matches('/')
                .ends_with(".invalid")),
            "{call}"
        );
    }
    let times = [&seen["refusedAt"][0], &seen["refusedAt"][1], &seen["calls"][0]["at"]]
        .map(|at| at.as_u64().unwrap());
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= 1000), "Retry-After: {times:?}");

    let recording = Recording::of(fs::read(users.file("check.spy")).unwrap());
    let text = recording.report("text");
    assert!(text.contains("tool = \"get_order\"\n      arguments = { id = \"…\" }"), "{text}");
    for output in
        [checked.stdout, checked.stderr, text, recording.report("html"), recording.decompressed()]
    {
        assert!(TOKENS.iter().all(|token| !output.contains(&token[6..])), "{output}");
    }
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn a_seed_repeats_the_calls_and_a_tool_that_hangs_is_skipped() {
    let run = |seed: &str| {
        let (server, users) =
            (awkward("0"), bearers("[[call]]\ntool = \"get_order\"\narguments = { id = 17 }\n"));
        let flags = [
            "--allow", "hang", "--allow", "save", "--rate", "200", "--format", "json", "--seed",
            seed,
        ];
        let report = users.check(&url(&server, "/mcp"), &flags).json();
        assert_eq!(
            json!([report["check"]["tested"], untested(&report)["hang"]]),
            json!([["fetch_page", "get_order", "save"], "hangs"])
        );
        let seen = seen(&server);
        assert!(!called(&seen).contains("wipe"));
        // Calls that overlap may arrive in either order.
        BTreeSet::from_iter(
            items(&seen, "calls").iter().map(|call| format!("{} {}", call["name"], call["input"])),
        )
    };
    let [first, again, other] = thread::scope(|scope| {
        ["7", "7", "8"].map(|seed| scope.spawn(move || run(seed))).map(|run| run.join().unwrap())
    });
    assert!(first == again && first != other);
}

#[test]
fn ctrl_c_ends_the_sessions_and_does_not_pass() {
    let (server, users) = (awkward("0"), bearers(""));
    let mut check = users.command(&url(&server, "/mcp"), &["--allow", "hang"]);
    let mut check = Process(check.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    wait_for("the call that hangs", || called(&seen(&server)).contains("hang").then_some(()));
    assert_eq!(seen(&server)["sessions"], 2);
    check.signal(Signal::INT);
    assert_eq!((check.0.wait().unwrap().code(), &seen(&server)["sessions"]), (Some(3), &json!(0)));
}

#[test]
fn bad_input_is_named_before_any_tool_is_called() {
    let (server, other) = (awkward("0"), Server::start("24", "check/note.mjs", &[]));
    let (odile, other_pid) = (
        user("odile", &[("Authorization", format!("Bearer {}", TOKENS[0]))]),
        other.pid().to_string(),
    );
    let with = |token: &str| {
        Users::of(
            &(odile.clone() + &user("pavel", &[("Authorization", format!("Bearer {token}"))])),
        )
    };
    for (users, path, flags, cause) in [
        (Users::of(&odile), "/mcp", &[][..], "at least two users"),
        (with(TOKENS[0]), "/mcp", &[], "the same credential"),
        (with("${SKILLSPY_NOT_SET}"), "/mcp", &[], "SKILLSPY_NOT_SET is not set"),
        (with("expired-planted"), "/mcp", &[], "refused the login of pavel"),
        (bearers(""), "/", &[], "is no MCP server"),
        (bearers(""), "/away", &[], "another origin"),
        (bearers(""), "/mcp", &["--pid", &other_pid], "does not serve"),
        (bearers(""), "/mcp", &["--allow", "safe"], "lists no such tool"),
        (bearers("[[call]]\ntool = \"wipe\"\n"), "/mcp", &[], "add --allow wipe"),
    ] {
        let Checked { status, stdout, stderr } = users.check(&url(&server, path), flags);
        assert!(status == 2 && stdout.is_empty() && stderr.contains(cause), "{cause}: {stderr}");
        assert!(!stderr.contains("planted") && !stderr.contains(TOKENS[0]), "{stderr}");
    }
    assert_eq!(json!([seen(&server)["calls"], seen(&server)["sessions"]]), json!([[], 0]));
    let nothing_allowed = bearers("").check(&url(&other, "/mcp"), &[]);
    assert!(
        nothing_allowed.status == 3
            && nothing_allowed.stdout.contains("no tool succeeded for two users"),
        "{}",
        nothing_allowed.stdout
    );
}
