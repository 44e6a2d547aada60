//! Debian 12's Linux 6.1, which has no uprobe_multi, and Debian 11's 5.10, which is too old, under qemu.

use crate::check::assert_faults_of_the_demo;
use skillspy_tests::{guest::Guest, root};
use std::fs;

fn check_demo(variables: &str, has_loop_helper: bool) {
    let console = Guest::x86_64("6.1").run(&format!(
        r#"{variables} skillspy doctor
        {variables} skillspy demo --duration 100s --budget 100 -o demo.spy; echo "exit status $?""#
    ));
    console.assert_printed(&[
        "Linux 6.1.",
        "accepts every program",
        "without uprobe_multi",
        "0 events lost",
        "exit status 0",
    ]);
    assert_eq!(console.printed().contains("without bpf_loop"), !has_loop_helper);
    assert_faults_of_the_demo(&console.recording("demo.spy"));
}

#[test]
#[ignore = "it boots a kernel: run `cargo xtask test-old-kernel`"]
fn the_demo_finds_its_faults_on_linux_6_1() {
    check_demo("", true);
}

#[test]
#[ignore = "it boots a kernel: run `cargo xtask test-old-kernel`"]
fn the_demo_finds_its_faults_with_the_loops_of_linux_5_15() {
    check_demo("SKILLSPY_NO_BPF_LOOP=1", false);
}

#[test]
#[ignore = "it boots a kernel: run `cargo xtask test-old-kernel`"]
fn linux_5_10_is_refused_and_works_with_no_probes() {
    let guest = Guest::x86_64("5.10");
    for name in ["skill.mjs", "mcp.mjs", "tools.mjs"] {
        fs::copy(root().join("tracer/demo").join(name), guest.path(name)).unwrap();
    }
    let console = guest.run(
        r#"tail -f /dev/null | node /skill.mjs >/tmp/port & skill=$!
        until [ -s /tmp/port ]; do sleep 1; done
        skillspy record --pid $skill --duration 3s -o /tmp/refused.spy; echo "with probes: $?"
        skillspy record --pid $skill --duration 3s --no-probes -o state.spy; echo "without: $?""#,
    );
    console.assert_printed(&[
        "lacks BPF features of Linux 5.15",
        "add --no-probes",
        "with probes: 2",
        "without: 0",
    ]);
    assert!(console.recording("state.spy").json()["state"].to_string().contains(r#""feedback""#));
}
