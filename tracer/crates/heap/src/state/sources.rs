//! What is known of each script's source, read once.

use crate::{
    pool::Pool,
    source::{ScriptCache, ScriptInfo, names::Words, outline::Outline},
    v8::{Heap, Key, Object, scripts::ScriptKey},
};
use rustc_hash::FxHashMap;
use skillspy_event::{Origin, redact::looks_generated};
use std::sync::{Arc, OnceLock};

/// Further scripts are not read, since a target may make any number with `eval`.
const MAX_SCRIPTS: usize = 50_000;
/// A longer word is not taken for the name of a field.
const MAX_NAME_BYTES: usize = 48;
/// Stands for a key that is in the source, and may be a secret all the same.
pub const HIDDEN_KEY: &str = "[key]";

static OUTLINES: Pool<Outline> = Pool::new();
static LIBRARY_OUTLINES: Pool<Outline> = Pool::new();

/// One script, and its outline once that has been needed.
pub struct Source {
    pub key: ScriptKey,
    pub script_info: Arc<ScriptInfo>,
    outline: OnceLock<Arc<Outline>>,
}

impl Source {
    /// Whose code the script is as a whole. Parts of a bundle may differ.
    pub fn origin(&self) -> Origin {
        self.script_info.origin
    }

    /// Parsed on first use: most scripts have no state.
    pub fn outline(&self, heap: &Heap, script: Object) -> Option<&Outline> {
        if self.parsed().is_none() {
            let text =
                heap.script_source(script).filter(|_| heap.script_key(script) == Some(self.key))?;
            self.outline.get_or_init(|| match self.origin() {
                Origin::App => OUTLINES.get(text.as_bytes(), || Outline::of(&text)),
                _ => LIBRARY_OUTLINES.get(text.as_bytes(), || Outline::of_library(&text)),
            });
        }
        self.parsed()
    }

    pub fn parsed(&self) -> Option<&Outline> {
        self.script_info
            .mapped
            .as_ref()
            .map(|mapped| &mapped.outline)
            .or(self.outline.get().map(Arc::as_ref))
    }
}

/// The scripts that have been met, and the words in them, which tell the names of fields from data.
#[derive(Clone, Default)]
pub struct Sources {
    pub script_cache: Arc<ScriptCache>,
    scripts: FxHashMap<ScriptKey, Arc<Source>>,
    /// Where the script of each file was last seen.
    by_file: FxHashMap<Arc<str>, (ScriptKey, Object)>,
    /// The words that some source may use as a property's name.
    field_names: Arc<Words>,
    /// The names that may be shown: the application uses them as names, or they are in public code.
    known_names: Arc<Words>,
}

impl Sources {
    pub fn new(script_cache: Arc<ScriptCache>) -> Self {
        Self { script_cache, ..Self::default() }
    }

    /// The application's sources that have been parsed.
    pub fn of_app(&self) -> impl Iterator<Item = (&Source, &Outline)> {
        let of_app = self.scripts.values().filter(|source| source.origin() == Origin::App);
        of_app.filter_map(|source| Some((&**source, source.parsed()?)))
    }

    /// The outline of the script with a source map that is this long.
    pub fn mapped_of_length(&self, length: u32) -> Option<&Outline> {
        let mut fitting =
            self.scripts.values().filter(|source| source.key.source_length == u64::from(length));
        fitting.find_map(|source| Some(&source.script_info.mapped.as_ref()?.outline))
    }

    pub fn get(&mut self, heap: &Heap, script: Object) -> Option<Arc<Source>> {
        let key = heap.script_key(script)?;
        if !self.scripts.contains_key(&key) && self.scripts.len() < MAX_SCRIPTS {
            let text = heap.script_source(script).unwrap_or_default();
            let script_info = self.script_cache.script_info(key, heap.script_file(script), &text);
            let source = Arc::new(Source { key, script_info, outline: OnceLock::new() });
            // What is passed to `eval` counts as a library's, and is not public.
            let is_public =
                source.origin() != Origin::App && !source.script_info.file.starts_with('(');
            self.learn_field_names(&text, is_public);
            if let Some(outline) =
                (source.origin() == Origin::App).then(|| source.outline(heap, script)).flatten()
            {
                Arc::make_mut(&mut self.known_names).add_all(&outline.names);
            }
            self.scripts.insert(key, source);
        }
        let source = self.scripts.get(&key)?;
        if source.origin() != Origin::Node {
            self.by_file.insert(source.script_info.file.clone(), (key, script));
        }
        Some(source.clone())
    }

    pub fn text(&self, heap: &Heap, file: &str) -> Option<String> {
        // Many scripts share a name such as `(eval)`.
        let &(key, script) = self.by_file.get(file).filter(|_| file.starts_with('/'))?;
        heap.script_source(script).filter(|_| heap.script_key(script) == Some(key))
    }

    /// Whether a key is part of the program. Any other is data, such as a session id, and is never shown.
    pub fn is_field_name(&self, key: &Key) -> bool {
        match key {
            Key::Name(name) => self.field_names.contains(name),
            Key::Symbol(description) => {
                description.strip_prefix('#').is_some_and(|name| self.field_names.contains(name))
            }
        }
    }

    /// Whether the application's source has this text as a string or as a name.
    pub fn is_written_in_app(&self, text: &str) -> bool {
        let line = format!("\n{text}\n");
        self.of_app().any(|(_, outline)| {
            outline.names.contains(text)
                || outline.literals.starts_with(&line[1..])
                || outline.literals.contains(&line)
        })
    }

    /// A key as part of a path.
    pub fn label(&self, key: &Key) -> String {
        let is_shown = |name: &str| {
            self.known_names.contains(name.trim_start_matches('#')) && !looks_generated(name)
        };
        match key {
            Key::Name(name) | Key::Symbol(name) if self.is_field_name(key) && is_shown(name) => {
                format!(".{name}")
            }
            Key::Symbol(name) if is_shown(name) => format!("[Symbol({name})]"),
            Key::Symbol(_) => "[Symbol()]".to_owned(),
            Key::Name(_) if self.is_field_name(key) => HIDDEN_KEY.to_owned(),
            Key::Name(_) => "[*]".to_owned(),
        }
    }

    fn learn_field_names(&mut self, source: &str, is_public: bool) {
        let bytes = source.as_bytes();
        let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$');
        let (fields, known) =
            (Arc::make_mut(&mut self.field_names), Arc::make_mut(&mut self.known_names));
        let mut start = 0;
        for word in bytes.split(|byte| !is_word(byte)) {
            let (before, after) = (&bytes[..start], &bytes[start + word.len()..]);
            start += word.len() + 1;
            if word.first().is_none_or(u8::is_ascii_digit) || word.len() > MAX_NAME_BYTES {
                continue;
            }
            let is_field = matches!(before.last(), Some(b'.' | b'#'))
                || matches!(
                    after.trim_ascii_start().first(),
                    Some(b':' | b',' | b'}' | b'=' | b';' | b'(')
                );
            if is_field {
                fields.add(word);
            }
            if is_field && is_public {
                known.add(word);
            }
        }
    }
}
