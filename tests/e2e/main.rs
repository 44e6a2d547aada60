//! Real probes on real Node processes. Every expectation comes from a fixture or its clients.

/// Declares a test for each Node build, around a function that takes the build's name. With `long`,
/// only Node 24's is in the quick suite.
macro_rules! on_each_node {
    ($check:ident) => {
        on_each_node!($check: node_20 "20", node_22 "22", node_24 "24", node_26 "26", musl "musl");
    };
    ($check:ident, long) => {
        on_each_node!($check: node_24 "24", node_20 "20" LONG, node_22 "22" LONG, node_26 "26" LONG, musl "musl" LONG);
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
mod blocked_output;
mod budget;
mod commands;
mod copied_builtins;
mod deploy_tools;
mod exports;
mod faults;
mod finding;
mod flamegraphs;
mod gaps;
mod hazards;
mod helpers;
mod install;
mod launch;
mod links;
mod maps;
mod memory;
mod merging;
mod old_kernel;
mod owners;
mod packaging;
mod profile;
mod published;
mod recordings;
mod refusals;
mod released;
mod search;
mod secrets;
mod state;
mod survival;
mod telemetry;
mod traffic;
mod transports;
mod tui;
mod users;
mod wire;
