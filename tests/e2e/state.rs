//! Module state, read from outside.

use serde_json::{Value, json};
use skillspy_tests::{
    fixture,
    server::Server,
    skillspy::{Recorder, dump, items},
};
use std::fs;
use tempfile::TempDir;

const SOURCES: [&str; 4] = ["main.mjs", "exported.mjs", "legacy.cjs", "shelf.cjs"];

fn start(node: &str) -> (Server, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("node_modules/shelf/shelf.cjs");
    fs::create_dir_all(library.parent().unwrap()).unwrap();
    fs::copy(fixture("state/shelf.cjs"), &library).unwrap();
    (Server::start(node, "state/main.mjs", &[("SHELF", library.to_str().unwrap())]), folder)
}

fn find<'a>(document: &'a Value, file: &str, path: &str) -> &'a Value {
    let is_it = |row: &&Value| row["path"] == path && row["file"].as_str().unwrap().ends_with(file);
    items(document, "state")
        .iter()
        .find(is_it)
        .unwrap_or_else(|| panic!("{path} in {file} is not listed"))
}

pub fn check_expectations(document: &Value) {
    let mut checked = 0;
    for file in SOURCES {
        let source = fs::read_to_string(fixture("state").join(file)).unwrap();
        for (index, line) in source.lines().enumerate() {
            for expected in
                line.split_once("; // expect: ").into_iter().flat_map(|(_, list)| list.split(", "))
            {
                let row = find(document, file, expected.split(' ').next().unwrap());
                let text = |key: &str| row[key].as_str().unwrap();
                assert_eq!(
                    format!("{} {} {}", text("path"), text("kind"), row["size_last"]),
                    expected
                );
                assert_eq!(row["line"], index + 1, "{expected}");
                checked += 1;
            }
        }
    }
    assert!(checked > 20);
}

fn dump_is_exact(node: &str) {
    let (server, _library) = start(node);
    let document = dump(server.pid(), &[]);
    check_expectations(&document);
    assert_eq!(
        document.as_object().unwrap().keys().collect::<Vec<_>>(),
        ["memory", "schema", "state", "target"]
    );
    let bytes = |path| find(&document, "main.mjs", path)["bytes"].as_u64().unwrap();
    assert!((4_000_000..4_002_000).contains(&bytes("blobs")), "{}", bytes("blobs"));
    assert!((1_000_000..1_050_000).contains(&bytes("texts")), "{}", bytes("texts"));

    let origins: Vec<&str> =
        items(&document, "state").iter().map(|row| row["origin"].as_str().unwrap()).collect();
    assert!(origins.is_sorted() && origins[0] == "app" && !origins.contains(&"node"));
    assert!(!document.to_string().contains("key-1"), "a key of a store is data");
    assert!(
        items(&dump(server.pid(), &["--internals"]), "state")
            .iter()
            .any(|row| row["origin"] == "node")
    );

    server.client("alice").call("collect", json!({}));
    check_expectations(&dump(server.pid(), &[]));
}
on_each_node!(dump_is_exact);

fn growth_is_followed_through_collections(node: &str) {
    let (server, _library) = start(node);
    let mut client = server.client("alice");
    let recorder = Recorder::start(server.pid(), &[]);
    for index in 0..300 {
        client.call("grow", json!({ "key": format!("added-{index}") }));
        if index % 50 == 0 {
            client.call("collect", json!({}));
        }
    }
    let report = recorder.stop().json();
    let grown = [
        ("main.mjs", "history", 400),
        ("main.mjs", "byToken", 300),
        ("legacy.cjs", "remembered", 2),
        ("shelf.cjs", "shelved", 1),
    ];
    for (file, path, first) in grown {
        let row = find(&report, file, path);
        assert_eq!(
            (&row["size_first"], &row["size_last"]),
            (&json!(first), &json!(first + 300)),
            "{path}"
        );
    }
    let position = |path: &str| items(&report, "state").iter().position(|row| row["path"] == path);
    assert!(position("history") < position("shelved") && position("shelved") < position("tags"));
}
on_each_node!(growth_is_followed_through_collections);
