//! What is in `packaging/`, and what `cargo xtask dist` makes.

use crate::{
    maps,
    refusals::refused,
    telemetry::{NOTES, leak},
};
use skillspy_tests::{
    bundle,
    collector::python,
    contained, fixture,
    host::{Agent, Host},
    node, root,
    server::Server,
    skillspy::{Recording, binary, stdout_of},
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
fn every_alert_fires_when_it_should_and_only_then() {
    let (rules, tests) = (root().join("packaging/alerts.yml"), fixture("checks/alerts-test.yml"));
    stdout_of(
        Command::new(root().join("target/prometheus/promtool")).args(["test", "rules"]).arg(&tests),
    );
    let (rules, tests) = (fs::read_to_string(rules).unwrap(), fs::read_to_string(tests).unwrap());
    for name in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("{{alertname=\"{name}\"")), "{name} has no test");
    }
}

#[test]
fn a_raised_perf_event_paranoid_is_named_at_the_agents_start() {
    // This kernel lacks Debian's patch, so a filter gives its answer.
    let script = r#"echo 3 >"$1/level"; mount --bind "$1/level" /proc/sys/kernel/perf_event_paranoid
        exec setpriv --bounding-set=-sys_admin python3 "$2" --deny perf_event_open EACCES "$0" agent --command none --dir "$1""#;
    let folder = tempfile::tempdir().unwrap();
    refused(
        contained(script).arg(folder.path()).arg(fixture("checks/filtered.py")),
        &["perf_event_paranoid is 3", "CAP_SYS_ADMIN", "sysctl"],
    );
}

#[test]
fn in_a_pods_cgroup_namespace_the_names_above_it_still_match() {
    let host = Host::start();
    // The tree is below this process's own cgroup, in a hierarchy that has no controllers.
    let script = r#"mount -t cgroup2 none "$1"; own=$1$(sed -n 's/^0:://p' /proc/self/cgroup)
        mkdir -p "$own/$2/$3"; echo $$ >"$own/$2/$3/cgroup.procs"; umount "$1"; shift 3; exec "$@""#;
    let (mount, top) =
        (tempfile::tempdir().unwrap(), format!("kubepods-test{}", fastrand::u32(..)));
    let in_cgroup = |path: &str| {
        let mut shell = host.command("sh");
        shell.args(["-ec", script, "sh"]).arg(mount.path()).args([&top, path]);
        shell
    };
    let server = Server::run(in_cgroup("burstable/pod1/app").arg(node("24")).arg(fixture(NOTES)));
    let mut command = in_cgroup("burstable/pod2/agent");
    command.args([
        "unshare",
        "--cgroup",
        "--mount",
        "sh",
        "-ec",
        r#"umount -R /sys/fs/cgroup; exec "$@""#,
        "sh",
    ]);
    let mut agent =
        Agent::run(command.arg(binary()).args(["agent", "--cgroup=kubepods*", "--command=notes"]));
    agent.await_lines("tracing process", 1);
    agent.stop();
    skillspy_tests::host::signal(
        skillspy_tests::host::child_of(server.pid()),
        rustix::process::Signal::KILL,
    );
    let remove = r#"mount -t cgroup2 none "$0"; find "$0$(sed -n 's/^0:://p' /proc/self/cgroup)/$1" -depth -type d -delete"#;
    skillspy_tests::wait_for("the cgroups to empty", || {
        let mut shell = Command::new("unshare");
        shell.args(["--mount", "sh", "-ec", remove]).arg(mount.path()).arg(&top);
        shell.output().unwrap().status.success().then_some(())
    });
}

#[test]
fn the_units_user_capabilities_and_system_calls_are_enough() {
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
    let mut agent = host.command("python3");
    agent
        .arg(fixture("checks/filtered.py"))
        .arg("--unit")
        .arg(root().join("packaging/skillspy-agent.service"))
        .arg("setpriv");
    agent
        .args(["--reuid=61234", "--regid=61234", "--clear-groups", "--no-new-privs"])
        .args(["inh-caps", "ambient-caps", "bounding-set"].map(|set| format!("--{set}={granted}")));
    let (agent, server) = (
        Agent::run(agent.arg(copy).args(["agent", "--command", "notes|built"])),
        host.server(NOTES, &[]),
    );
    agent.await_lines("tracing process", 1);
    leak(&server);
    agent.await_lines("-finding.spy", 1);

    let built = folder.path().join("built.cjs");
    bundle("deployed/typed.ts", &built, &["--sourcemap", "--sources-content=false"]);
    let server = Server::run(host.command(node("24")).arg(&built));
    agent.await_lines("tracing process", 2);
    maps::visit(&server);
    agent.await_lines("-finding.spy", 2);
    let saved = agent.saved().into_iter().find(|path| path.to_str().unwrap().contains("-built-"));
    let finding = Recording::of(fs::read(saved.unwrap()).unwrap()).json()["findings"][0].take();
    assert!(
        finding["file"].as_str().unwrap().ends_with("typed.ts") && !agent.log().contains("warning")
    );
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

#[test]
#[ignore = "it needs a release build: run `cargo xtask test-dist`"]
fn the_deb_and_the_image_have_the_binary_of_each_architecture() {
    let script = r#"mount -t tmpfs none "$1"; mount -t tmpfs none /run; cd "$1"
        for architecture in amd64 arm64; do
          mkdir -p "$architecture/var/lib/dpkg"
          dpkg --root="$1/$architecture" --log=/dev/null --force-architecture --force-script-chrootless \
            --install "$2"/skillspy_*_"$architecture".deb
          cmp "$architecture/usr/bin/skillspy" "$2/skillspy-$architecture"
          buildah="buildah --root $1/images --runroot $1/run --storage-driver vfs"
          $buildah build --quiet --isolation chroot --platform "linux/$architecture" \
            --file "$3" --tag "$architecture" "$2"
          image=$($buildah mount "$($buildah from --pull-never --arch "$architecture" "$architecture")")
          cmp "$image/skillspy" "$2/skillspy-$architecture"
          echo "$architecture: $(readelf --file-header "$image/skillspy" | sed -n 's/ *Machine: *//p')"
          if [ "$architecture" = amd64 ]; then chroot "$image" /skillspy --version; fi
        done"#;
    let folder = tempfile::tempdir().unwrap();
    let files = ["target/dist", "packaging/Containerfile"].map(|path| root().join(path));
    let output = stdout_of(contained(script).arg(folder.path()).args(files));
    for line in ["amd64: Advanced Micro Devices X86-64", "arm64: AArch64", "\nskillspy 0."] {
        assert!(output.contains(line), "no `{line}` in: {output}");
    }
}
