//! `ps`, `doctor`, the completions, the manual page and progress.

use serde_json::{Value, json};
use skillspy_tests::{
    fixture, node,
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
    let mut inside = Command::new("unshare");
    inside.args(["--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-ec", script]);
    let output = stdout_of(inside.args([binary(), node("24"), node("18"), fixture("basic.mjs")]));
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
    assert!(lines[5].contains(" no ") && lines[7].contains("20, 22, 24 or 26"), "{output}");
}

#[test]
fn doctor_says_what_works_and_the_fix_for_what_does_not() {
    let server = Server::start("24", "basic.mjs", &[]);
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
        &mut command(&["doctor", "--pid", &server.pid().to_string()]),
        0,
        &["ok", "Heap", "application's state"],
    );
    examine(
        command(&["doctor"]).env("SKILLSPY_NO_UPROBE_MULTI", "1"),
        0,
        &["limited", "Linux 6.6"],
    );
    examine(
        &mut command(&["doctor", "--pid", &std::process::id().to_string()]),
        2,
        &["FAILS", "not Node.js"],
    );
    let mut unprivileged = Command::new("setpriv");
    unprivileged.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(binary()).arg("doctor");
    examine(&mut unprivileged, 2, &["FAILS", "CAP_BPF", "sudo"]);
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
