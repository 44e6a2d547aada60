//! What is known of each script's source, read once.

use crate::{
    event::Origin,
    pool::Pool,
    source::{Atlas, Geography, outline::Outline},
    v8::{Heap, Key, Object, scripts::ScriptKey},
};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::{hash::BuildHasher, sync::Arc, sync::OnceLock};

const MAX_SCRIPTS: usize = 50_000;
const MAX_WORDS: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 48;

static OUTLINES: Pool<Outline> = Pool::new();

pub struct Source {
    pub key: ScriptKey,
    pub geography: Arc<Geography>,
    outline: OnceLock<Arc<Outline>>,
}

impl Source {
    /// Of the script as a whole.
    pub fn origin(&self) -> Origin {
        self.geography.origin
    }

    /// Parsed on first use: most scripts have no state.
    pub fn outline(&self, heap: &Heap, script: Object) -> Option<&Outline> {
        if self.parsed().is_none() {
            let text =
                heap.script_source(script).filter(|_| heap.script_key(script) == Some(self.key))?;
            self.outline.get_or_init(|| OUTLINES.get(text.as_bytes(), || Outline::of(&text)));
        }
        self.parsed()
    }

    pub fn parsed(&self) -> Option<&Outline> {
        self.geography
            .mapped
            .as_ref()
            .map(|mapped| &mapped.outline)
            .or(self.outline.get().map(Arc::as_ref))
    }
}

#[derive(Clone, Default)]
pub struct Sources {
    pub atlas: Arc<Atlas>,
    scripts: FxHashMap<ScriptKey, Arc<Source>>,
    /// Where the script of each file was last seen.
    by_file: FxHashMap<Arc<str>, (ScriptKey, Object)>,
    /// Hashes of the words that some source uses as a property's name.
    field_names: Arc<FxHashSet<u64>>,
}

impl Sources {
    pub fn new(atlas: Arc<Atlas>) -> Self {
        Self { atlas, ..Self::default() }
    }

    /// The application's sources that have been parsed.
    pub fn own(&self) -> impl Iterator<Item = (&Source, &Outline)> {
        let own = self.scripts.values().filter(|source| source.origin() == Origin::App);
        own.filter_map(|source| Some((&**source, source.parsed()?)))
    }

    /// The outline of the script with a source map that is this long.
    pub fn mapped_of_length(&self, length: u32) -> Option<&Outline> {
        let mut fitting =
            self.scripts.values().filter(|source| source.key.source_length == u64::from(length));
        fitting.find_map(|source| Some(&source.geography.mapped.as_ref()?.outline))
    }

    pub fn get(&mut self, heap: &Heap, script: Object) -> Option<Arc<Source>> {
        let key = heap.script_key(script)?;
        if !self.scripts.contains_key(&key) && self.scripts.len() < MAX_SCRIPTS {
            let text = heap.script_source(script).unwrap_or_default();
            self.learn_field_names(&text);
            let geography = self.atlas.geography(key, heap.script_file(script), &text);
            self.scripts.insert(key, Arc::new(Source { key, geography, outline: OnceLock::new() }));
        }
        let source = self.scripts.get(&key)?;
        self.by_file.insert(source.geography.file.clone(), (key, script));
        Some(source.clone())
    }

    pub fn text(&self, heap: &Heap, file: &str) -> Option<String> {
        // Many scripts share a name such as `(eval)`.
        let &(key, script) = self.by_file.get(file).filter(|_| file.starts_with('/'))?;
        heap.script_source(script).filter(|_| heap.script_key(script) == Some(key))
    }

    /// Whether a key is part of the program. Any other is data, such as a session id, and is never shown.
    pub fn is_field_name(&self, key: &Key) -> bool {
        let known =
            |word: &str| self.field_names.contains(&FxBuildHasher.hash_one(word.as_bytes()));
        match key {
            Key::Name(name) => known(name),
            Key::Symbol(description) => description.strip_prefix('#').is_some_and(known),
        }
    }

    /// A key as part of a path.
    pub fn label(&self, key: &Key) -> String {
        match key {
            Key::Name(name) | Key::Symbol(name) if self.is_field_name(key) => format!(".{name}"),
            Key::Symbol(name) if self.is_field_name(&Key::Name(name.clone())) => {
                format!("[Symbol({name})]")
            }
            Key::Symbol(_) => "[Symbol()]".to_owned(),
            Key::Name(_) => "[*]".to_owned(),
        }
    }

    fn learn_field_names(&mut self, source: &str) {
        let bytes = source.as_bytes();
        let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$');
        let (mut start, known) = (0, Arc::make_mut(&mut self.field_names));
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
            if is_field && known.len() < MAX_WORDS {
                known.insert(FxBuildHasher.hash_one(word));
            }
        }
    }
}
