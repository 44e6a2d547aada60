//! Traces a fixture, and saves its observations beside this file. `cargo xtask capture NAME` runs it.

#[allow(dead_code)]
#[path = "../e2e/traffic.rs"]
mod traffic;

use skillspy_event::Event;
use skillspy_observation::{
    Observation, Observed,
    capture::{Capture, PATH_VARIABLE, Writer},
};
use skillspy_tests::{
    fixture, isolate_network, node, root,
    server::Server,
    skillspy::{Recorder, Recording, command},
};
use std::{env, fs, path::Path, process::Command, sync::atomic::Ordering, thread, time::Duration};
use traffic::{Crowd, Login, USERS, User};

/// A fixture in `tests/fixtures/faults`, and how it is run. Nothing else can be captured.
struct Subject {
    name: &'static str,
    script: &'static str,
    node: &'static str,
    login: Login,
    round: fn(&mut User),
    flags: &'static [&'static str],
}

const TRAVEL: Subject = Subject {
    name: "travel",
    script: "travel.mjs",
    node: "24",
    login: Login::Jwt,
    round: traffic::travel,
    flags: &[],
};
const DESK: Subject = Subject {
    name: "desk",
    script: "desk.cjs",
    node: "20",
    login: Login::Tenant,
    round: traffic::desk,
    flags: &["--user-from", "header:x-tenant"],
};
const SUBJECTS: [Subject; 4] = [
    TRAVEL,
    DESK,
    Subject { name: "travel-twin", script: "travel-twin.mjs", ..TRAVEL },
    Subject { name: "desk-twin", script: "desk-twin.cjs", ..DESK },
];

/// Growth takes 20 s to show.
const DURATION: &str = "24s";
/// Half the pace of the end-to-end tests, to keep the files small.
const PAUSES_MS: std::ops::Range<u64> = 10..70;
const ZSTD_LEVEL: i32 = 19;

/// The heap and `process.env` end up in the capture. So the server runs with no inherited environment,
/// from a private `/srv`, and under a host name of its own.
const SANDBOX: &str = r#"
    fixtures=$1 node=$2; shift 2
    hostname fixture
    exec 3<"$node" 4<"$fixtures" 5<"$fixtures/node_modules"
    mount -t tmpfs none /srv
    mkdir -p /srv/app/node_modules
    touch /srv/node
    mount --no-canonicalize --bind /proc/self/fd/3 /srv/node
    mount --no-canonicalize --bind /proc/self/fd/5 /srv/app/node_modules
    cp -r /proc/self/fd/4/faults /proc/self/fd/4/lib /proc/self/fd/4/package.json /srv/app
    cd /srv/app
    exec env -i LOG_FILE=/srv/a.txt STORE_FILE=/srv/b.json "$@" 3<&- 4<&- 5<&-
"#;

fn main() {
    let name = env::args().nth(1).unwrap_or_default();
    let Some(subject) = SUBJECTS.iter().find(|subject| subject.name == name) else {
        let names = SUBJECTS.map(|subject| subject.name).join(", ");
        eprintln!("no fixture is called `{name}`: use one of {names}, or add it to {}", file!());
        std::process::exit(2);
    };
    isolate_network();
    let folder = tempfile::tempdir().unwrap();
    let raw = folder.path().join("raw");
    let recording = trace(subject, &raw);
    let raw = fs::read(raw).expect("skillspy was built without the `capture` feature");
    let file = complete(&Capture::decompress(&raw).unwrap(), &recording);
    assert_nothing_of_this_machine(&Capture::decompress(&file).unwrap());
    let path = root().join("tests/captures").join(name).with_extension("capture");
    fs::write(&path, &file).unwrap();
    println!("{}\nwrote {} ({} kB)", recording.report("text"), path.display(), file.len() / 1000);
}

fn trace(subject: &Subject, capture: &Path) -> Recording {
    let upstream = Server::start("24", "faults/upstream.mjs", &[]);
    let server = Server::run(
        Command::new("unshare")
            .args(["--mount", "--uts", "sh", "-ec", SANDBOX, "sh"])
            .args([fixture(""), node(subject.node)])
            .args([format!("UPSTREAM={}", upstream.port), format!("MEMBERS={}", USERS.join(","))])
            .args(["/srv/node", &format!("faults/{}", subject.script)]),
    );
    let mut crowd = Crowd::default();
    crowd.pauses_ms = PAUSES_MS;
    thread::scope(|scope| {
        scope.spawn(|| crowd.visit(server.port, subject.login, subject.round));
        let traced = scope.spawn(|| {
            // As in real use, the server has state from before the trace.
            thread::sleep(Duration::from_secs(1));
            let mut skillspy = command(&[]);
            skillspy.env(PATH_VARIABLE, capture);
            let flags = [&["--duration", DURATION], subject.flags].concat();
            Recorder::start_with(skillspy, server.pid(), &flags).wait()
        });
        let recording = traced.join();
        crowd.is_leaving.store(true, Ordering::Relaxed);
        recording.unwrap()
    })
}

/// Adds the events that the rules need and that do not pass through the detector. Leaves out the
/// observations that only measure CPU time, which are most of the bytes.
fn complete(raw: &Capture, recording: &Recording) -> Vec<u8> {
    let (settings, observations) = raw.parse().unwrap();
    let mut writer = Writer::new(Vec::new(), &settings, ZSTD_LEVEL).unwrap();
    for line in recording.decompressed().lines().skip(1) {
        let event: Event = serde_json::from_str(line).unwrap();
        if let Event::Place(_) | Event::Size { .. } | Event::Bytes { .. } | Event::Probes { .. } =
            event
        {
            writer.write(&Observation::on_main_thread(0, Observed::Event(event))).unwrap();
        }
    }
    for observation in observations {
        if !matches!(observation.what, Observed::Sample { .. } | Observed::ContextSwitch { .. }) {
            writer.write(&observation).unwrap();
        }
    }
    writer.finish().unwrap()
}

fn assert_nothing_of_this_machine(capture: &Capture) {
    let text = String::from_utf8_lossy(capture.as_bytes());
    let mut private = vec![root().to_owned(), env::temp_dir()];
    private.extend(env::home_dir());
    private.push(fixture("node_modules").canonicalize().unwrap());
    for path in private {
        let prefix = format!("{}/", path.display());
        assert!(!text.contains(&prefix), "the capture holds a path under {prefix}");
    }
}
