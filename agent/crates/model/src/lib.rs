//! The types that every part of mountscope shares, and the logic that needs nothing but them: events, the
//! mount table, mount options, the masking of secrets, and the requests and answers of the API.
//!
//! This crate does no I/O and knows no other crate of the agent, and it builds on macOS and Windows too, so that
//! a client on another machine can use it.

pub mod answers;
pub mod backoff;
pub mod digest;
pub mod errors;
pub mod event;
pub mod features;
pub mod fstype;
pub mod kubelet;
pub mod options;
pub mod remedy;
pub mod requests;
pub mod secrets;
pub mod space;
pub mod table;
pub mod units;
