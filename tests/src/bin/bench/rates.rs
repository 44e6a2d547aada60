//! A server with a core to itself and calls that arrive at random, under default flags.

use crate::rig::{ROUND, Rig, median, quantile, table};
use skillspy_tests::{load::Load, server::Server, skillspy::Recorder};
use std::{thread, time::Duration};

const TOOLS: [&str; 2] = ["echo", "work"];
const ROUNDS: usize = 3;
const RATES: [u32; 8] = [50, 75, 100, 150, 200, 250, 350, 500];

fn latencies(load: Load, length: Duration) -> Vec<f64> {
    thread::sleep(length);
    load.stop().iter().map(Duration::as_secs_f64).collect()
}

/// Also warms the server up.
fn saturated_rate(server: &Server, tool: &'static str) -> f64 {
    latencies(Load::saturating(server, tool), ROUND / 2);
    latencies(Load::saturating(server, tool), ROUND / 2).len() as f64 / (ROUND / 2).as_secs_f64()
}

/// The twins take turns: on one core at once, each would be held up by the other's probes.
pub fn latency() {
    let rig = Rig::new();
    table(&["Tool", "Half load", "Untraced p50", "Traced", "Untraced p99", "Traced"]);
    for tool in TOOLS {
        let twins = [rig.server(&[]), rig.server(&[])];
        let rate = twins.iter().map(|twin| saturated_rate(twin, tool)).sum::<f64>() / 4.0;
        let measure = |server| latencies(Load::at_rate(server, tool, rate), ROUND);
        let (mut untraced, mut traced) = (Vec::new(), Vec::new());
        for round in 0..ROUNDS {
            untraced.push(measure(&twins[round % 2]));
            let _recorder = Recorder::start(twins[1 - round % 2].pid(), &[]);
            traced.push(measure(&twins[1 - round % 2]));
        }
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
    table(&["Tool", "Requests a second: followed throughout"]);
    for tool in TOOLS {
        let server = rig.server(&[]);
        saturated_rate(&server, tool);
        let mut cells = Vec::new();
        for rate in RATES {
            let recorder = Recorder::start(server.pid(), &[]);
            latencies(Load::at_rate(&server, tool, rate.into()), 2 * ROUND);
            let share = recorder.stop().json()["coverage"]["attributed_share"].as_f64().unwrap();
            cells.push(format!("{rate}: {:.1}%", 100.0 * share));
            if share < 0.99 {
                break;
            }
        }
        println!("| `{tool}` | {} |", cells.join(", "));
    }
}
