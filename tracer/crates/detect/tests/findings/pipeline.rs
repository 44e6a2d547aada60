//! The detector and the model, joined as in a live trace.

use skillspy_analysis::{Analysis, model::Model, rules::Finding, words};
use skillspy_detect::detector::{Detector, Settings};
use skillspy_event::{Event, Header, facts::Fact, fingerprint::Fingerprinter};
use skillspy_observation::{Feedback, Observation};

/// More requests than any test makes, so that the model keeps each one.
const RETENTION: usize = 1 << 20;

pub struct Pipeline {
    detector: Detector,
    pub model: Model,
    /// Everything that the detector concluded, to show when a test fails.
    pub facts: Vec<Fact>,
}

impl Pipeline {
    pub fn new(settings: Settings) -> Self {
        Self {
            detector: Detector::new(settings, Fingerprinter::with_key([0; 32])),
            model: Model::new(Header::default(), RETENTION),
            facts: Vec::new(),
        }
    }

    pub fn apply(&mut self, observation: Observation) -> Vec<Feedback> {
        let output = self.detector.apply(observation);
        for event in output.events {
            if let Event::Fact(fact) = &event {
                self.facts.push(fact.clone());
            }
            self.model.apply(event);
        }
        output.feedback
    }
}

/// Such as `SA-SKL-MEM-004 critical history`. The place is a function, or else state, or else a tool.
pub fn describe(finding: &Finding) -> String {
    let place = match (&finding.function, &finding.state) {
        (Some(frame), _) => &frame.function,
        (None, Some(place)) => &place.path,
        (None, None) => &finding.subject,
    };
    let line = format!("{} {} {place}", finding.rule.id, words::variant(finding.severity));
    line.trim_end().to_owned()
}

/// The steps of evidence that are not within the request that they name, or have another tool than it.
pub fn untrue_evidence(analysis: &Analysis) -> Vec<String> {
    let steps = analysis.findings.iter().flat_map(|finding| finding.examples.iter().flatten());
    // Time 0 stands for before the trace.
    let untrue = steps.filter_map(|step| {
        let by = step.by.as_ref().filter(|by| by.at_ns > 0)?;
        let is_true = analysis.model.requests.get(by.request).is_some_and(|row| {
            let span = row.span(analysis.model.now_ns);
            // A probe may see a request go on after its reply.
            let end_ns = if by.stack.is_some() { u64::MAX } else { span.end };
            (span.start..=end_ns).contains(&by.at_ns) && *row.operation() == by.tool
        });
        (!is_true).then(|| format!("{} {by:?}", step.what))
    });
    untrue.collect()
}
