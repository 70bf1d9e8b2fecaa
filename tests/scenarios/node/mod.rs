//! What a fleet needs of one node: pods' names, OTLP, metrics, `--mount-ns` and systemd.

mod host;
mod metrics;
mod otlp;
mod pods;
