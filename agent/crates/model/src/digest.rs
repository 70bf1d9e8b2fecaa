//! The one hash that has to be the same in every process and release.

use sha2::{Digest, Sha256};

/// The SHA-256 digest of some bytes, in hexadecimal.
pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(bytes))
}
