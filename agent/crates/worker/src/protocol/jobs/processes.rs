//! The jobs that describe other processes and their mount namespaces.

use serde::{Deserialize, Serialize};

/// Finds the other mount namespaces that have a process.
#[derive(Serialize, Deserialize)]
pub struct FindNamespaces {
    /// The processes to look at, each with one of its threads, unless that is all of them.
    pub among: Option<Vec<(u32, u32)>>,
}

/// Reads the mountinfo of the first few of these threads. Closing that file can tear down a namespace
/// and its filesystems, so the daemon does not read it itself.
#[derive(Serialize, Deserialize)]
pub struct ReadMountinfo(pub Vec<u32>);

/// Finds the threads that are asleep in a mount call.
#[derive(Serialize, Deserialize)]
pub struct FindSleepingCalls;
