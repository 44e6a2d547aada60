//! The detector and the model, joined as in a live trace.

use skillspy_analysis::{model::Model, rules::Finding, words};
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
