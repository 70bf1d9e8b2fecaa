//! The alerts and `why`, each with the real fault and a near miss.

mod children;
mod fuse;
mod healthy;
mod holders;
mod nfs;
mod pileups;
mod storms;
mod stuck;
mod support;
