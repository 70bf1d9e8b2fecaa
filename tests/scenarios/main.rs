//! Black-box scenarios: the real binary, on the real kernel, each in a mount namespace of its own.
//! [`catalog`] explains how a scenario declares in which guests it runs.

#[macro_use]
extern crate mountscope_test_macros;

mod catalog;
mod diagnosis;
mod executor;
mod fixing;
mod guest;
mod kernels;
mod kubernetes;
mod node;
mod node_plugin;
mod observing;
mod profiling;
mod random_operations;
mod spoilers;
