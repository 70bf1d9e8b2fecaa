//! Checks that a filesystem answers, without adding to the workers that hang in it.

pub mod check;
pub mod lock;
