//! Findings as log records, each of which points to the span in which it showed.

use super::{
    Spans,
    attributes::{list, number, scope, string, text},
    queue::Signal,
    settings::SignalEnvNames,
    spans::unix_ns,
};
use opentelemetry_proto::tonic::{
    collector::logs::v1::{ExportLogsServiceRequest, ExportLogsServiceResponse},
    logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber},
    resource::v1::Resource,
};
use prost::Message;
use skillspy_analysis::{
    model::Model,
    rules::{Finding, Severity},
    words::variant,
};
use skillspy_views::report::findings;

impl Signal for LogRecord {
    const ENV_NAMES: SignalEnvNames =
        SignalEnvNames { name: "logs", batching: "BLRP", delay_ms: 1000 };

    fn encode(groups: Vec<(Resource, Vec<Self>)>) -> Vec<u8> {
        let groups = groups.into_iter().map(|(resource, log_records)| ResourceLogs {
            resource: Some(resource),
            scope_logs: vec![ScopeLogs { scope: scope(), log_records, ..ScopeLogs::default() }],
            ..ResourceLogs::default()
        });
        ExportLogsServiceRequest { resource_logs: groups.collect() }.encode_to_vec()
    }

    fn rejected(answer: &[u8]) -> Option<i64> {
        Some(ExportLogsServiceResponse::decode(answer).ok()?.partial_success?.rejected_log_records)
    }
}

fn level(severity: Severity) -> SeverityNumber {
    match severity {
        Severity::Info => SeverityNumber::Info,
        Severity::Low => SeverityNumber::Info2,
        Severity::Medium => SeverityNumber::Warn,
        Severity::High => SeverityNumber::Error,
        Severity::Critical => SeverityNumber::Error4,
    }
}

impl Spans {
    pub fn on_finding(&mut self, model: &Model, finding: &Finding) {
        let resource = self.resource(model, finding.processes.first().copied().unwrap_or(0));
        let Some(queue) = &self.otlp.logs else { return };
        let latest = finding.handovers.iter().max_by_key(|handover| handover.read.at_ns);
        let mut requests: Vec<_> = match latest {
            Some(handover) => handover.write.iter().chain([&handover.read]).collect(),
            None => finding
                .examples
                .iter()
                .take(1)
                .flatten()
                .filter_map(|evidence| evidence.by.as_ref())
                .collect(),
        };
        requests.retain(|by| by.request != 0);
        requests.dedup_by_key(|by| by.request);
        let contexts: Vec<_> = requests.iter().map(|by| self.context(by.request)).collect();
        let location = findings::location(finding);
        let mut attributes = vec![
            text("skillspy.rule", finding.rule.id),
            text("skillspy.fault", finding.rule.name),
            text("skillspy.severity", &variant(finding.severity)),
            text("skillspy.confidence", &variant(finding.confidence)),
            text("skillspy.fix", finding.rule.fix),
            number("skillspy.count", finding.count),
            list("skillspy.users", &finding.users),
            list("skillspy.tools", &finding.tools),
            list(
                "skillspy.spans",
                contexts
                    .iter()
                    .map(|context| format!("{:032x}-{:016x}", context.trace, context.span)),
            ),
        ];
        attributes.extend(finding.state.as_ref().map(|place| text("skillspy.state", &place.path)));
        attributes.extend(finding.place().map(|place| text("skillspy.place", place)));
        attributes.extend(
            finding.function.as_ref().map(|frame| text("code.function.name", &frame.function)),
        );
        attributes.extend(location.as_ref().map(|location| text("code.file.path", &location.file)));
        attributes.extend(
            location
                .and_then(|location| location.line)
                .map(|line| number("code.line.number", line.into())),
        );
        let context = contexts.last();
        queue.offer(&resource, || LogRecord {
            time_unix_nano: unix_ns(model, requests.last().map_or(model.now_ns, |by| by.at_ns)),
            observed_time_unix_nano: unix_ns(model, model.now_ns),
            severity_number: level(finding.severity).into(),
            severity_text: variant(finding.severity),
            event_name: "skillspy.finding".into(),
            body: Some(string(&findings::headline(finding))),
            attributes,
            trace_id: context.map(|context| context.trace.to_be_bytes().into()).unwrap_or_default(),
            span_id: context.map(|context| context.span.to_be_bytes().into()).unwrap_or_default(),
            flags: context.is_some_and(|context| context.is_sampled).into(),
            ..LogRecord::default()
        });
    }
}
