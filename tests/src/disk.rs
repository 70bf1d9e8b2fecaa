//! A filesystem on a loop device.

use std::{
    fs::{self, File},
    path::Path,
    process::Command,
};

use rustix::mount::{MountFlags, mount};
use tempfile::NamedTempFile;

use crate::run;

/// A loop device on a temporary image. It is detached when this is dropped, or if it is still
/// mounted then, at its unmount.
pub struct Disk {
    /// The device's path, such as `/dev/loop0`.
    pub device: String,
    image: NamedTempFile,
}

impl Disk {
    /// Makes a disk that holds only zeros. The image is sparse, and outside the sandbox, whose
    /// tmpfs would hold it in memory.
    #[track_caller]
    pub fn blank(megabytes: u64) -> Self {
        let image = tempfile::Builder::new().prefix("scenario-disk").tempfile().unwrap();
        image.as_file().set_len(megabytes << 20).unwrap();
        let device = run(&["losetup", "--find", "--show", image.path().to_str().unwrap()]);
        Self { device, image }
    }

    #[track_caller]
    pub fn ext4(megabytes: u64) -> Self {
        Self::made_by(&["mkfs.ext4", "-q", "-F"], megabytes)
    }

    /// Makes a disk, and formats it with `program`, which gets the device as its last argument.
    #[track_caller]
    pub fn made_by(program: &[&str], megabytes: u64) -> Self {
        let disk = Self::blank(megabytes);
        run(&[program, &[&disk.device]].concat());
        disk
    }

    /// Moves the image to a new loop device that refuses writes.
    #[track_caller]
    pub fn write_protected(mut self) -> Self {
        let protected = run(&["losetup", "--find", "--show", "--read-only", self.image()]);
        run(&["losetup", "--detach", &std::mem::replace(&mut self.device, protected)]);
        self
    }

    /// The file that holds what has reached the device.
    pub fn image(&self) -> &str {
        self.image.path().to_str().unwrap()
    }

    /// Mounts it as ext4. Makes the directory if need be.
    #[track_caller]
    pub fn mount(&self, target: impl AsRef<Path>) {
        fs::create_dir_all(&target).unwrap();
        mount(&self.device, target.as_ref(), "ext4", MountFlags::empty(), None).unwrap();
    }

    /// Whether nothing has been written to it. Reads all of it.
    pub fn is_blank(&self) -> bool {
        File::open(&self.device).unwrap().sync_all().unwrap();
        fs::read(self.image.path()).unwrap().iter().all(|byte| *byte == 0)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("losetup").args(["--detach", &self.device]).output();
    }
}
