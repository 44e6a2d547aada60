//! CPU for each request, on twin servers that share one core and are saturated at the same time.

use crate::rig::{HALF_THE_DEFAULT, ROUND, Rig, cpu_seconds, mean, quantile, table, timed};
use serde_json::{Value, json};
use skillspy_tests::{
    client::tool_call,
    load::{Load, seen_share},
    server::Server,
    skillspy::{Recorder, command},
};
use std::{ffi::OsStr, os::unix::fs::FileExt, process::Command, thread, time::Duration};

const OPEN_TELEMETRY: &[&str] =
    &["--require", "@opentelemetry/auto-instrumentations-node/register"];

const PAIRS: usize = 2;
/// Two tracers cannot start at once, so neither's first heap histogram may count in a comparison.
const OPENING: Duration = Duration::from_secs(2);

enum Treatment {
    Skillspy(&'static [&'static str]),
    NodeFlags(&'static [&'static str]),
}

struct Round {
    untraced_seconds: f64,
    ratio: f64,
    traced: Option<Traced>,
}

struct Traced {
    /// The tracer's CPU, as a share of its target's.
    own_share: f64,
    /// Of a core.
    measured_overhead: f64,
    report: Value,
}

struct Twin {
    server: Server,
    load: Load,
}

impl Twin {
    fn start(rig: &Rig, node_flags: &[&str], tool: &'static str) -> Self {
        let server = rig.server(node_flags);
        Self { load: Load::saturating(&server, tool), server }
    }

    /// Its CPU seconds, and the calls that it has served.
    fn read(&self) -> [f64; 2] {
        [cpu_seconds(self.server.pid()), self.load.served() as f64]
    }
}

fn round(untraced: &Twin, treated: &Twin, flags: Option<&[&str]>) -> Round {
    let recorder = flags.map(|flags| Recorder::start(treated.server.pid(), flags));
    let own_seconds = |recorder: &Recorder| cpu_seconds(recorder.process.0.id());
    let own_before = recorder.as_ref().map_or(0.0, own_seconds);
    let before = [untraced.read(), treated.read()];
    thread::sleep(ROUND);
    let after = [untraced.read(), treated.read()];
    let [[plain_seconds, plain_served], [seconds, served]] =
        [0, 1].map(|twin| [0, 1].map(|figure| after[twin][figure] - before[twin][figure]));
    let untraced_seconds = plain_seconds / plain_served;
    let traced = recorder.map(|recorder| Traced {
        own_share: (own_seconds(&recorder) - own_before) / seconds,
        measured_overhead: (seconds - served * untraced_seconds) / ROUND.as_secs_f64(),
        report: recorder.stop().json(),
    });
    Round { untraced_seconds, ratio: seconds / served / untraced_seconds, traced }
}

/// Pairs of twins, of two rounds each. Where the twins are alike, they swap roles.
fn rounds(rig: &Rig, tool: &'static str, treatment: &Treatment) -> Vec<Round> {
    let of_a_pair = |_| {
        let (node_flags, flags) = match *treatment {
            Treatment::Skillspy(flags) => (&[][..], Some(flags)),
            Treatment::NodeFlags(flags) => (flags, None),
        };
        let twins = [&[][..], node_flags].map(|node_flags| Twin::start(rig, node_flags, tool));
        thread::sleep(ROUND);
        let second = usize::from(node_flags.is_empty());
        let rounds = [0, second].map(|plain| round(&twins[plain], &twins[1 - plain], flags));
        twins.into_iter().for_each(|twin| twin.load.stop());
        rounds
    };
    (0..PAIRS).flat_map(of_a_pair).collect()
}

/// The mean is the geometric one.
fn mean_and_range(ratios: impl Iterator<Item = f64> + Clone) -> String {
    format!(
        "**{:.3}×** ({:.2} to {:.2})",
        mean(ratios.clone().map(f64::ln)).exp(),
        ratios.clone().fold(f64::MAX, f64::min),
        ratios.fold(0.0, f64::max),
    )
}

fn print(name: &str, rounds: &[Round]) {
    let ratio = mean_and_range(rounds.iter().map(|round| round.ratio));
    let untraced = 1e6 * mean(rounds.iter().map(|round| round.untraced_seconds));
    print!("| {name} | {untraced:.0} µs | {ratio} |");
    if rounds[0].traced.is_none() {
        return println!(" | | | | |");
    }
    let percent = |figure: &dyn Fn(&Traced) -> f64| {
        100.0 * mean(rounds.iter().flat_map(|round| &round.traced).map(figure))
    };
    let coverage = |traced: &Traced, key: &str| traced.report["coverage"][key].as_f64().unwrap();
    println!(
        " {:.1}% ({:.1}%) | {:.2}% | {} | {:.1}% | {:.0}% |",
        percent(&|traced| traced.measured_overhead),
        percent(&|traced| coverage(traced, "overhead_share")),
        percent(&|traced| seen_share(&traced.report)),
        percent(&|traced| coverage(traced, "lost_events")) / 100.0 * rounds.len() as f64,
        percent(&|traced| coverage(traced, "attributed_share")),
        percent(&|traced| traced.own_share),
    );
}

fn heading(subject: &str) {
    let of_tracer = ["Of a core (as reported)", "Seen", "Lost", "Followed", "Tracer's CPU"];
    table(&[&[subject, "Untraced twin", "CPU a request"][..], &of_tracer].concat());
}

pub fn compare(tool: &'static str) {
    let rig = Rig::new();
    heading(&format!("`{tool}`"));
    for (name, treatment) in [
        ("Untraced again", Treatment::NodeFlags(&[])),
        ("skillspy", Treatment::Skillspy(HALF_THE_DEFAULT)),
        ("skillspy `--budget 100`", Treatment::Skillspy(&["--budget", "100"])),
        ("OpenTelemetry", Treatment::NodeFlags(OPEN_TELEMETRY)),
        ("`--cpu-prof`", Treatment::NodeFlags(&["--cpu-prof"])),
    ] {
        print(name, &rounds(&rig, tool, &treatment));
    }
}

pub fn with_default_flags(rig: &Rig, tool: &'static str) {
    heading(&format!("`{tool}`"));
    print("skillspy", &rounds(rig, tool, &Treatment::Skillspy(HALF_THE_DEFAULT)));
}

/// Traces one twin with this build, and the other with the build that `SKILLSPY_BASELINE` names.
pub fn against_baseline() {
    let Some(baseline) = std::env::var_os("SKILLSPY_BASELINE") else {
        return println!("Set SKILLSPY_BASELINE to another build of skillspy, to compare with it");
    };
    let rig = Rig::new();
    table(&["Flags", "CPU a request, of the baseline's", "Tracer's CPU, of the baseline's"]);
    for (name, flags) in [("Default", HALF_THE_DEFAULT), ("`--budget 100`", &["--budget", "100"])] {
        let of_a_pair = |_| {
            let twins = [(); 2].map(|()| Twin::start(&rig, &[], "echo"));
            thread::sleep(ROUND);
            let [first, second] = &twins;
            let rounds = [[first, second], [second, first]]
                .map(|twins| round_against(&baseline, twins, flags));
            twins.into_iter().for_each(|twin| twin.load.stop());
            rounds
        };
        let rounds = Vec::from_iter((0..PAIRS).flat_map(of_a_pair));
        let [server, tracer] =
            [0, 1].map(|figure| mean_and_range(rounds.iter().map(|round| round[figure])));
        println!("| {name} | {server} | {tracer} |");
    }
}

/// The baseline traces the first twin. Returns the ratios of the servers' CPU a request, and of the
/// tracers'.
fn round_against(baseline: &OsStr, [old, new]: [&Twin; 2], flags: &[&str]) -> [f64; 2] {
    let sides = [(old, Command::new(baseline)), (new, command(&[]))]
        .map(|(twin, tracer)| (twin, Recorder::start_with(tracer, twin.server.pid(), flags)));
    thread::sleep(OPENING);
    let read = || {
        sides.each_ref().map(|(twin, recorder)| {
            let [seconds, served] = twin.read();
            [seconds, cpu_seconds(recorder.process.0.id()), served]
        })
    };
    let before = read();
    thread::sleep(ROUND);
    let after = read();
    let used = |side: usize, figure: usize| after[side][figure] - before[side][figure];
    [0, 1].map(|figure| (used(1, figure) / used(1, 2)) / (used(0, figure) / used(0, 2)))
}

pub fn flood() {
    let rounds = rounds(&Rig::new(), "hot", &Treatment::Skillspy(HALF_THE_DEFAULT));
    heading("`hot`");
    print("skillspy", &rounds);
    let shows = |traced: &Traced| traced.report["random"][0]["function"] == "hot";
    let shown = rounds.iter().flat_map(|round| &round.traced).filter(|traced| shows(traced));
    println!(
        "\nThe loop is the first Math.random site in {} of {} reports",
        shown.count(),
        rounds.len()
    );
}

/// From the start of a hot loop on an idle server until one of the breakpoints has gone.
pub fn flood_removal() {
    let server = Rig::new().server(&[]);
    let mut client = server.client("alice");
    let mut seconds = Vec::new();
    for _ in 0..5 {
        let _recorder = Recorder::start(server.pid(), &[]);
        let (memory, addresses) = (server.memory(), server.breakpoints());
        let is_set = |address: &u64| {
            let mut byte = [0];
            memory.read_exact_at(&mut byte, *address).unwrap();
            byte == [0xcc]
        };
        let call = client.encode(&tool_call(1, "hot", json!({ "text": "x" })).to_string());
        timed(&mut seconds, || {
            client.write(call.as_bytes());
            while addresses.iter().all(is_set) {
                thread::sleep(Duration::from_millis(1));
            }
        });
        client.response();
    }
    println!(
        "Its breakpoint is gone at most {:.0} ms after the call",
        1e3 * quantile(seconds, 0.99)
    );
}
