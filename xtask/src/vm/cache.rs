//! Downloads the image of a guest once, and keeps it for later runs.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
};

use anyhow::Result;

use super::{apt, image::Image, kernel::Kernel, programs};
use crate::{shell, test};

/// The code that decides what an image holds. Its hash is part of the image's name, so a change to
/// any of these files leads to a new image.
const RECIPE: [&str; 5] = [
    include_str!("apt.rs"),
    include_str!("cache.rs"),
    include_str!("image.rs"),
    include_str!("kernel.rs"),
    include_str!("programs.rs"),
];

/// The image for `kernel`, which is built first if the cache does not have it.
pub fn fetch(kernel: Kernel) -> Result<Image> {
    let architecture = kernel.architecture;
    let mut recipe = DefaultHasher::new();
    (RECIPE, test::TOOLS).hash(&mut recipe);
    let guests = shell::cache()?.join("guests");
    let name = format!("linux-{}", kernel.name);
    let directory = guests.join(format!("{name}-{:016x}", recipe.finish()));

    fs::create_dir_all(&guests)?;
    let lock = File::create(guests.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !directory.exists() {
        eprintln!("fetching {name}");
        apt::retry_with_fresh_lists(|| {
            let scratch = tempfile::tempdir_in(&guests)?;
            let partial = Image { architecture, directory: scratch.path().join("image") };
            kernel.install(&partial, scratch.path())?;
            programs::install(architecture, &partial, scratch.path())?;
            Ok(fs::rename(partial.directory, &directory)?)
        })?;
    }
    Ok(Image { architecture, directory })
}
