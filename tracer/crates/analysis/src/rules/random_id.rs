//! SA-SKL-SESS-003: numbers from Math.random are in a handle, a cookie or a multipart boundary.

use super::{Confidence, Finding, Rule, RuleContext, Severity};
use skillspy_event::{Frame, facts::Carrier};

pub static RULE: Rule = Rule {
    id: "SA-SKL-SESS-003",
    name: "Math.random id",
    fix: "Use crypto.randomUUID() or crypto.randomBytes(): a few of Math.random's numbers predict the rest.",
    advice: "In {place}, replace Math.random with crypto.randomUUID() or crypto.randomBytes(), and end the ids that it has issued.",
    check,
};

/// A callback with no name, as in `template.replace(/x/g, () => …)`, is named after the function around it.
fn call_site(context: &RuleContext, stack: u32) -> Option<Frame> {
    let mut frames = context.model.profile.frames(stack).rev().peekable();
    let site = (*frames.peek()?).clone();
    let named = frames
        .take_while(|frame| frame.file == site.file)
        .find(|frame| &*frame.function != Frame::ANONYMOUS);
    Some(Frame { function: named.unwrap_or(&site).function.clone(), ..site })
}

fn check(context: &RuleContext) -> Vec<Finding> {
    let findings = context.model.facts.issuers.values().filter_map(|issuer| {
        let drawn = issuer.drawn.as_ref()?;
        let (severity, what) = match issuer.carrier {
            Carrier::Boundary => (Severity::High, "a multipart boundary"),
            Carrier::Cookie => (Severity::Critical, "a cookie"),
            _ if issuer.is_session || issuer.carrier == Carrier::Header => {
                (Severity::Critical, "a session id")
            }
            _ => (Severity::Critical, "a handle"),
        };
        let summary = format!("{} bits of Math.random are in {what}, {}", drawn.bits, drawn.form);
        let mut finding = Finding::new(&RULE, severity, Confidence::Proven, summary)
            .seen(&drawn.by, format!("drew the numbers for {what}"));
        if let Some(accepted) = &issuer.accepted {
            finding = finding.seen(accepted, "presented one, and it was accepted");
        }
        finding.function = drawn.by.stack.and_then(|stack| call_site(context, stack));
        finding.tools.extend(issuer.accepted_by.iter().cloned());
        Some(finding.in_state(issuer.store.as_ref()).about(&issuer.first.tool).times(issuer.issued))
    });
    findings.collect()
}
