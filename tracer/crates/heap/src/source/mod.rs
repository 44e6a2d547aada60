//! The target's scripts as they were written: through source maps, and as outlines and excerpts.

pub mod excerpts;
pub mod files;
mod lookup;
mod map;
mod mappings;
pub mod names;
mod original_paths;
pub mod outline;
mod syntax;
#[cfg(test)]
mod tests;

use crate::{
    pool::Pool,
    v8::scripts::{Lines, ScriptKey, origin_of, to_ascii},
};
use files::Files;
use map::Map;
use outline::Outline;
use rustc_hash::FxHashMap;
use skillspy_event::{Event, Location, Origin, gaps::GapCode, redact::without_generated};
use std::{
    collections::BTreeSet,
    path::Path,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

/// Further scripts are not cached, since a target may make any number with `eval`.
const MAX_SCRIPTS: usize = 50_000;
/// A report names this many unusable maps. More would bury its other gaps.
const MAX_PROBLEMS: usize = 8;
/// A larger original file is not read for its lines.
const MAX_ORIGINAL_BYTES: u64 = 8 << 20;
/// A script is minified if its lines are this long on average.
const MINIFIED_LINE: usize = 250;
/// What Node calls a script that has no file.
const NODES_OWN_NAMES: [&str; 8] = [
    "(eval)",
    "(data URL)",
    "evalmachine.<anonymous>",
    "[eval]",
    "[eval]-wrapper",
    "[stdin]",
    "[stdin]-wrapper",
    "[worker eval]",
];

static LINES: Pool<Lines> = Pool::new();

/// A script's source map, and its outline under the original names.
pub struct Mapped {
    map: Map,
    pub outline: Outline,
}

/// A script's name and origin, and the way from a position in it to a file and a line.
pub struct ScriptInfo {
    pub file: Arc<str>,
    pub origin: Origin,
    lines: Arc<Lines>,
    pub mapped: Option<Mapped>,
}

/// Each script's `ScriptInfo`, computed once for all threads.
#[derive(Default)]
pub struct ScriptCache {
    files: Option<Arc<dyn Files>>,
    /// The folder of the package that was started, if that is inside a `node_modules`.
    main_package: Option<String>,
    scripts: Mutex<FxHashMap<ScriptKey, Arc<OnceLock<Arc<ScriptInfo>>>>>,
    problems: Mutex<BTreeSet<String>>,
}

/// A file's text in the form that `Heap::script_source` gives, with one byte for each UTF-16 unit.
pub fn ascii(text: &str) -> String {
    text.trim_start_matches('\u{feff}').encode_utf16().map(to_ascii).collect()
}

impl ScriptInfo {
    /// The location of a position: in the original file if a source map covers it, and else in the
    /// script.
    pub fn locate(&self, position: u32) -> Location {
        match self.mapped.as_ref().and_then(|mapped| mapped.map.original_at(position)) {
            Some((original, line)) => {
                Location { file: original.file.clone(), line: Some(line), column: None }
            }
            None => Location {
                file: self.file.clone(),
                line: Some(self.lines.line_at(position)),
                column: self.lines.column_at(position),
            },
        }
    }

    /// A number that is the same for all positions of a bundle that come from one file.
    pub fn part_at(&self, position: u32) -> u32 {
        self.mapped.as_ref().map_or(0, |mapped| mapped.map.part_at(position))
    }

    /// Whose code is at a position. A bundle has the application and its libraries in one script.
    pub fn origin_at(&self, position: u32) -> Origin {
        self.mapped
            .as_ref()
            .map_or(self.origin, |mapped| mapped.map.origin_at(position).max(self.origin))
    }
}

impl ScriptCache {
    /// A server that was started with npx is the application, though it lives among libraries.
    pub fn new(files: Arc<dyn Files>, main_script: Option<&str>) -> Self {
        let main_package = main_script.and_then(|script| {
            let (outside, inside) = script.rsplit_once("/node_modules/")?;
            let name: Vec<&str> =
                inside.split('/').take(if inside.starts_with('@') { 2 } else { 1 }).collect();
            Some(format!("{outside}/node_modules/{}/", name.join("/")))
        });
        Self { files: Some(files), main_package, ..Self::default() }
    }

    /// `text` is as `Heap::script_source` gives it.
    pub fn script_info(&self, key: ScriptKey, file: Arc<str>, text: &str) -> Arc<ScriptInfo> {
        let mut scripts = self.scripts.lock().unwrap_or_else(PoisonError::into_inner);
        let has_room = scripts.len() < MAX_SCRIPTS || scripts.contains_key(&key);
        let cell = if has_room { scripts.entry(key).or_default().clone() } else { Arc::default() };
        drop(scripts);
        cell.get_or_init(|| Arc::new(self.load(file, text))).clone()
    }

    /// The text of a file that a source map names, from that map or else from the target's disk.
    pub fn original_text(&self, file: &str) -> Option<String> {
        let scripts = self.scripts.lock().unwrap_or_else(PoisonError::into_inner);
        let mut maps = scripts.values().filter_map(|cell| cell.get()?.mapped.as_ref());
        let embedded = maps.find_map(|mapped| mapped.map.original_named(file))?.text.clone();
        drop(scripts);
        embedded.or_else(|| {
            let files = self.files.as_ref().filter(|_| syntax::is_code(file))?;
            Some(ascii(&String::from_utf8_lossy(
                &files.read(Path::new(file), MAX_ORIGINAL_BYTES).ok()?,
            )))
        })
    }

    /// A gap for each of the application's scripts whose map is missing or unusable.
    pub fn blind_spots(&self) -> Vec<Event> {
        let problems = self.problems.lock().unwrap_or_else(PoisonError::into_inner);
        problems.iter().map(|text| Event::blind_spot(GapCode::SourceMap, text)).collect()
    }

    /// The name to show for a script. One that is made at run time can be given any name, such as a
    /// user's argument.
    fn safe_name(&self, name: Arc<str>) -> Arc<str> {
        // A deploy may have removed the file, or it may be inside a single executable.
        let is_path = (name.starts_with('/') || name.contains("://")) && syntax::is_code(&name);
        let safe = if is_path { without_generated(&name, &['/', '.']) } else { "(script)".into() };
        let is_known = *safe == *name
            || name.starts_with("node:")
            || NODES_OWN_NAMES.contains(&&*name)
            || self.files.as_ref().is_none_or(|files| files.is_file(Path::new(&*name)));
        if is_known { name } else { safe.into() }
    }

    fn load(&self, name: Arc<str>, text: &str) -> ScriptInfo {
        let file = self.safe_name(name);
        let inside_main =
            self.main_package.as_deref().and_then(|package| file.strip_prefix(package));
        let is_main = inside_main.is_some_and(|inside| !inside.contains("node_modules/"));
        let origin = if is_main { Origin::App } else { origin_of(&file) };
        let lines = LINES.get(text.as_bytes(), || Lines::of(text));
        let is_minified = lookup::without_comment(text).len() > MINIFIED_LINE * (1 + lines.count());
        // A library that can be read as it is has no need of its map, and there are hundreds.
        let is_wanted = file.starts_with('/') && (origin == Origin::App || is_minified);
        let found = self
            .files
            .as_ref()
            .filter(|_| is_wanted)
            .map(|files| lookup::find(&**files, &file, text, &lines));
        let name = file.rsplit('/').next().unwrap_or_default();
        let (map, problem) = match found {
            Some(Ok(None)) if is_minified => {
                (None, Some(format!("{name} is minified and has no source map")))
            }
            Some(Err(reason)) => {
                (None, Some(format!("the source map of {name} cannot be used ({reason})")))
            }
            found => (found.and_then(Result::ok).flatten(), None),
        };
        let mut problems = self.problems.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(problem) = problem
            && origin == Origin::App
            && problems.len() < MAX_PROBLEMS
        {
            problems.insert(format!(
                "{problem}: its names and lines are the generated ones. Deploy its map beside it"
            ));
        }
        drop(problems);
        let mapped = map.map(|(map, names)| Mapped {
            outline: Outline::through(text, Some((&map, &names))),
            map,
        });
        ScriptInfo { file, origin, lines, mapped }
    }
}
