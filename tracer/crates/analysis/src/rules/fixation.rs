//! SA-SKL-SESS-004: a client chooses its session id, or keeps it through a login.

use super::{Confidence, Finding, Rule, RuleContext, Severity};
use crate::model::facts::HandleHistory;
use skillspy_event::{
    facts::{Carrier, HandleUse, Issuer},
    names::Name,
};

pub static RULE: Rule = Rule {
    id: "SA-SKL-SESS-004",
    name: "session fixation",
    fix: "Refuse session ids that the server did not issue, and issue a new one at each login.",
    check,
};

/// Words that mark a tool as a login by themselves.
const LOGINS: [&str; 4] = ["login", "signin", "logon", "authenticate"];

fn is_login(context: &RuleContext, used: &HandleUse) -> bool {
    let tool = &used.by.tool;
    let name = Name::of(tool);
    let is_named_so = name.has(&LOGINS) || (name.has(&["log", "sign"]) && name.has(&["in", "on"]));
    is_named_so
        || used.has_secret
        || context.policy.logins.iter().any(|login| login.eq_ignore_ascii_case(tool))
}

fn check_session(
    context: &RuleContext,
    issuer: &Issuer,
    history: &HandleHistory,
) -> Option<Finding> {
    let finding = |severity, summary: &str| {
        let origin = if issuer.adopts {
            "chose a session id, and the server took it on"
        } else {
            "was issued a session id"
        };
        let finding = Finding::new(&RULE, severity, Confidence::Observed, summary.into())
            .seen(&history.issued, origin);
        finding.in_state(issuer.store.as_ref()).about(&history.issued.tool)
    };
    let mut logins = history.accepted().filter(|used| is_login(context, used) && !used.renews);
    if issuer.adopts
        && let Some(login) = logins.clone().find(|login| login.by.user != history.issued.user)
    {
        let planted =
            finding(Severity::Critical, "A user logs in to a session whose id another has chosen");
        return Some(
            planted.seen(&login.by, "logged in to it").between(&history.issued, &login.by),
        );
    }
    // An MCP session's id cannot change, so it matters only if the login is stored under that id.
    let kept = logins.find(|login| {
        issuer.carrier != Carrier::Transport || issuer.changed_by.contains(&login.by.tool)
    });
    let kept = kept.and_then(|login| {
        Some((login, history.accepted().find(|used| used.by.at_ns > login.by.at_ns)?))
    });
    if let Some((login, later)) = kept {
        let unchanged = finding(Severity::High, "A session id stays the same through a login");
        return Some(
            unchanged
                .seen(&login.by, "logged in with it")
                .seen(&later.by, "used the same id afterwards"),
        );
    }
    issuer
        .adopts
        .then(|| finding(Severity::Medium, "The server takes on session ids that it never issued"))
}

fn check(context: &RuleContext) -> Vec<Finding> {
    context
        .handles()
        .filter(|(issuer, _)| issuer.is_session)
        .filter_map(|(issuer, history)| check_session(context, issuer, history))
        .collect()
}
