//! Folds events into a model, and judges it. It uses no clock, file, thread or lock, and sees no plaintext.
#![forbid(unsafe_code)]

pub mod diff;
pub mod gaps;
pub mod model;
pub mod policy;
pub mod rules;
pub mod verdict;
pub mod waits;
pub mod words;

use model::{Model, UserRow};
use policy::Policy;
use rules::{Finding, WrongReplies};

/// A model with its findings and its gaps. Every report and screen is made from one.
pub struct Analysis<'a> {
    pub model: &'a Model,
    pub users: Vec<UserRow>,
    pub findings: Vec<Finding>,
    /// The findings that the policy silences. They are not in `findings`.
    pub silenced: Vec<Finding>,
    pub wrong_replies: WrongReplies,
    pub gaps: Vec<gaps::Gap>,
    /// The share of ended requests whose work was all attributed.
    pub attributed_share: f64,
}

impl<'a> Analysis<'a> {
    pub fn of(model: &'a Model, policy: &Policy) -> Self {
        let users = model.users();
        let (findings, wrong_replies) = rules::findings(model, &users, policy);
        let (findings, silenced) =
            findings.into_iter().partition(|finding| finding.silenced.is_none());
        let (gaps, attributed_share) =
            (gaps::list(model, &users, policy), model.attributed_share());
        Self { model, users, findings, silenced, wrong_replies, gaps, attributed_share }
    }
}
