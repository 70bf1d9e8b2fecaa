//! The daemon. [`daemon`] puts the other crates together, and [`services`] lists what a client may ask of them.
//! The HTTP API, the CSI plugin and the OTLP exporter each translate to and from one protocol.
//!
//! This crate must not decide anything about a mount, and must not know the command line or print for people.

mod api;
pub mod csi;
pub mod daemon;
pub mod otlp;
pub mod services;
