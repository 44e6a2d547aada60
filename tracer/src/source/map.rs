//! A source map, cut down to what is asked of it: the file and the line of a position.

use super::ascii;
use crate::{
    event::Origin,
    target::files::normalized,
    v8::scripts::{Lines, file_of},
    wire::text::{decode, shorten},
};
use oxc_sourcemap::SourceMap;
use std::{path::Path, sync::Arc};

const MAX_SEGMENTS: usize = 1 << 22;
const MAX_FILES: usize = 1 << 16;
const MAX_PATH_CHARACTERS: usize = 1024;
const MAX_NAME_CHARACTERS: usize = 200;
/// Of the application's own files that a map has in it.
const MAX_TEXT_BYTES: usize = 8 << 20;
const NO_FILE: u32 = u32::MAX;

pub struct Original {
    pub file: Arc<str>,
    origin: Origin,
    pub text: Option<String>,
}

/// Holds from its position in the script up to the next one's.
#[derive(Clone, Copy)]
struct Segment {
    position: u32,
    file: u32,
    line: u32,
}

pub struct Map {
    originals: Vec<Option<Original>>,
    segments: Vec<Segment>,
}

/// What the identifiers were called. It is large, and needed only for the outline.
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

/// Some tools also list the strings that they moved.
fn is_identifier(name: &str) -> bool {
    !name.is_empty()
        && name.chars().all(|letter| letter.is_alphanumeric() || matches!(letter, '_' | '$' | '#'))
}

fn path_of(source: &str, root: &str, folder: &Path) -> Arc<str> {
    let is_whole = root.is_empty() || source.contains("://") || source.starts_with('/');
    let name = file_of(&if is_whole {
        source.to_owned()
    } else {
        format!("{}/{source}", root.trim_end_matches('/'))
    });
    // As in `webpack://package/./src/index.ts`.
    let path = name
        .split_once("://")
        .map_or(&*name, |(_, rest)| rest.split_once('/').map_or(rest, |(_, path)| path));
    shorten(&normalized(&folder.join(path)).to_string_lossy(), MAX_PATH_CHARACTERS).into()
}

impl Map {
    /// `folder` is what its paths start from, and `lines` are the script's.
    pub fn parse(json: &[u8], folder: &Path, lines: &Lines) -> Result<(Self, Names), String> {
        let json = decode(json);
        if memchr::memchr2_iter(b',', b';', json.as_bytes()).count() > MAX_SEGMENTS {
            return Err("it has too many entries".into());
        }
        // The parser's own message would quote the file.
        let map = SourceMap::from_json_string(json.trim_start_matches(")]}'"))
            .map_err(|_| "it is not a valid source map")?;
        let mut room = MAX_TEXT_BYTES;
        let originals = map.get_sources().take(MAX_FILES).zip(0..).map(|(source, id)| {
            let origin =
                if source?.contains("node_modules/") { Origin::Library } else { Origin::App };
            let text = map
                .get_source_content(id)
                .filter(|text| origin == Origin::App && text.len() <= room)
                .map(ascii);
            room = room.saturating_sub(text.as_ref().map_or(0, String::len));
            Some(Original {
                file: path_of(source?, map.get_source_root().unwrap_or_default(), folder),
                origin,
                text,
            })
        });
        let originals = originals.collect();

        let (mut segments, mut uses) = (Vec::<Segment>::new(), Vec::new());
        let mut line_end = None;
        for token in map.get_tokens() {
            let span = lines.span(token.get_dst_line()).ok_or("it is another script's")?;
            let position = span.start.saturating_add(token.get_dst_col());
            if position > span.end {
                return Err("it is another script's".into());
            }
            uses.extend(token.get_name_id().map(|name| (position, name)));
            let (file, line) =
                (token.get_source_id().unwrap_or(NO_FILE), token.get_src_line().saturating_add(1));
            match line_end.replace(span.end) {
                Some(end)
                    if end == span.end
                        && segments
                            .last()
                            .is_some_and(|last| (last.file, last.line) == (file, line)) => {}
                Some(end) if end == span.end => segments.push(Segment { position, file, line }),
                last_end => {
                    // Lines with no segment are the compiler's own, and so is the start of a long one.
                    segments.extend(last_end.map(|position| Segment {
                        position,
                        file: NO_FILE,
                        line: 0,
                    }));
                    let is_long = lines.column_at(position).is_some();
                    segments.push(Segment {
                        position: if is_long { position } else { span.start },
                        file,
                        line,
                    });
                }
            }
        }
        segments.extend(line_end.map(|position| Segment { position, file: NO_FILE, line: 0 }));
        segments.sort_by_key(|segment| segment.position);
        uses.sort_unstable();
        let names = map.get_names().map(|name| shorten(name, MAX_NAME_CHARACTERS).into()).collect();
        Ok((Self { originals, segments }, Names { uses, names }))
    }

    fn segment_at(&self, position: u32) -> Option<Segment> {
        let after = self.segments.partition_point(|segment| segment.position <= position);
        self.segments.get(after.checked_sub(1)?).copied()
    }

    /// With the line in it.
    pub fn original_at(&self, position: u32) -> Option<(&Original, u32)> {
        let segment = self.segment_at(position)?;
        Some((self.originals.get(segment.file as usize)?.as_ref()?, segment.line))
    }

    /// The same for all positions that come from one file.
    pub fn part_at(&self, position: u32) -> u32 {
        self.segment_at(position).map_or(NO_FILE, |segment| segment.file)
    }

    /// What comes from no file is a bundler's helper.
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
    use crate::testing::seeded;
    use proptest::prelude::*;

    fn parse(mappings: &str) -> Result<(Map, Names), String> {
        let json = format!(
            "\u{feff}{{\"version\":3,\"sourceRoot\":\"../src\",\"sources\":[\"a.ts\"],\"names\":[\"cart\"],\"mappings\":\"{mappings}\"}}"
        );
        Map::parse(
            json.as_bytes(),
            Path::new("/app/dist"),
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
