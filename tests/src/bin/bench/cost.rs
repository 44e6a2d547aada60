//! CPU for each request, on twin servers that share one core and are saturated at the same time.

use crate::rig::{HALF_THE_DEFAULT, ROUND, Rig, cpu_seconds, mean, table};
use serde_json::Value;
use skillspy_tests::{
    load::{CLIENTS, Load},
    server::Server,
    skillspy::{Recorder, items},
};
use std::thread;

const OPEN_TELEMETRY: &[&str] =
    &["--require", "@opentelemetry/auto-instrumentations-node/register"];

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
    served: f64,
    report: Value,
}

/// Returns each server's CPU seconds and the calls that it served.
fn saturate(servers: [&Server; 2], tool: &'static str) -> [(f64, f64); 2] {
    let before = servers.map(|server| cpu_seconds(server.pid()));
    let loads = servers.map(|server| Load::saturating(server, tool));
    thread::sleep(ROUND);
    let served = loads.map(|load| thread::spawn(|| load.stop())).map(|calls| calls.join().unwrap());
    [0, 1].map(|twin| (cpu_seconds(servers[twin].pid()) - before[twin], served[twin].len() as f64))
}

fn round(untraced: &Server, treated: &Server, tool: &'static str, flags: Option<&[&str]>) -> Round {
    let recorder = flags.map(|flags| Recorder::start(treated.pid(), flags));
    let own_seconds = |recorder: &Recorder| cpu_seconds(recorder.process.0.id());
    let own_before = recorder.as_ref().map_or(0.0, own_seconds);
    let [(plain_seconds, plain_served), (seconds, served)] = saturate([untraced, treated], tool);
    let untraced_seconds = plain_seconds / plain_served;
    let traced = recorder.map(|recorder| Traced {
        own_share: (own_seconds(&recorder) - own_before) / seconds,
        measured_overhead: (seconds - served * untraced_seconds) / ROUND.as_secs_f64(),
        // Each client begins with an `initialize`.
        served: served + CLIENTS as f64,
        report: recorder.stop().json(),
    });
    Round { untraced_seconds, ratio: seconds / served / untraced_seconds, traced }
}

/// Two pairs of twins, of two rounds each. Where the twins are alike, they swap roles.
fn rounds(rig: &Rig, tool: &'static str, treatment: &Treatment) -> Vec<Round> {
    let of_a_pair = |_| {
        let (node_flags, flags) = match *treatment {
            Treatment::Skillspy(flags) => (&[][..], Some(flags)),
            Treatment::NodeFlags(flags) => (flags, None),
        };
        let twins = [rig.server(&[]), rig.server(node_flags)];
        saturate([&twins[0], &twins[1]], tool);
        let second = usize::from(node_flags.is_empty());
        [0, second].map(|plain| round(&twins[plain], &twins[1 - plain], tool, flags))
    };
    (0..2).flat_map(of_a_pair).collect()
}

fn print(name: &str, rounds: &[Round]) {
    let ratios = || rounds.iter().map(|round| round.ratio);
    let (ratio, least, most) = (
        mean(ratios().map(f64::ln)).exp(),
        ratios().fold(f64::MAX, f64::min),
        ratios().fold(0.0, f64::max),
    );
    let untraced = 1e6 * mean(rounds.iter().map(|round| round.untraced_seconds));
    print!("| {name} | {untraced:.0} µs | **{ratio:.3}×** ({least:.2} to {most:.2}) |");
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
        percent(&|traced| traced.report["coverage"]["overhead_share"].as_f64().unwrap_or(0.0)),
        percent(&|traced| items(&traced.report, "requests").len() as f64 / traced.served),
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
