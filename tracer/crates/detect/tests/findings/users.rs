//! Who counts as a different user, and how a doubt about that limits a finding.

use crate::scenario::*;
use skillspy_detect::detector::Settings;

/// The writer leaves a note in a variable, and the reader gets it.
fn hand_over(s: &mut Scenario, writer: &User, reader: &User) {
    let last = s.variable("last");
    let save = s.call(writer, "save", json!({ "text": NOTE }));
    s.set(last, NOTE);
    s.reply(save, "saved");
    s.ask(reader, "show", json!({}), NOTE);
}

#[test]
fn users_who_are_only_sessions_limit_a_finding_to_medium() {
    let mut s = Scenario::new();
    let [one, other] = [0, 1].map(|n| s.initialize(User::unnamed(), &random_id(n)));
    hand_over(&mut s, &one, &other);
    s.expect(&["SA-SKL-MEM-001 medium last"]).says("may be one person").confidence("observed");
}

#[test]
fn opaque_tokens_that_were_never_in_use_together_limit_a_finding_to_low() {
    let mut s = Scenario::new();
    let [one, other] = ["one", "other"].map(|name| User::bearer(&token_of(name)));
    hand_over(&mut s, &one, &other);
    s.expect(&["SA-SKL-MEM-001 low last"]).says("may be a refresh of the other");
}

#[test]
fn opaque_tokens_that_were_in_use_together_are_two_users() {
    let mut s = Scenario::new();
    let [one, other] = ["one", "other"].map(|name| User::bearer(&token_of(name)));
    hand_over(&mut s, &one, &other);
    s.ask(&one, "ping", json!({}), "pong");
    s.expect(&["SA-SKL-MEM-001 critical last"]);
}

#[test]
fn one_subject_at_two_jwt_issuers_is_two_users() {
    let mut s = Scenario::new();
    let [one, other] = ["https://north.example", "https://south.example"]
        .map(|issuer| User::jwt(json!({ "iss": issuer, "sub": "1001" })));
    hand_over(&mut s, &one, &other);
    s.expect(&["SA-SKL-MEM-001 critical last"]).users(&["1001", "1001@south.example"]);
}

#[test]
fn a_refreshed_jwt_is_the_same_user() {
    let mut s = Scenario::new();
    let [old, new] = [1, 2].map(|serial| User::jwt(json!({ "sub": "alice", "jti": serial })));
    hand_over(&mut s, &old, &new);
    s.expect(&[]).users(&["alice"]);
}

#[test]
fn user_from_tells_apart_those_who_share_a_token() {
    let user_from = vec!["header:x-team".parse().unwrap()];
    let mut s = Scenario::with_settings(Settings { user_from, ..Settings::default() });
    let shared = User::bearer(&token_of("gateway"));
    hand_over(&mut s, &shared.with("X-Team", "north"), &shared.with("X-Team", "south"));
    s.expect(&["SA-SKL-MEM-001 critical last"]).users(&["north", "south"]);
}

#[test]
fn a_user_id_argument_names_its_session_until_another_does() {
    let mut s = Scenario::new();
    let session = s.initialize(User::unnamed(), &random_id(0));
    for arguments in
        [json!({ "userId": "alice" }), json!({}), json!({ "userId": "bob" }), json!({})]
    {
        s.ask(&session, "ping", arguments, "pong");
    }
    let users = s.expect(&[]).analysis().users;
    let requests_of =
        |name: &str| users.iter().find(|row| &*row.user == name).map(|row| row.requests);
    assert_eq!(["alice", "bob"].map(requests_of), [Some(2); 2]);
}

#[test]
fn a_session_is_the_user_whom_it_first_names() {
    let mut s = Scenario::new();
    let (session, last) = (s.initialize(User::unnamed(), &random_id(0)), s.variable("last"));
    let save = s.call(&session, "save", json!({ "text": NOTE }));
    s.set(last, NOTE);
    s.reply(save, "saved");
    s.ask(&session, "show", json!({ "userId": "alice" }), NOTE);
    let outcome = s.expect(&[]);
    assert_eq!(skillspy_analysis::gaps::callers(&outcome.analysis().users), 1);
}
