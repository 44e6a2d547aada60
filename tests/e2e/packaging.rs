//! What is in `packaging/`, and what `cargo xtask dist` makes.

use crate::telemetry::{NOTES, leak};
use skillspy_tests::{
    collector::python,
    contained,
    host::{Agent, Host},
    node, root,
    skillspy::{binary, stdout_of},
};
use std::{fs, process::Command};

fn unit() -> String {
    fs::read_to_string(root().join("packaging/skillspy-agent.service")).unwrap()
}

#[test]
fn the_unit_the_daemonset_and_the_alerts_are_valid() {
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("skillspy-agent.service");
    fs::write(&copy, unit().replace("/usr/bin/skillspy", binary().to_str().unwrap())).unwrap();
    let verified = Command::new("systemd-analyze").arg("verify").arg(&copy).output().unwrap();
    let complaints = String::from_utf8_lossy(&verified.stderr);
    assert!(verified.status.success() && !complaints.contains("skillspy-agent"), "{complaints}");
    stdout_of(
        Command::new("systemd-analyze")
            .args(["security", "--offline=true", "--threshold=40"])
            .arg(copy),
    );
    stdout_of(
        Command::new(root().join("target/prometheus/promtool"))
            .args(["check", "rules"])
            .arg(root().join("packaging/alerts.yml")),
    );
    let validate = "import sys, yaml, kubernetes_validate as k; set = yaml.safe_load(open(sys.argv[1])); k.validate(set, '1.31', strict=True)\n\
        print(*set['spec']['template']['spec']['containers'][0]['args'])";
    let arguments =
        stdout_of(python().args(["-c", validate]).arg(root().join("packaging/daemonset.yaml")));
    stdout_of(Command::new(binary()).args(arguments.split_whitespace()).arg("--help"));
}

#[test]
fn the_units_capabilities_are_enough_for_another_user() {
    let (host, folder, unit) = (Host::start(), tempfile::tempdir().unwrap(), unit());
    let granted = unit
        .lines()
        .find_map(|line| line.strip_prefix("AmbientCapabilities="))
        .unwrap()
        .to_lowercase()
        .replace(" cap_", ",+")
        .replace("cap_", "-all,+");
    let copy = folder.path().join("skillspy");
    fs::copy(binary(), &copy).unwrap();
    let mut agent = host.command("setpriv");
    agent
        .args(["--reuid=61234", "--regid=61234", "--clear-groups", "--no-new-privs"])
        .args(["inh-caps", "ambient-caps", "bounding-set"].map(|set| format!("--{set}={granted}")));
    let (agent, server) = (
        Agent::run(agent.arg(copy).args(["agent", "--command", "notes"])),
        host.server(NOTES, &[]),
    );
    agent.await_lines("tracing process", 1);
    leak(&server);
    agent.await_lines("-finding.spy", 1);
    assert!(!agent.log().contains("warning"));
}

#[test]
#[ignore = "it needs a release build: run `cargo xtask test-dist`"]
fn the_deb_installs_and_its_binary_runs_the_demo() {
    // Under overlays, so that the machine stays as it was.
    let script = r#"mount -t tmpfs none "$1"; mount -t tmpfs none /run
        for folder in usr etc var; do
          mkdir "$1/$folder" "$1/$folder.work"
          mount -t overlay -o "lowerdir=/$folder,upperdir=$1/$folder,workdir=$1/$folder.work" none "/$folder"
        done
        dpkg --install "$2"/skillspy_*_amd64.deb; ldd /usr/bin/skillspy 2>&1 || true
        systemd-analyze verify skillspy-agent.service
        /usr/bin/skillspy demo --node "$3"
        dpkg --purge skillspy; test ! -e /usr/bin/skillspy; test ! -e /etc/default/skillspy-agent"#;
    let folder = tempfile::tempdir().unwrap();
    let output = stdout_of(
        contained(script).arg(folder.path()).args([root().join("target/dist"), node("24")]),
    );
    assert!(
        output.contains("statically linked")
            && output.contains("Data is crossing")
            && output.contains("makeBookingId"),
        "{output}"
    );
}
