//! Replays each `tests/captures/NAME.capture`, and compares its findings with `NAME.findings`.

use crate::pipeline::{Pipeline, describe, untrue_evidence};
use skillspy_analysis::{Analysis, policy::Policy, words};
use skillspy_detect::detector::Settings;
use skillspy_observation::capture::Capture;
use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// `cargo xtask refresh-findings` sets it.
const REFRESH_VARIABLE: &str = "SKILLSPY_REFRESH_FINDINGS";

fn captures() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../tests/captures");
    let mut paths: Vec<PathBuf> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "capture"))
        .collect();
    paths.sort();
    assert!(!paths.is_empty(), "tests/captures holds no capture");
    paths
}

fn open(path: &Path) -> Capture {
    Capture::decompress(&fs::read(path).unwrap()).unwrap()
}

fn replay(capture: &Capture) -> Pipeline {
    let (settings, observations) = capture.parse().unwrap();
    let mut pipeline = Pipeline::new(Settings {
        origin_unix_ms: settings.origin_unix_ms,
        user_from: settings.user_from.iter().map(|source| source.parse().unwrap()).collect(),
        tenant_from: settings.tenant_from.iter().map(|source| source.parse().unwrap()).collect(),
        refusal_phrases: settings.refusal_phrases,
        session_names: settings.session_names,
        keep_values: settings.keep_values,
        has_children: settings.has_children,
    });
    for observation in observations {
        pipeline.apply(observation);
    }
    pipeline
}

/// The totals come first, so that a capture with no findings still shows that its traffic was read.
fn findings_of(pipeline: &Pipeline) -> String {
    let analysis = Analysis::of(&pipeline.model, &Policy::default());
    let mut lines = Vec::from_iter(untrue_evidence(&analysis).into_iter().map(|step| step + "\n"));
    for finding in &analysis.findings {
        let function = finding.function.as_ref().map(|frame| frame.location());
        let location = function.or(finding.state.as_ref().map(|place| place.location()));
        let mut line = format!("{}, {}", describe(finding), words::variant(finding.confidence));
        if let Some(location) = location {
            line += &format!(", {}:{}", location.file, location.line.unwrap_or(0));
        }
        lines.push(line + "\n");
    }
    lines.sort();
    let requests = pipeline.model.requests.total();
    format!("{requests} requests from {} users\n{}", analysis.users.len(), lines.concat())
}

#[test]
fn each_capture_gives_its_expected_findings() {
    show_if_asked();
    let mut differences = Vec::new();
    for path in captures() {
        let found = findings_of(&replay(&open(&path)));
        let path = path.with_extension("findings");
        if env::var_os(REFRESH_VARIABLE).is_some() {
            fs::write(&path, &found).unwrap();
        }
        let expected = fs::read_to_string(&path).unwrap_or_default();
        let name = path.file_name().unwrap().display();
        for (label, one, other) in [("missing", &expected, &found), ("extra", &found, &expected)] {
            let only = one.lines().filter(|line| !other.lines().any(|known| known == *line));
            differences.extend(only.map(|line| format!("{name}: {label}: {line}")));
        }
    }
    assert!(
        differences.is_empty(),
        "{}\nIf this is intended, run `cargo xtask refresh-findings`.",
        differences.join("\n")
    );
}

/// `CAPTURE=file` shows the findings, the gaps and the facts of a capture that is not checked in.
fn show_if_asked() {
    if let Some(path) = env::var_os("CAPTURE") {
        let pipeline = replay(&open(Path::new(&path)));
        let gaps = Analysis::of(&pipeline.model, &Policy::default()).gaps;
        let gaps = gaps.iter().map(|gap| format!("gap: {}\n", gap.sentence()));
        let facts =
            pipeline.facts.iter().map(|fact| format!("fact: {}\n", serde_json::json!(fact)));
        panic!("{}{}", findings_of(&pipeline), String::from_iter(gaps.chain(facts)));
    }
}

#[test]
fn no_capture_holds_a_path_or_a_setting_of_the_machine_that_made_it() {
    for path in captures() {
        let capture = open(&path);
        for private in ["/tmp/", "/home/", "/root/", "/work/", "env.HOME", "env.PATH", "env.HTTP"] {
            let found = memchr::memmem::find(capture.as_bytes(), private.as_bytes());
            assert_eq!(found, None, "{} holds {private}", path.display());
        }
    }
}
