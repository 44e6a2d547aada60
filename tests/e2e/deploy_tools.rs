//! Servers that webpack has built, or that pm2 or a framework has given a title.

use crate::maps::visit;
use serde_json::{Value, json};
use skillspy_tests::{
    fixture,
    host::Host,
    line_of, node,
    server::Server,
    skillspy::{Recorder, binary, blind_spots, dump, items, stdout_of},
    wait_for,
};
use std::{fs, process::Command};

const NOTES: &str = "deployed/notes.mjs";

fn row<'a>(document: &'a Value, path: &str) -> &'a Value {
    let found = items(document, "state").iter().find(|row| row["path"] == path);
    found.unwrap_or_else(|| panic!("no {path} in {}", document["state"]))
}

fn a_title_does_not_hide_the_main_script(name: &str) {
    let title = "data:text/javascript,process.title='next-server (v15)';process.chdir('/')";
    let mut command = Command::new(node(name));
    command.current_dir(fixture("deployed")).env("PWD", fixture("deployed"));
    let server = Server::run(command.args(["--import", title, fixture(NOTES).to_str().unwrap()]));
    let target = &dump(server.pid(), &[])["target"];
    assert!(
        target["name"] == "notes" && target["command"].as_str().unwrap().ends_with(NOTES),
        "{target}"
    );
}
on_each_node!(a_title_does_not_hide_the_main_script);

#[test]
fn the_script_that_pm2_runs_is_the_main_one() {
    for mode in [&[][..], &["--instances", "1"]] {
        let (host, home) = (Host::start(), tempfile::tempdir().unwrap());
        let path = format!(
            "{}:/usr/bin:/bin",
            node("24").canonicalize().unwrap().parent().unwrap().display()
        );
        let pm2 = |arguments: &[&str]| {
            let mut pm2 = host.command(node("24"));
            pm2.arg(fixture("tools/node_modules/pm2/bin/pm2")).args(arguments);
            stdout_of(
                pm2.env("PM2_HOME", home.path())
                    .env("PATH", &path)
                    .env("PM2_DISCRETE_MODE", "true"),
            )
        };
        pm2(&[&["start", fixture(NOTES).to_str().unwrap()], mode].concat());
        let pid = pm2(&["pid", "notes"]);
        let document = wait_for("the server to load", || {
            let mut dump = host.command(binary());
            let output =
                dump.args(["dump", "--format", "json", "--pid", pid.trim()]).output().unwrap();
            let document: Value = serde_json::from_slice(&output.stdout).ok()?;
            items(&document, "state").iter().any(|row| row["path"] == "board").then_some(document)
        });
        assert_eq!(
            json!([document["target"]["name"], row(&document, "board")["origin"]]),
            json!(["notes", "app"])
        );
    }
}

#[test]
fn a_webpack_build_shows_files_that_exist() {
    let _isolation = skillspy_tests::isolation::saturating();
    let project = tempfile::tempdir().unwrap();
    let source = project.path().join("src/two words.cjs");
    fs::create_dir(project.path().join("src")).unwrap();
    fs::write(project.path().join("package.json"), r#"{ "name": "@acme/shop" }"#).unwrap();
    let text = fs::read_to_string(fixture("deployed/packed.cjs")).unwrap();
    fs::write(&source, text.replace("../lib/", &format!("{}/", fixture("lib").display()))).unwrap();
    let build = "require(process.argv[1])({ mode: 'production', target: 'node', devtool: 'source-map', entry: './src/two words.cjs',
        externals: { './fronts.cjs': '0', './revisions.cjs': '0' }, output: { path: process.cwd() + '/dist/server' } },
        (error, stats) => { if (error || stats.hasErrors()) throw error ?? stats.toString(); })";
    let mut webpack = Command::new(node("24"));
    stdout_of(
        webpack
            .current_dir(&project)
            .args(["-e", build])
            .arg(fixture("tools/node_modules/webpack")),
    );

    let server =
        Server::run(Command::new(node("24")).arg(project.path().join("dist/server/main.js")));
    let recorder = Recorder::start(server.pid(), &[]);
    visit(&server);
    let report = recorder.stop().json();
    let at = |text| json!([source, line_of("deployed/packed.cjs", text)]);
    let (visits, finding) = (row(&report, "visits"), &report["findings"][0]);
    assert_eq!(json!([visits["file"], visits["line"]]), at("const visits"));
    assert_eq!(json!([finding["file"], finding["line"]]), at("Math.random"));
    let mut own = items(&report, "state")
        .iter()
        .filter(|row| row["origin"] == "app" && row["line"].is_number());
    assert_eq!(own.find(|row| !fs::exists(row["file"].as_str().unwrap()).unwrap()), None);
    assert!(!blind_spots(&report).contains("source map"));
}
