//! SA-SKL-MEM-003

use crate::scenario::*;

const STATEMENT: &str = "balance-90417-eur";

/// Alice's call fills the cache from upstream, and Bob's same call is served from it.
fn cached_fetch(request_headers: &[(&str, &str)], response_headers: &[(&str, &str)]) -> Scenario {
    let mut s = Scenario::new();
    let cache = s.map("cache");
    let fill = s.call("alice", "statement", json!({ "month": "may" }));
    s.upstream(fill, "/statement", request_headers, response_headers, STATEMENT);
    s.insert(cache, "may", STATEMENT);
    s.reply(fill, STATEMENT);
    s.ask("bob", "statement", json!({ "month": "may" }), STATEMENT);
    s
}

#[test]
fn an_entry_with_its_fillers_own_data_is_critical() {
    let mut s = Scenario::new();
    let cache = s.map("cache");
    let fill = s.call("alice", "profile", json!({ "note": NOTE }));
    s.insert(cache, "profile", NOTE);
    s.reply(fill, NOTE);
    let hit = s.call("bob", "profile", json!({ "note": OTHER_NOTE }));
    s.looks_up(hit, cache, "profile");
    s.reply(hit, NOTE);
    s.expect(&["SA-SKL-MEM-003 critical cache"]).says("holds that user's own data");
}

#[test]
fn an_entry_that_upstream_calls_private_is_critical() {
    for header in [("Cache-Control", "private"), ("Vary", "Authorization")] {
        cached_fetch(&[], &[header])
            .expect(&["SA-SKL-MEM-003 critical cache"])
            .says("upstream marked as private");
    }
}

#[test]
fn an_entry_of_a_private_tool_is_critical() {
    let mut s = cached_fetch(&[], &[]);
    s.policy.private_tools.push("statement".into());
    s.expect(&["SA-SKL-MEM-003 critical cache"]).says("the config calls private");
}

#[test]
fn an_entry_that_a_third_user_is_denied_is_critical() {
    let mut s = cached_fetch(&[], &[]);
    let denied = s.call("carol", "statement", json!({ "month": "may" }));
    s.refuse(denied, "forbidden");
    s.expect(&["SA-SKL-MEM-003 critical cache"]).says("depends on who asks");
}

#[test]
fn an_entry_that_was_fetched_with_a_users_credential_is_medium() {
    cached_fetch(&[("Authorization", &format!("Bearer {}", token_of("alice")))], &[])
        .expect(&["SA-SKL-MEM-003 medium cache"])
        .verdict("Data may be crossing");
}

#[test]
fn an_entry_that_may_be_public_is_low() {
    cached_fetch(&[], &[]).expect(&["SA-SKL-MEM-003 low cache"]);
}

#[test]
fn an_entry_from_before_the_trace_that_names_another_user_is_suspected() {
    let mut s = Scenario::new();
    let cache = s.map("cache");
    s.held_at_attach(cache, "profile", "alice");
    s.ask("alice", "ping", json!({}), "pong");
    s.ask("bob", "profile", json!({}), "Profile of alice");
    s.expect(&["SA-SKL-MEM-003 medium cache"]).confidence("suspected");
}

#[test]
fn a_key_with_the_user_in_it_is_quiet() {
    let mut s = Scenario::new();
    let cache = s.map("cache");
    for (user, statement) in [("alice", STATEMENT), ("bob", "balance-11302-eur")] {
        let fill = s.call(user, "statement", json!({ "month": "may" }));
        s.fetch(fill, "/statement", &token_of(user), statement);
        s.insert(cache, &format!("{user}:may"), statement);
        s.reply(fill, statement);
        s.ask(user, "statement", json!({ "month": "may" }), statement);
    }
    s.expect(&[]);
}

#[test]
fn an_entry_that_another_user_later_fetches_alike_is_withdrawn() {
    let mut s = cached_fetch(&[], &[]);
    s.wait_ms(2000);
    let refill = s.call("carol", "statement", json!({ "month": "may" }));
    s.fetch(refill, "/statement", &token_of("carol"), STATEMENT);
    s.reply(refill, STATEMENT);
    s.expect(&[]);
}
