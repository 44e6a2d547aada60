//! What the page's terms mean, and the limits that hold for every trace.

use maud::{Markup, html};
use skillspy_analysis::rules::{Confidence, Finding};

const TERMS: [(&str, &str); 9] = [
    (
        "Proven",
        "A probe saw the very read by which one user got another's own data, or the random number is in the id.",
    ),
    (
        "Observed",
        "The fault was seen to happen, and its place was worked out from what held the data at the time.",
    ),
    (
        "Suspected",
        "Only a pattern or a statistic points to it. Check the code before you act on it.",
    ),
    (
        "Owner, reader",
        "The user whose data it was, and the user who got it. Data of a tenant is put down to the member for whom it was fetched.",
    ),
    (
        "Probe",
        "A point in the running server at which skillspy is told what happens. It changes nothing there.",
    ),
    (
        "Wire",
        "The probes on all that the server reads and writes: requests, replies, and its calls to other servers. They are always on, and decide whether data crossed.",
    ),
    (
        "Owners",
        "The probes that tell which request the server is working for at each instant. On a busy server they are on only part of the time.",
    ),
    (
        "Followed",
        "A request is followed if the owner probes were on for all of it, so that its CPU time and its stacks are known. Leaks are found in the other requests too.",
    ),
    ("Gap", "Something that this trace could not see."),
];

const LIMITS: [&str; 6] = [
    "Nothing before or after the time traced, and no tool that was not called in it.",
    "Data that is hashed, encrypted or encoded on its way, and small numbers or plain words by themselves.",
    "A cache's entries from before the trace, unless they name a user or are fetched again.",
    "What goes through a file, a child process or a native database driver. It can be found only where it reaches a reply.",
    "Data that crosses from one process to another, other than through a database that is read.",
    "Whether two users are meant to share data. Their tenants and the config decide that.",
];

pub fn why_sure(finding: &Finding) -> &'static str {
    let has_place = finding.state.as_ref().map(|place| !place.file.is_empty());
    match (finding.confidence, finding.handovers.is_empty(), has_place) {
        (Confidence::Proven, false, _) => {
            "Proven: one user's own data was followed through this place to another user."
        }
        (Confidence::Proven, true, _) => {
            "Proven: the numbers that this code drew are in the ids that went out."
        }
        (Confidence::Observed, false, Some(true)) => {
            "Observed: the crossing was seen, and this place held the value at the time."
        }
        (Confidence::Observed, false, _) => {
            "Observed: the server's own traffic shows the crossing."
        }
        (Confidence::Observed, true, _) => "Observed: the server was seen to do this.",
        (Confidence::Suspected, ..) => "Suspected: only a pattern points to it, so check the code.",
    }
}

pub fn limits() -> Markup {
    html! { ul { @for limit in LIMITS { li { (limit) } } } }
}

pub fn list() -> Markup {
    html! { dl { @for (term, meaning) in TERMS { dt { (term) } dd { (meaning) } } } }
}
