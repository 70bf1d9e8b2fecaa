//! The layout of an image: the directory that holds everything that is downloaded for a guest.

use std::path::PathBuf;

use crate::architecture::Architecture;

pub struct Image {
    pub architecture: Architecture,
    pub directory: PathBuf,
}

impl Image {
    pub fn vmlinux(&self) -> PathBuf {
        self.directory.join("vmlinux")
    }

    /// The kernel modules that the guest needs in order to mount its root. Their names sort in the
    /// order in which they must be loaded.
    pub fn boot_modules(&self) -> PathBuf {
        self.directory.join("boot-modules")
    }

    /// Files that the guest sees on top of the host's, through an overlay.
    pub fn layer(&self) -> PathBuf {
        self.directory.join("layer")
    }
}
