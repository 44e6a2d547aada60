//! Which caps are read from the heap, on each major of Node.

use super::start_with_library;
use skillspy_event::Event;
use skillspy_heap::state::Depth;
use skillspy_testing::NODES;
use std::collections::BTreeMap;

const LIBRARY: &str = r"
    exports.Indexed = class {
      #a; #b = new Map(); #c; #d;
      constructor(room) { this.#a = room; this.#c = Array(room).fill(undefined); this.#d = Array(room).fill(undefined); }
      set(key, value) { const at = this.#b.size; this.#b.set(key, at); this.#c[at] = key; this.#d[at] = value; }
    };
    exports.Store = class {
      constructor(options) { this.options = options; this.data = new Map(); }
      set(key, value) { this.data.set(key, value); }
    };
    exports.Events = class {
      #events = new Map();
      constructor(most) { this.most = most; }
      set(key, value) {
        this.#events.set(key, value);
        while (this.#events.size > this.most) this.#events.delete(this.#events.keys().next().value);
      }
    };";

const APPLICATION: &str = r"
    const settings = { keep: Number('300') };
    const timings = [], named = [], unlimited = [], overrun = [];
    const byUser = new Map([[1, []], [2, []]]);
    const careless = new (class { maxSize = 100; items = []; })();
    const remember = ((most) => {
      const seen = new Set();
      return (key) => { if (seen.size < most) seen.add(key); };
    })(400);
    const options = { maxKeys: 600 };
    const indexed = new library.Indexed(500), store = new library.Store(options), events = new library.Events(700);
    function add(n) {
      if (timings.push(n) > 200) timings.shift();
      named.push(n);
      if (named.length > settings.keep) named.shift();
      if (unlimited.push(n) > 100) console.warn('large');
      if (overrun.push(n) === 10 && n < 0) overrun.shift();
      const own = byUser.get(1 + n % 2);
      if (own.push(n) > 50) own.shift();
      careless.items.push(n);
      remember(n);
      for (const cache of [indexed, store, events]) cache.set(n, { n });
    }
    process.stdin.on('data', () => { for (let n = 0; n < 40; n++) add(n); console.log('done'); });
    gc(); console.log('ready');";

#[test]
#[ignore = "needs Node or root: run `cargo xtask test`"]
fn a_cap_is_read_from_the_source_or_from_a_librarys_cache_if_it_is_obeyed() {
    for node in NODES {
        let (mut script, mut state) = start_with_library(node, APPLICATION, LIBRARY);
        let (mut paths, mut caps) = (BTreeMap::new(), BTreeMap::new());
        let mut note = |event| match event {
            Event::Place(place) => _ = paths.insert(place.id, place.path),
            Event::Size { place, size: 40, cap, .. } => _ = caps.insert(paths[&place].clone(), cap),
            _ => {}
        };
        state.poll(Depth::All, 0, &mut note);
        script.poke();
        assert_eq!(script.line(), "done\n");
        state.survey(Depth::All);
        state.poll(Depth::All, 1, &mut note);
        for (path, cap) in [
            ("timings", Some(200)),
            ("named", Some(300)),
            ("byUser[*]", Some(100)),
            ("remember.seen", Some(400)),
            ("indexed.#b", Some(500)),
            ("store.data", Some(600)),
            ("events.#events", Some(700)),
            ("unlimited", None),
            ("overrun", None),
            ("careless.items", None),
        ] {
            assert_eq!(caps.get(path), Some(&cap), "{path} on Node {node}");
        }
    }
}
