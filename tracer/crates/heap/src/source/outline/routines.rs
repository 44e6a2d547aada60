//! A script's functions: which variable each name in them means, and which run at startup.

use rustc_hash::{FxHashMap, FxHashSet};

/// Startup calls are followed this many functions deep.
const MAX_STARTUP_DEPTH: usize = 8;

/// The function that declares a variable, and its name. Blocks are not told apart.
pub type Variable<'a> = (usize, &'a str);

/// A function of the script, or its top level.
#[derive(Default)]
pub struct Routine<'a> {
    pub parent: usize,
    pub end: u32,
    /// The variable that holds it.
    pub name: Option<&'a str>,
    pub called_names: Vec<&'a str>,
    /// The ends of the function expressions that it calls at once, or passes to `then`.
    pub called_ends: Vec<u32>,
    pub is_constructor: bool,
    /// It starts a server or is a whole module, so it runs at startup whoever calls it.
    pub always_starts: bool,
}

/// All functions of a script, and the variables that each declares.
pub struct Routines<'a> {
    /// The first is the top level.
    pub all: Vec<Routine<'a>>,
    pub declared: FxHashSet<Variable<'a>>,
}

impl<'a> Routines<'a> {
    pub fn new() -> Self {
        Self { all: vec![Routine::default()], declared: FxHashSet::default() }
    }

    /// `None` for a global.
    pub fn resolve(&self, from: usize, name: &'a str) -> Option<Variable<'a>> {
        let outwards =
            std::iter::successors(Some(from), |&inner| (inner > 0).then(|| self.all[inner].parent));
        outwards.map(|routine| (routine, name)).find(|variable| self.declared.contains(variable))
    }

    /// The indexes of the functions that the top level calls, directly or through others.
    pub fn at_startup(&self) -> FxHashSet<usize> {
        let (mut by_name, mut by_end) =
            (FxHashMap::<_, Vec<usize>>::default(), FxHashMap::<_, Vec<usize>>::default());
        for (index, routine) in self.all.iter().enumerate() {
            by_end.entry(routine.end).or_default().push(index);
            if let Some(variable) = routine.name.and_then(|name| self.resolve(routine.parent, name))
            {
                by_name.entry(variable).or_default().push(index);
            }
        }
        let mut running: Vec<usize> = (0..self.all.len())
            .filter(|&index| index == 0 || self.all[index].always_starts)
            .collect();
        let mut started = FxHashSet::from_iter(running.iter().copied());
        for _ in 0..MAX_STARTUP_DEPTH {
            let mut called = Vec::new();
            for &caller in &running {
                let Routine { called_names, called_ends, .. } = &self.all[caller];
                let named = called_names
                    .iter()
                    .filter_map(|name| by_name.get(&self.resolve(caller, name)?));
                called.extend(
                    named.chain(called_ends.iter().filter_map(|end| by_end.get(end))).flatten(),
                );
            }
            running = called.into_iter().filter(|&index| started.insert(index)).collect();
        }
        started
    }
}
