//! `trace`, `profile` and `top`.

mod live;
mod saved;
mod top;
mod trace;
