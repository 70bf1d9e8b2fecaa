//! Downloads Ceph for the guests. It is large and few scenarios need it, so it is no part of their images.

use std::{
    fs::{self, File},
    path::PathBuf,
};

use anyhow::Result;

use super::apt::{self, Archive};
use crate::shell;

const PACKAGES: &[&str] = &["ceph-common", "ceph-mds", "ceph-mon", "ceph-osd"];

/// The tree in which those are unpacked, with what they need and this machine lacks.
pub fn fetch() -> Result<PathBuf> {
    let guests = shell::cache()?.join("guests");
    let tree = guests.join("ceph");
    fs::create_dir_all(&guests)?;
    let lock = File::create(guests.join("ceph.lock"))?;
    lock.lock()?;
    if !tree.exists() {
        eprintln!("fetching Ceph");
        apt::retry_with_fresh_lists(|| {
            let scratch = tempfile::tempdir_in(&guests)?;
            let partial = scratch.path().join("tree");
            let archive = Archive::of_this_machine();
            archive.unpack(&archive.missing_for(PACKAGES)?, &partial)?;
            Ok(fs::rename(partial, &tree)?)
        })?;
    }
    Ok(tree)
}
