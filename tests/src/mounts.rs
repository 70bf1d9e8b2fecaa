//! Mount calls that must succeed, and the kernel's own account of the result.

use std::{ffi::CString, fs, path::Path, thread};

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_bind_recursive,
    mount_change, mount_remount,
};

/// Mounts a tmpfs on `target`, which is created if need be.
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

/// Mounts an overlay whose `upper` and `work` directories are made in `writable`.
#[track_caller]
pub fn overlay(lower: &str, writable: &str, target: &str) {
    let [upper, work] = ["upper", "work"].map(|name| format!("{writable}/{name}"));
    [&upper, &work, target]
        .into_iter()
        .for_each(|directory| fs::create_dir_all(directory).unwrap());
    let layers = CString::new(format!("lowerdir={lower},upperdir={upper},workdir={work}")).unwrap();
    mount("layers", target, "overlay", MountFlags::empty(), &*layers).unwrap();
}

/// Makes a tall stack of mounts, and returns the directory that they are on. It mounts a shared
/// tmpfs, and binds a directory in it onto itself again and again. Each bind doubles the stack.
#[track_caller]
pub fn stack(shared: &str, doublings: u32) -> String {
    tmpfs(shared);
    mount_change(shared, MountPropagationFlags::SHARED).unwrap();
    let target = format!("{shared}/stack");
    fs::create_dir(&target).unwrap();
    (0..doublings).for_each(|_| mount_bind_recursive(&target, &target).unwrap());
    target
}

/// Does what a container runtime does, in a new namespace that then ends.
pub fn brief_container(root: &str) {
    let set_up = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC).unwrap();
        tmpfs(root);
        rustix::process::chdir(root).unwrap();
        ["dev", "dev/shm", "run", "tmp"].into_iter().for_each(tmpfs);
        for volume in ["config", "secret", "token"] {
            fs::create_dir(volume).unwrap();
            bind("run", volume);
            mount_remount(volume, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
        }
        rustix::process::pivot_root(".", ".").unwrap();
        rustix::mount::unmount(".", UnmountFlags::DETACH).unwrap();
    };
    thread::scope(|scope| scope.spawn(set_up).join().unwrap());
}

/// The calling thread's mountinfo.
pub fn mountinfo() -> Vec<u8> {
    fs::read("/proc/thread-self/mountinfo").unwrap()
}

/// The lines of mountinfo for one target, whose path must need no escaping.
pub fn lines_at(target: &str) -> Vec<String> {
    String::from_utf8_lossy(&mountinfo())
        .lines()
        .filter(|line| line.split(' ').nth(4) == Some(target))
        .map(str::to_owned)
        .collect()
}
