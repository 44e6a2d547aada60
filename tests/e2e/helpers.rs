//! `ps`, `doctor`, the completions, the manual page and progress.

use serde_json::{Value, json};
use skillspy_tests::{
    client::{Client, bearer_jwt},
    contained, fixture, node,
    server::Server,
    skillspy::{binary, command, format_1, items, stdout_of},
    terminal::Terminal,
};
use std::process::Command;

fn shell(script: &str) -> String {
    stdout_of(Command::new("bash").args(["-ec", script]).arg(binary()))
}

/// In a PID namespace of its own, where it sees no one else's processes.
#[test]
fn ps_lists_node_processes_with_what_can_be_traced_and_no_secrets() {
    let script = r#"
        "$0" ps
        sleep 60 &
        read -r port < <("$1" "$3" --key planted-0123456789 2>&1)
        read -r _ < <("$2" -e 'process.title = "renamed"; console.log(); setInterval(() => {}, 1000)')
        echo "$port"; "$0" ps --format json; "$0" ps"#;
    let output = stdout_of(contained(script).args([node("24"), node("18"), fixture("basic.mjs")]));
    let lines: Vec<&str> = output.lines().collect();
    assert!(lines[0].starts_with("No Node process") && !output.contains("planted"), "{output}");
    let listing: Value = serde_json::from_str(lines[2]).unwrap();
    let [new, old] = items(&listing, "processes") else { panic!("{output}") };
    assert_eq!(
        json!([new["traceable"], new["ports"].to_string(), new["user"], old["traceable"]]),
        json!([true, format!("[{}]", lines[1]), "root", false])
    );
    assert!(
        ["24.", lines[1], "yes", "basic.mjs --key [redacted]"]
            .iter()
            .all(|word| lines[4].contains(word)),
        "{output}"
    );
    assert!(
        lines[5].contains(" no ") && lines[7].contains(&skillspy_tests::majors_in_words()),
        "{output}"
    );
}

#[test]
fn doctor_says_what_works_and_the_fix_for_what_does_not() {
    let server = Server::start("24", "basic.mjs", &[]);
    let sleeper = skillspy_tests::Process(Command::new("sleep").arg("60").spawn().unwrap());
    let examine = |command: &mut Command, status: i32, words: &[&str]| {
        let output = command.output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert_eq!(output.status.code(), Some(status), "{text}");
        assert!(
            text.lines().any(|line| words.iter().all(|word| line.contains(word))),
            "{words:?} in {text}"
        );
    };
    examine(&mut command(&["doctor"]), 0, &["ok", "Uprobes", "µs"]);
    examine(
        &mut command(&["doctor", "--pid", &server.pid().to_string(), "--listen", "0"]),
        0,
        &["ok", "Heap", "application's state"],
    );
    examine(
        command(&["doctor"]).env("SKILLSPY_NO_UPROBE_MULTI", "1"),
        0,
        &["limited", "Linux 6.6"],
    );
    examine(
        &mut command(&["doctor", "--pid", &sleeper.0.id().to_string()]),
        2,
        &["FAILS", "not Node.js"],
    );
    let mut unprivileged = Command::new("setpriv");
    unprivileged.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(binary()).arg("doctor");
    examine(&mut unprivileged, 2, &["FAILS", "CAP_BPF", "sudo"]);
}

#[test]
fn doctor_counts_the_values_of_each_field_and_shows_none() {
    let server = Server::start("24", "basic.mjs", &[]);
    let mut clients =
        [("ann", "north"), ("ben", "north"), ("cyd", "south")].map(|(name, region)| {
            let token =
                bearer_jwt(&json!({ "email": format!("{name}@planted.test"), "iat": name }));
            Client::connect(
                server.port,
                &[("Authorization", &token), ("X-Region", &format!("planted-{region}"))],
            )
            .initialized()
        });
    let mut doctor = command(&["doctor", "--pid", &server.pid().to_string(), "--listen", "1s"]);
    let text = std::thread::scope(|scope| {
        let doctor = scope.spawn(|| stdout_of(&mut doctor));
        while !doctor.is_finished() {
            clients.iter_mut().for_each(|client| {
                drop(client.call("wait", json!({ "ms": 5, "account": { "id": "planted" } })))
            });
        }
        doctor.join().unwrap()
    });
    let count = |field| {
        text.lines().find_map(|line| line.trim().strip_prefix(field)?.split_whitespace().next())
    };
    assert_eq!(
        [
            "jwt:email",
            "header:authorization",
            "header:x-region",
            "arg:account.id",
            "jwt:iat",
            "arg:ms"
        ]
        .map(count),
        [Some("3"), Some("3"), Some("2"), Some("1"), None, None],
        "{text}"
    );
    assert!(
        text.contains("3 users by credential")
            && !text.contains("planted")
            && server.breakpoints().is_empty(),
        "{text}"
    );
}

#[test]
fn bash_completes_commands_and_formats() {
    let complete = r#"source <("$0" completions bash)
        COMP_WORDS=(skillspy vi); COMP_CWORD=1; _skillspy skillspy vi skillspy; echo "${COMPREPLY[@]}"
        COMP_WORDS=(skillspy report --format p); COMP_CWORD=3; _skillspy skillspy p --format; echo "${COMPREPLY[@]}""#;
    assert_eq!(shell(complete), "view\nperfetto pprof\n");
    assert!(shell(r#""$0" completions zsh; "$0" completions fish"#).contains("#compdef skillspy"));
}

#[test]
fn man_renders_the_page_with_every_command() {
    let page = shell(r#""$0" man | LC_ALL=C man --warnings -l - 2>&1"#);
    assert!(!page.contains("warning"), "{page}");
    for text in
        ["\nTOP\n", "\nREPORT\n", "\nDOCTOR\n", "skillspy record", "--pseudonymize", "EXIT STATUS"]
    {
        assert!(page.contains(text), "{text} in {page}");
    }
}

#[test]
fn a_slow_read_shows_progress_and_then_clears_it() {
    let (file, skillspy) = (format_1(), binary());
    let slowly =
        format!("(head -c 9999 {0}; read line </dev/tty; tail -c +10000 {0})", file.display());
    let terminal =
        Terminal::run(&format!("{slowly} | {} report /dev/stdin -o /dev/null", skillspy.display()));
    terminal.expect(&["reading the recording"]);
    terminal.press("C-d");
    terminal.expect(&["exit status 0"]);
    assert!(!terminal.screen().contains("reading"));
}
