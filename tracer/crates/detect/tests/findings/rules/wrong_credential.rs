//! SPY-CRED-001

use crate::scenario::*;

const SERVICE_TOKEN: &str = "svc8Hq2Lw7Zp41Xk93Ab";

#[test]
fn alices_data_goes_upstream_with_bobs_token() {
    let mut s = Scenario::new();
    s.ask("bob", "ping", json!({}), "pong");
    let alice = s.call("alice", "save", json!({ "text": NOTE }));
    s.fetch(alice, &format!("/save?text={NOTE}"), &token_of("bob"), "ok");
    s.reply(alice, "saved");
    s.expect(&["SPY-CRED-001 critical save"]).confidence("proven");
}

#[test]
fn the_variable_that_held_the_token_is_blamed() {
    let mut s = Scenario::new();
    let current = s.variable("currentToken");
    let alice = s.call("alice", "sync", json!({}));
    s.writes(alice, current, &token_of("alice"));
    let bob = s.call("bob", "sync", json!({}));
    s.writes(bob, current, &token_of("bob"));
    for call in [alice, bob] {
        s.reads(call, current);
        s.fetch(call, "/sync", &token_of("bob"), "ok");
        s.reply(call, "synced");
    }
    s.expect(&["SPY-CRED-001 critical currentToken", "SA-SKL-SESS-001 high currentToken"]);
}

/// Alice and Bob overlap. Her context calls upstream with the first user's token, and his with the second's.
fn overlapping_calls(rounds: u32, bearers: [&str; 2]) -> Scenario {
    let mut s = Scenario::new();
    for _ in 0..rounds {
        let calls = ["alice", "bob"].map(|user| s.call(user, "sync", json!({})));
        for (call, bearer) in calls.into_iter().zip(bearers) {
            s.fetch(call, "/sync", &token_of(bearer), "ok");
        }
        for call in calls {
            s.reply(call, "synced");
        }
    }
    s
}

#[test]
fn bobs_token_goes_out_twice_and_alices_never() {
    let mut s = overlapping_calls(2, ["bob", "bob"]);
    for user in ["alice", "bob", "alice"] {
        let call = s.call(user, "sync", json!({}));
        s.fetch(call, "/sync", &token_of(user), "ok");
        s.reply(call, "synced");
    }
    s.expect(&["SPY-CRED-001 critical sync"]).confidence("observed");
}

#[test]
fn each_users_own_token_is_quiet() {
    overlapping_calls(3, ["alice", "bob"]).expect(&[]);
}

#[test]
fn a_queue_that_runs_calls_in_each_others_context_is_quiet() {
    overlapping_calls(3, ["bob", "alice"]).expect(&[]);
}

#[test]
fn a_token_that_was_exchanged_for_bob_is_used_for_alice() {
    let mut s = Scenario::new();
    let exchanged = "at5Vn8Rc3Jd60Ys27Qe4";
    let bob = s.call("bob", "connect", json!({}));
    s.fetch(bob, "/token", &token_of("bob"), json!({ "access_token": exchanged }));
    s.reply(bob, "connected");
    let alice = s.call("alice", "save", json!({ "text": NOTE }));
    s.fetch(alice, &format!("/save?text={NOTE}"), exchanged, "ok");
    s.reply(alice, "saved");
    s.expect(&["SPY-CRED-001 critical save"]);
}

#[test]
fn alices_credential_is_in_bobs_reply() {
    let mut s = Scenario::new();
    s.ask("alice", "ping", json!({}), "pong");
    s.ask("bob", "debug", json!({}), json!({ "lastAuthorization": token_of("alice") }));
    s.expect(&["SPY-CRED-001 critical debug"]).says("credential is in another's reply");
}

/// Three users fetch their mail. The server uses its own token for those in `with_service_token`.
fn mail(with_service_token: &[&str]) -> Scenario {
    let mut s = Scenario::new();
    for user in ["alice", "bob", "carol"] {
        let is_service = with_service_token.contains(&user);
        let token = if is_service { SERVICE_TOKEN.into() } else { token_of(user) };
        let call = s.call(user, "mail", json!({}));
        s.fetch(call, "/mail", &token, "ok");
        s.reply(call, "no mail");
    }
    s
}

#[test]
fn a_fallback_to_a_service_token_is_medium() {
    mail(&["carol"]).expect(&["SPY-CRED-001 medium mail"]).says("a credential that nobody sent");
}

#[test]
fn one_service_token_for_all_is_quiet() {
    mail(&["alice", "bob", "carol"]).expect(&[]);
}

#[test]
fn one_call_whose_result_goes_to_another_user_is_enough() {
    for is_attributed in [true, false] {
        let mut s = Scenario::new();
        let calls = ["alice", "bob"].map(|user| s.call(user, "parcels", json!({})));
        for call in calls {
            s.fetch(
                if is_attributed { call } else { call.unattributed() },
                "/parcels",
                &token_of("bob"),
                NOTE,
            );
            s.reply(call, NOTE);
        }
        s.expect(&["SPY-CRED-001 critical parcels"]).counts(1, &["alice", "bob"]);
    }
}

#[test]
fn a_result_that_two_overlapping_requests_share_is_no_wrong_credential() {
    let mut s = Scenario::new();
    let calls = ["alice", "bob"].map(|user| s.call(user, "news", json!({})));
    s.fetch(calls[1], "/news", &token_of("bob"), NOTE);
    calls.into_iter().for_each(|call| s.reply(call, NOTE));
    s.expect(&["SPY-LEAK-001 medium news"]);
}

#[test]
fn a_fallback_to_the_operators_own_host_and_key_is_medium() {
    let mut s = Scenario::new();
    for (user, token) in
        [("alice", token_of("alice")), ("bob", token_of("bob")), ("carol", SERVICE_TOKEN.into())]
    {
        let call = s.call(user, "boats", json!({}));
        s.upstream(
            call,
            "/boats",
            &[("Host", &format!("{user}.example")), ("X-Api-Key", &token)],
            &[],
            "ok",
        );
        s.reply(call, "none");
    }
    s.expect(&["SPY-CRED-001 medium boats"]);
}
