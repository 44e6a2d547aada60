//! The agent's memory for each process that it traces.

use crate::{
    memory::map_megabytes,
    rig::{cpu_seconds, proportional_megabytes, resident_megabytes, table},
};
use serde_json::json;
use skillspy_tests::host::{Host, child_of};
use std::{thread, time::Duration};

const PROCESSES: usize = 20;
/// Surveys and censuses go on for a while after the last call.
const SETTLING: Duration = Duration::from_secs(60);
const AT_REST: Duration = Duration::from_secs(15);

pub fn run() {
    table(&[
        "Flags",
        "With one",
        "With twenty",
        "For each added one",
        "Of a server's RSS",
        "BPF maps for each",
        "CPU for each, at rest",
    ]);
    for flags in [&[][..], &["--no-probes"]] {
        let host = Host::start();
        let (agent, mut servers) =
            (host.agent(&[&["--command", "skill.cjs"], flags].concat()), Vec::new());
        let [one, all] = [(1, AT_REST), (PROCESSES, SETTLING)].map(|(count, pause)| {
            servers.resize_with(count, || host.server("bench/skill.cjs", &[]));
            agent.await_lines("tracing process", count);
            for mut client in
                servers.iter().flat_map(|server| ["alice", "bob"].map(|user| server.client(user)))
            {
                let text = || format!("message {:016x}", fastrand::u64(..));
                (0..100).for_each(|_| drop(client.call("echo", json!({ "text": text() }))));
            }
            thread::sleep(pause);
            proportional_megabytes(agent.pid())
        });
        let before = cpu_seconds(agent.pid());
        thread::sleep(AT_REST);
        let cpu =
            100.0 * (cpu_seconds(agent.pid()) - before) / AT_REST.as_secs_f64() / PROCESSES as f64;
        let (each, maps) =
            ((all - one) / (PROCESSES - 1) as f64, map_megabytes(agent.pid()) / PROCESSES as f64);
        let share = each / resident_megabytes(child_of(servers[0].pid()), "VmRSS:");
        println!(
            "| {} | {one:.0} MB | {all:.0} MB | **{each:.1} MB** | {share:.2}× | {maps:.1} MB | {cpu:.1}% |",
            flags.join(" ")
        );
    }
}
