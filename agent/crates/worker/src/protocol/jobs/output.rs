//! The job that writes a command's output to a file.

use mountscope_model::event::Text;
use serde::{Deserialize, Serialize};

/// Writes a file that only its owner can read. A process that waits for a frozen disk cannot even exit, so a command
/// leaves this to a worker.
#[derive(Serialize, Deserialize)]
pub struct WriteFile {
    pub path: Text,
    pub contents: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub enum Written {
    Done,
    /// The path leads to a descriptor, such as stdout, which would be the worker's and not its caller's.
    IsDescriptor,
    Failed(String),
}
