//! The cached part of a guest: all that has to be downloaded.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    path::PathBuf,
};

use anyhow::Result;

use super::{apt, kernel::Kernel, nfs_tools};
use crate::shell;

/// The code that decides what an image holds. A change to it gives a new image.
const RECIPE: [&str; 4] = [
    include_str!("apt.rs"),
    include_str!("image.rs"),
    include_str!("kernel.rs"),
    include_str!("nfs_tools.rs"),
];

pub struct Image {
    directory: PathBuf,
}

impl Image {
    pub fn fetch(kernel: Kernel) -> Result<Self> {
        let mut recipe = DefaultHasher::new();
        RECIPE.hash(&mut recipe);
        let guests = shell::cache()?.join("guests");
        let name = kernel.metapackage();
        let image = Self { directory: guests.join(format!("{name}-{:016x}", recipe.finish())) };

        fs::create_dir_all(&guests)?;
        let lock = File::create(guests.join(format!("{name}.lock")))?;
        lock.lock()?;
        if !image.directory.exists() {
            eprintln!("fetching {name}");
            apt::retry_with_fresh_lists(|| {
                let scratch = tempfile::tempdir_in(&guests)?;
                let partial = Self { directory: scratch.path().join("image") };
                kernel.install(&partial, &scratch.path().join("kernel"))?;
                nfs_tools::install(&partial, &scratch.path().join("tools"))?;
                Ok(fs::rename(partial.directory, &image.directory)?)
            })?;
        }
        Ok(image)
    }

    pub fn vmlinux(&self) -> PathBuf {
        self.directory.join("vmlinux")
    }

    /// What it takes to mount the guest's root. Their names sort in the order of loading.
    pub fn boot_modules(&self) -> PathBuf {
        self.directory.join("boot-modules")
    }

    /// Files that the guest sees on top of the host's.
    pub fn layer(&self) -> PathBuf {
        self.directory.join("layer")
    }
}
