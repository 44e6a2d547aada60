//! The terminal UI, in tmux: live, and on a recording.

use crate::traffic::{self, Crowd, Login, USERS};
use rustix::process::{Pid, Signal, kill_process};
use skillspy_tests::{
    server::Server,
    skillspy::{Recording, binary, check, format_1},
    terminal::Terminal,
    wait_for,
};
use std::{fs, sync::atomic::Ordering, thread};

fn view_command() -> String {
    format!("{} view {}", binary().display(), format_1().display())
}

/// Lets the users go, also when a check fails.
struct Closing<'a>(&'a Crowd);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.is_leaving.store(true, Ordering::Relaxed);
    }
}

#[test]
fn top_shows_each_view_of_a_leaking_server_and_saves_its_report() {
    let upstream = Server::start("24", "faults/upstream.mjs", &[]);
    let environment = [("UPSTREAM", &*upstream.port.to_string()), ("MEMBERS", &USERS.join(","))];
    let (server, folder) =
        (Server::start("24", "faults/travel.mjs", &environment), tempfile::tempdir().unwrap());
    let top = format!(
        "cd {}; {} top --budget 100 --pid {}",
        folder.path().display(),
        binary().display(),
        server.pid()
    );
    let terminal = Terminal::run(&top);
    terminal.expect(&["Too little seen to tell"]);
    let mut crowd = Crowd::default();
    crowd.pauses_ms = 5..35;
    thread::scope(|scope| {
        scope.spawn(|| crowd.visit(server.port, Login::Jwt, traffic::travel));
        let _closing = Closing(&crowd);
        for (keys, name) in [
            ("/ c u r r e n t U Enter", "findings"),
            ("Enter", "evidence"),
            ("Tab s", "users"),
            ("Enter / w h o a m i Space o k Enter", "requests"),
            ("Enter", "trace"),
            ("4", "timeline"),
            ("Tab / h i s t o r y Space t r a v e l Enter", "state"),
            ("Tab / B o o k i n g Enter", "random"),
            ("Tab m / a l i c e Space B o o k i n g Enter j j Enter", "flamegraph"),
            ("Tab", "coverage"),
        ] {
            terminal.press_all(keys);
            terminal.expect_outline(&format!("live/{name}"));
            if name == "trace" {
                // The steps come below the neighbours and the waits, whose numbers vary.
                terminal.scroll_to(&["+0 µs  arrives"]);
                terminal.scroll_to(&["runs for ", ", with ", " of CPU"]);
            }
        }

        let figures = || terminal.screen().lines().nth(1).unwrap().to_owned();
        terminal.press("p");
        terminal.expect(&["skillspy", "paused"]);
        let (paused, calls) = (figures(), crowd.secrets.lock().unwrap().len());
        wait_for("more traffic", || {
            (crowd.secrets.lock().unwrap().len() > calls + 100).then_some(())
        });
        assert_eq!(figures(), paused);
        terminal.press("p");
        wait_for("the figures to move", || (figures() != paused).then_some(()));
    });

    terminal.press("w");
    terminal.expect(&["Saved skillspy-", ".html"]);
    terminal.press("q");
    terminal.expect(&["exit status 0"]);
    assert!(server.breakpoints().is_empty());
    let report = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    let shown = check("browse.mjs", &[&report]);
    assert!(
        ["Data is crossing", "currentUser = user;", "makeBookingId"]
            .iter()
            .all(|text| shown.contains(text))
    );
}

/// The unit tests of `views` draw every page. This sends each kind of key through a real terminal.
#[test]
fn view_answers_keys_and_changes_of_size() {
    let terminal = Terminal::run(&view_command());
    terminal.expect(&["skillspy", "recording"]);
    for (keys, name) in [
        ("", "findings"),
        ("j j Down Enter", "evidence"),
        ("e PgDn", "evidence-expanded"),
        ("t", "leak"),
        ("Enter", "trace"),
        ("Tab", "users"),
        ("Enter s s s s s", "slowest-requests"),
        ("Right / b o b Space p a y Enter r", "filtered-requests"),
        ("1 BSpace BSpace BSpace g", "findings"),
    ] {
        terminal.press_all(keys);
        terminal.expect_snapshot(name);
    }
    for (width, height, name) in
        [(132, 36, "wide"), (48, 14, "narrow"), (20, 5, "too-small"), (80, 24, "findings")]
    {
        terminal.resize(width, height);
        terminal.expect_snapshot(name);
    }
}

#[test]
fn a_terminal_that_has_no_size_is_taken_for_80_by_24() {
    Terminal::run(&format!("stty rows 0 cols 0; {}", view_command())).expect_snapshot("findings");
}

#[test]
fn no_color_leaves_weights_and_no_colours() {
    for (setting, has_colours) in [("NO_COLOR=", true), ("NO_COLOR=1", false)] {
        let terminal = Terminal::run(&format!("{setting} {}", view_command()));
        terminal.expect(&["critical"]);
        terminal.press("7");
        terminal.expect(&["CPU: ", "samples"]);
        let screen = terminal.screen_with_styles();
        let codes = screen
            .split("\x1b[")
            .skip(1)
            .flat_map(|rest| rest.split('m').next().unwrap().split(';'));
        let codes: Vec<u8> = codes.filter_map(|code| code.parse().ok()).collect();
        assert!(codes.contains(&7));
        assert_eq!(
            codes.iter().any(|code| matches!(code, 30..=38 | 40..=48 | 90..=107)),
            has_colours
        );
    }
}

#[test]
fn every_way_out_gives_the_terminal_back() {
    let server = Server::start("24", "basic.mjs", &[]);
    let top = format!("{} top --pid {}", binary().display(), server.pid());
    let signals = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT].map(Err);
    for (command, way) in [Ok("q"), Ok("C-c")]
        .into_iter()
        .chain(signals)
        .flat_map(|way| [(view_command(), way), (top.clone(), way)])
    {
        let terminal =
            Terminal::run(&format!("before=$(stty -g); {command} && test $before = $(stty -g)"));
        terminal.expect(&["q quit"]);
        wait_for("the cursor to go", || {
            (terminal.ask("#{alternate_on} #{cursor_flag}") == "1 0").then_some(())
        });
        let shell = terminal.ask("#{pane_pid}");
        let child = fs::read_to_string(format!("/proc/{shell}/task/{shell}/children")).unwrap();
        match way {
            Ok(key) => terminal.press(key),
            Err(signal) => {
                kill_process(Pid::from_raw(child.trim().parse().unwrap()).unwrap(), signal).unwrap()
            }
        }
        terminal.expect(&["exit status 0"]);
        assert_eq!(terminal.ask("#{alternate_on} #{cursor_flag}"), "0 1", "{way:?}");
    }
}

#[test]
fn a_dropped_connection_ends_the_trace_and_completes_its_recording() {
    let server = Server::start("24", "basic.mjs", &[]);
    // With `setsid`, no signal tells of it.
    for wrapper in ["", "setsid -w"] {
        let recording = Recording::of("");
        let top = format!(
            "{} top --pid {} -o {}",
            binary().display(),
            server.pid(),
            recording.path().display()
        );
        let terminal = Terminal::run(&format!("{wrapper} {top}"));
        terminal.expect(&["0 requests", "cost 0."]);
        drop(terminal);
        wait_for("the recording to end", || {
            (!recording.report("text").contains("cut off")).then_some(())
        });
        assert!(server.breakpoints().is_empty());
    }
}

#[test]
fn names_from_the_target_cannot_steer_the_terminal() {
    let recording = Recording::of(
        Recording::format_1().decompressed().replace("dave", r"\u001b[2J\u001b]0;x\u0007"),
    );
    let terminal =
        Terminal::run(&format!("{} view {}", binary().display(), recording.path().display()));
    for key in ["1", "Enter", "2", "Enter", "Enter", "3", "4", "5", "7"] {
        terminal.press(key);
        terminal.expect(&[r"\u{1b}[2J"]);
    }
    assert_ne!(terminal.ask("#{pane_title}"), "x");
}

#[test]
fn the_demo_replays_for_a_user_with_no_privileges() {
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("skillspy");
    let setup = format!(
        "chmod 755 {} && cp {} {}",
        folder.path().display(),
        binary().display(),
        copy.display()
    );
    let replay = format!(
        "setpriv --reuid 65534 --regid 65534 --clear-groups {} demo --replay",
        copy.display()
    );
    let terminal =
        Terminal::run(&format!("{setup} && {replay} && {replay} | grep -c SA-SKL-SESS-001"));
    terminal.expect(&["skillspy", "replay"]);
    terminal.expect(&["Data is crossing between users"]);
    terminal.press("q");
    terminal.expect(&["exit status 0"]);
}
