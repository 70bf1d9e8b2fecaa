//! Black-box scenarios: the real binary, on the real kernel, each in a mount namespace of its own.

mod executor;
mod guest;
mod kernels;
mod observing;
mod random_operations;
