//! Real probes on real Node processes. Every expectation comes from a fixture or its clients.

/// Declares a test for each Node build, around a function that takes the build's name. With `long`,
/// only Node 24's is in the quick suite.
macro_rules! on_each_node {
    ($check:ident) => {
        xtask::with_official_nodes!(on_each_node!(@quick $check));
    };
    ($check:ident, long) => {
        xtask::with_official_nodes!(on_each_node!(@long $check));
    };
    (@quick $check:ident $($test:ident $node:literal $version:literal $($long:ident)?),*) => {
        on_each_node!($check: $($test $node,)* musl "musl");
    };
    (@long $check:ident $($test:ident $node:literal $version:literal $($long:ident)?),*) => {
        on_each_node!($check: $($test $node $($long)?,)* musl "musl" LONG);
    };
    ($check:ident: $($test:ident $node:literal $($long:ident)?),*) => {
        mod $check {
            $(on_each_node!(@one $check $test $node $($long)?);)*
        }
    };
    (@one $check:ident $test:ident $node:literal) => {
        #[test]
        fn $test() { super::$check($node); }
    };
    (@one $check:ident $test:ident $node:literal LONG) => {
        #[test]
        #[ignore = "run `cargo xtask test-long`"]
        fn $test() { super::$check($node); }
    };
}

mod agent;
mod arm64;
mod blocked_output;
mod budget;
mod bulk;
mod check;
mod commands;
mod copied_builtins;
mod databases;
mod deploy_tools;
mod examples;
mod exports;
mod faults;
mod finding;
mod flamegraphs;
mod gaps;
mod growth;
mod hazards;
mod helpers;
mod http2;
mod incident;
mod install;
mod latency;
mod launch;
mod lineage;
mod links;
mod maps;
mod memory;
mod merging;
mod messages;
mod no_crossing;
mod old_kernel;
mod owners;
mod packaging;
mod places;
mod profile;
mod published;
mod recordings;
mod refusals;
mod released;
mod search;
mod secrets;
mod service;
mod sizes;
mod state;
mod survival;
mod telemetry;
mod third_party;
mod traffic;
mod transports;
mod tui;
mod users;
mod websocket;
mod wire;
mod workers;
