//! Installed with stable Rust alone, away from the checkout, skillspy traces a server.

use serde_json::json;
use skillspy_tests::{
    root,
    server::Server,
    skillspy::{Recorder, stdout_of},
};
use std::{path::Path, process::Command};

fn shell(script: &str, folder: &Path) {
    let mut command = Command::new("sh");
    command
        .args(["-ec", script])
        .current_dir(folder)
        .env("CHECKOUT", root())
        .env("CARGO", env!("CARGO"));
    // Unoptimized, and with its dependencies kept between runs, to keep the suite short.
    stdout_of(
        command
            .env("CARGO_TARGET_DIR", root().join("target/install"))
            .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
            .env("CARGO_PROFILE_DEV_DEBUG", "false"),
    );
}

#[test]
fn from_a_git_url_and_from_the_package() {
    let folder = tempfile::tempdir().unwrap();
    let copy = r#"mkdir source; git -C "$CHECKOUT" ls-files -coz --exclude-standard | tar -C "$CHECKOUT" --null --ignore-failed-read -T- -c | tar -xC source
        cd source; git init -q; git add .; git -c user.name=test -c user.email=test@example.invalid commit -qm copy"#;
    shell(copy, folder.path());
    let from_git =
        r#""$CARGO" install -q --debug --locked --root git --git "file://$PWD/source" skillspy"#;
    let from_package = r#"(cd source; "$CARGO" package -q --no-verify --package skillspy)
        rm -rf source; tar -xmf "$CARGO_TARGET_DIR"/package/skillspy-*.crate
        "$CARGO" install -q --debug --locked --root package --path skillspy-*"#;
    for (name, script) in [("git", from_git), ("package", from_package)] {
        shell(script, folder.path());
        let server = Server::start("24", "basic.mjs", &[]);
        let recorder = Recorder::start_with(
            Command::new(folder.path().join(name).join("bin/skillspy")),
            server.pid(),
            &[],
        );
        server.client("alice").call("note", json!({}));
        assert_eq!(recorder.stop().json()["requests"][1]["random_calls"], 1, "{name}");
    }
}
