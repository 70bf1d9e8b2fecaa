//! Reads sysfs through a descriptor that is opened once, for the same reason as in `procfs.rs`.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::OwnedFd,
    sync::OnceLock,
};

use rustix::{
    fs::{Dir, Mode, OFlags, open, openat, readlinkat},
    io::Errno,
};

static DIRECTORY: OnceLock<Result<OwnedFd, Errno>> = OnceLock::new();

/// Opens /sys at the first call. Call it before entering a mount namespace that may have none.
pub fn directory() -> io::Result<&'static OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    DIRECTORY
        .get_or_init(|| open("/sys", flags, Mode::empty()))
        .as_ref()
        .map_err(|errno| (*errno).into())
}

/// Opens a file by its path below /sys.
pub fn file(path: &str) -> io::Result<File> {
    Ok(openat(directory()?, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// Writes a value to a file that exists.
pub fn write(path: &str, value: &str) -> io::Result<()> {
    let file = openat(directory()?, path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    File::from(file).write_all(value.as_bytes())
}

pub fn read(path: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file(path)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A file of one line, without its newline.
pub fn line(path: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(read(path)?.trim_ascii_end()).into_owned())
}

/// The last component of what a link points to, which for a device is the kernel's name for it.
pub fn link_name(path: &str) -> io::Result<String> {
    Ok(link(path)?.rsplit('/').next().unwrap_or_default().to_owned())
}

/// The names in a directory. There are none if it cannot be read.
pub fn names(path: &str) -> Vec<String> {
    let entries = file(path).and_then(|directory| Ok(Dir::new(directory)?));
    let names = entries.into_iter().flatten().map_while(Result::ok);
    let names = names.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names.filter(|name| !name.starts_with('.')).collect()
}

/// What a link points to, as it is written.
pub fn link(path: &str) -> io::Result<String> {
    Ok(readlinkat(directory()?, path, Vec::new())?.to_string_lossy().into_owned())
}
