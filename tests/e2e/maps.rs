//! Source maps, and minified code without one.

use serde_json::{Value, json};
use skillspy_tests::{
    bundle, line_of, node,
    server::Server,
    skillspy::{Recorder, Recording, blind_spots, command, items, stdout_of},
};
use std::{fs, path::Path, process::Command};

const TYPED: &str = "deployed/typed.ts";

pub fn visit(server: &Server) {
    let mut client = server.client("alice");
    for _ in 0..4 {
        let visit = client.call("visit", json!({}));
        assert_eq!(client.call("look", visit.clone()), visit);
    }
}

pub fn check_originals(recording: &Recording) {
    let report = recording.json();
    let is_at = |row: &Value, text| {
        row["file"].as_str().unwrap().ends_with("/deployed/typed.ts")
            && row["line"] == line_of(TYPED, text)
    };
    for (path, size, declaration) in [
        ("visitsByToken", 4, "const visitsByToken"),
        ("ledger.entries", 4, "const ledger"),
        ("limiter.hitsByUser", 1, "const limiter"),
    ] {
        let row = items(&report, "state").iter().find(|row| row["path"] == path);
        assert!(
            row.is_some_and(|row| is_at(row, declaration) && row["size_last"] == size),
            "{path}: {row:?}\n{}",
            recording.report("text")
        );
    }
    let mut own = items(&report, "state").iter().filter(|row| row["origin"] == "app");
    assert_eq!(own.find(|row| row["file"].as_str().unwrap().contains("node_modules")), None);
    let finding = &report["findings"][0];
    assert!(finding["function"] == "makeToken" && is_at(finding, "Math.random()"), "{finding}");
    assert_eq!(finding["excerpt"], "return '…' + Math.random().toString(36).slice(2);");
    let caller = &report["random"][0]["stack"][1];
    assert!(caller["function"] == "visit" && is_at(caller, "token: makeToken()"), "{caller}");
    assert!(!blind_spots(&report).contains("source map"));
}

fn start(name: &str, script: &Path) -> Server {
    Server::run(Command::new(node(name)).arg(script))
}

fn trace(name: &str, script: &Path) -> Recording {
    let server = start(name, script);
    let recorder = Recorder::start(server.pid(), &[]);
    visit(&server);
    recorder.stop()
}

#[test]
fn bundles_show_their_originals() {
    let folder = tempfile::tempdir().unwrap();
    let kinds: [(&str, &str, &[&str]); 4] = [
        ("20", "linked.cjs", &["--sourcemap"]),
        ("22", "inline.mjs", &["--sourcemap=inline"]),
        ("24", "unnamed.cjs", &["--sourcemap=external", "--format=iife"]),
        ("26", "without-sources.mjs", &["--sourcemap", "--sources-content=false"]),
    ];
    for (name, file, flags) in kinds {
        bundle(TYPED, &folder.path().join(file), flags);
        check_originals(&trace(name, &folder.path().join(file)));
    }
}

#[test]
fn a_bundle_without_a_map_gets_columns_and_an_excerpt() {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("server.cjs");
    bundle(TYPED, &script, &[]);
    let recording = trace("24", &script);
    let (report, source) = (recording.json(), fs::read_to_string(&script).unwrap());
    let (finding, [line, column]) = (
        &report["findings"][0],
        ["line", "column"].map(|key| report["findings"][0][key].as_u64().unwrap() as usize),
    );
    let there: String = source.lines().nth(line - 1).unwrap().chars().skip(column - 1).collect();
    assert!(there.starts_with("random().toString(36)"), "{finding}");
    let excerpt = finding["excerpt"].as_str().unwrap();
    assert!(excerpt.contains(r#""…"+Math.random()"#) && excerpt.chars().count() < 100, "{excerpt}");
    assert!(
        recording.report("text").contains(&format!("server.cjs:{line}:{column}"))
            && !recording.decompressed().contains("planted")
    );
    let gap = "server.cjs is minified and has no source map";
    assert!(blind_spots(&report).contains(gap));
    assert_eq!(recording.messages.matches(gap).count(), 1, "{}", recording.messages);
}

#[test]
fn a_map_that_is_of_no_use_is_said_and_nothing_else_is_opened() {
    let folder = tempfile::tempdir().unwrap();
    bundle(TYPED, &folder.path().join("server.cjs"), &["--sourcemap"]);
    // The target has a folder of its own where the host has the map.
    let script = r#"cd "$2"; mkdir host; mv server.cjs.map host; mount -t tmpfs none host; "$1" server.cjs; exit"#;
    let server = Server::run(skillspy_tests::contained(script).arg(node("24")).arg(folder.path()));
    for (damage, reason) in [
        ("true", "it is missing"),
        (r#"ln -s "$PWD/host/server.cjs.map" $0"#, "it is missing"),
        ("mkfifo $0", "not a regular file"),
        ("ln -s /dev/zero $0", "not a regular file"),
        ("truncate -s 1T $0", "larger than 64 MiB"),
        ("head -c 9999 host/$0 >$0", "not a valid source map"),
        ("cp host/$0 .; echo 'newer()' >>server.cjs", "not the one that runs"),
    ] {
        stdout_of(
            Command::new("sh")
                .args(["-ec", &format!("rm -f $0; {damage}"), "server.cjs.map"])
                .current_dir(&folder),
        );
        let text = stdout_of(&mut command(&["dump", "--pid", &server.pid().to_string()]));
        assert!(
            text.contains(reason) && text.contains("server.cjs:") && !text.contains("typed.ts"),
            "{damage}: {text}"
        );
    }
}
