//! Who a request's user is. The order of the sources has its own tests in the crate.

use serde_json::json;
use skillspy_tests::{
    client::{Client, bearer_jwt},
    server::Server,
    skillspy::{Recorder, items},
};

#[test]
fn each_source_names_its_user_and_no_secret_is_recorded() {
    let mut command = Server::command(&skillspy_tests::node("24"), "basic.mjs");
    let server = Server::run(command.args(["--api-key", "planted-flag-value"]));
    let recorder = Recorder::start(server.pid(), &["--user-from", "header:X-Org+cookie:seat"]);
    let jwt = bearer_jwt(&json!({ "sub": "bob" }));
    let callers: [&[(&str, &str)]; 5] = [
        &[("X-Org", "acme"), ("Cookie", "a=b; seat=7"), ("X-User-Id", "ignored")],
        &[("X-Forwarded-User", "alice"), ("Authorization", &jwt)],
        &[("Authorization", &jwt)],
        &[("Authorization", "Bearer planted-opaque-token")],
        &[],
    ];
    let mut secrets = vec![jwt[7..].to_owned(), "planted".to_owned()];
    for headers in callers {
        let mut client = Client::connect(server.port, headers).initialized();
        client.call("note", json!({ "text": "planted-argument" }));
        secrets.extend(client.header("Mcp-Session-Id").map(str::to_owned));
    }
    let recording = recorder.stop();

    let report = recording.json();
    let named: Vec<_> = items(&report, "requests")
        .iter()
        .map(|request| (&request["user"], &request["user_source"], &request["session"]))
        .collect();
    let (initializes, calls): (Vec<_>, Vec<_>) =
        named.chunks(2).map(|pair| (pair[0], pair[1])).unzip();
    assert_eq!(initializes, calls);
    assert_eq!(
        calls.iter().map(|call| call.1).collect::<Vec<_>>(),
        ["header:x-org+cookie:seat", "header", "jwt", "credential", "session"]
    );
    assert_eq!([calls[0].0, calls[1].0, calls[2].0], ["acme+7", "alice", "bob"]);
    let recorded = recording.decompressed();
    secrets.iter().for_each(|secret| assert!(!recorded.contains(secret), "{secret} was recorded"));
}

#[test]
fn a_field_that_tells_more_callers_apart_is_a_hint() {
    let server = Server::start("20", "basic.mjs", &[]);
    let recorder = Recorder::start(server.pid(), &[]);
    for team in ["red", "green", "blue"] {
        let mut client =
            Client::connect(server.port, &[("Authorization", "Bearer shared"), ("X-Team", team)])
                .initialized();
        client.call("echo", json!({}));
    }
    let report = recorder.stop().json();
    assert_eq!(
        (items(&report, "users").len(), &report["coverage"]["user_hints"]),
        (1, &json!({ "header:x-team": 3 }))
    );
}
