//! Each format, from the demo's recording.

use super::{DumpFormat, Format, Options, stacks::Scope};
use crate::testing::{DEMO, demo_with_name, model, partial_model, place, with_calls};
use serde_json::{Value, json};
use skillspy_analysis::{Analysis, model::Model, policy::Policy, rules::Severity};
use skillspy_event::Tenant;
use std::{io::Read, sync::LazyLock};

/// It would end a tag, clear a terminal, start a frame of a folded stack, and make a SARIF link.
const HOSTILE_NAME: &str = "</script><img src=x>\x1b[2J\n;[a](b){0}";

static MODEL: LazyLock<Model> = LazyLock::new(|| model(DEMO));
static HOSTILE: LazyLock<Model> =
    LazyLock::new(|| with_calls(demo_with_name(HOSTILE_NAME), HOSTILE_NAME));

fn analyse(model: &Model) -> Analysis<'_> {
    Analysis::of(model, &Policy::default())
}

fn bytes(analysis: &Analysis, format: Format, options: &Options) -> Vec<u8> {
    let mut out = Vec::new();
    super::write(analysis, format, options, &mut out).unwrap();
    out
}

fn text(analysis: &Analysis, format: Format) -> String {
    String::from_utf8(bytes(analysis, format, &Options::default())).unwrap()
}

fn document(analysis: &Analysis, format: Format) -> Value {
    serde_json::from_str(&text(analysis, format)).unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

/// The demo's analysis with only its first finding, once for each of these severities.
fn with_severities(severities: &[Severity]) -> Analysis<'static> {
    let mut analysis = analyse(&MODEL);
    let first = analysis.findings[0].clone();
    assert!(!first.handovers.is_empty(), "the first finding must be a leak");
    analysis.findings = vec![first; severities.len()];
    for (finding, &severity) in analysis.findings.iter_mut().zip(severities) {
        finding.severity = severity;
    }
    analysis
}

/// The same with one finding, which is silenced.
fn with_silenced() -> Analysis<'static> {
    let mut analysis = with_severities(&[Severity::Critical]);
    analysis.silenced = std::mem::take(&mut analysis.findings);
    analysis.silenced[0].silenced = Some("known to us".into());
    analysis
}

#[test]
fn text_describes_each_finding_with_its_fix() {
    let analysis = analyse(&MODEL);
    let report = text(&analysis, Format::Text);
    assert!(report.contains("CRITICAL SA-SKL-MEM-001 at lastSearch (skill.mjs:8)"), "{report}");
    assert_eq!(report.matches("\n  Fix: ").count(), analysis.findings.len());
}

#[test]
fn json_has_each_finding_user_and_request() {
    let analysis = analyse(&MODEL);
    let report = document(&analysis, Format::Json);
    let rules: Vec<&Value> = items(&report["findings"]).iter().map(|row| &row["rule"]).collect();
    assert_eq!(rules, Vec::from_iter(analysis.findings.iter().map(|finding| finding.rule.id)));
    assert_eq!(items(&report["users"]).len(), 4);
    assert_eq!(items(&report["requests"]).len() as u64, MODEL.requests.total());
}

#[test]
fn a_tenant_is_shown_where_it_is_known() {
    let mut analysis = analyse(&MODEL);
    assert!(!text(&analysis, Format::Text).contains("TENANT"));
    analysis.users[0].tenant = Some(Tenant { name: "t-2".into(), source: "learnt".into() });
    let users = &document(&analysis, Format::Json)["users"];
    let tenant = |user: &Value| ["tenant", "tenant_source"].map(|key| user.get(key).cloned());
    assert_eq!(tenant(&users[0]), [Some(json!("t-2")), Some(json!("learnt"))]);
    assert_eq!(tenant(&users[1]), [Some(Value::Null), Some(Value::Null)]);
    assert!(text(&analysis, Format::Text).contains("  header  t-2  "));
    assert!(text(&analysis, Format::Html).contains(">t-2</td>"));
}

#[test]
fn people_see_the_variable_and_programs_the_whole_path() {
    let mut analysis = with_severities(&[Severity::High]);
    analysis.findings[0].state = Some(place("invoiceCache.#p", "a.js"));
    let candidates = ["invoiceCache.#q", "recent._items", "recent._keys"];
    analysis.findings[0].candidates = candidates.map(|path| place(path, "a.js")).into();
    let finding = &document(&analysis, Format::Json)["findings"][0];
    assert_eq!([&finding["state"], &finding["place"]], ["invoiceCache.#p", "invoiceCache"]);
    assert_eq!(finding["candidates"], json!(candidates));
    for format in [Format::Text, Format::Html] {
        let report = text(&analysis, format);
        assert!(report.contains("invoiceCache (a.js:3)") && !report.contains(".#p"), "{format:?}");
        assert!(report.contains("Other places that held the data: recent (a.js:3)"), "{format:?}");
        assert_eq!(report.matches("recent (a.js").count(), 1, "{format:?}");
    }
}

#[test]
fn a_place_outside_the_process_has_no_file() {
    let mut analysis = with_severities(&[Severity::High]);
    analysis.findings[0].state = Some(place("redis order:*", ""));
    let finding = &document(&analysis, Format::Json)["findings"][0];
    assert_eq!(
        json!([finding["state"], finding["place"], finding["file"], finding["line"]]),
        json!(["redis order:*", "redis order:*", null, null])
    );
    assert!(text(&analysis, Format::Text).contains(" at redis order:*, "));
    for format in [Format::Text, Format::Html, Format::Sarif, Format::Perfetto] {
        assert!(!text(&analysis, format).contains("order:* ("), "{format:?}");
    }
}

#[test]
fn sarif_keeps_one_alert_for_a_place_outside_the_process() {
    let mut analysis = with_severities(&[Severity::High; 2]);
    analysis.findings.iter_mut().for_each(|found| found.state = Some(place("redis order:*", "")));
    analysis.findings[1].examples.clear();
    let log = document(&analysis, Format::Sarif);
    let results = items(&log["runs"][0]["results"]);
    for result in results {
        let location = &result["locations"][0]["physicalLocation"];
        assert_eq!(location["artifactLocation"]["uri"], "skill.mjs");
    }
    assert_eq!(results[0]["partialFingerprints"], results[1]["partialFingerprints"]);
}

#[test]
fn calls_are_counted_by_shape_and_listed_under_their_request() {
    let model = with_calls(MODEL.clone(), "SELECT invoices");
    let analysis = analyse(&model);
    let report = document(&analysis, Format::Json);
    assert_eq!(
        report["calls"][0],
        json!({
            "protocol": "postgres", "shape": "SELECT invoices",
            "calls": 3, "failed": 1, "wall_ns": 9_000_000, "slowest_ns": 4_000_000,
        })
    );
    let lists =
        Vec::from_iter(items(&report["requests"]).iter().filter_map(|row| row.get("calls")));
    let shapes =
        Vec::from_iter(lists.iter().flat_map(|list| items(list)).map(|call| &call["shape"]));
    assert_eq!(shapes, ["GET order:*", "SELECT invoices", "SELECT invoices"]);
    for format in [Format::Text, Format::Html] {
        let report = text(&analysis, format);
        assert!(report.contains("GET order:*, SELECT invoices ×2"), "{format:?}");
        assert!(report.contains("postgres"), "{format:?}");
    }
}

#[test]
fn html_links_to_each_section_and_loads_nothing() {
    let page = text(&analyse(&MODEL), Format::Html);
    for id in
        ["summary", "findings", "users", "calls", "state", "memory", "flamegraphs", "coverage"]
    {
        assert!(page.contains(&format!("href=\"#{id}\"")), "no link to {id}");
        assert!(page.contains(&format!("id=\"{id}\"")), "no section {id}");
    }
    assert!(page.contains("default-src 'none'"));
    assert!(!page.contains(" src="));
}

/// The stack and the count of each line.
fn folded(model: &Model, scope: Scope) -> Vec<(String, u64)> {
    let lines = bytes(&analyse(model), Format::Folded, &Options { scope, ..Options::default() });
    let lines = String::from_utf8(lines).unwrap();
    let pairs = lines.lines().map(|line| line.rsplit_once(' ').unwrap());
    pairs.map(|(stack, count)| (stack.into(), count.parse().unwrap())).collect()
}

#[test]
fn folded_stacks_of_one_user_are_that_users_part_of_all() {
    let alices = folded(&MODEL, Scope { users: vec!["alice".into()], ..Scope::default() });
    let mut all = folded(&MODEL, Scope::default());
    all.retain(|(stack, _)| stack.starts_with("alice;"));
    assert!(!alices.is_empty());
    assert_eq!(alices, all);
}

#[test]
fn a_flamegraph_of_nothing_is_refused_with_the_reason() {
    let scope = Scope { users: vec!["nobody".into()], ..Scope::default() };
    let options = Options { scope, ..Options::default() };
    let result = super::write(&analyse(&MODEL), Format::Flamegraph, &options, &mut Vec::new());
    let error = result.unwrap_err().to_string();
    assert!(error.contains("no CPU samples for nobody"), "{error}");
}

#[test]
fn perfetto_names_a_group_after_each_user() {
    let trace = document(&analyse(&MODEL), Format::Perfetto);
    let groups =
        items(&trace["traceEvents"]).iter().filter(|event| event["name"] == "process_name");
    let names: Vec<&str> = groups.map(|event| event["args"]["name"].as_str().unwrap()).collect();
    for user in ["alice", "bob", "carol", "dave"] {
        assert!(names.iter().any(|name| name.contains(user)), "{names:?}");
    }
}

#[test]
fn pprof_is_gzipped_and_has_its_labels() {
    let packed = bytes(&analyse(&MODEL), Format::Pprof, &Options::default());
    let mut profile = Vec::new();
    flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut profile).unwrap();
    let profile = String::from_utf8_lossy(&profile);
    for word in ["user", "tool", "alice", "skill.mjs"] {
        assert!(profile.contains(word), "no {word}");
    }
}

#[test]
fn a_dump_lists_state_and_no_findings() {
    let [text, json] = [DumpFormat::Text, DumpFormat::Json].map(|format| {
        let mut out = Vec::new();
        super::write_dump(&MODEL, format, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    });
    for dump in [text, json] {
        assert!(dump.contains("lastSearch") && !dump.contains("SA-SKL"), "{dump}");
    }
}

#[test]
fn each_format_for_people_warns_of_kept_values() {
    let mut model = MODEL.clone();
    model.header.keep_values = true;
    let analysis = analyse(&model);
    use Format::{Flamegraph, Folded, Html, Json, Sarif, Text};
    for format in [Text, Json, Html, Flamegraph, Folded, Sarif] {
        assert!(text(&analysis, format).contains("made with --keep-values"), "{format:?}");
    }
}

#[test]
fn a_hostile_name_cannot_steer_a_terminal() {
    let report = text(&analyse(&HOSTILE), Format::Text);
    assert!(report.contains(r"\u{1b}[2J\n;"), "{report}");
    assert!(!report.contains('\x1b') && !report.contains("\n;"), "{report:?}");
}

#[test]
fn a_hostile_name_makes_no_element_in_html_or_svg() {
    for format in [Format::Html, Format::Flamegraph] {
        let page = text(&analyse(&HOSTILE), format);
        assert!(page.contains("&lt;img src=x&gt;"), "{format:?} lacks the name");
        assert!(!page.contains("<img") && !page.contains('\x1b'), "{format:?} has it raw");
    }
}

#[test]
fn a_hostile_name_adds_no_line_or_frame_to_folded_stacks() {
    let shape = |model| {
        let stacks = folded(model, Scope::default()).into_iter();
        let mut shape: Vec<_> =
            stacks.map(|(stack, count)| (stack.split(';').count(), count)).collect();
        shape.sort_unstable();
        shape
    };
    assert_eq!(shape(&HOSTILE), shape(&MODEL));
}

#[test]
fn a_hostile_name_is_kept_exactly_in_json() {
    let report = document(&analyse(&HOSTILE), Format::Json);
    assert!(items(&report["users"]).iter().any(|row| row["user"] == HOSTILE_NAME));
}

#[test]
fn a_hostile_name_makes_no_link_or_placeholder_in_sarif() {
    let mut analysis = analyse(&HOSTILE);
    // A variable's name is cut at its first bracket, but a summary may have a tool's whole name.
    analysis.findings[0].summary = HOSTILE_NAME.into();
    let log = document(&analysis, Format::Sarif);
    let messages = items(&log["runs"][0]["results"]).iter();
    let messages: String =
        messages.map(|result| result["message"]["text"].as_str().unwrap()).collect();
    assert!(messages.contains(r"\[a\](b){{0}}"), "{messages}");
    assert!(!messages.contains("[a]"), "{messages}");
}

/// The level of each result, and the score of their rule.
fn sarif_grades(severities: &[Severity]) -> Value {
    let log = document(&with_severities(severities), Format::Sarif);
    let (run, results) = (&log["runs"][0], items(&log["runs"][0]["results"]));
    let rule = &run["tool"]["driver"]["rules"][results[0]["ruleIndex"].as_u64().unwrap() as usize];
    assert_eq!(rule["id"], results[0]["ruleId"]);
    let levels: Vec<&Value> = results.iter().map(|result| &result["level"]).collect();
    json!([levels, rule["properties"]["security-severity"]])
}

#[test]
fn sarif_scores_a_rule_whose_findings_agree() {
    assert_eq!(sarif_grades(&[Severity::Critical; 2]), json!([["error", "error"], "9.5"]));
    assert_eq!(sarif_grades(&[Severity::Low]), json!([["note"], "2.0"]));
}

#[test]
fn sarif_leaves_findings_of_mixed_severity_their_own_levels() {
    let grades = sarif_grades(&[Severity::High, Severity::Medium, Severity::Info]);
    assert_eq!(grades, json!([["error", "warning", "note"], null]));
}

#[test]
fn sarif_opens_no_alert_for_a_silenced_finding() {
    let log = document(&with_silenced(), Format::Sarif);
    let run = &log["runs"][0];
    assert_eq!(run["results"], json!([]));
    assert_eq!(run["properties"]["silenced"][0]["suppressions"][0]["justification"], "known to us");
    let notes = run["invocations"][0]["toolExecutionNotifications"].to_string();
    assert!(notes.contains("is silenced: known to us"), "{notes}");
}

#[test]
fn sarif_names_files_from_the_source_root() {
    let uri = |source_root| {
        let options = Options { source_root, ..Options::default() };
        let log = bytes(&analyse(&MODEL), Format::Sarif, &options);
        let log: Value = serde_json::from_slice(&log).unwrap();
        let location = &log["runs"][0]["results"][0]["locations"][0]["physicalLocation"];
        location["artifactLocation"]["uri"].as_str().unwrap().to_owned()
    };
    assert_eq!(uri(None), "skill.mjs");
    let root = MODEL.header.root.as_deref().unwrap();
    assert_eq!(uri(Some("/elsewhere")), format!("file://{root}/skill.mjs"));
}

fn assert_verdict(analysis: &Analysis, level: &str, words: &str) {
    let verdict = &document(analysis, Format::Json)["verdict"];
    assert_eq!(verdict["level"], level);
    let sentence = verdict["text"].as_str().unwrap();
    assert!(sentence.starts_with(words), "{sentence}");
    assert!(text(analysis, Format::Text).contains(sentence));
    assert!(text(analysis, Format::Html).contains(&format!("<h1 class=\"{level}\">{words}")));
}

#[test]
fn the_verdict_follows_the_gravest_leak() {
    for (severity, level, words) in [
        (Severity::High, "crossing", "Data is crossing between users: 1 finding"),
        (Severity::Medium, "faulty", "Data may be crossing between users: 1 finding"),
        (Severity::Low, "quiet", "No leak seen between 4 users"),
    ] {
        assert_verdict(&with_severities(&[severity, Severity::Info]), level, words);
    }
}

#[test]
fn the_verdict_counts_what_is_silenced() {
    assert_verdict(&with_silenced(), "quiet", "No leak seen between 4 users (1 silenced)");
}

#[test]
fn an_empty_recording_is_never_called_clean() {
    let model = partial_model(DEMO, 0, 10);
    let analysis = analyse(&model);
    assert_verdict(&analysis, "blind", "Too little seen to tell");
    assert!(text(&analysis, Format::Text).contains("that does not mean clean"));
}
