//! `memory` in the JSON report. `dump --since` reads it back.

use super::{Answer, tables};
use serde::Serialize;
use serde_json::{Value, json};
use skillspy_analysis::model::memory::{Change, Memory, Part, PilingClosures};

fn with_change(row: impl Serialize, change: Option<Change>) -> Value {
    let mut row = json!(row);
    if let Some((count, bytes)) = change {
        (row["count_change"], row["bytes_change"]) = (json!(count as i64), json!(bytes as i64));
    }
    row
}

/// A recording with no memory breakdown has only `rss_bytes` and `limit_bytes`.
pub fn of(
    memory: &Memory,
    answer: Option<Answer>,
    rss_bytes: Option<u64>,
    limit_bytes: Option<u64>,
    started_unix_ms: u64,
) -> Value {
    let Some((breakdown, answer)) = memory.breakdown().zip(answer) else {
        return json!({ "rss_bytes": rss_bytes, "heap_bytes": null, "external_bytes": null, "limit_bytes": limit_bytes });
    };
    let growth = answer.outlook.growing.iter().map(|(part, slope)| {
        json!({ "part": part, "bytes_per_second": slope.rate, "low": slope.low, "high": slope.high, "over_seconds": slope.seconds })
    });
    let histogram = memory.histogram.as_ref().map(|histogram| {
        let kinds = tables::ranked_kinds(memory, histogram)
            .into_iter()
            .map(|kind| with_change(kind, memory.change_of_kind(kind)));
        let holders = tables::ranked_holders(memory, histogram)
            .into_iter()
            .map(|holder| with_change(holder, memory.change_of_holder(holder)));
        let mut document = json!(histogram);
        (document["kinds"], document["holders"]) = (kinds.collect(), holders.collect());
        document
    });
    let history = memory.ledgers.iter().map(|breakdown| {
        json!([
            breakdown.at_ns,
            breakdown.rss_bytes,
            breakdown.heap_bytes,
            breakdown.external_bytes,
            breakdown.children.bytes
        ])
    });
    let closures = answer.closures.as_ref().map(|PilingClosures { rise, requests, tool, .. }| {
        json!({ "function": rise.function, "gained": rise.gained, "holder": rise.holder, "requests": requests, "tool": tool })
    });
    let mut document = json!(breakdown);
    for (key, value) in [
        ("at_unix_ms", json!(started_unix_ms.saturating_add(breakdown.at_ns / 1_000_000))),
        ("native_bytes", json!(Part::Native.bytes(breakdown))),
        ("named_share", json!(memory.named_share())),
        (
            "answer",
            json!({ "part": answer.part, "holder": answer.holder, "closures": closures, "text": answer.sentences.join(" ") }),
        ),
        ("growth", growth.collect()),
        ("time_to_limit", json!(answer.outlook.deadline)),
        ("has_exited", json!(memory.death.is_some())),
        ("oom_kill", json!(memory.death.flatten())),
        ("census", json!(histogram)),
        ("history", history.collect()),
    ] {
        document[key] = value;
    }
    document
}
