//! MCP over WebSocket, with the `ws` package at both ends. Large messages come in fragments.

use crate::{
    gaps::codes,
    http2::{Skill, assert_all_read, draws, places},
};
use serde_json::Value;
use skillspy_tests::skillspy::{Recorder, items};

/// Returns the report, and the calls of `draw`.
fn trace(deflate: &str, is_open_at_attach: bool) -> (Value, Vec<String>) {
    let mut skill = Skill::start("24", &[("VIA", "ws"), ("DEFLATE", deflate)]);
    if is_open_at_attach {
        skill.draw(2);
    }
    let recorder = Recorder::start(skill.server.pid(), &["--budget", "100"]);
    let drawn = skill.draw(5);
    skill.echo_a_large_text();
    skill.leak_a_note();
    (recorder.stop().json(), drawn)
}

fn is_read_in_full(deflate: &str) {
    let (report, drawn) = trace(deflate, false);
    assert_all_read(&report);
    assert_eq!((draws(&report), places(&report)), (drawn, ["lastNote"].into()));
}

#[test]
fn requests_have_their_users_and_their_work() {
    is_read_in_full("");
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn compressed_messages_are_read() {
    is_read_in_full("1");
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn a_socket_from_before_attach_is_known_by_its_connection() {
    let (report, drawn) = trace("", true);
    assert_all_read(&report);
    let counts = |rows: Vec<String>| {
        let mut counts =
            Vec::from_iter(rows.iter().map(|row| row.split_once(' ').unwrap().1.to_owned()));
        counts.sort();
        counts
    };
    assert_eq!((counts(draws(&report)), items(&report, "users").len()), (counts(drawn), 4));
    assert_eq!(places(&report), ["lastNote"].into());
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn a_compressed_socket_from_before_attach_is_a_gap() {
    assert!(codes(&trace("1", true).0).contains(&"websocket"));
}
