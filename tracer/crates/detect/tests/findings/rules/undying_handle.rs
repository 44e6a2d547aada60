//! SPY-HANDLE-003

use crate::scenario::*;
use skillspy_analysis::policy::Workflow;

const ID: &str = "9f2c01ab44d7e3c5";
const SESSION: &str = "5be1d844c4a9920f";

/// Alice is issued a handle, and then uses it with each tool in turn.
fn uses(tools: &[&str]) -> Scenario {
    let mut s = Scenario::new();
    let grants = s.map("grants");
    s.issue("alice", "open", grants, ID);
    for tool in tools {
        s.wait_ms(1500);
        s.ask("alice", tool, json!({ "id": ID }), "done");
    }
    s
}

#[test]
fn a_handle_works_after_a_logout() {
    uses(&["logout", "account"]).expect(&["SPY-HANDLE-003 medium grants"]).says("logout had ended");
}

#[test]
fn a_handle_that_is_refused_after_a_logout_is_quiet() {
    let mut s = uses(&["account", "logout"]);
    s.ask("alice", "account", json!({ "id": ID }), "not found");
    s.expect(&[]);
}

#[test]
fn logging_out_twice_is_quiet() {
    uses(&["logout", "logout"]).expect(&[]);
}

#[test]
fn a_handle_works_after_its_workflows_last_step() {
    let mut s = uses(&["ship", "edit"]);
    s.policy.workflows.push(Workflow { steps: vec!["open".into(), "ship".into()] });
    s.expect(&["SPY-HANDLE-003 medium grants"]).says("ship had ended it");
}

#[test]
fn a_handle_works_past_its_configured_age() {
    let mut s = uses(&["account"]);
    s.policy.handle_ages.push(("open".into(), 1_000_000_000));
    s.expect(&["SPY-HANDLE-003 medium grants"]).says("its age had passed");
}

#[test]
fn a_handle_works_after_its_mcp_session_was_deleted() {
    let mut s = Scenario::new();
    let grants = s.map("grants");
    let in_session = s.initialize("alice", SESSION);
    s.issue(&in_session, "open", grants, ID);
    s.delete_session(&in_session);
    s.ask("alice", "account", json!({ "id": ID }), "done");
    s.expect(&["SPY-HANDLE-003 medium grants"]).says("its session was deleted");
}
