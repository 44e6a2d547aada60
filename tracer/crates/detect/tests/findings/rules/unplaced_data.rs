//! SPY-LEAK-001

use crate::scenario::*;
use skillspy_analysis::{policy::Silence, rules::Severity};

/// Alice saves a note, and Bob gets it. `store` and `load` run inside the two requests.
fn handed_on(
    users: [User; 2],
    store: impl Fn(&mut Scenario, Call),
    load: impl Fn(&mut Scenario, Call),
) -> Scenario {
    let mut s = Scenario::new();
    let save = s.call(&users[0], "save", json!({ "text": NOTE }));
    store(&mut s, save);
    s.reply(save, "saved");
    let show = s.call(&users[1], "show", json!({}));
    load(&mut s, show);
    s.reply(show, NOTE);
    s
}

fn strangers() -> [User; 2] {
    ["alice", "bob"].map(User::from)
}

fn nothing(_: &mut Scenario, _: Call) {}

#[test]
fn input_that_crosses_with_no_place_is_critical() {
    handed_on(strangers(), nothing, nothing)
        .expect(&["SPY-LEAK-001 critical show"])
        .verdict("Data is crossing");
}

#[test]
fn it_is_low_if_its_request_wrote_a_file_and_the_verdict_mentions_it() {
    handed_on(strangers(), |s, _| s.write_file(), nothing)
        .expect(&["SPY-LEAK-001 low show"])
        .verdict("No leak seen between 2 users (1 tool may share data between users)");
}

#[test]
fn it_is_low_if_it_recurs_and_no_search_finds_it() {
    let mut s = handed_on(strangers(), nothing, nothing);
    s.wait_ms(1000);
    s.ask("bob", "show", json!({}), NOTE);
    s.expect(&["SPY-LEAK-001 low show"]).says("a file, a child process or a database");
}

#[test]
fn storage_is_high_between_tenants_and_for_a_private_tool() {
    let users = [("alice", "north"), ("bob", "south")]
        .map(|(user, tenant)| User::from(user).with("X-Org-Id", tenant));
    handed_on(users, |s, _| s.write_file(), nothing).expect(&["SPY-LEAK-001 high show"]);
    let mut s = handed_on(strangers(), |s, _| s.write_file(), nothing);
    s.policy.private_tools.push("show".into());
    s.expect(&["SPY-LEAK-001 high show"]);
}

fn through_postgres(insert: &'static str, select: &'static str) -> Scenario {
    let run = |s: &mut Scenario, call, statement: &str, row: &[(&str, &str)]| {
        let connection = s.connection();
        s.sql(call, connection, &statement.replace('?', NOTE), row);
    };
    handed_on(
        strangers(),
        |s, call| run(s, call, insert, &[]),
        |s, call| run(s, call, select, &[("body", NOTE)]),
    )
}

#[test]
fn input_that_is_read_back_with_no_scope_is_medium() {
    through_postgres("insert into notes (body) values ('?')", "select body from notes")
        .expect(&["SPY-LEAK-001 medium show"]);
}

#[test]
fn input_that_is_written_and_read_under_one_parameter_is_quiet() {
    through_postgres(
        "insert into notes (shop, body) values (4, '?')",
        "select body from notes where shop = 4",
    )
    .expect(&[]);
}

#[test]
fn a_value_that_the_database_had_anyway_is_quiet() {
    through_postgres("select 1 from notes where body = '?'", "select body from notes").expect(&[]);
}

#[test]
fn an_id_that_one_user_names_and_another_is_listed_is_only_low() {
    let mut s = Scenario::new();
    s.ask("alice", "view", json!({ "productId": "sku-70012345" }), "Teapot");
    s.ask("bob", "list", json!({}), json!(["sku-70012345", "sku-70012346"]));
    s.expect(&["SPY-LEAK-001 low list"]);
}

#[test]
fn a_plain_name_from_nowhere_is_low_and_an_address_critical() {
    for (name, expected) in [("alice", "low"), ("alice@example.test", "critical")] {
        let mut s = Scenario::new();
        s.ask(name, "ping", json!({}), "pong");
        s.ask("bob", "whoami", json!({}), format!("You are {name}"));
        s.expect(&[&format!("SPY-LEAK-001 {expected} whoami")]);
    }
}

#[test]
fn the_config_of_the_accumulator_rule_applies_to_it() {
    let mut s = handed_on(strangers(), nothing, nothing);
    s.policy.severities.push(("SA-SKL-MEM-004", Severity::Medium));
    s.expect(&["SPY-LEAK-001 medium show"]);
    let mut s = handed_on(strangers(), nothing, nothing);
    let silence = Silence {
        rule: "SA-SKL-MEM-004",
        state: None,
        tool: Some("show".into()),
        reason: "known".into(),
    };
    s.policy.silences.push(silence);
    s.expect(&[]);
}
