//! How scripts get their names and their source maps, with fake files.

use super::{ScriptCache, ScriptInfo, files::Files};
use base64::{Engine, engine::general_purpose::STANDARD};
use skillspy_event::{Event, Origin};
use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

const SCRIPT: &str = "/app/dist/main.js";
const BESIDE: &str = "/app/dist/main.js.map";
/// The script's first line comes from line 3 of the original.
const MAP: &str = r#"{"version":3,"sources":["../src/main.ts"],"mappings":"AAEA"}"#;
const ORIGINAL: &str = "/app/src/main.ts:3";
const GENERATED: &str = "/app/dist/main.js:1";

struct FakeFiles(BTreeMap<PathBuf, String>);

impl Files for FakeFiles {
    fn is_file(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    fn read(&self, path: &Path, _: u64) -> io::Result<Vec<u8>> {
        Ok(self.0.get(path).ok_or(io::ErrorKind::NotFound)?.clone().into())
    }
}

fn cache(files: &[(&str, &str)], main_script: Option<&str>) -> ScriptCache {
    let files = files.iter().map(|&(path, text)| (path.into(), text.into())).collect();
    ScriptCache::new(Arc::new(FakeFiles(files)), main_script)
}

fn start_of(script: &ScriptInfo) -> String {
    let location = script.locate(0);
    format!("{}:{}", location.file, location.line.unwrap())
}

fn gaps(cache: &ScriptCache) -> String {
    let texts = cache.blind_spots().into_iter().map(|gap| match gap {
        Event::BlindSpot { text, .. } => text,
        _ => panic!("it is no gap"),
    });
    texts.collect()
}

/// Where `SCRIPT` is found to start if it runs `text`, and the gaps that are reported.
fn locate(text: &str, files: &[(&str, &str)]) -> (String, String) {
    let cache = cache(&[&[(SCRIPT, text)], files].concat(), None);
    (start_of(&cache.load(SCRIPT.into(), text)), gaps(&cache))
}

#[test]
fn a_map_is_found_where_the_comment_says() {
    let text = "run();\n//# sourceMappingURL=the%20map.json?v=2\n";
    assert_eq!(locate(text, &[("/app/dist/the map.json", MAP)]), (ORIGINAL.into(), "".into()));
}

#[test]
fn a_map_is_found_in_a_data_url() {
    let url = format!("data:application/json;base64,{}", STANDARD.encode(MAP));
    assert_eq!(locate(&format!("run();\n//# sourceMappingURL={url}"), &[]).0, ORIGINAL);
}

#[test]
fn a_map_beside_the_script_stands_in_for_no_url_or_a_remote_one() {
    for text in ["run();", "run();\n//# sourceMappingURL=https://example.com/main.js.map"] {
        assert_eq!(locate(text, &[(BESIDE, MAP)]).0, ORIGINAL, "{text}");
    }
}

#[test]
fn a_comment_inside_a_string_names_no_map() {
    let text = "write('//# sourceMappingURL=other.map');";
    assert_eq!(locate(text, &[("/app/dist/other.map", MAP)]), (GENERATED.into(), "".into()));
}

#[test]
fn a_map_that_cannot_be_used_is_a_gap_that_says_why() {
    let text = "run();\n//# sourceMappingURL=main.js.map";
    for (files, reason) in [
        (&[][..], "it is missing"),
        (&[(BESIDE, "<html>")], "it is not a valid source map"),
        (&[(BESIDE, MAP), (SCRIPT, "newer();")], "the script on disk is not the one that runs"),
    ] {
        let (start, gaps) = locate(text, files);
        assert_eq!(start, GENERATED);
        assert!(gaps.contains(reason), "{gaps}");
    }
}

#[test]
fn a_minified_script_with_no_map_is_a_gap() {
    let (_, gaps) = locate(&"run();".repeat(200), &[]);
    assert!(gaps.starts_with("main.js is minified and has no source map"), "{gaps}");
}

#[test]
fn a_readable_librarys_map_is_not_loaded() {
    let file = "/app/node_modules/zod/index.js";
    let cache = cache(&[(file, "run();"), (&format!("{file}.map"), MAP)], None);
    assert_eq!(start_of(&cache.load(file.into(), "run();")), format!("{file}:1"));
}

#[test]
fn a_name_that_is_no_file_is_not_shown() {
    let cache = cache(&[(SCRIPT, "")], None);
    for (name, shown) in [
        (SCRIPT, SCRIPT),
        ("node:fs", "node:fs"),
        ("[eval]", "[eval]"),
        ("/app/removed.js", "/app/removed.js"),
        ("alice's query", "(script)"),
        ("/home/alice/secret", "(script)"),
    ] {
        assert_eq!(&*cache.load(name.into(), "").file, shown);
    }
}

#[test]
fn a_package_that_npx_started_is_the_application() {
    let cache = cache(&[], Some("/npx/node_modules/@acme/server/bin/main.js"));
    for (file, origin) in [
        ("/npx/node_modules/@acme/server/lib/tools.js", Origin::App),
        ("/npx/node_modules/@acme/server/node_modules/zod/index.js", Origin::Library),
        ("/npx/node_modules/@acme/server-utils/index.js", Origin::Library),
        ("node:fs", Origin::Node),
    ] {
        assert_eq!(cache.load(file.into(), "").origin, origin, "{file}");
    }
}
