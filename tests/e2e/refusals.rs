//! Bad input ends with status 2 and one line that names the cause and the fix.

use serde_json::json;
use skillspy_tests::{
    Process, node,
    server::Server,
    skillspy::{Recorder, binary, blind_spots, command, stdout_of},
};
use std::{fs, os::unix::fs::FileExt, process::Command};

pub fn refused(command: &mut Command, words: &[&str]) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(
        (output.status.code(), message.lines().count()),
        (Some(2), 1),
        "{command:?}: {message}"
    );
    assert!(
        words.iter().all(|word| message.contains(word)) && output.stdout.is_empty(),
        "{command:?}: {message}"
    );
}

fn refused_by_all(pid: u32, words: &[&str]) {
    let (folder, pid) = (tempfile::tempdir().unwrap(), pid.to_string());
    let file = folder.path().join("trace.spy");
    refused(command(&["record", "--pid", &pid, "-o"]).arg(&file), words);
    refused(&mut command(&["dump", "--pid", &pid]), words);
    assert!(!file.exists());
}

#[test]
fn no_such_process() {
    refused_by_all(0, &["no process 0", "skillspy ps"]);
    refused_by_all(i32::MAX as u32, &["no process"]);
}

#[test]
fn not_node() {
    let sleeper = Process(Command::new("sleep").arg("60").spawn().unwrap());
    refused_by_all(sleeper.0.id(), &["not Node.js", "Give the PID"]);
}

#[test]
fn an_unknown_major() {
    let mut old = Server::run(
        Command::new(node("18")).args(["-e", "console.error('0'); process.stdin.resume()"]),
    );
    refused_by_all(old.pid(), &["Node 18.", &skillspy_tests::majors_in_words()]);
    assert!(old.is_alive() && old.breakpoints().is_empty());
}

/// Node does not use its debugging metadata, so it runs on with a wrong constant in it.
fn refused_with_metadata(constant: &str, octal: &str, words: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("node");
    let script = r#"cp "$0" "$1"
        at=$(nm "$1" | sed -n "s/ . v8dbg_$2\$//p")
        offset=$(objdump -DF --start-address=0x$at --stop-address=$((0x$at + 1)) "$1" | sed -n 's/.*Offset: \(0x.*\)):/\1/p')
        printf "\\$3" | dd of="$1" bs=1 seek=$((offset)) conv=notrunc status=none"#;
    stdout_of(
        Command::new("sh").args(["-ec", script]).arg(node("24")).arg(&copy).args([constant, octal]),
    );
    let mut server = Server::run(&mut Server::command(&copy, "basic.mjs"));
    refused_by_all(server.pid(), words);
    assert!(server.is_alive() && server.breakpoints().is_empty());
}

#[test]
fn a_layout_that_fails_an_invariant() {
    refused_with_metadata("scopeinfo_idx_first_vars", "011", &["invariant", "Alpine"]);
}

#[test]
fn a_build_with_pointer_compression() {
    refused_with_metadata("TaggedSize", "004", &["pointer compression", "Alpine"]);
}

#[test]
fn bun_and_deno_under_any_name() {
    let folder = tempfile::tempdir().unwrap();
    for (name, command) in [("Bun", "-e"), ("Deno", "eval")] {
        let copy = folder.path().join(format!("server-{}", name.len()));
        stdout_of(Command::new("cp").arg(node(&name.to_lowercase())).arg(&copy));
        let mut runtime = Command::new(copy);
        runtime
            .args([command, "console.error('0'); setInterval(() => {}, 1000)"])
            .env("DENO_NO_UPDATE_CHECK", "1")
            .env("NO_COLOR", "1");
        let server = Server::run(runtime.env("HOME", folder.path()));
        refused_by_all(server.pid(), &[name, "only Node.js"]);
    }
}

/// No arm64 program runs here, so a process maps a library that says it is one, as an emulator would.
#[test]
fn a_build_for_arm64() {
    let folder = tempfile::tempdir().unwrap();
    let (mut header, library) =
        (fs::read("/bin/true").unwrap(), folder.path().join("libnode.so.137"));
    header[18] = 183;
    fs::write(&library, header).unwrap();
    let script = "import mmap, sys; file = open(sys.argv[1], 'r+b'); kept = mmap.mmap(file.fileno(), 0); print(0, file=sys.stderr); input()";
    let emulator = Server::run(Command::new("python3").args(["-c", script]).arg(library));
    refused_by_all(emulator.pid(), &["arm64", "x86-64"]);
}

/// From Node 24 on, an official binary exports too little for the owner probes.
#[test]
fn a_stripped_binary_is_traced_as_far_as_it_can_be() {
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("node");
    stdout_of(Command::new("strip").arg("-o").arg(&copy).arg(node("24")));
    let server = Server::run(&mut Server::command(&copy, "basic.mjs"));
    let doctor =
        stdout_of(&mut command(&["doctor", "--listen", "0", "--pid", &server.pid().to_string()]));
    let recorder = Recorder::start(server.pid(), &[]);
    server.client("alice").call("note", json!({}));
    let report = recorder.stop().json();
    assert!(
        [doctor, blind_spots(&report)]
            .iter()
            .all(|text| text.contains("stripped") && text.contains("which request work is for"))
    );
    assert_eq!(
        json!([
            report["requests"][1]["user"],
            report["requests"][1]["random_calls"],
            report["state"].to_string().contains(r#""notes""#)
        ]),
        json!(["alice", null, true])
    );
}

#[test]
fn missing_capabilities_are_named_and_three_suffice() {
    let server = Server::start("24", "basic.mjs", &[]);
    let with_only = |capabilities: &str| {
        let mut command = Command::new("setpriv");
        command
            .arg(format!("--bounding-set=-all{capabilities}"))
            .arg("--inh-caps=-all")
            .arg(binary());
        command
    };
    let record = ["record", "--pid", &server.pid().to_string(), "-o", "/dev/null"];
    refused(with_only("").args(record), &["CAP_BPF", "CAP_PERFMON", "CAP_SYS_PTRACE", "sudo"]);
    refused(with_only(",+sys_ptrace,+bpf").args(record), &["needs CAP_PERFMON,"]);
    refused(with_only(",+perfmon,+bpf").args(record), &["needs CAP_SYS_PTRACE,"]);

    let recorder = Recorder::start_with(with_only(",+sys_ptrace,+bpf,+perfmon"), server.pid(), &[]);
    server.client("alice").call("note", json!({}));
    assert_eq!(recorder.stop().json()["requests"][1]["random_calls"], 1);

    let mut old_kernel = with_only(",+sys_ptrace,+bpf,+perfmon");
    refused(
        old_kernel.env("SKILLSPY_NO_UPROBE_MULTI", "1").args(record),
        &["uprobe_multi (Linux 6.6)", "CAP_SYS_ADMIN"],
    );
}

#[test]
fn an_output_that_cannot_be_written() {
    let server = Server::start("24", "basic.mjs", &[]);
    let record = |path: &str| command(&["record", "--pid", &server.pid().to_string(), "-o", path]);
    refused(
        &mut record("/no/such/folder/trace.spy"),
        &["cannot write /no/such", "writable folder"],
    );
    refused(&mut record("/dev/full"), &["No space left"]);
    let kept = tempfile::NamedTempFile::new().unwrap();
    kept.as_file().write_all_at(b"kept", 0).unwrap();
    refused(&mut record(kept.path().to_str().unwrap()), &["already exists", "--force"]);
    assert!(fs::read(&kept).unwrap() == b"kept" && server.breakpoints().is_empty());
    refused(
        &mut command(&["top", "--pid", &server.pid().to_string()]),
        &["needs a terminal", "record"],
    );
}

#[test]
fn a_file_that_is_no_recording() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file.spy");
    refused(command(&["report"]).arg(&file), &["No such file"]);
    for content in ["", "{}\n", "\u{0}\u{1}"] {
        fs::write(&file, content).unwrap();
        refused(command(&["report"]).arg(&file), &["not a skillspy recording", "skillspy record"]);
    }
}

#[test]
fn a_config_with_a_typo() {
    let config = tempfile::NamedTempFile::new().unwrap();
    fs::write(&config, "\u{feff}# Ours\r\nprivate_tool = ['me']\r\n").unwrap();
    for arguments in [&["report", "any.spy"][..], &["record", "--pid", "0", "-o", "/dev/null"]] {
        refused(
            command(arguments).arg("--config").arg(config.path()),
            &["line 2", "`private_tools`"],
        );
    }
}
