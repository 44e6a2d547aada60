//! The findings for a collection that grows, which SA-SKL-MEM-004 reports.

use super::{
    Confidence, Finding, RuleContext, Severity, accumulator::RULE, growth::Growth,
    session_store::is_store,
};

pub fn findings(context: &RuleContext) -> Vec<Finding> {
    let growing = context.growth.iter().filter(|growth| !is_store(context, &growth.place));
    growing.map(|growth| finding(context, growth)).collect()
}

fn finding(context: &RuleContext, growth: &Growth) -> Finding {
    let Some(gathered @ [one, other, ..]) = growth.gathered(context.model) else {
        return growth.finding(&RULE, "A collection only grows");
    };
    let mut finding =
        growth.finding(&RULE, "A collection gathers several users' own data, and only grows");
    finding.users.extend(gathered.iter().map(|by| by.user.clone()));
    let finding =
        finding.seen(one, "added their data").seen(other, "added their data").between(one, other);
    Finding { severity: Severity::High, confidence: Confidence::Observed, ..finding }
}
