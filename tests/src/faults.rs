//! Real faults of filesystems that a test has made.

use std::{fs, io::Write, path::Path, process::Command};

use crate::{disk::Disk, run, sys};

/// A filesystem that is frozen until this is dropped.
pub struct Frozen(String);

impl Frozen {
    #[track_caller]
    pub fn new(target: &str) -> Self {
        run(&["fsfreeze", "--freeze", target]);
        Self(target.to_owned())
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = Command::new("fsfreeze").args(["--unfreeze", &self.0]).output();
    }
}

/// Makes a disk with a filesystem of this type, and mounts it.
#[track_caller]
pub fn mounted(fstype: &str, target: &str, options: &str) -> Disk {
    let disk =
        Disk::made_by(&[&format!("mkfs.{fstype}"), "-q"], if fstype == "ext4" { 16 } else { 320 });
    fs::create_dir_all(target).unwrap();
    run(&["mount", "-t", fstype, "-o", options, &disk.device, target]);
    disk
}

/// Has ext4 find an error in itself.
pub fn ext4_error(disk: &Disk) {
    let name = Path::new(&disk.device).file_name().unwrap();
    fs::write(Path::new("/sys/fs/ext4").join(name).join("trigger_fs_error"), "a scenario's error")
        .unwrap();
}

/// Shuts down an ext4 or an XFS.
pub fn shut_down(target: &str) {
    sys::shut_down(&fs::File::open(target).unwrap()).unwrap();
}

/// Cuts all but the start off a mounted disk, and has its filesystem try to write.
pub fn truncate(disk: &Disk, target: &str) {
    fs::File::options().write(true).open(disk.image()).unwrap().set_len(1 << 20).unwrap();
    run(&["losetup", "--set-capacity", &disk.device]);
    let _ = fs::create_dir(format!("{target}/more"));
    let _ = rustix::fs::syncfs(fs::File::open(target).unwrap());
}

/// Writes to a filesystem until it has no space left.
pub fn fill(target: &str) {
    let mut file = fs::File::create(format!("{target}/filler")).unwrap();
    while file.write_all(&[1; 1024]).is_ok() {}
    file.sync_all().unwrap();
}

/// An ext4 on a loop device whose file is on another ext4. While that one is frozen, the device
/// finishes no write.
pub struct Nested {
    pub outer: String,
    pub inner: String,
    pub device: String,
    _outer_disk: Disk,
}

impl Nested {
    pub fn new(outer: String, inner: String) -> Self {
        let outer_disk = Disk::ext4(64);
        outer_disk.mount(&outer);
        let image = format!("{outer}/image");
        run(&["mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", &image, "16M"]);
        fs::create_dir_all(&inner).unwrap();
        run(&["mount", "-o", "loop", &image, &inner]);
        Self {
            device: run(&["findmnt", "-no", "SOURCE", &inner]),
            outer,
            inner,
            _outer_disk: outer_disk,
        }
    }
}

/// A command that writes to a filesystem, and waits until that has reached the device.
pub fn writer(target: &str) -> Command {
    let mut command = Command::new("dd");
    command.args([
        "if=/dev/zero",
        &format!("of={target}/written"),
        "count=8",
        "conv=fsync",
        "status=none",
    ]);
    command
}
