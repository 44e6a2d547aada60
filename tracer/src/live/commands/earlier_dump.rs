//! `dump --since`: an earlier dump, as the events that would have led to it.

use anyhow::{Context, Result, anyhow, ensure};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use skillspy_event::{
    Event, Header, Kind, Nanos, TargetInfo,
    memory::{HeapHistogram, MemoryBreakdown},
};
use std::{collections::VecDeque, fs::File, io::Read, path::Path, time::UNIX_EPOCH};

/// A larger file is most likely the wrong file.
const MAX_BYTES: u64 = 64 << 20;

/// The parts of a JSON dump that a comparison needs.
#[derive(Deserialize)]
pub struct EarlierDump {
    target: TargetInfo,
    state: Vec<State>,
    memory: Memory,
}

#[derive(Deserialize)]
struct State {
    path: String,
    file: String,
    worker: Option<u32>,
    kind: Kind,
    size_last: u64,
}

#[derive(Deserialize)]
struct Memory {
    #[serde(flatten)]
    breakdown: MemoryBreakdown,
    at_unix_ms: Option<u64>,
    #[serde(rename = "census")]
    histogram: Option<HeapHistogram>,
}

impl EarlierDump {
    pub fn read(path: &Path) -> Result<Self> {
        let shown = path.display();
        let mut bytes = Vec::new();
        let file = File::open(path)
            .and_then(|file| (&file).take(MAX_BYTES + 1).read_to_end(&mut bytes).map(|_| file));
        let file = file.map_err(|error| {
            anyhow!("cannot read {shown}: {error}. Check the path given to --since")
        })?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "{shown} is larger than 64 MiB. Is it a dump?");
        // The parser's own message would quote the file.
        let parsed =
            serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes)).ok();
        let mut earlier: Self = parsed.with_context(|| {
            format!("{shown} is not a dump in JSON. Make one with `skillspy dump --format json`")
        })?;
        // A dump in an older format does not say when it was made.
        let written = file.metadata()?.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        earlier.memory.at_unix_ms.get_or_insert(written.as_millis() as u64);
        Ok(earlier)
    }

    /// Makes the header start when this was dumped, and returns how long ago that is.
    pub fn backdate(&self, header: &mut Header) -> Result<Nanos> {
        let (then, now) = (self.target.pid, header.target.pid);
        ensure!(
            then == now,
            "the earlier dump is of process {then}, and this is {now}. Give --since a dump of this process"
        );
        let started_unix_ms = self.memory.at_unix_ms.unwrap_or(0);
        let elapsed_ms = header
            .started_unix_ms
            .checked_sub(started_unix_ms)
            .context("the earlier dump is from the future. Check this machine's clock")?;
        header.started_unix_ms = started_unix_ms;
        Ok(elapsed_ms.max(1).saturating_mul(1_000_000))
    }

    /// Adds the earlier sizes, at time 0, to the events of a new dump.
    pub fn merge_into(self, later: Vec<Event>) -> Vec<Event> {
        let mut sizes: FxHashMap<_, VecDeque<_>> = FxHashMap::default();
        for State { path, file, worker, kind, size_last } in self.state {
            sizes.entry((path, file, worker)).or_default().push_back((kind, size_last));
        }
        let mut events = vec![Event::MemoryBreakdown(
            MemoryBreakdown { at_ns: 0, ..self.memory.breakdown }.into(),
        )];
        events.extend(
            self.memory.histogram.map(|histogram| {
                Event::HeapHistogram(HeapHistogram { at_ns: 0, ..histogram }.into())
            }),
        );
        for event in later {
            let then = match &event {
                Event::Place(place) => {
                    let known =
                        sizes.get_mut(&(place.path.clone(), place.file.to_string(), place.worker));
                    // Several places with one name cannot be told apart.
                    let sole = known.filter(|known| known.len() == 1).and_then(VecDeque::pop_front);
                    sole.map(|(kind, size)| Event::Size {
                        place: place.id,
                        at_ns: 0,
                        kind,
                        size,
                        cap: None,
                    })
                }
                _ => None,
            };
            events.push(event);
            events.extend(then);
        }
        events
    }
}
