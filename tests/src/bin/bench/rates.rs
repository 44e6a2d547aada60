//! A server with a core to itself and calls that arrive at random, under default flags.

use crate::rig::{ROUND, Rig, ahead_of_the_tracer, median, quantile, table};
use skillspy_tests::{load::Load, server::Server, skillspy::Recorder};
use std::thread;

const TOOLS: [&str; 2] = ["echo", "work"];
const ROUNDS: usize = 3;
const RATES: [u32; 7] = [50, 100, 150, 200, 250, 350, 500];

/// Also warms the server up.
fn saturated_rate(server: &Server, tool: &'static str) -> f64 {
    let load = Load::saturating(server, tool);
    thread::sleep(ROUND / 2);
    let before = load.served();
    thread::sleep(ROUND / 2);
    let rate = (load.served() - before) as f64 / (ROUND / 2).as_secs_f64();
    load.stop();
    rate
}

/// The server is its own twin, traced and not in turns: on one core at once, an untraced twin would
/// be held up by the other's probes.
pub fn latency() {
    let rig = Rig::new();
    table(&["Tool", "Half load", "Untraced p50", "Traced", "Untraced p99", "Traced"]);
    for tool in TOOLS {
        let server = rig.server(&[]);
        let rate = saturated_rate(&server, tool) / 2.0;
        let load = ahead_of_the_tracer(|| Load::at_rate(&server, tool, rate));
        let measure = || {
            load.take_latencies();
            thread::sleep(ROUND);
            load.take_latencies()
        };
        thread::sleep(ROUND / 2);
        let (mut untraced, mut traced) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            untraced.push(measure());
            let recorder = Recorder::start(server.pid(), &[]);
            traced.push(measure());
            recorder.stop();
        }
        load.stop();
        let cells = |share| {
            let [untraced, traced] = [&untraced, &traced].map(|rounds| {
                median(rounds.iter().map(|round| quantile(round.clone(), share)).collect())
            });
            format!("{:.2} ms | **{:.2}×**", 1e3 * untraced, traced / untraced)
        };
        println!("| `{tool}` | {rate:.0} a second | {} | {} |", cells(0.5), cells(0.99));
    }
}

pub fn followed() {
    let rig = Rig::new();
    table(&["Tool", "Requests a second: followed throughout (cost)"]);
    for tool in TOOLS {
        let server = rig.server(&[]);
        saturated_rate(&server, tool);
        let mut cells = Vec::new();
        for rate in RATES {
            let recorder = Recorder::start(server.pid(), &[]);
            let load = Load::at_rate(&server, tool, rate.into());
            thread::sleep(2 * ROUND);
            load.stop();
            let coverage = recorder.stop().json()["coverage"].take();
            let [share, cost] =
                ["attributed_share", "overhead_share"].map(|key| coverage[key].as_f64().unwrap());
            cells.push(format!("{rate}: {:.1}% ({:.1}%)", 100.0 * share, 100.0 * cost));
            if share < 0.99 {
                break;
            }
        }
        println!("| `{tool}` | {} |", cells.join(", "));
    }
}
