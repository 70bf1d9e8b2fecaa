//! Black-box scenarios: the real binary, on the real kernel, each in a mount namespace of its own.

mod random_operations;
