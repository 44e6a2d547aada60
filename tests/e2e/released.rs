//! What a release has offered keeps working. `tests/released/` has its files.

use crate::telemetry::{NOTES, leak};
use serde_json::Value;
use skillspy_tests::{
    host::Host,
    root,
    skillspy::{FORMATS, Recording, binary, command, stdout_of},
    wait_for,
};
use std::{collections::BTreeSet, fs, path::PathBuf, process::Command};

/// Sentences for people, which may say more than they did.
const REWORDED: [&str; 3] = [".coverage.blind_spots", ".verdict.text", ".memory.answer.text"];

fn released(name: &str) -> PathBuf {
    root().join("tests/released").join(name)
}

/// Lists the places at which `new` no longer has what `old` has.
fn changes(old: &Value, new: &Value, path: &str, found: &mut Vec<String>) {
    match (old, new) {
        _ if REWORDED.iter().any(|end| path.ends_with(end)) && !new.is_null() => {}
        (Value::Object(old), Value::Object(new)) => {
            old.iter().for_each(|(key, value)| match new.get(key) {
                Some(now) => changes(value, now, &format!("{path}.{key}"), found),
                None => found.push(format!("{path}.{key} is gone")),
            })
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| changes(old, new, path, found))
        }
        _ => found.extend((old != new).then(|| format!("{path} was {old}, and is {new}"))),
    }
}

#[test]
fn its_recordings_open_whole_and_give_the_same_json() {
    for name in ["desk", "flight", "no-probes"] {
        let recording = Recording::of(fs::read(released(&format!("{name}.spy"))).unwrap());
        let old =
            stdout_of(Command::new("zstd").arg("-dc").arg(released(&format!("{name}.json.zst"))));
        let mut found = Vec::new();
        changes(&serde_json::from_str(&old).unwrap(), &recording.json(), "", &mut found);
        assert_eq!(found, [""; 0], "{name}");
    }
}

#[test]
fn its_config_formats_and_exit_codes_hold() {
    let status = |name: &str, flags: &[&str]| {
        command(&["report"]).arg(released(name)).args(flags).output().unwrap().status.code()
    };
    assert_eq!(
        FORMATS.map(|format| status("desk.spy", &["--format", format])),
        [Some(0); FORMATS.len()]
    );
    let config = ["--config", &released("config.toml").display().to_string()];
    assert_eq!(
        ["desk.spy", "config.toml", "no-probes.spy"].map(|name| status(name, &config)),
        [1, 2, 3].map(Some)
    );
}

#[test]
fn its_commands_and_flags_are_still_there() {
    for line in fs::read_to_string(released("commands.txt")).unwrap().lines() {
        let mut words = line.split(' ');
        let help = stdout_of(&mut command(&[words.next().unwrap(), "-h"]));
        let offered: BTreeSet<&str> = help.split([' ', ',', '\n', ']']).collect();
        assert_eq!(words.find(|word| !offered.contains(word)), None, "{line}");
    }
}

fn add_fields(value: &Value, path: &str, fields: &mut BTreeSet<String>) {
    fields.insert(path.into());
    match value {
        Value::Object(members) => members
            .iter()
            .for_each(|(key, value)| add_fields(value, &format!("{path}.{key}"), fields)),
        Value::Array(items) => items.iter().for_each(|item| add_fields(item, path, fields)),
        _ => {}
    }
}

#[test]
fn its_fields_and_metrics_are_still_there() {
    let host = Host::start();
    let (server, agent) = (host.server(NOTES, &[]), host.agent(&["--command", "notes"]));
    agent.await_lines("tracing process", 1);
    leak(&server);
    let json = |arguments: &[&str]| -> Value {
        serde_json::from_str(&stdout_of(
            host.command(binary()).args(arguments).args(["--format", "json"]),
        ))
        .unwrap()
    };
    let (processes, mut fields) = (json(&["ps"]), BTreeSet::new());
    add_fields(&processes, "ps", &mut fields);
    add_fields(
        &json(&["dump", "--pid", &processes["processes"][0]["pid"].to_string()]),
        "dump",
        &mut fields,
    );
    let metrics = wait_for("the metrics", || {
        Some(agent.metrics()).filter(|text| {
            ["open_findings{", "state_bytes{", "overhead_ratio{"]
                .iter()
                .all(|name| text.contains(name))
        })
    });
    for line in metrics.lines() {
        let name = line.split(['{', ' ']).next().unwrap();
        let labels = line.split(['{', ',']).filter_map(|label| Some(label.split_once("=\"")?.0));
        fields.extend(
            labels
                .map(|label| format!("metrics.{name}.{label}"))
                .chain([format!("metrics.{name}")]),
        );
    }
    let expected = fs::read_to_string(released("fields.txt")).unwrap();
    assert_eq!(Vec::from_iter(expected.lines().filter(|field| !fields.contains(*field))), [""; 0]);
}
