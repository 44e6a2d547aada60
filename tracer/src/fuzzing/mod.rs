//! What the targets in `fuzz/` call: each takes any bytes through a reader of untrusted input.

mod heap;
mod recording;
mod wire;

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
    fn the_seeds_get_deep_into_their_readers() {
        assert!(seeds("wire").iter().all(|seed| wire(seed) > 0));
        assert!(seeds("recording").iter().all(|seed| recording(seed) > 0));
        let node = format!("{}/../target/nodes/24", env!("CARGO_MANIFEST_DIR"));
        let mut heap = HeapFuzzer::start(node.as_ref());
        assert!(heap.run(&[]) > 10);
    }
}
