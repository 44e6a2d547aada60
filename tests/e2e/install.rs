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
#[ignore = "run `cargo xtask test-long`"]
fn from_a_git_url_and_from_the_package() {
    let _isolation = skillspy_tests::isolation::saturating();
    let folder = tempfile::tempdir().unwrap();
    let copy = r#"mkdir source; git -C "$CHECKOUT" ls-files -coz --exclude-standard | tar -C "$CHECKOUT" --null --ignore-failed-read -T- -c | tar -xC source
        cd source; git init -q; git add .; git -c user.name=test -c user.email=test@example.invalid commit -qm copy"#;
    shell(copy, folder.path());
    let from_git =
        r#""$CARGO" install -q --debug --locked --root git --git "file://$PWD/source" skillspy"#;
    // The crates are not in a registry, so each is patched in from its own package.
    let from_package = r#"rm -f "$CARGO_TARGET_DIR"/package/*.crate
        libraries=$(ls source/tracer/crates | grep -vx testing)
        (cd source; "$CARGO" package -q --no-verify --package skillspy $(printf -- '--package skillspy-%s ' $libraries))
        rm -rf source; mkdir .cargo; echo '[patch.crates-io]' >.cargo/config.toml
        for package in "$CARGO_TARGET_DIR"/package/*.crate; do tar -xmf "$package"; done
        for name in $libraries; do echo "skillspy-$name.path = '$PWD/$(echo skillspy-$name-*)'" >>.cargo/config.toml; done
        (cd skillspy-[0-9]*; "$CARGO" fetch -q)
        "$CARGO" install -q --debug --locked --root package --path skillspy-[0-9]*"#;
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
