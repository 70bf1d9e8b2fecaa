//! The name of a PersistentVolumeClaim, as answers give it.

use serde::{Deserialize, Serialize};

/// A PersistentVolumeClaim.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    /// This is `None` until the claim has been read.
    pub uid: Option<String>,
}
