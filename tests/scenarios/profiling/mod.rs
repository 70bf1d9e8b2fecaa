//! `trace`, `profile` and `top`.

mod live;
mod saved;
mod table_cost;
mod top;
mod trace;
