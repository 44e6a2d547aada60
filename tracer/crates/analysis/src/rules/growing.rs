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
    let Some(gathered) =
        context.model.facts.gathered.get(&growth.place).filter(|gathered| gathered.count > 1)
    else {
        return growth.finding(&RULE, "A collection only grows");
    };
    let (one, other) = (&gathered.examples[0], &gathered.examples[1]);
    let mut finding =
        growth.finding(&RULE, "A collection gathers several users' own data, and only grows");
    finding.users.extend(gathered.examples.iter().map(|by| by.user.clone()));
    let finding =
        finding.seen(one, "added their data").seen(other, "added their data").between(one, other);
    Finding { severity: Severity::High, confidence: Confidence::Observed, ..finding }
}
