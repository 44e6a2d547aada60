//! SPY-CRED-001: a user's work is done with a credential that is not theirs.
//!
//! Attribution alone does not prove this. A rate limiter or a queue runs one user's upstream call in
//! another's async context, and that looks the same. So the call must also carry the other user's data,
//! or a queue must be ruled out.

use super::{
    Confidence, Finding, Rule, RuleContext, Severity,
    blame::{Leak, reached},
};
use crate::model::facts::{Tally, UpstreamKey};
use skillspy_event::{
    exposure::Route,
    facts::{Class, Credential, Crossing, Holder, RequestRef, Sink},
};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};
use tracing::debug;

pub static RULE: Rule = Rule {
    id: "SPY-CRED-001",
    name: "wrong credential",
    fix: "Pass each request's credential to the call that needs it, and fail when there is none.",
    advice: "In {tools}, pass the request's own credential to the upstream call, and fail when there is none.",
    check,
};

const WRONG_CREDENTIAL: &str = "Upstream calls for one user carry another's credential";

/// One request that never used its own credential may be a cache hit, in whose async context another
/// user's call ran. Two are unlikely to be.
const MIN_CALLS_WITHOUT_OWN_CREDENTIAL: u64 = 2;

/// The upstream calls of one tool to one host.
#[derive(Default)]
struct Calls<'a>(Vec<(&'a UpstreamKey, &'a Tally<Option<RequestRef>>)>);

/// The user whose credential the calls carry.
fn credential_owner(key: &UpstreamKey) -> Option<&str> {
    match &key.credential {
        Credential::Of { user, .. } => Some(user),
        Credential::Service { .. } | Credential::None => None,
    }
}

fn has_own_credential(key: &UpstreamKey) -> bool {
    credential_owner(key).is_some() && credential_owner(key) == key.user.as_deref()
}

impl Calls<'_> {
    /// In a queue, each credential still goes out as often as its owner's requests need it.
    fn are_unbalanced(&self) -> bool {
        let mut calls_by_uses: BTreeMap<u32, u64> = BTreeMap::new();
        let mut without_own_credential = 0;
        for (key, tally) in &self.0 {
            if has_own_credential(key) {
                *calls_by_uses.entry(key.uses_per_request).or_default() += tally.count;
            }
            if key.is_own_credential_unused && credential_owner(key).is_some() {
                without_own_credential += tally.count;
            }
        }
        let usual_uses =
            calls_by_uses.iter().max_by_key(|(_, count)| **count).map_or(1, |(uses, _)| *uses);
        // No uses for each request means that the credential's owner had no request in flight.
        let is_overused = |key: &UpstreamKey| {
            credential_owner(key).is_some()
                && (key.uses_per_request == 0 || key.uses_per_request > usual_uses)
        };
        without_own_credential >= MIN_CALLS_WITHOUT_OWN_CREDENTIAL
            && self.0.iter().any(|(key, _)| is_overused(key))
    }

    /// Whether more than half of the callers have their credential passed on as they sent it.
    ///
    /// Exchanged tokens do not count, because one that was exchanged before attach looks like a
    /// service credential.
    fn forward_most_credentials(&self) -> bool {
        let mut callers = BTreeSet::new();
        let mut forwarded = BTreeSet::new();
        for (key, _) in &self.0 {
            let Some(user) = &key.user else { continue };
            callers.insert(user);
            let is_exchanged = matches!(key.credential, Credential::Of { exchanged: true, .. });
            if has_own_credential(key) && !is_exchanged {
                forwarded.insert(user);
            }
        }
        2 * forwarded.len() > callers.len()
    }
}

/// The leaks from state into this tool's upstream calls.
fn upstream_leaks<'a>(
    context: &'a RuleContext,
    tool: &'a str,
) -> impl Iterator<Item = &'a Leak<'a>> + Clone {
    context.blame.leaks.iter().filter(move |leak| {
        leak.crossing.sink == Sink::Upstream && *leak.crossing.reader.tool == *tool
    })
}

/// Whether the tool was seen to read another user's credential from a variable that requests overwrite.
/// A queue never does that.
fn reads_overwritten_variable(context: &RuleContext, tool: &str) -> bool {
    upstream_leaks(context, tool).any(|leak| {
        leak.holder.read.is_some()
            && context.model.facts.overwrites.contains_key(&leak.holder.place)
    })
}

/// The place from which this request took the credential, or else from which its tool's others did.
fn holder_for<'a>(context: &'a RuleContext, request: &'a RequestRef) -> Option<&'a Holder> {
    let mut leaks = upstream_leaks(context, &request.tool);
    let own = leaks.clone().find(|leak| leak.crossing.reader.request == request.request);
    own.or(leaks.next()).map(|leak| leak.holder)
}

fn foreign_credential(
    context: &RuleContext,
    key: &UpstreamKey,
    request: &RequestRef,
    owner: &Arc<str>,
    is_exchanged: bool,
) -> Finding {
    let confidence = if key.data_agrees { Confidence::Proven } else { Confidence::Observed };
    let mut finding = Finding::new(&RULE, Severity::Critical, confidence, WRONG_CREDENTIAL.into());

    let holder = holder_for(context, request);
    // The holder may be another request's, so its write is evidence only if it fits this call.
    let fitting =
        holder.filter(|holder| holder.write.user == *owner && holder.write.at_ns <= request.at_ns);
    if let Some(holder) = fitting {
        finding = finding.seen(&holder.write, format!("put it in {}", holder.place.path));
    }
    finding.users.insert(owner.clone());
    finding.rests_on = Some((owner.clone(), request.user.clone()));
    let credential = if is_exchanged {
        format!("a token that was exchanged for {owner}")
    } else {
        format!("{owner}'s credential")
    };
    finding
        .handed(fitting.map(|holder| &holder.write), request)
        .seen(request, format!("called {} with {credential}", key.host))
        .in_state(holder.map(|holder| &holder.place))
}

fn service_fallback(key: &UpstreamKey, request: &RequestRef, fingerprint: &str) -> Finding {
    let summary = "A tool that forwards most callers' credentials serves one with a credential that nobody sent";
    Finding::new(&RULE, Severity::Medium, Confidence::Observed, summary.into())
        .seen(request, format!("called {} with {fingerprint}", key.host))
}

fn check_calls(
    context: &RuleContext,
    tool: &str,
    calls: &Calls,
    forwards_elsewhere: bool,
) -> Vec<Finding> {
    let is_queue_ruled_out = reads_overwritten_variable(context, tool) || calls.are_unbalanced();
    // A service's credential that goes out beside users' own is for something else, such as metering.
    let is_beside_own =
        calls.0.iter().any(|(key, _)| key.user.is_some() && !key.is_own_credential_unused);
    let forwards_most = calls.forward_most_credentials() || (forwards_elsewhere && !is_beside_own);
    let mut findings = Vec::new();
    for (key, tally) in &calls.0 {
        for (request, count) in tally.counted() {
            let Some(request) = request else { continue };
            let finding = match &key.credential {
                Credential::Of { user, exchanged } if *user != request.user => {
                    let is_convincing =
                        key.data_agrees || (key.is_own_credential_unused && is_queue_ruled_out);
                    if !is_convincing {
                        debug!(
                            rule = RULE.id,
                            request = request.request,
                            count,
                            "finding dropped: a queue may have run the call in this async context"
                        );
                        continue;
                    }
                    foreign_credential(context, key, request, user, *exchanged)
                }
                Credential::Service { fingerprint }
                    if forwards_most && key.is_own_credential_unused =>
                {
                    service_fallback(key, request, fingerprint)
                }
                _ => continue,
            };
            findings.push(finding.about(&request.tool).times(count));
        }
    }
    findings
}

/// A credential that leaks from a known place is reported by the rule for that kind of place.
fn credential_in_reply(crossing: &Crossing) -> Finding {
    let summary = "One user's credential is in another's reply";
    Finding::new(&RULE, Severity::Critical, Confidence::Observed, summary.into())
        .seen(&crossing.writer, "sent their credential")
        .seen(&crossing.reader, reached(crossing, crossing.class, &crossing.writer.user))
        .about(&crossing.reader.tool)
        .times(crossing.count)
        .between(&crossing.writer, &crossing.reader)
        .handed(Some(&crossing.writer), &crossing.reader)
        .replied(&crossing.writer.user, &crossing.reader)
}

/// Calls whose results show whom they were for. One that is already a finding is not counted again.
fn by_results(context: &RuleContext, known: &[Finding]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for group in context.exposures.iter().filter(|group| *group.route == Route::WrongCredential) {
        let is_known = known
            .iter()
            .any(|finding| finding.subject == *group.tool && finding.severity > Severity::Medium);
        let place = upstream_leaks(context, group.tool).next().map(|leak| &leak.holder.place);
        for finding in group.findings(context, &RULE, "") {
            let summary = WRONG_CREDENTIAL.to_owned();
            let count = if is_known { 0 } else { finding.count };
            findings.push(Finding { summary, count, ..finding.in_state(place) });
        }
    }
    findings
}

/// Whether most of a tool's callers bring a credential for a host of their own.
fn forwards_across_hosts(
    by_tool_and_host: &BTreeMap<(&Arc<str>, &Arc<str>), Calls>,
    tool: &str,
) -> bool {
    let of_tool = by_tool_and_host.iter().filter(|((other, _), _)| ***other == *tool);
    let calls = Calls(of_tool.flat_map(|(_, calls)| calls.0.iter().copied()).collect());
    let forwarded: BTreeSet<_> = calls
        .0
        .iter()
        .filter(|(key, _)| has_own_credential(key))
        .map(|(key, _)| &key.host)
        .collect();
    forwarded.len() > 1 && calls.forward_most_credentials()
}

fn check(context: &RuleContext) -> Vec<Finding> {
    let mut by_tool_and_host: BTreeMap<_, Calls> = BTreeMap::new();
    for (key, tally) in &context.model.facts.upstream {
        if let Some(tool) = &key.tool {
            by_tool_and_host.entry((tool, &key.host)).or_default().0.push((key, tally));
        }
    }
    let mut findings = Vec::new();
    for ((tool, _), calls) in &by_tool_and_host {
        findings.extend(check_calls(
            context,
            tool,
            calls,
            forwards_across_hosts(&by_tool_and_host, tool),
        ));
    }
    findings.extend(by_results(context, &findings));
    for crossing in &context.blame.unplaced {
        if crossing.class == Class::Credential && crossing.sink == Sink::Reply {
            findings.push(credential_in_reply(crossing));
        }
    }
    findings
}
