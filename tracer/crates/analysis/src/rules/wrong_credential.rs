//! SPY-CRED-001: a user's work is done with a credential that is not theirs.

use super::{Confidence, Finding, Rule, RuleContext, Severity, blame::reached};
use crate::model::facts::{Tally, UpstreamKey};
use skillspy_event::facts::{Class, Credential, RequestRef, Sink};
use std::collections::{BTreeMap, BTreeSet};

pub static RULE: Rule = Rule {
    id: "SPY-CRED-001",
    name: "wrong credential",
    fix: "Pass each request's credential to the call that needs it, and fail when there is none.",
    check,
};

/// One starved request may be a cache hit in whose continuation another's call ran.
const CONVINCING_CALLS: u64 = 2;

type Calls<'a> = Vec<(&'a UpstreamKey, &'a Tally<Option<RequestRef>>)>;

fn bearer(key: &UpstreamKey) -> Option<&str> {
    if let Credential::Of { user, .. } = &key.credential { Some(user) } else { None }
}

fn is_own(key: &UpstreamKey) -> bool {
    bearer(key).is_some() && bearer(key) == key.user.as_deref()
}

/// In a queue each credential is still used as often as its own user's requests call for.
fn is_unbalanced(calls: &Calls) -> bool {
    let mut own_uses: BTreeMap<u32, u64> = BTreeMap::new();
    calls
        .iter()
        .filter(|(key, _)| is_own(key))
        .for_each(|(key, tally)| *own_uses.entry(key.uses_per_request).or_default() += tally.count);
    let usual = own_uses.iter().max_by_key(|(_, count)| **count).map_or(1, |(uses, _)| *uses);
    let starved: u64 = calls
        .iter()
        .filter(|(key, _)| key.is_starved && bearer(key).is_some())
        .map(|(_, tally)| tally.count)
        .sum();
    starved >= CONVINCING_CALLS
        && calls.iter().any(|(key, _)| {
            bearer(key).is_some() && (key.uses_per_request == 0 || key.uses_per_request > usual)
        })
}

fn judge(context: &RuleContext, calls: &Calls) -> Vec<Finding> {
    let users = |test: fn(&UpstreamKey) -> bool| {
        calls
            .iter()
            .filter(|(key, _)| test(key))
            .filter_map(|(key, _)| key.user.as_deref())
            .collect::<BTreeSet<_>>()
            .len()
    };
    // Tokens that were exchanged before attach look as if nobody had sent them.
    let forwards_most = 2 * users(|key| {
        is_own(key) && !matches!(key.credential, Credential::Of { exchanged: true, .. })
    }) > users(|_| true);
    // No queue has a request read another's credential from the slot that it put its own in.
    let tool = calls.first().and_then(|(key, _)| key.tool.as_ref());
    let is_from_slot = context.blame.leaks.iter().any(|leak| {
        let (crossing, holder) = (leak.crossing, leak.holder);
        let was_overwritten = context.model.facts.overwrites.contains_key(&holder.spot);
        crossing.sink == Sink::Upstream
            && Some(&crossing.reader.tool) == tool
            && holder.read.is_some()
            && was_overwritten
    });
    let is_no_queue = is_from_slot || is_unbalanced(calls);
    let examples = calls.iter().flat_map(|(key, tally)| {
        tally.counted().filter_map(move |(party, count)| Some((*key, party.as_ref()?, count)))
    });
    let findings = examples.filter_map(|(key, party, count)| {
        let finding = match &key.credential {
            Credential::Of { user, exchanged } if *user != party.user && (key.data_agrees || (key.is_starved && is_no_queue)) => {
                let confidence = if key.data_agrees { Confidence::Proven } else { Confidence::Observed };
                let what = if *exchanged { format!("a token that was exchanged for {user}") } else { format!("{user}'s credential") };
                let mut finding = Finding::new(&RULE, Severity::Critical, confidence, "Upstream calls for one user carry another's credential".into());
                let leaks = context.blame.leaks.iter().filter(|leak| leak.crossing.sink == Sink::Upstream && leak.crossing.reader.tool == party.tool);
                let holder = leaks.clone().find(|leak| leak.crossing.reader.request == party.request).or(leaks.clone().next()).map(|leak| leak.holder);
                let bearers = holder.filter(|holder| holder.write.user == *user && holder.write.at_ns <= party.at_ns);
                if let Some(holder) = bearers {
                    finding = finding.seen(&holder.write, format!("put it in {}", holder.spot.path));
                }
                finding = finding.handed(bearers.map(|holder| &holder.write), party);
                finding.users.insert(user.clone());
                finding.rests_on = Some((user.clone(), party.user.clone()));
                finding.seen(party, format!("called {} with {what}", key.host)).in_state(holder.map(|holder| &holder.spot))
            }
            Credential::Service { fingerprint } if forwards_most && key.is_starved => {
                let summary = "A tool that forwards most callers' credentials serves one with a credential that nobody sent";
                Finding::new(&RULE, Severity::Medium, Confidence::Observed, summary.into()).seen(party, format!("called {} with {fingerprint}", key.host))
            }
            _ => return None,
        };
        Some(finding.about(&party.tool).times(count))
    });
    findings.collect()
}

fn check(context: &RuleContext) -> Vec<Finding> {
    let mut by_tool: BTreeMap<_, Calls> = BTreeMap::new();
    context.model.facts.upstream.iter().for_each(|(key, tally)| {
        by_tool.entry((&key.tool, &key.host)).or_default().push((key, tally))
    });
    let given_away = context
        .blame
        .unplaced
        .iter()
        .filter(|crossing| crossing.class == Class::Credential && crossing.sink == Sink::Reply);
    let given_away = given_away.map(|crossing| {
        Finding::new(
            &RULE,
            Severity::Critical,
            Confidence::Observed,
            "One user's credential is in another's reply".into(),
        )
        .seen(&crossing.writer, "sent their credential")
        .seen(&crossing.reader, reached(crossing, crossing.class, &crossing.writer.user))
        .about(&crossing.reader.tool)
        .times(crossing.count)
        .between(&crossing.writer, &crossing.reader)
        .handed(Some(&crossing.writer), &crossing.reader)
    });
    by_tool.values().flat_map(|calls| judge(context, calls)).chain(given_away).collect()
}
