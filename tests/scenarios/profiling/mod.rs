//! `trace`, `profile` and `top`.

mod live;
mod saved;
mod support;
mod top;
mod trace;
