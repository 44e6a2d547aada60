//! The HTML report and the exports, each read by the tool that it is for.

use serde_json::{Value, json};
use skillspy_tests::{
    root,
    server::Server,
    skillspy::{FORMATS, Recorder, Recording, check, items, stdout_of},
};
use std::{collections::BTreeMap, fs, process::Command};

fn browse(recording: &Recording) -> Value {
    let page = recording.folder().join("report.html");
    stdout_of(recording.report_command(&["-o"]).arg(&page));
    serde_json::from_str(&check("browse.mjs", &[&page])).unwrap()
}

fn valid_sarif(recording: &Recording, flags: &[&str]) -> Value {
    let (file, text) =
        (recording.folder().join("findings.sarif"), recording.report_with("sarif", flags));
    fs::write(&file, &text).unwrap();
    check("sarif.mjs", &[&root().join("target/sarif-schema.json"), &file]);
    serde_json::from_str::<Value>(&text).unwrap()["runs"][0].take()
}

#[test]
fn the_html_report_works_in_a_browser() {
    let page = browse(&Recording::format_1());
    assert!(
        page["drawings"].as_u64() >= Some(8)
            && page["charts"].as_u64() >= Some(4)
            && page["flamegraphs"] == 3
    );
    for text in [
        "Data is crossing between users",
        "SA-SKL-SESS-004",
        "lastSearch = query;",
        "Added by send_feedback",
        "followed throughout",
    ] {
        assert!(page["text"].as_str().unwrap().contains(text), "{text}");
    }
}

#[test]
fn sarif_gives_github_a_line_a_fingerprint_and_each_findings_own_severity() {
    let recording = Recording::of(fs::read(root().join("tests/released/desk.spy")).unwrap());
    let run = valid_sarif(&recording, &[]);
    for result in items(&run, "results") {
        let place = &result["locations"][0]["physicalLocation"];
        assert!(
            place["artifactLocation"]["uri"].as_str().unwrap().ends_with("js")
                && place["region"]["startLine"].is_number(),
            "{place}"
        );
        assert!(result["partialFingerprints"]["primaryLocationLineHash"].is_string());
        let rule = &run["tool"]["driver"]["rules"][result["ruleIndex"].as_u64().unwrap() as usize];
        let scores = json!({ "critical": "9.5", "high": "8.0", "medium": "5.5", "low": "2.0", "info": "0.5" });
        let own = &scores[result["properties"]["severity"].as_str().unwrap()];
        assert!([own, &Value::Null].contains(&&rule["properties"]["security-severity"]), "{rule}");
    }
}

#[test]
fn sarif_passes_its_schema_and_points_into_the_repository() {
    let recording = Recording::format_1();
    let config = recording.folder().join("skillspy.toml");
    fs::write(&config, "[[silence]]\nrule = 'SA-SKL-MEM-001'\nreason = 'known'").unwrap();
    let run = valid_sarif(&recording, &["--config", config.to_str().unwrap()]);
    let result =
        |rule: &str| items(&run, "results").iter().find(|result| result["ruleId"] == rule).unwrap();
    let place = |line: u32| json!({ "artifactLocation": { "uri": "skill.mjs" }, "region": { "startLine": line } });
    let race = result("SA-SKL-SESS-001");
    assert_eq!((items(&run, "results").len(), &race["level"]), (7, &json!("error")));
    assert_eq!(race["locations"][0]["physicalLocation"], place(6));
    assert_eq!(
        race["codeFlows"][0]["threadFlows"][0]["locations"][0]["location"]["physicalLocation"],
        place(39)
    );
    assert_eq!(run["properties"]["silenced"][0]["suppressions"][0]["justification"], "known");
    assert!(
        recording
            .report_with("sarif", &["--source-root", "/tmp/"])
            .contains(r#""uri": "skillspy-demo"#)
    );
}

#[test]
fn go_reads_the_profile_with_its_labels() {
    let recording = Recording::format_1();
    let top = |measure: &str, flags: &[&str]| {
        recording.report_with("pprof", &["--of", measure]);
        stdout_of(
            Command::new("go")
                .args(["tool", "pprof"])
                .args(flags)
                .arg(recording.folder().join("profile.pb.gz")),
        )
    };
    let samples: u64 = recording
        .report("folded")
        .lines()
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum();
    assert!(
        top("cpu", &["-top", "-sample_index=samples"]).contains(&format!("of {samples} total"))
    );
    let report = recording.json();
    let bookings = items(&report, "requests")
        .iter()
        .filter(|request| request["user"] == "bob" && request["tool"] == "start_booking");
    let draws = top("random", &["-top", "-lines", "-tagfocus=user=bob"]);
    let line = draws
        .lines()
        .find(|line| line.contains("makeBookingId") && line.contains("skill.mjs:22"))
        .unwrap();
    assert_eq!(line.split_whitespace().next().unwrap(), bookings.count().to_string());
    assert!(top("growth", &["-tags"]).contains("send_feedback"));
}

#[test]
fn the_chrome_trace_has_each_request_with_nested_slices_and_arrows_for_leaks() {
    let recording = Recording::format_1();
    let trace: Value = serde_json::from_str(&recording.report("perfetto")).unwrap();
    let of = |phase: &'static str| {
        items(&trace, "traceEvents").iter().filter(move |event| event["ph"] == phase)
    };
    assert_eq!(
        of("X").filter(|span| span["cat"] == "request").count(),
        items(&recording.json(), "requests").len()
    );
    let nanos = |event: &Value, key: &str| (event[key].as_f64().unwrap() * 1e3).round() as i64;
    let mut tracks: BTreeMap<String, Vec<(i64, i64)>> = BTreeMap::new();
    for span in of("X") {
        tracks
            .entry(span["tid"].to_string())
            .or_default()
            .push((nanos(span, "ts"), nanos(span, "ts") + nanos(span, "dur")));
    }
    for spans in tracks.values() {
        let overlap = |one: &(i64, i64)| {
            spans.iter().any(|other| one.0 < other.0 && other.0 < one.1 && one.1 < other.1)
        };
        assert_eq!(spans.iter().find(|one| overlap(one)), None);
    }
    let is_in_a_span = |end: &Value| {
        tracks[&end["tid"].to_string()]
            .iter()
            .any(|span| (span.0..span.1).contains(&nanos(end, "ts")))
    };
    assert!(
        of("s").count() > 10
            && of("s").count() == of("f").count()
            && of("s").chain(of("f")).all(is_in_a_span)
    );
    assert!(
        of("M").any(|name| name["args"]["name"] == "alice")
            && of("C").any(|size| size["name"] == "feedback (skill.mjs:19)")
    );
}

#[test]
fn pseudonyms_hide_who_and_where_and_keep_the_findings() {
    // A field that is named after a user.
    let recording = Recording::of(
        Recording::format_1()
            .decompressed()
            .replace(r#""path":"guides""#, r#""path":"guides.carol""#),
    );
    for format in FORMATS {
        let output = recording.report_with(format, &["--pseudonymize"]);
        for name in ["alice", "bob", "carol", "dave", "/tmp", "lastSearch = query"] {
            assert!(!output.contains(name), "{name} in {format}");
        }
        assert!(
            output.contains("user-1")
                && (["folded", "csv"].contains(&format) || output.contains("pseudonymize")),
            "{format}"
        );
    }
    let rules =
        |report: &Value| {
            Vec::from_iter(items(report, "findings").iter().map(|found| {
                json!([found["rule"], found["severity"], found["line"], found["count"]])
            }))
        };
    let renamed =
        serde_json::from_str(&recording.report_with("json", &["--pseudonymize"])).unwrap();
    assert_eq!(rules(&renamed), rules(&recording.json()));
    assert_eq!(
        valid_sarif(&recording, &["--pseudonymize"])["results"][0]["locations"][0]["physicalLocation"]
            ["artifactLocation"]["uri"],
        "skill.mjs"
    );
    let bobs = |flags: &[&str]| {
        recording.report_with("folded", &[&["--user", "bob"], flags].concat()).lines().count()
    };
    assert_eq!(bobs(&["--pseudonymize"]), bobs(&[]));
}

#[test]
fn a_recording_can_be_made_with_pseudonyms() {
    let upstream = Server::start("24", "faults/upstream.mjs", &[]);
    let server = Server::start(
        "24",
        "faults/travel.mjs",
        &[("UPSTREAM", &upstream.port.to_string()), ("MEMBERS", "")],
    );
    let recorder = Recorder::start(server.pid(), &["--pseudonymize"]);
    let call = json!({ "jsonrpc": "2.0", "id": "ann@example.com", "method": "tools/call", "params": { "name": "weather", "arguments": { "city": "Oslo" } } });
    server.client("ann@example.com").post(&call.to_string());
    let recording = recorder.stop();
    let report = recording.json();
    assert_eq!(
        json!([report["users"][0]["user"], report["upstream"][0]["host"]]),
        json!(["user-1", "host-1"])
    );
    for name in ["example.com", "127.0.0.1", root().to_str().unwrap()] {
        assert!(!recording.decompressed().contains(name), "{name}");
    }
}

#[test]
fn hostile_names_stay_text_in_every_format() {
    const HOSTILE: &str =
        "</script></text><img src=x onerror=alert(1)>;\u{1b}[2J\n[a](b){0}\"'&\u{202e} 7";
    let mut events = Recording::format_1().decompressed();
    for name in ["dave", "check_in", "makeBookingId", "feedback", "skill.mjs"] {
        let escaped = json!(format!("{name}{HOSTILE}")).to_string();
        events = events.replace(name, &escaped[1..escaped.len() - 1]);
    }
    let recording = Recording::of(events);
    for format in FORMATS {
        assert!(!recording.report(format).contains('\u{1b}'), "{format}");
    }
    assert!(
        items(&recording.json(), "users")
            .iter()
            .any(|user| user["user"] == format!("dave{HOSTILE}"))
    );
    assert!(
        browse(&recording)["text"]
            .as_str()
            .unwrap()
            .contains("dave</script></text><img src=x onerror=alert(1)>;\\u{1b}[2J\\n")
    );
    assert!(!recording.report("flamegraph").contains("<img"));
    let depths = |recording: &Recording| {
        let mut depths = Vec::from_iter(
            recording.report("folded").lines().map(|line| line.matches(';').count()),
        );
        depths.sort_unstable();
        depths
    };
    assert_eq!(depths(&recording), depths(&Recording::format_1()));
    let run = valid_sarif(&recording, &[]);
    assert!(
        items(&run, "results")
            .iter()
            .all(|result| !result["message"]["text"].as_str().unwrap().contains("[a](b){0}"))
    );
    serde_json::from_str::<Value>(&recording.report("perfetto")).unwrap();
}

#[test]
fn the_search_of_the_svg_follows_its_zoom() {
    let recording = Recording::format_1();
    let graph = recording.folder().join("graph.svg");
    fs::write(&graph, recording.report("flamegraph")).unwrap();
    check("browse-svg.mjs", &[&graph]);
}
