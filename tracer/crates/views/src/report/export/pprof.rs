//! Stacks as a gzipped pprof profile, with the user and the tool as labels.
//!
//! The messages are those fields of pprof's `profile.proto` that are used.

use crate::report::{
    caveat,
    stacks::{Scope, Stack, wording},
};
use flate2::{Compression, write::GzEncoder};
use prost::Message;
use rustc_hash::FxHashMap;
use skillspy_analysis::{
    model::{Measure, Model, Root},
    words::plain,
};
use std::io::{Result, Write};

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = "12")]
    period: u64,
    #[prost(uint64, repeated, tag = "13")]
    comment: Vec<u64>,
}

#[derive(Clone, Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    kind: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    value: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    label: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(uint64, tag = "1")]
    key: u64,
    #[prost(uint64, tag = "2")]
    text: u64,
}

/// Says that all is named, so that pprof looks for no binary.
#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "5")]
    filename: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(uint32, tag = "2")]
    line: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    filename: u64,
}

const MAPPING: u64 = 1;

#[derive(Default)]
struct Builder<'a> {
    profile: Profile,
    strings: FxHashMap<&'a str, u64>,
    functions: FxHashMap<(u64, u64), u64>,
    locations: FxHashMap<(u64, u32), u64>,
}

impl<'a> Builder<'a> {
    fn string(&mut self, text: &'a str) -> u64 {
        let table = &mut self.profile.string_table;
        *self.strings.entry(text).or_insert_with(|| {
            table.push(plain(text).into_owned());
            table.len() as u64 - 1
        })
    }

    fn value_type(&mut self, kind: &'a str, unit: &'a str) -> ValueType {
        ValueType { kind: self.string(kind), unit: self.string(unit) }
    }

    fn location(&mut self, function: &'a str, file: &'a str, line: Option<u32>) -> u64 {
        let (name, filename, line) = (self.string(function), self.string(file), line.unwrap_or(0));
        let Profile { function: functions, location: locations, .. } = &mut self.profile;
        let function_id = *self.functions.entry((name, filename)).or_insert_with(|| {
            let id = functions.len() as u64 + 1;
            functions.push(Function { id, name, filename });
            id
        });
        *self.locations.entry((function_id, line)).or_insert_with(|| {
            let id = locations.len() as u64 + 1;
            locations.push(Location {
                id,
                mapping_id: MAPPING,
                line: vec![Line { function_id, line }],
            });
            id
        })
    }

    fn add(&mut self, stack: &'a Stack, period_ns: Option<u64>) {
        let state = stack.state.iter().map(|place| (&*place.path, &*place.file, place.line));
        let frames =
            stack.frames.iter().rev().map(|frame| (&*frame.function, &*frame.file, frame.line));
        let wait = stack.wait.iter().map(|wait| (wait.as_str(), "", None));
        let mut location_id: Vec<u64> = wait
            .chain(state)
            .chain(frames)
            .map(|(name, file, line)| self.location(name, file, line))
            .collect();
        if location_id.is_empty() {
            location_id.push(self.location("(unknown)", "", None));
        }
        let labels: &[(&str, &str)] = match &stack.root {
            Root::Request { user, operation } => &[("user", user), ("tool", operation)],
            Root::Worker => &[("user", "(Worker threads)")],
            Root::Nobody => &[("user", "(no request)")],
            Root::Unknown => &[("user", "(unknown request)")],
        };
        let label = labels
            .iter()
            .map(|&(key, text)| Label { key: self.string(key), text: self.string(text) })
            .collect();
        let value = [stack.count]
            .into_iter()
            .chain(period_ns.map(|period_ns| stack.count.saturating_mul(period_ns)))
            .collect();
        self.profile.sample.push(Sample { location_id, value, label });
    }
}

pub fn write(model: &Model, scope: &Scope, out: &mut dyn Write) -> Result<()> {
    let (header, stacks) = (&model.header, scope.stacks(model));
    let mut builder = Builder::default();
    builder.string("");
    let period_ns =
        (scope.measure == Measure::Cpu).then(|| 1_000_000_000 / header.sample_hz.max(1));
    stacks.iter().for_each(|stack| builder.add(stack, period_ns));
    let period_type = period_ns.map(|_| builder.value_type("cpu", "nanoseconds"));
    let (kind, unit) = match scope.measure {
        Measure::Wall => ("wall", "microseconds"),
        measure => (wording(measure).1, "count"),
    };
    let profile = Profile {
        sample_type: [builder.value_type(kind, unit)]
            .into_iter()
            .chain(period_type.clone())
            .collect(),
        mapping: vec![Mapping {
            id: MAPPING,
            filename: builder.string("node"),
            has_functions: true,
        }],
        comment: caveat(header).map(|text| builder.string(text)).into_iter().collect(),
        time_nanos: header
            .started_unix_ms
            .saturating_mul(1_000_000)
            .saturating_add(*model.focus.start()),
        duration_nanos: model.now_ns.min(*model.focus.end()).saturating_sub(*model.focus.start()),
        period: period_ns.unwrap_or(0),
        period_type,
        ..builder.profile
    };
    let mut compressed = GzEncoder::new(out, Compression::default());
    compressed.write_all(&profile.encode_to_vec())?;
    compressed.finish().map(drop)
}
