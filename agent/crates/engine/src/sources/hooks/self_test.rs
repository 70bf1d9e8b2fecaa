//! Tests the hooks on the running kernel before they are trusted. A compiler may have inlined a
//! hooked function at some of its call sites, and a vendor may have changed what it does.
//!
//! A thread makes every kind of change in a mount namespace of its own, inside a fresh tmpfs. After
//! each change, the table that the hooks have built must equal mountinfo.

use std::{
    fs::{self, File},
    io,
    sync::atomic::Ordering,
    time::Instant,
};

use mountscope_bpf::probes::{Probes, Record};
use mountscope_model::table::{Mount, Table, mountinfo};
use mountscope_sys::{clock::Now, mount_api, process::enter_with_this_thread};
use nix::sched::{CloneFlags, unshare};
use rustix::{
    fs::CWD,
    mount::{self, MountFlags, MountPropagationFlags as Propagation, MoveMountFlags, UnmountFlags},
};

use super::{Hooks, compare::compare};
use crate::sources::{
    contract::{EventSource, Freshness},
    error::SourceError,
    snapshot::Mountinfo,
};

const ROOT_SOURCE: &str = "self#test";

type Step = (&'static str, fn() -> io::Result<()>);

fn tmpfs(target: &str) -> io::Result<()> {
    fs::create_dir_all(target)?;
    Ok(mount::mount(
        "self test #1",
        target,
        "tmpfs",
        MountFlags::NOSUID | MountFlags::NOATIME,
        None,
    )?)
}

fn bind(source: &str, target: &str) -> io::Result<()> {
    fs::create_dir_all(source)?;
    fs::create_dir_all(target)?;
    Ok(mount::mount_bind_recursive(source, target)?)
}

fn change(target: &str, propagation: Propagation) -> io::Result<()> {
    Ok(mount::mount_change(target, propagation)?)
}

const STEPS: &[Step] = &[
    ("a mount", || tmpfs("/up/a")),
    ("sharing", || change("/up/a", Propagation::SHARED)),
    ("a slave", || bind("/up/a", "/b").and_then(|()| change("/b", Propagation::DOWNSTREAM))),
    ("a propagated mount beneath another", || tmpfs("/b/x").and_then(|()| tmpfs("/up/a/x"))),
    ("a propagated unmount", || Ok(mount::unmount("/up/a/x", UnmountFlags::empty())?)),
    ("a recursive bind", || bind("/b", "/c")),
    ("a move", || fs::create_dir("/d").and_then(|()| Ok(mount::mount_move("/c", "/d")?))),
    ("the end of a peer group", || change("/up/a", Propagation::UNBINDABLE)),
    ("a rename", || fs::rename("/up", "/down")),
    ("a deleted root", || bind("/e", "/f").and_then(|()| fs::remove_dir("/e"))),
    ("a reconfiguration", || {
        Ok(mount::mount_remount("/b/x", MountFlags::NOSUID | MountFlags::NOATIME, "size=1m")?)
    }),
    ("a lazy unmount", || Ok(mount::unmount("/d", UnmountFlags::DETACH)?)),
];

impl Hooks {
    /// `first_namespace` is the mount namespace that the process was started in, if it has left that.
    pub fn self_test(
        &mut self,
        probes: &mut Probes,
        first_namespace: Option<&File>,
    ) -> Result<(), SourceError> {
        let scratch = Mountinfo::new(self.mountinfo.procfs.clone());
        let real = std::mem::replace(&mut self.mountinfo, scratch);
        let result = std::thread::scope(|scope| {
            let tested = scope.spawn(|| {
                let result = self.run_steps(probes, first_namespace);
                probes.stop_following().map_err(SourceError::from).and(result)
            });
            tested.join().unwrap_or_else(|_| Err(SourceError::Disturbed))
        });
        self.mountinfo = real;
        result
    }

    fn run_steps(
        &mut self,
        probes: &mut Probes,
        first_namespace: Option<&File>,
    ) -> Result<(), SourceError> {
        let failed = |step| move |cause| SourceError::SelfTest { step, cause: Box::new(cause) };
        enter_scratch_namespace(first_namespace)
            .map_err(|error| failed("its set-up")(SourceError::Io(error)))?;
        // The scratch namespace's root has a `#` in its source, which shows how this kernel prints one.
        let lines = self.mountinfo.read()?;
        let is_plain =
            lines.iter().any(|mount| mount.source.as_deref() == Some(ROOT_SOURCE.as_bytes()));
        mountinfo::ESCAPES_HASH.store(!is_plain, Ordering::Relaxed);
        let mut table = Table::default();
        self.resync(&mut table, probes).map_err(failed("a snapshot"))?;
        STEPS.iter().try_for_each(|(name, step)| {
            step()
                .map_err(SourceError::Io)
                .and_then(|()| self.check(probes, &mut table))
                .map_err(failed(name))
        })
    }

    fn check(&mut self, probes: &mut Probes, table: &mut Table) -> Result<(), SourceError> {
        for record in probes.take_records(Now::read()) {
            if let Record::Mount(state) = record {
                self.apply(&state, table);
            }
        }
        let freshness = Freshness { asked: Instant::now(), complete: true };
        // The source spaces out its reads of mountinfo. If this step follows closely on the
        // previous one, it must wait until the next read is allowed.
        loop {
            let progress = self.settle(table, probes, Some(freshness))?;
            if let Some(reason) = progress.resync {
                return Err(SourceError::Disagrees(reason.to_owned()));
            }
            let Some(time) = progress.not_before else { break };
            std::thread::sleep(time.saturating_duration_since(Instant::now()));
        }
        compare(
            table.select(|_| true).iter().map(|entry| Mount::clone(&entry.mount)),
            self.mountinfo.read()?.into_iter(),
        )
    }
}

fn enter_scratch_namespace(first_namespace: Option<&File>) -> io::Result<()> {
    // A security policy may let a container mount on its own root but not on the host's, as Bottlerocket's does.
    first_namespace.map(enter_with_this_thread).transpose()?;
    unshare(CloneFlags::CLONE_NEWNS)?;
    // The namespace must be made private first, or the test's mounts would propagate to the host.
    change("/", Propagation::PRIVATE | Propagation::REC)?;
    let root = mount_api::detached("tmpfs", Some(ROOT_SOURCE))?;
    mount::move_mount(&root, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    nix::unistd::fchdir(&root)?;
    // The new namespace holds copies of the old one's mounts, which keep their filesystems alive. So
    // they are detached at once, unless `pivot_root` fails and only `chroot` is left.
    match nix::unistd::pivot_root(".", ".") {
        Ok(()) => Ok(mount::unmount(".", UnmountFlags::DETACH)?),
        Err(_) => Ok(nix::unistd::chroot(".")?),
    }
}
