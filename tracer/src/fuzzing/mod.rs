//! What the targets in `fuzz/` call: each takes any bytes through a reader of untrusted input.

mod databases;
mod heap;
mod recording;
mod wire;

pub use databases::databases;
pub use heap::HeapFuzzer;
pub use recording::recording;
pub use wire::wire;

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    fn seeds(target: &str) -> Vec<Vec<u8>> {
        let folder = format!("{}/../fuzz/seeds/{target}", env!("CARGO_MANIFEST_DIR"));
        fs::read_dir(folder)
            .unwrap()
            .map(|entry| fs::read(entry.unwrap().path()).unwrap())
            .collect()
    }

    #[test]
    fn each_wire_seed_gets_as_far_as_a_reply() {
        let replies = Vec::from_iter(seeds("wire").iter().map(|seed| wire(seed)));
        assert!(!replies.is_empty() && !replies.contains(&0), "{replies:?}");
    }

    #[test]
    fn each_database_seed_has_calls() {
        let calls = Vec::from_iter(seeds("databases").iter().map(|seed| databases(seed)));
        assert!(!calls.is_empty() && !calls.contains(&0), "{calls:?}");
    }

    #[test]
    fn each_recording_seed_has_events() {
        let events = Vec::from_iter(seeds("recording").iter().map(|seed| recording(seed)));
        assert!(!events.is_empty() && !events.contains(&0), "{events:?}");
    }

    #[test]
    #[ignore = "needs Node or root: run `cargo xtask test`"]
    fn the_undamaged_heap_has_state() {
        let node = format!("{}/../target/nodes/24", env!("CARGO_MANIFEST_DIR"));
        let mut heap = HeapFuzzer::start(node.as_ref());
        assert!(heap.run(&[]) > 10);
    }
}
