//! Which places the polls and the searches find values in, on each major of Node.

use super::start_with_library;
use skillspy_heap::state::{Depth, StateReader, contents::Contents};
use skillspy_observation::{Change, Form, StateEntry};
use skillspy_testing::{NODES, Script};
use std::{cell::Cell, sync::Arc};

const LIBRARY: &str = r"
    exports.remembering = (client) => {
      const bills = new Map();
      const put = (month, bill) => bills.set(month, bill);
      return new Proxy(client, { get: (target, name) => (name === 'put' ? put : target[name]) });
    };
    exports.keepLast = () => { let last; return (value) => { const before = last; last = value; return before; }; };
    exports.Indexed = class {
      #index = new Map(); #keys = Array(50).fill(undefined); #times = Array(50).fill(0); #values = Array(50).fill(undefined);
      set(key, value) {
        const at = this.#index.size;
        this.#index.set(key, at); this.#keys[at] = key; this.#times[at] = Date.now(); this.#values[at] = value;
      }
    };
    exports.Linked = class {
      #nodes = new Map();
      set(key, value) {
        const node = { value, before: [...this.#nodes.values()].at(-1) ?? null, after: null };
        if (node.before) node.before.after = node;
        this.#nodes.set(key, node);
      }
    };
    exports.ReplyParser = class { text = ''; };
    exports.middleware = () => { const seen = {}; return (key, value) => { seen[key] = value; }; };";

/// A line on stdin fills the state, and the next empties some of it. No value is in the source.
const APPLICATION: &str = r"
    const made = (name) => ['value', name, process.pid].join('-');
    const shelves = new Map([['bills', new Map()], ['notes', new Map()]]);
    const utility = library.remembering({});
    const card = library.keepLast();
    const orders = new library.Indexed();
    const linked = new library.Linked();
    const byTenant = new Map();
    const stack = [{ handle: library.middleware() }];
    const config = { current: null };
    const deep = new Map(), promised = new Map(), first = new Map(), second = [];
    const parser = new library.ReplyParser(), socket = new (require('net').Socket)(), waiting = [];
    const steps = [() => {
      shelves.get('bills').set('jan', made('nested'));
      utility.put('feb', made('proxied'));
      card({ line: made('last') });
      orders.set(7, { label: made('other') });
      orders.set(8, { label: made('indexed') });
      linked.set('a1', made('neighbour'));
      linked.set('b2', made('linked'));
      byTenant.set(made('tenant'), new Map([['mar', { rows: [{ label: `(${made('tenants')})` }] }]]));
      stack[0].handle('/url/1', made('middleware'));
      config.current = made('field');
      deep.set('apr', Array(12).fill(0).reduce((inner) => [inner], made('deep')));
      promised.set('may', Promise.resolve({ label: made('promised') }));
      second.push(first.set('jun', { label: made('shared') }).get('jun'));
      parser.text = made('passing');
      socket.pending_text = made('passing');
      waiting.push(new Promise(() => {}));
      (async (text) => { await waiting[0]; console.log(text); })(made('passing'));
      made('garbage');
    }, () => { gc(); gc(); byTenant.forEach((inner) => inner.set('mar', made('later'))); }];
    process.stdin.on('data', () => { steps.shift()(); console.log('done'); });
    gc(); console.log('ready');";

struct Traced {
    script: Script,
    state: StateReader,
    contents: Contents,
    clock_ns: Cell<u64>,
}

impl Traced {
    fn start(node: &str) -> Self {
        let (script, state) = start_with_library(node, APPLICATION, LIBRARY);
        let mut contents = Contents::new(None);
        contents.adopt(&state, &|| 0, &mut Vec::new());
        Self { script, state, contents, clock_ns: Cell::new(0) }
    }

    fn step(&mut self) {
        self.script.poke();
        assert_eq!(self.script.line(), "done\n");
    }

    fn value(&self, name: &str) -> String {
        format!("value-{name}-{}", self.script.pid())
    }

    fn now(&self) -> u64 {
        self.clock_ns.update(|now_ns| now_ns + 1_000_000_000);
        self.clock_ns.get()
    }

    fn poll(&mut self) -> Vec<Change> {
        let (now_ns, mut changes) = (self.now(), Vec::new());
        self.contents.poll_all(&self.state, &|| now_ns, u64::MAX, &mut changes);
        changes
    }

    /// The holders of these values. The search must be whole.
    fn search(&mut self, names: &[&str]) -> Vec<StateEntry> {
        let values: Vec<Arc<str>> = names.iter().map(|name| self.value(name).into()).collect();
        let found = self.state.heap_walker(None).holders(&values, &mut || true);
        let (now_ns, mut changes) = (self.now(), Vec::new());
        self.contents.adopt_holders(&mut self.state, 9, found, &|| now_ns, &mut changes);
        match changes.pop() {
            Some(Change::Searched { id: 9, holders, is_whole: true }) => holders,
            _ => panic!("the search for {names:?} did not end whole"),
        }
    }
}

fn came<'a>(changes: &'a [Change], value: &str) -> Vec<&'a StateEntry> {
    let entries = changes.iter().filter_map(|change| match change {
        Change::Came(entry) => Some(entry),
        _ => None,
    });
    entries.filter(|entry| entry.text.contains(value)).collect()
}

fn described(entry: &StateEntry) -> (&str, Form, &str) {
    (&entry.place.reference.path, entry.form, &entry.key)
}

#[test]
#[ignore = "needs Node or root: run `cargo xtask test`"]
fn polls_see_each_kind_of_cache_at_one_place_and_under_its_key() {
    for node in NODES {
        let mut traced = Traced::start(node);
        traced.step();
        let changes = traced.poll();
        for (name, expected) in [
            ("nested", ("shelves[*]", Form::Keyed, "jan")),
            ("proxied", ("utility.bills", Form::Keyed, "feb")),
            ("last", ("card.last", Form::Slot, "")),
            ("indexed", ("orders.#index", Form::Keyed, "8")),
            ("linked", ("linked.#nodes", Form::Keyed, "b2")),
        ] {
            let entries = came(&changes, &traced.value(name));
            let found: Vec<_> = entries.iter().map(|entry| described(entry)).collect();
            assert_eq!(found, [expected], "Node {node}");
            let place = &entries[0].place;
            assert_eq!(&*place.reference.file, "/app/main.js");
            assert!(traced.contents.watch_target(&traced.state, place.id).is_some(), "{name}");
        }
    }
}

#[test]
#[ignore = "needs Node or root: run `cargo xtask test`"]
fn a_search_names_the_state_that_holds_a_value_and_polls_it_from_then_on() {
    for node in NODES {
        let mut traced = Traced::start(node);
        traced.step();
        let mut names = [
            ("nested", ("shelves[*]", Form::Keyed, "jan")),
            ("proxied", ("utility.bills", Form::Keyed, "feb")),
            ("last", ("card.last", Form::Slot, "")),
            ("indexed", ("orders.#index", Form::Keyed, "8")),
            ("middleware", ("stack[*].seen", Form::Keyed, "/url/1")),
            ("field", ("config.current", Form::Slot, "")),
            ("deep", ("deep", Form::Keyed, "apr")),
            ("promised", ("promised", Form::Keyed, "may")),
        ];
        names.sort_by_key(|(_, expected)| expected.0);
        let mut holders = traced.search(&names.map(|(name, _)| name));
        holders.sort_by_key(|holder| holder.place.reference.path.clone());
        let found: Vec<_> = holders.iter().map(described).collect();
        assert_eq!(found, names.map(|(_, expected)| expected), "Node {node}");
        for (holder, (name, _)) in holders.iter().zip(names) {
            assert!(holder.text.contains(&traced.value(name)), "{name}");
        }

        // What is only passing through, or is garbage, has no holder.
        let holders = traced.search(&["shared", "tenants", "passing", "garbage"]);
        let mut found: Vec<_> = holders.iter().map(described).collect();
        found.sort_by_key(|found| found.0);
        let inner = ("byTenant[*]", Form::Keyed, "mar");
        let expected = [inner, ("first", Form::Keyed, "jun"), ("second", Form::List, "")];
        assert_eq!(found, expected, "Node {node}");

        let holder = holders.iter().find(|holder| described(holder) == inner).unwrap();
        assert_eq!(holder.place.reference.line, Some(8));
        traced.step();
        traced.state.survey(Depth::All);
        let changes = traced.poll();
        let later = came(&changes, &traced.value("later"));
        assert!(later.iter().any(|entry| entry.place.id == holder.place.id), "Node {node}");
        let has_gone =
            |change: &Change| matches!(change, Change::Went { id, .. } if *id == holder.id);
        assert!(changes.iter().any(has_gone), "Node {node}");
        assert!(traced.contents.watch_target(&traced.state, holder.place.id).is_some());
    }
}
