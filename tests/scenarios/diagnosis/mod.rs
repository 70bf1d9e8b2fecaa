//! The alerts, `why` and `doctor`, each with the real fault and a near miss.

mod causes;
mod children;
mod dead_fuse;
mod disks;
mod doctor;
mod evidence;
mod findings;
mod fuse;
mod healthy;
mod holders;
mod leaks;
mod nfs;
mod pileups;
mod smb;
mod space;
mod storms;
mod stuck;
pub mod support;
mod symptoms;
