//! SPY-HANDLE-002

use crate::scenario::*;

const ID: &str = "9f2c01ab44d7e3c5";

/// The line is printed just before the handle is issued, as servers tend to do.
fn booking_that_prints(line: &str) -> Scenario {
    let mut s = Scenario::new();
    let bookings = s.map("bookings");
    s.print(line);
    s.issue("alice", "book", bookings, ID);
    s.ask("alice", "pay", json!({ "id": ID }), "paid");
    s
}

#[test]
fn a_live_handle_on_stderr_is_medium() {
    booking_that_prints(&format!("starting {ID}\n"))
        .expect(&["SPY-HANDLE-002 medium bookings"])
        .says("written to stderr");
}

#[test]
fn the_start_of_a_handle_is_quiet() {
    booking_that_prints(&format!("starting {}\n", &ID[..6])).expect(&[]);
}

#[test]
fn a_credential_in_a_log_file_is_high() {
    let mut s = Scenario::new();
    let call = s.call("alice", "complain", json!({}));
    s.log(&json!({ "token": token_of("alice") }).to_string());
    s.reply(call, "noted");
    s.expect(&["SPY-HANDLE-002 high a log file"]);
}

fn logged_session(life_ms: u64) -> Scenario {
    let mut s = Scenario::new();
    let alice = s.initialize("alice", ID);
    s.log(&format!("new session {ID}"));
    s.wait_ms(life_ms);
    s.delete_session(&alice);
    s
}

#[test]
fn a_session_that_is_deleted_within_seconds_is_low() {
    logged_session(2000).expect(&["SPY-HANDLE-002 low initialize"]);
}

#[test]
fn a_session_that_lives_longer_is_medium() {
    logged_session(11_000).expect(&["SPY-HANDLE-002 medium initialize"]);
}

#[test]
fn a_session_that_is_logged_after_its_end_is_quiet() {
    let mut s = Scenario::new();
    let alice = s.initialize("alice", ID);
    s.delete_session(&alice);
    s.log(&format!("closed session {ID}"));
    s.expect(&[]);
}

/// `register` stores an id, logs it, and answers with `reply`. The id then comes back.
fn registered(field: &str, reply: serde_json::Value) -> Scenario {
    let mut s = Scenario::new();
    let apps = s.map("apps");
    let register = s.call("alice", "register", json!({}));
    s.insert(apps, ID, "new");
    s.print(&format!("registered {ID}\n"));
    s.reply(register, reply);
    s.ask("alice", "authorize", json!({ field: ID }), "sign in");
    s
}

#[test]
fn the_id_of_an_oauth_client_or_of_a_user_is_quiet() {
    registered("client_id", json!({ "client_id": ID, "redirect_uris": [] })).expect(&[]);
    registered("accountId", json!({ "accountId": ID })).expect(&[]);
}

#[test]
fn a_client_id_that_stands_for_a_connection_is_medium() {
    registered("client_id", json!({ "client_id": ID })).expect(&["SPY-HANDLE-002 medium apps"]);
}

#[test]
fn an_id_that_is_listed_to_other_users_is_quiet_unless_it_is_a_sessions() {
    for (field, expected) in [("id", &[][..]), ("sessionId", &["SPY-HANDLE-002 medium apps"])] {
        let mut s = registered(field, json!({ field: ID }));
        s.ask("bob", "list", json!({}), json!([{ field: ID }]));
        let outcome = s.end();
        let findings = outcome.analysis().findings;
        let logged = findings.iter().filter(|finding| finding.rule.id == "SPY-HANDLE-002");
        assert_eq!(Vec::from_iter(logged.map(crate::pipeline::describe)), expected);
    }
}
