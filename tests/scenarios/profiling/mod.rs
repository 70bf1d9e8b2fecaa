//! `trace`, `profile` and `top`.
