//! The official Node builds that the tests run. `nodes.rs` downloads them, and every test that runs on
//! each major takes its list from here. It also says where Postgres is installed.

use std::{fs, path::PathBuf};

/// Calls the macro `$then` with its arguments and a row for each build, oldest first: the name of its
/// test, its major and its version. `LONG` leaves a build out of the quick suite's slow tests.
#[macro_export]
macro_rules! with_official_nodes {
    ($then:ident!($($arguments:tt)*)) => {
        $then! { $($arguments)*
            node_20 "20" "20.20.2" LONG,
            node_22 "22" "22.24.0" LONG,
            node_24 "24" "24.24.0",
            node_26 "26" "26.15.1" LONG
        }
    };
}

macro_rules! define_lists {
    ($($test:ident $major:literal $version:literal $($long:ident)?),*) => {
        const COUNT: usize = [$($major),*].len();
        /// Each major and the version that is downloaded for it.
        pub const OFFICIAL_NODES: [(&str, &str); COUNT] = [$(($major, $version)),*];
        /// The names in `target/nodes/` of the builds that are supported in full.
        pub const NODES: [&str; COUNT + 1] = [$($major,)* "musl"];
    };
}
with_official_nodes!(define_lists!());

pub const OLDEST_NODE: &str = OFFICIAL_NODES[0].0;
pub const NEWEST_NODE: &str = OFFICIAL_NODES[COUNT - 1].0;

/// The majors as skillspy's messages must name them: "1, 2 or 3".
pub fn majors_in_words() -> String {
    format!("{} or {NEWEST_NODE}", NODES[..COUNT - 1].join(", "))
}

/// The folder in which Debian keeps the programs of a Postgres server, which are not on `PATH`.
pub fn postgres_programs() -> Option<PathBuf> {
    let versions = fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
    versions
        .map(|version| version.path().join("bin"))
        .filter(|bin| bin.join("initdb").exists())
        .max()
}
