//! SA-SKL-SESS-004

use crate::scenario::*;

const ID: &str = "9f2c01ab44d7e3c5";
const NEW_ID: &str = "5be1d844c4a9920f";

/// Mallory comes with a session id of her own, and the server stores `key`.
fn chosen_id(key: &str) -> Scenario {
    let mut s = Scenario::new();
    let sessions = s.map("sessions");
    let visit = s.call("mallory", "visit", json!({ "sessionId": ID }));
    s.insert(sessions, key, "new");
    s.reply(visit, "welcome");
    s.wait_ms(500);
    s
}

#[test]
fn the_server_takes_on_an_id_that_it_never_issued() {
    chosen_id(ID).expect(&["SA-SKL-SESS-004 medium sessions"]);
}

#[test]
fn a_second_user_logs_in_to_the_chosen_id() {
    let mut s = chosen_id(ID);
    s.ask("alice", "login", json!({ "sessionId": ID }), "welcome");
    s.expect(&["SA-SKL-SESS-004 critical sessions"]);
}

#[test]
fn a_chosen_id_that_the_server_ignores_is_quiet() {
    chosen_id(NEW_ID).expect(&[]);
}

#[test]
fn a_chosen_id_under_its_users_name_is_quiet() {
    chosen_id(&format!("mallory:{ID}")).expect(&[]);
}

#[test]
fn an_id_from_before_the_trace_is_quiet() {
    let mut s = Scenario::new();
    let sessions = s.map("sessions");
    s.held_at_attach(sessions, ID, "new");
    let visit = s.call("alice", "visit", json!({ "sessionId": ID }));
    s.insert(sessions, ID, "seen");
    s.reply(visit, "welcome");
    s.expect(&[]);
}

/// Alice is issued a session id, logs in with it, and then uses the id that the login returned.
fn login(tool: &str, secret_name: &str, id_after: &str) -> Scenario {
    let mut s = Scenario::new();
    let sessions = s.map("sessions");
    s.issue("alice", "start", sessions, ID);
    let arguments = json!({ "sessionId": ID, secret_name: "hunter" });
    s.ask("alice", tool, arguments, json!({ "sessionId": id_after }));
    s.ask("alice", "account", json!({ "sessionId": id_after }), "welcome");
    s
}

#[test]
fn an_id_that_stays_the_same_through_a_login_is_high() {
    login("login", "word", ID)
        .expect(&["SA-SKL-SESS-004 high sessions"])
        .says("stays the same through a login");
}

#[test]
fn a_password_or_the_config_marks_a_login_of_any_name() {
    login("enter", "word", ID).expect(&[]);
    login("enter", "password", ID).expect(&["SA-SKL-SESS-004 high sessions"]);
    let mut s = login("enter", "word", ID);
    s.policy.logins.push("enter".into());
    s.expect(&["SA-SKL-SESS-004 high sessions"]);
}

#[test]
fn a_login_that_issues_a_new_id_is_quiet() {
    login("login", "password", NEW_ID).expect(&[]);
}

#[test]
fn a_login_to_a_chosen_id_is_high_also_where_users_are_only_sessions() {
    let mut s = Scenario::new();
    let sessions = s.map("sessions");
    let [mallory, alice] = [0, 1].map(|n| s.initialize(User::unnamed(), &random_id(n)));
    let visit = s.call(&mallory, "visit", json!({ "sessionId": ID }));
    s.insert(sessions, ID, "new");
    s.reply(visit, "welcome");
    s.ask(&alice, "login", json!({ "sessionId": ID }), "welcome");
    s.expect(&["SA-SKL-SESS-004 high sessions"]);
}

#[test]
fn a_login_to_anothers_session_that_issues_a_new_id_is_quiet() {
    let mut s = Scenario::new();
    let sessions = s.map("sessions");
    s.issue("mallory", "start", sessions, ID);
    s.ask("alice", "login", json!({ "sessionId": ID }), json!({ "sessionId": NEW_ID }));
    s.expect(&[]);
}
