//! `skillspy find`

use crate::refusals::refused;
use serde_json::{Value, json};
use skillspy_tests::{
    fixture, line_of,
    load::Load,
    server::Server,
    skillspy::{binary, command, items, stdout_of},
    terminal::Terminal,
};
use std::{
    fs,
    io::{Seek, Write},
    process::Command,
};
use tempfile::TempDir;

const HOLDERS: &str = "memory/holders.mjs";
const OTHER_WAYS: [&str; 5] = ["library", "timer", "environment", "dropped", "outside"];

fn searching(server: &Server, input: impl AsRef<[u8]>) -> Command {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.as_ref()).and_then(|()| stdin.rewind()).unwrap();
    let mut find = command(&["find", "--pid", &server.pid().to_string()]);
    find.stdin(stdin);
    find
}

pub fn find(server: &Server, input: &str) -> Value {
    let output = stdout_of(searching(server, input).args(["--format", "json"]));
    assert!(!output.contains(input.trim()));
    serde_json::from_str(&output).unwrap()
}

fn value(way: &str) -> String {
    format!("planted-é-{way}-7d41c9")
}

/// Each way that the fixture's comments name, with a path and its line.
fn expectations() -> Vec<(String, String, usize)> {
    let source = fs::read_to_string(fixture(HOLDERS)).unwrap();
    let comments = source
        .lines()
        .zip(1..)
        .filter_map(|(text, line)| Some((text.split_once("; // ")?.1.split_once(": ")?, line)));
    comments.map(|((way, path), line)| (way.into(), path.into(), line)).collect()
}

fn start(node: &str) -> (Server, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("node_modules/shelf/shelf.cjs");
    fs::create_dir_all(library.parent().unwrap()).unwrap();
    fs::copy(fixture("state/shelf.cjs"), &library).unwrap();
    let server = Server::start(node, HOLDERS, &[("SHELF", library.to_str().unwrap())]);
    let ways =
        expectations().into_iter().map(|expected| expected.0).chain(OTHER_WAYS.map(String::from));
    let values: Value = ways
        .map(|way| {
            (way.clone(), value(&way).bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
        })
        .collect();
    assert_eq!(server.client("alice").call("keep", json!({ "values": values })), 5);
    (server, folder)
}

fn places(found: &Value) -> Vec<(String, usize)> {
    let place = |held: &Value| {
        (held["path"].as_str().unwrap().into(), held["line"].as_u64().unwrap_or(0) as usize)
    };
    items(found, "matches").iter().map(place).collect()
}

fn check_ways(server: &Server, is_wanted: impl Fn(&str) -> bool) {
    let all = expectations();
    for group in
        all.chunk_by(|left, right| left.0 == right.0).filter(|group| is_wanted(&group[0].0))
    {
        let mut expected: Vec<_> =
            group.iter().map(|(_, path, line)| (path.clone(), *line)).collect();
        expected.sort();
        let found = find(server, &format!("{}\r\n", value(&group[0].0)));
        assert_eq!(places(&found), expected, "{}: {found}", group[0].0);
    }
}

fn each_holder_is_found_and_garbage_is_none(node: &str) {
    let (server, _library) = start(node);
    assert!(expectations().len() > 15);
    check_ways(&server, |_| true);
    let [library, timer, environment, dropped, outside] =
        OTHER_WAYS.map(|way| find(&server, &value(way)));
    let held = &library["matches"][0];
    assert!(
        held["path"].as_str().unwrap().starts_with("shelved")
            && held["file"].as_str().unwrap().ends_with("node_modules/shelf/shelf.cjs"),
        "{library}"
    );
    assert_eq!(places(&timer), [("(timer).value".into(), line_of(HOLDERS, "function remind"))]);
    assert_eq!(places(&environment), [("process.env.KEPT".into(), 0)]);
    assert!(
        places(&dropped).is_empty()
            && places(&outside).is_empty()
            && outside["garbage"].as_u64() > Some(0),
        "{dropped} {outside}"
    );
}
on_each_node!(each_holder_is_found_and_garbage_is_none, long);

#[test]
fn holders_are_found_while_the_heap_moves() {
    let (server, _library) = start("24");
    let load = Load::saturating(&server, "churn");
    check_ways(&server, |way| ["entry", "closure", "buffer", "shared"].contains(&way));
    load.stop();
}

#[test]
fn the_value_is_never_shown_and_a_useless_one_is_refused() {
    let (server, _library) = start("24");
    assert_eq!(find(&server, "nowhere-0123456789")["matches"], json!([]));
    assert!(
        stdout_of(&mut searching(&server, "nowhere-0123456789")).starts_with("No state holds it")
    );
    // It is a part of a path as well.
    assert!(find(&server, "timer").to_string().contains("[the value]"));
    for (input, cause) in [
        (&b""[..], "no value"),
        (b"\n", "no value"),
        (b"abc\n", "too short"),
        (b"\xff\xfeabcd", "UTF-8"),
        (&[b'x'; 70_000], "64 KiB"),
    ] {
        refused(&mut searching(&server, input), &[cause]);
    }
    for argument in ["planted-1234", "--planted-1234"] {
        let output = searching(&server, "").arg(argument).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(2)
                && message.contains("stdin")
                && !message.contains("planted"),
            "{message}"
        );
    }
    let terminal = Terminal::run(&format!("{} find --pid {}", binary().display(), server.pid()));
    terminal.expect(&["not shown"]);
    terminal.press_all("private-7d41c9 Enter");
    terminal.expect(&["vault.#secret", "part of a string"]);
    assert!(!terminal.screen().contains("7d41c9"));
}
