//! From observations to findings, with no root and no Node.
//!
//! A scenario states a case by hand: see `scenario`. A capture replays a real trace: see `captures`.

mod captures;
mod gaps;
mod generated;
mod incident;
mod lineage;
mod messages;
mod pipeline;
mod rules;
mod scenario;
mod users;
