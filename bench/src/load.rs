//! The mount work that the daemon and its peers are given to watch.

use std::{
    ffi::CString,
    thread,
    time::{Duration, Instant},
};

use mountscope_tests::{Sandbox, mounts};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

/// A bind that is made and unmounted over and over. Each call is one change.
pub struct Toggle {
    source: CString,
    target: CString,
}

impl Toggle {
    pub fn new(sandbox: &Sandbox, name: &str) -> Self {
        let [source, target] =
            ["source", name].map(|name| CString::new(sandbox.dir(name)).unwrap());
        Self { source, target }
    }

    /// A bind on a path like kubelet's. Its events name a pod and a volume, and are 50% longer.
    pub fn of_pod(sandbox: &Sandbox) -> Self {
        Self::new(sandbox, &volume_path(0))
    }

    pub fn target(&self) -> &str {
        self.target.to_str().unwrap()
    }

    /// Makes the calls as fast as possible. Their number must be even, so that no mount is left.
    pub fn flat_out(&self, calls: usize) {
        (0..calls).for_each(|call| self.step(call));
    }

    pub fn paced(&self, calls: usize, per_second: u32) {
        at_rate(calls, per_second, |call| self.step(call));
    }

    fn step(&self, call: usize) {
        if call.is_multiple_of(2) {
            mount_bind(&*self.source, &*self.target).unwrap();
        } else {
            unmount(&*self.target, UnmountFlags::empty()).unwrap();
        }
    }
}

fn volume_path(index: usize) -> String {
    let pod = format!("{:08x}-1111-2222-3333-444455556666", index / 10);
    format!("pods/{pod}/volumes/kubernetes.io~csi/pvc-{index}/mount")
}

pub fn at_rate(steps: usize, per_second: u32, mut step: impl FnMut(usize)) {
    let started = Instant::now();
    for index in 0..steps {
        let due = started + Duration::from_secs(index as u64) / per_second;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        step(index);
    }
}

/// Mounts that only fill the table, with paths like kubelet's. Dropping this unmounts them.
pub struct Standing<'a> {
    sandbox: &'a Sandbox,
    count: usize,
}

impl<'a> Standing<'a> {
    pub fn new(sandbox: &'a Sandbox, count: usize) -> Self {
        mounts::tmpfs(sandbox.path("kubelet"));
        // The sources get a mount of their own, because each bind makes the kernel walk all the
        // children of its source's mount.
        mounts::tmpfs(sandbox.path("kubelet/disks"));
        let mut standing = Self { sandbox, count: 0 };
        standing.grow_to(count);
        standing
    }

    /// Each source is bound twice, so that `refs` has something to find.
    pub fn grow_to(&mut self, count: usize) {
        for index in self.count..count {
            let target = self.target(index);
            std::fs::create_dir_all(&target).unwrap();
            mounts::bind(self.sandbox.dir(&format!("kubelet/disks/{}", index / 2)), target);
        }
        self.count = count;
    }

    pub fn target(&self, index: usize) -> String {
        self.sandbox.path(&format!("kubelet/{}", volume_path(index)))
    }
}

impl Drop for Standing<'_> {
    fn drop(&mut self) {
        let _ = unmount(self.sandbox.path("kubelet"), UnmountFlags::DETACH);
    }
}
