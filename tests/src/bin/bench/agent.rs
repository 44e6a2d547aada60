//! The agent's memory for each process that it traces.

use crate::{
    memory::map_megabytes,
    rig::{cpu_seconds, resident_megabytes, table},
};
use serde_json::json;
use skillspy_tests::host::{Host, child_of};
use std::{thread, time::Duration};

const COUNTS: [usize; 3] = [1, 10, 20];
const SETTLING: Duration = Duration::from_secs(20);

pub fn run() {
    table(&[
        "Flags",
        "Processes",
        "RSS",
        "For each added one",
        "Of a server's",
        "BPF maps for each",
        "CPU at rest, of a core",
    ]);
    for flags in [&[][..], &["--no-probes"]] {
        let host = Host::start();
        let (agent, mut servers, mut alone) =
            (host.agent(&[&["--command", "skill.cjs"], flags].concat()), Vec::new(), None);
        for count in COUNTS {
            servers.resize_with(count, || host.server("bench/skill.cjs", &[]));
            agent.await_lines("tracing process", count);
            for (server, user) in
                servers.iter().flat_map(|server| [(server, "alice"), (server, "bob")])
            {
                let mut client = server.client(user);
                (0..100).for_each(|_| {
                    drop(client.call(
                        "echo",
                        json!({ "text": format!("message {:016x}", fastrand::u64(..)) }),
                    ))
                });
            }
            thread::sleep(SETTLING / 2);
            let before = cpu_seconds(agent.pid());
            thread::sleep(SETTLING / 2);
            let (cpu, resident) = (
                (cpu_seconds(agent.pid()) - before) / (SETTLING / 2).as_secs_f64(),
                resident_megabytes(agent.pid(), "VmRSS:"),
            );
            let each = (resident - *alone.get_or_insert(resident)) / (count - 1).max(1) as f64;
            let (server, maps) = (
                resident_megabytes(child_of(servers[0].pid()), "VmRSS:"),
                map_megabytes(agent.pid()) / count as f64,
            );
            println!(
                "| {} | {count} | {resident:.0} MB | **{each:.1} MB** | {:.2}× | {maps:.1} MB | {:.1}% |",
                flags.join(" "),
                each / server,
                100.0 * cpu
            );
        }
    }
}
