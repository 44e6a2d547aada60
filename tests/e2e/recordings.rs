//! Recordings that are old, cut off, damaged or hostile, and outputs that are taken or closed.

use crate::refusals::refused;
use serde_json::{Value, json};
use skillspy_tests::skillspy::{
    FORMATS, Recording, blind_spots, command, format_1, items, stdout_of,
};
use std::{
    fs,
    process::{Command, Stdio},
};

#[test]
fn format_1_opens_whole() {
    let recording = Recording::format_1();
    let (report, events) = (recording.json(), recording.decompressed());
    assert!(events.starts_with(r#"{"skillspy_format":1,"#));
    let count = |event: &str| events.matches(&format!(r#""event":"{event}""#)).count();
    assert_eq!(
        (items(&report, "requests").len(), items(&report, "state").len()),
        (count("request"), count("place"))
    );
    assert_eq!(report["random"][0]["calls"], count("random"));
    let places =
        Vec::from_iter(items(&report, "findings").iter().map(|finding| finding["state"].clone()));
    assert_eq!(
        json!(places),
        json!([
            "lastSearch",
            "guides",
            "feedback",
            "traveller",
            "bookings",
            "carts",
            "sessions",
            "bookings"
        ])
    );
    assert_eq!(
        (&report["coverage"]["attributed_share"], &report["verdict"]["level"]),
        (&json!(1.0), &json!("crossing"))
    );
}

#[test]
fn a_recording_that_was_cut_off_opens_and_says_so() {
    let bytes = fs::read(format_1()).unwrap();
    let recording = Recording::of(&bytes[..bytes.len() / 2]);
    for format in FORMATS {
        let output = recording.report_command(&["--format", format]).output().unwrap();
        assert!(
            output.status.success()
                && String::from_utf8_lossy(&output.stderr).contains("was cut off"),
            "{format}"
        );
    }
    let requests = |report: &Value| items(report, "requests").len();
    let report = recording.json();
    assert!(
        blind_spots(&report).contains("cut off")
            && requests(&report) > requests(&Recording::format_1().json()) / 3
    );
    assert!(recording.report("html").contains("was cut off"));
}

#[test]
fn damaged_newer_and_swelling_recordings_are_refused() {
    let whole = Recording::format_1();
    let (mut bytes, events) = (fs::read(format_1()).unwrap(), whole.decompressed());
    let header = events.lines().next().unwrap();
    let swell = r#"{ echo "$0"; yes '{"event":"skipped","reason":"not_mcp","count":1}' | head -c 300M; } | zstd -c"#;
    let bomb = Command::new("sh").args(["-c", swell, header]).output().unwrap().stdout;
    let stub = bytes[..9].to_vec();
    bytes[40_000..40_064].fill(0x55);
    let cases: [(Vec<u8>, &str); 6] = [
        (Vec::new(), "it is empty"),
        (stub, "cut off before its first line"),
        (bytes, "damaged at line"),
        (format!("{header}\n{{\"event\":\"request\"}}\n").into(), "damaged at line 2"),
        (header.replace(r#"format":1"#, r#"format":2"#).into(), "Upgrade skillspy"),
        (bomb, "expands to more than"),
    ];
    for (content, cause) in cases {
        let recording = Recording::of(content);
        ["report", "view"].iter().for_each(|verb| {
            refused(command(&[verb]).arg(recording.path()), &["cannot read", cause])
        });
    }
    refused(command(&["report"]).arg(whole.folder()), &["Is a directory"]);
    refused(command(&["view"]).arg(whole.path()), &["needs a terminal", "skillspy report"]);
}

#[test]
fn an_output_is_replaced_only_when_asked_and_only_by_a_whole_one() {
    let recording = Recording::format_1();
    let file = recording.folder().join("Graph.SVG");
    fs::write(&file, "kept").unwrap();
    refused(recording.report_command(&["-o"]).arg(&file), &["already exists", "--force"]);
    refused(
        recording.report_command(&["--force", "--from", "1h", "-o"]).arg(&file),
        &["no CPU samples"],
    );
    refused(
        recording.report_command(&["--force", "-o"]).arg(recording.path()),
        &["its own recording"],
    );
    refused(&mut recording.report_command(&["-o", "/dev/full"]), &["No space left"]);
    assert_eq!(
        (fs::read_to_string(&file).unwrap(), fs::read_dir(recording.folder()).unwrap().count()),
        ("kept".into(), 2)
    );
    stdout_of(recording.report_command(&["--force", "-o"]).arg(&file));
    assert!(fs::read_to_string(&file).unwrap().contains("<svg"));
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let recording = Recording::format_1();
    let reports = FORMATS.map(|format| recording.report_command(&["--format", format]));
    let others = [&["man"][..], &["completions", "bash"], &["demo", "--replay"]].map(command);
    for mut command in reports.into_iter().chain(others) {
        let (_, closed) = std::io::pipe().unwrap();
        let output = command.stdout(closed).stderr(Stdio::piped()).output().unwrap();
        // What a CSV file covers is said on stderr.
        let is_quiet =
            output.stderr.is_empty() || output.stderr.starts_with(b"At least 150 wrong replies");
        assert!(output.status.success() && is_quiet, "{command:?}: {output:?}");
    }
}
