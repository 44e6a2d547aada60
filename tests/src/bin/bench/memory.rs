//! The tracer's memory beside a saturated server.

use crate::rig::{Rig, number_after, proportional_megabytes, resident_megabytes, table};
use skillspy_tests::{load::Load, skillspy::Recorder};
use std::{collections::BTreeMap, fs, thread, time::Duration};

const MINUTES: [u64; 4] = [1, 2, 5, 10];

pub fn map_megabytes(pid: u32) -> f64 {
    let infos = fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap();
    let infos = infos.filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok());
    let maps: BTreeMap<u64, u64> = infos
        .filter_map(|info| number_after(&info, "map_id:").zip(number_after(&info, "memlock:")))
        .collect();
    maps.values().sum::<u64>() as f64 / 1e6
}

pub fn run() {
    let server = Rig::new().server(&[]);
    let recorder = Recorder::start(server.pid(), &[]);
    let (load, tracer) = (Load::saturating(&server, "echo"), recorder.process.0.id());
    table(&["After", "Requests", "PSS", "Of the server's", "BPF maps, with the ring"]);
    let mut elapsed = 0;
    for minutes in MINUTES {
        thread::sleep(Duration::from_secs(
            60 * (minutes - std::mem::replace(&mut elapsed, minutes)),
        ));
        let (own, servers) =
            (proportional_megabytes(tracer), resident_megabytes(server.pid(), "VmHWM:"));
        let (served, maps) = (load.served(), map_megabytes(tracer));
        println!(
            "| {minutes} min | {served} | **{own:.0} MB** | {:.2}× | {maps:.0} MB |",
            own / servers
        );
    }
    load.stop();
    println!(
        "\n{}",
        recorder.stop().messages.split(". Read").next().unwrap().lines().last().unwrap()
    );
}
