//! A source map, cut down to what is asked of it: the file and the line of a position.

use super::{
    ascii,
    mappings::{self, Token},
    original_paths::{Base, is_bundlers_own},
};
use crate::v8::scripts::Lines;
use rustc_hash::FxHashSet;
use serde_json::value::RawValue;
use skillspy_event::{
    Origin,
    text::{decode, shorten},
};
use skillspy_observation::json::{Json, member};
use std::sync::Arc;

/// A map is the target's input, so each of its parts has a limit that bounds the tracer's memory.
const MAX_SEGMENTS: usize = 1 << 22;
const MAX_FILES: usize = 1 << 16;
/// Further files of one map are not looked for on disk.
const MAX_SOUGHT_FILES: usize = 1 << 12;
const MAX_PATH_CHARACTERS: usize = 1024;
const MAX_NAME_CHARACTERS: usize = 200;
/// How much is kept of the application's sources that are embedded in a map.
const MAX_TEXT_BYTES: usize = 8 << 20;
/// Tools leave a stray segment here and there. A map is used with this many, or with one for each
/// `GOOD_PER_BAD_SEGMENT` good ones. With more it is probably another script's.
const TOLERATED_BAD_SEGMENTS: usize = 4;
const GOOD_PER_BAD_SEGMENT: usize = 10;
const NO_FILE: u32 = u32::MAX;

/// One of the files that a script was built from.
pub struct Original {
    pub file: Arc<str>,
    origin: Origin,
    pub text: Option<String>,
}

/// Where the script came from, between this position and the next segment's.
#[derive(Clone, Copy)]
struct Segment {
    position: u32,
    file: u32,
    line: u32,
}

/// A parsed source map.
pub struct Map {
    originals: Vec<Option<Original>>,
    segments: Vec<Segment>,
}

/// The identifiers' names before minification. It is large, and needed only for the outline.
pub struct Names {
    /// Positions in order, each with an index into `names`.
    uses: Vec<(u32, u32)>,
    names: Vec<Box<str>>,
}

impl Names {
    pub fn at(&self, position: u32) -> Option<&str> {
        let index = self.uses.binary_search_by_key(&position, |found| found.0).ok()?;
        self.names
            .get(self.uses[index].1 as usize)
            .map(|name| &**name)
            .filter(|name| is_identifier(name))
    }
}

/// Some tools also list string literals among the names, and those may be secret.
fn is_identifier(name: &str) -> bool {
    !name.is_empty()
        && name.chars().all(|letter| letter.is_alphanumeric() || matches!(letter, '_' | '$' | '#'))
}

/// Unlike `Json::items`, it has no limit of its own. An item of the wrong type spoils no other.
fn items(list: Option<Json<'_>>) -> impl Iterator<Item = Option<Json<'_>>> {
    let items = list.and_then(|list| serde_json::from_str::<Vec<&RawValue>>(list.source()).ok());
    items.into_iter().flatten().map(|item| Json::parse(item.get()))
}

fn number(json: Option<Json>) -> Option<u32> {
    json?.source().parse().ok()
}

/// Gathers the good parts of a map, or of each section of an index map.
struct Builder<'a> {
    base: &'a Base<'a>,
    lines: &'a Lines,
    originals: Vec<Option<Original>>,
    names: Names,
    segments: Vec<Segment>,
    text_room: usize,
    /// The end of the script's line that has the last segment.
    line_end: Option<u32>,
    good: usize,
    bad: usize,
}

impl Builder<'_> {
    fn add_section(&mut self, map: Json, (first_line, first_column): (u32, u32)) -> Option<()> {
        let members = map.members();
        let mappings = member(&members, "mappings")?.string()?;
        let (first_file, first_name) = (self.originals.len() as u32, self.names.names.len() as u32);
        let root = member(&members, "sourceRoot").and_then(Json::string).unwrap_or_default();
        let ignored = member(&members, "ignoreList").or(member(&members, "x_google_ignoreList"));
        let ignored: FxHashSet<u32> = items(ignored).filter_map(number).collect();
        let mut texts = items(member(&members, "sourcesContent"));
        let room = MAX_FILES - self.originals.len();
        for (source, index) in items(member(&members, "sources")).take(room).zip(0..) {
            let text = texts.next().flatten();
            let original = source.and_then(Json::string).map(|source| {
                let is_whole = root.is_empty() || source.contains("://") || source.starts_with('/');
                let separator = if root.ends_with('/') { "" } else { "/" };
                let name = if is_whole {
                    source.into_owned()
                } else {
                    format!("{root}{separator}{source}")
                };
                self.original(&name, text, ignored.contains(&index))
            });
            self.originals.push(original);
        }
        let names = items(member(&members, "names"))
            .map(|name| name.and_then(Json::string).unwrap_or_default());
        self.names.names.extend(names.map(|name| shorten(&name, MAX_NAME_CHARACTERS).into()));
        mappings::decode(&mappings, |token| {
            let moved = token.map(|token| Token {
                line: token.line.saturating_add(first_line),
                column: token.column.saturating_add(if token.line == 0 { first_column } else { 0 }),
                original: token
                    .original
                    .map(|(file, line)| (file.saturating_add(first_file), line)),
                name: token.name.map(|name| name.saturating_add(first_name)),
            });
            match moved.and_then(|token| self.add_token(token)) {
                Some(()) => self.good += 1,
                None => self.bad += 1,
            }
        });
        Some(())
    }

    fn original(&mut self, name: &str, text: Option<Json>, is_ignored: bool) -> Original {
        let is_app = !is_ignored && !name.contains("node_modules/") && !is_bundlers_own(name);
        let text = text.filter(|text| is_app && text.source().len() <= self.text_room);
        let text = text.and_then(Json::string).map(|text| ascii(&text));
        self.text_room -= text.as_ref().map_or(0, String::len);
        let path = self.base.resolve(name, self.originals.len() < MAX_SOUGHT_FILES);
        let file = shorten(&path.to_string_lossy(), MAX_PATH_CHARACTERS).into();
        Original { file, origin: if is_app { Origin::App } else { Origin::Library }, text }
    }

    /// `None` for one that is outside the script, or names a source that the map does not have.
    fn add_token(&mut self, token: Token) -> Option<()> {
        let span = self.lines.span(token.line)?;
        let position = span.start.checked_add(token.column).filter(|&at| at <= span.end)?;
        let (file, line) = match token.original {
            Some((file, line)) => {
                self.originals.get(file as usize).map(|_| (file, line.saturating_add(1)))?
            }
            None => (NO_FILE, 0),
        };
        self.names.uses.extend(token.name.map(|name| (position, name)));
        let last_end = self.line_end.replace(span.end);
        if last_end != Some(span.end) {
            // Lines with no segment are the compiler's own, and so is the start of a long one.
            self.end_line(last_end);
            let is_long = self.lines.column_at(position).is_some();
            self.segments.push(Segment {
                position: if is_long { position } else { span.start },
                file,
                line,
            });
        } else if self.segments.last().is_none_or(|last| (last.file, last.line) != (file, line)) {
            self.segments.push(Segment { position, file, line });
        }
        Some(())
    }

    fn end_line(&mut self, end: Option<u32>) {
        self.segments.extend(end.map(|position| Segment { position, file: NO_FILE, line: 0 }));
    }
}

impl Map {
    /// `lines` are those of the script. An error says why the map cannot be used.
    pub fn parse(json: &[u8], base: &Base, lines: &Lines) -> Result<(Self, Names), String> {
        const INVALID: &str = "it is not a valid source map";
        let json = decode(json);
        if memchr::memchr2_iter(b',', b';', json.as_bytes()).count() > MAX_SEGMENTS {
            return Err("it has too many entries".into());
        }
        let map = Json::parse(json.trim_start_matches(")]}'")).ok_or(INVALID)?;
        let mut builder = Builder {
            base,
            lines,
            originals: Vec::new(),
            names: Names { uses: Vec::new(), names: Vec::new() },
            segments: Vec::new(),
            text_room: MAX_TEXT_BYTES,
            line_end: None,
            good: 0,
            bad: 0,
        };
        let mut is_valid = builder.add_section(map, (0, 0)).is_some();
        for section in items(map.get("sections")).flatten() {
            let at = |name| number(section.get("offset")?.get(name));
            let parts = section.get("map").zip(at("line").zip(at("column")));
            is_valid |= parts.and_then(|(map, start)| builder.add_section(map, start)).is_some();
        }
        if !is_valid {
            return Err(INVALID.into());
        }
        // Wrong lines would be worse than none.
        if builder.bad > TOLERATED_BAD_SEGMENTS.max(builder.good / GOOD_PER_BAD_SEGMENT)
            || builder.bad > builder.good
        {
            return Err("it is another script's".into());
        }
        builder.end_line(builder.line_end);
        let Builder { originals, mut segments, mut names, .. } = builder;
        segments.sort_by_key(|segment| (segment.position, segment.file != NO_FILE));
        names.uses.sort_unstable();
        Ok((Self { originals, segments }, names))
    }

    fn segment_at(&self, position: u32) -> Option<Segment> {
        let after = self.segments.partition_point(|segment| segment.position <= position);
        self.segments.get(after.checked_sub(1)?).copied()
    }

    /// The original file of a position, and the line in it.
    pub fn original_at(&self, position: u32) -> Option<(&Original, u32)> {
        let segment = self.segment_at(position)?;
        Some((self.originals.get(segment.file as usize)?.as_ref()?, segment.line))
    }

    /// A number that is the same for all positions that come from one file.
    pub fn part_at(&self, position: u32) -> u32 {
        self.segment_at(position).map_or(NO_FILE, |segment| segment.file)
    }

    /// Whose code is at a position. Code that comes from no file is a bundler's helper.
    pub fn origin_at(&self, position: u32) -> Origin {
        self.original_at(position).map_or(Origin::Library, |(original, _)| original.origin)
    }

    pub fn original_named(&self, file: &str) -> Option<&Original> {
        self.originals.iter().flatten().find(|original| *original.file == *file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    fn parse(mappings: &str) -> Result<(Map, Names), String> {
        let json = format!(
            "\u{feff}{{\"version\":3,\"sourceRoot\":\"../src\",\"sources\":[\"a.ts\"],\"names\":[\"cart\"],\"mappings\":\"{mappings}\"}}"
        );
        Map::parse(
            json.as_bytes(),
            &Base { folder: std::path::Path::new("/app/dist"), exists: &|_| false },
            &Lines::of("helper();\r\nlet c;\nend();"),
        )
    }

    #[test]
    fn positions_lead_to_their_file_line_and_name() {
        let (map, names) = parse(";AAEA,IACIA").unwrap();
        let at = |position| {
            map.original_at(position).map(|(original, line)| format!("{}:{line}", original.file))
        };
        assert_eq!(
            [at(3), at(11), at(15), at(20)],
            [None, Some("/app/src/a.ts:3".into()), Some("/app/src/a.ts:4".into()), None]
        );
        assert_eq!([names.at(15), names.at(16)], [Some("cart"), None]);
        assert!(parse(";;;;AAAA").is_err() && parse("AA!A").is_err());
    }

    #[test]
    fn the_good_parts_of_a_flawed_map_are_used_and_ignored_sources_are_libraries() {
        let section =
            |line, map| serde_json::json!({ "offset": { "line": line, "column": 0 }, "map": map });
        let sections = [
            section(
                0,
                serde_json::json!({ "sources": ["vendor.ts"], "ignoreList": [0], "mappings": "AAAA,wDAAA" }),
            ),
            section(
                1,
                serde_json::json!({ "sources": [null, "own.ts"], "names": 7, "mappings": "ACEA,!" }),
            ),
        ];
        let json = serde_json::json!({ "sections": sections }).to_string();
        let base = Base { folder: std::path::Path::new("/app"), exists: &|_| false };
        let (map, _) = Map::parse(json.as_bytes(), &base, &Lines::of("a();\nb();")).unwrap();
        let at = |position| {
            map.original_at(position)
                .map(|(original, line)| (&*original.file, line, original.origin))
        };
        assert_eq!(
            [at(1), at(6)],
            [Some(("/app/vendor.ts", 1, Origin::Library)), Some(("/app/own.ts", 3, Origin::App))]
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_mappings_are_refused_or_lead_to_their_one_file(mappings in "([ACDEg/]{1,6}[,;]){0,6}", position: u32) {
            if let Ok((map, _)) = parse(&mappings) {
                prop_assert!(map.original_at(position % 32).is_none_or(|(original, line)| &*original.file == "/app/src/a.ts" && line > 0));
            }
        }
    }
}
