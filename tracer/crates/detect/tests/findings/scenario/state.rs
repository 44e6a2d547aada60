//! The server's state: what the polls see change, what the probes see accessed, and its sizes.

use super::{Call, FILE, MILLISECOND, STEP_MS, Scenario, User, json};
use rustc_hash::FxBuildHasher;
use skillspy_event::{Event, Kind, Location, Nanos, Origin, facts::PlaceRef};
use skillspy_observation::{Access, Change, Form, Observed, PolledPlace, StateEntry, Summary, Via};
use std::{collections::BTreeMap, hash::BuildHasher, sync::Arc};

/// A variable or a collection of the server.
#[derive(Clone, Copy)]
pub struct Place(usize);

pub(super) struct Contents {
    place: Arc<PolledPlace>,
    form: Form,
    /// The text under each key. A variable has only the empty key.
    texts: BTreeMap<String, String>,
    /// The id of the state entry that the last poll saw under each key.
    polled: BTreeMap<String, u64>,
    /// No poll reaches it.
    is_hidden: bool,
}

impl Scenario {
    pub fn variable(&mut self, path: &str) -> Place {
        self.declare(path, Form::Slot)
    }

    pub fn array(&mut self, path: &str) -> Place {
        self.declare(path, Form::List)
    }

    pub fn map(&mut self, path: &str) -> Place {
        self.declare(path, Form::Keyed)
    }

    /// From now on only a search of the whole heap sees what the place holds.
    pub fn hide(&mut self, place: Place) -> Place {
        self.places[place.0].is_hidden = true;
        place
    }

    /// Makes it a library's, and not the application's.
    pub fn in_library(&mut self, place: Place) -> Place {
        let polled = &mut self.places[place.0].place;
        *polled = Arc::new(PolledPlace {
            is_application: false,
            reference: polled.reference.clone(),
            ..**polled
        });
        place
    }

    /// The application's source has these strings.
    pub fn literals(&mut self, literals: &[&str]) {
        let source = self.declare("", Form::Source);
        self.poll(source, "", &(literals.join("\n") + "\n"), None);
    }

    /// A poll sees that the array's last item has gone.
    pub fn pop(&mut self, array: Place) {
        let (_, id) = self.places[array.0].polled.pop_last().expect("an item");
        self.step(Observed::StateChange(Change::Went { id, at_ns: self.now_ns }));
    }

    pub(super) fn search_heap(&mut self, id: u64, values: &[Arc<str>]) {
        let mut holders = Vec::new();
        for Contents { place, form, texts, .. } in
            self.places.iter().filter(|contents| contents.is_hidden)
        {
            for (key, text) in
                texts.iter().filter(|(_, text)| values.iter().any(|value| text.contains(&**value)))
            {
                holders.push(StateEntry {
                    place: place.clone(),
                    form: *form,
                    id: FxBuildHasher.hash_one((place.id, key, text)),
                    key: key.clone(),
                    text: text.clone(),
                    traits: 0,
                    since_ns: None,
                    at_ns: self.now_ns,
                    is_new_key: false,
                });
            }
        }
        self.change(Change::Searched { id, holders, is_whole: true });
    }

    /// The place held this before the trace began. The key is empty unless it is a map.
    pub fn held_at_attach(&mut self, place: Place, key: &str, text: &str) {
        self.poll(place, key, text, None);
    }

    /// A poll sees that the variable has a new value.
    pub fn set(&mut self, variable: Place, text: &str) {
        self.insert(variable, "", text);
    }

    /// A poll sees that the array has one more item.
    pub fn push(&mut self, array: Place, text: &str) {
        self.insert(array, "", text);
    }

    /// A poll sees a new or changed entry in the map.
    pub fn insert(&mut self, map: Place, key: &str, text: &str) {
        self.poll(map, key, text, Some(self.now_ns));
    }

    /// A whole call, in which the server adds `id` to `store` as a key and replies with it.
    pub fn issue(&mut self, user: impl Into<User>, tool: &str, store: Place, id: &str) {
        let call = self.call(user, tool, json!({}));
        self.insert(store, id, "new");
        self.reply(call, json!({ "id": id }));
    }

    /// A watchpoint sees the call write the variable. No poll does.
    pub fn writes(&mut self, call: Call, variable: Place, text: &str) {
        self.places[variable.0].texts.insert(String::new(), text.into());
        self.access(call, variable, Via::Word, true, "");
    }

    /// A watchpoint sees the call read the variable.
    pub fn reads(&mut self, call: Call, variable: Place) {
        self.access(call, variable, Via::Word, false, "");
    }

    /// A watchpoint sees the call write a boolean, which has no text.
    pub fn writes_flag(&mut self, call: Call, variable: Place, flag: bool) {
        self.access_flag(call, variable, true, flag);
    }

    pub fn reads_flag(&mut self, call: Call, variable: Place, flag: bool) {
        self.access_flag(call, variable, false, flag);
    }

    fn access_flag(&mut self, call: Call, variable: Place, is_write: bool, flag: bool) {
        let stack = self.stack_of(if is_write { "writer" } else { "reader" });
        let content = Summary { hash: FxBuildHasher.hash_one(flag), ..Summary::default() };
        let (token, place) = (call.token, self.places[variable.0].place.id);
        let (via, key) = (Via::Word, String::new());
        self.step(Observed::Access(Access { token, place, via, is_write, stack, key, content }));
    }

    /// A Map probe sees the call look up this key.
    pub fn looks_up(&mut self, call: Call, map: Place, key: &str) {
        self.access(call, map, Via::MapEntry, false, key);
    }

    /// A poll counts the collection's entries, and finds that each takes `entry_bytes`.
    pub fn measure(&mut self, collection: Place, size: u64, entry_bytes: u64) {
        self.measure_capped(collection, size, entry_bytes, None);
    }

    /// As `measure`, where the heap may show how large the collection can get.
    pub fn measure_capped(
        &mut self,
        collection: Place,
        size: u64,
        entry_bytes: u64,
        cap: Option<u64>,
    ) {
        let (place, at_ns) = (collection.0 as u32, self.now_ns);
        let is_array = self.places[collection.0].form == Form::List;
        let kind = if is_array { Kind::Array } else { Kind::Map };
        self.event(Event::Size { place, at_ns, kind, size, cap });
        self.event(Event::Bytes { place, at_ns, bytes: size * entry_bytes });
    }

    /// The heap reader says something about the state as a whole.
    pub fn change(&mut self, change: Change) {
        self.observe(Observed::StateChange(change));
    }

    fn declare(&mut self, path: &str, form: Form) -> Place {
        let index = self.places.len();
        // The places under one variable have its line.
        let variable = |path: &str| path.split(['.', '[']).next().map(str::to_owned);
        let first = self
            .places
            .iter()
            .position(|known| variable(&known.place.reference.path) == variable(path));
        let line = Some(first.unwrap_or(index) as u32 + 1);
        let place = PlaceRef::new(path, Location { file: FILE.into(), line, column: None });
        let place = PolledPlace {
            id: index as u64,
            reference: Arc::new(place),
            is_application: true,
            is_weak: false,
            is_library_field: false,
        };
        let place = Arc::new(place);
        self.observe(Observed::StateChange(Change::Assignable(place.clone())));
        self.event(Event::Place(skillspy_event::Place {
            id: index as u32,
            path: path.into(),
            file: FILE.into(),
            line,
            column: None,
            origin: Origin::App,
            worker: None,
            is_weak: false,
        }));
        self.places.push(Contents {
            place,
            form,
            texts: BTreeMap::new(),
            polled: BTreeMap::new(),
            is_hidden: false,
        });
        Place(index)
    }

    fn poll(&mut self, place: Place, key: &str, text: &str, since_ns: Option<Nanos>) {
        let id = self.next_number();
        let at_ns = self.now_ns + STEP_MS * MILLISECOND;
        let contents = &mut self.places[place.0];
        contents.texts.insert(key.into(), text.into());
        if contents.is_hidden {
            return;
        }
        let replaced = match contents.form {
            Form::List => contents.polled.insert(format!("{id:09}"), id),
            _ => contents.polled.insert(key.into(), id),
        };
        let entry = StateEntry {
            place: contents.place.clone(),
            form: contents.form,
            id,
            key: key.into(),
            text: text.into(),
            traits: 0,
            since_ns,
            at_ns,
            is_new_key: since_ns.is_some() && replaced.is_none(),
        };
        if let Some(id) = replaced {
            self.observe(Observed::StateChange(Change::Went { id, at_ns }));
        }
        self.step(Observed::StateChange(Change::Came(entry)));
    }

    fn access(&mut self, call: Call, place: Place, via: Via, is_write: bool, key: &str) {
        let stack = self.stack_of(if is_write { "writer" } else { "reader" });
        let contents = &self.places[place.0];
        let text = contents.texts.get(key).cloned().unwrap_or_default();
        let content = Summary { hash: FxBuildHasher.hash_one(&text), text, ..Summary::default() };
        let (token, place) = (call.token, contents.place.id);
        let key = key.into();
        self.step(Observed::Access(Access { token, place, via, is_write, stack, key, content }));
    }
}
