//! Prints answers for people, with a file for each command, so that `mountscope` and the kubectl plugin use the same
//! words. `output` has the tables, the colours and the writing itself.
//!
//! This crate does not know where an answer comes from, and it builds on macOS and Windows too.

pub mod blocked;
pub mod doctor;
pub mod findings;
pub mod fix;
pub mod output;
pub mod volumes;
pub mod why;
