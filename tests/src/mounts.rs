//! Mount calls that must succeed, and the kernel's own account of the result.

use std::{ffi::CString, fs, path::Path};

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind};

/// Makes the directory if need be.
#[track_caller]
pub fn tmpfs(target: impl AsRef<Path>) {
    tmpfs_with(target, "");
}

#[track_caller]
pub fn tmpfs_with(target: impl AsRef<Path>, options: &str) {
    fs::create_dir_all(&target).unwrap();
    mount(
        "scratch",
        target.as_ref(),
        "tmpfs",
        MountFlags::empty(),
        &*CString::new(options).unwrap(),
    )
    .unwrap();
}

#[track_caller]
pub fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) {
    mount_bind(source.as_ref(), target.as_ref()).unwrap();
}

#[track_caller]
pub fn unmount(target: impl AsRef<Path>) {
    rustix::mount::unmount(target.as_ref(), UnmountFlags::empty()).unwrap();
}

/// The calling thread's mountinfo.
pub fn mountinfo() -> Vec<u8> {
    fs::read("/proc/thread-self/mountinfo").unwrap()
}

/// Its lines for one target, which must need no escaping.
pub fn lines_at(target: &str) -> Vec<String> {
    String::from_utf8_lossy(&mountinfo())
        .lines()
        .filter(|line| line.split(' ').nth(4) == Some(target))
        .map(str::to_owned)
        .collect()
}
