//! SA-SKL-SESS-004: a client chooses its session id, or keeps it through a login.

use super::{Confidence, Finding, Rule, RuleContext, Severity};
use crate::model::facts::HandleHistory;
use skillspy_event::{
    ANONYMOUS,
    facts::{Carrier, HandleUse, Issuer, RequestRef},
    names::Name,
};

pub static RULE: Rule = Rule {
    id: "SA-SKL-SESS-004",
    name: "session fixation",
    fix: "Refuse session ids that the server did not issue, and issue a new one at each login.",
    advice: "In {tools}, refuse a session id that is not in {place} already, and issue a new one at each login.",
    check,
};

pub fn is_login(context: &RuleContext, used: &HandleUse) -> bool {
    let tool = &used.by.tool;
    Name::of(tool).is_login()
        || used.has_secret
        || context.policy.logins.iter().any(|login| login.eq_ignore_ascii_case(tool))
}

/// Otherwise the two may be one person, and only what holds for one user is certain.
fn are_named(context: &RuleContext, requests: [&RequestRef; 2]) -> bool {
    let [one, other] = requests.map(|by| &*by.user);
    one != ANONYMOUS && other != ANONYMOUS && context.severity_cap(one, other).is_none()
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
        && are_named(context, [&history.issued, &login.by])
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
    if let Some(login) = kept {
        let later = || history.accepted().filter(|used| used.by.at_ns > login.by.at_ns);
        let later = later().find(|used| used.by.user != login.by.user).or_else(|| later().next());
        let unchanged = finding(Severity::High, "A session id stays the same through a login")
            .seen(&login.by, "logged in with it");
        match later {
            Some(later) => return Some(unchanged.seen(&later.by, "used the same id afterwards")),
            // The client was told no other id, so the one that it chose is its session's.
            None if issuer.adopts => return Some(unchanged),
            None => {}
        }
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
