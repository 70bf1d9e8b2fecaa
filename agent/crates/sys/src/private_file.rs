//! Writes a file that only its owner can read, whatever was there before.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags, openat2},
    io::Errno,
};
use tempfile::NamedTempFile;

const MODE: u32 = 0o600;

/// A device, a pipe, or a descriptor such as `/dev/stdout` belongs to the caller, and keeps its mode.
pub fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    let is_plain_file = fs::symlink_metadata(path).is_ok_and(|found| found.is_file());
    // That fails if the directory cannot be written to, or if the file is a mount point.
    if is_plain_file && replace(path, contents).is_ok() {
        return Ok(());
    }
    let mut file =
        File::options().write(true).create(true).truncate(false).mode(MODE).open(path)?;
    if file.metadata()?.is_file() {
        if is_plain_file || path.is_symlink() && !is_descriptor(path) {
            file.set_permissions(Permissions::from_mode(MODE))?;
        }
        file.set_len(0)?;
    }
    file.write_all(contents)
}

/// Puts a new file in the old one's place. Whoever owns the old one, or has it open, gains nothing.
fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}

/// Whether the path leads through a link such as `/proc/self/fd/1`.
pub fn is_descriptor(path: &Path) -> bool {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS).err() == Some(Errno::LOOP)
}
