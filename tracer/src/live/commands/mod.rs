//! The commands that trace or read a running process, and their parts.

pub mod agent;
pub mod check;
pub mod demo;
pub mod doctor;
pub mod dump;
mod earlier_dump;
pub mod find;
mod launch;
pub mod ps;
pub mod record;
mod recorder;
mod selection;
mod session;
pub mod top;
