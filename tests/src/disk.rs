//! A filesystem on a loop device.

use std::{
    fs::{self, File},
    path::Path,
    process::Command,
};

use rustix::mount::{MountFlags, mount};
use tempfile::NamedTempFile;

/// Detached when dropped. If it is still mounted then, the kernel detaches it at the unmount.
pub struct Disk {
    /// Such as `/dev/loop0`.
    pub device: String,
    image: NamedTempFile,
}

impl Disk {
    /// All zeros. The image is sparse, and outside the sandbox, whose tmpfs would hold it in memory.
    #[track_caller]
    pub fn blank(megabytes: u64) -> Self {
        let image = tempfile::Builder::new().prefix("scenario-disk").tempfile().unwrap();
        image.as_file().set_len(megabytes << 20).unwrap();
        let device = run(Command::new("losetup").args(["--find", "--show"]).arg(image.path()));
        Self { device, image }
    }

    #[track_caller]
    pub fn ext4(megabytes: u64) -> Self {
        let disk = Self::blank(megabytes);
        run(Command::new("mkfs.ext4").args(["-q", "-F", &disk.device]));
        disk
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

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}
