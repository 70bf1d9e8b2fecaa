//! The jobs that find what keeps a mount busy.

use serde::{Deserialize, Serialize};

use crate::findings::{HolderQuery, MountQuery};

/// Finds the open files, working and root directories, programs and sockets that hold what is sought. It
/// sends each as a progress message, and answers with the processes that could hold it and may not be looked at.
#[derive(Serialize, Deserialize)]
pub struct FindOpenFiles(pub HolderQuery);

/// As [`FindOpenFiles`], for memory mappings.
#[derive(Serialize, Deserialize)]
pub struct FindMappedFiles(pub HolderQuery);

/// Lists all loop devices and swap areas.
#[derive(Serialize, Deserialize)]
pub struct FindLoopsAndSwaps;

/// Finds the wanted mounts in other mount namespaces, and sends each as a progress message.
#[derive(Serialize, Deserialize)]
pub struct FindCopies(pub MountQuery);
