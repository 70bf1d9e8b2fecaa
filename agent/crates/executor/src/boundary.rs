//! Refuses work under `--allow-under` that would change something outside it.
//!
//! That can happen in two ways. The kernel repeats a mount or an unmount on every peer and slave of
//! the parent mount, and a superblock is shared by all mounts of its filesystem.
//!
//! Two kinds of place do not count as outside: other namespaces, and the propagated copies of an allowed
//! directory itself. The operator set both up so that our work would appear there.

use std::{cell::OnceCell, collections::BTreeMap};

use mountscope_model::{
    event::Text,
    table::{Dev, Mount, Table, path},
};
use mountscope_worker::spec::UnmountMode;

use super::{Failure, FailureKind, Roots};

pub struct Boundary<'a> {
    roots: &'a Roots,
    table: &'a Table,
    root_copies: OnceCell<Vec<Text>>,
}

impl<'a> Boundary<'a> {
    pub fn new(roots: &'a Roots, table: &'a Table) -> Self {
        Self { roots, table, root_copies: OnceCell::new() }
    }

    pub fn is_outside(&self, path: &[u8]) -> bool {
        let is_under = |tops: &[Text]| tops.iter().any(|top| path::is_at_or_under(path, top));
        !is_under(&self.roots.real)
            && !is_under(self.root_copies.get_or_init(|| self.find_root_copies()))
    }

    fn find_root_copies(&self) -> Vec<Text> {
        let table = self.table;
        let of_root = |root: &'a Text| {
            // If the directory is a mount point, work on that mount goes through the mount beneath.
            let holders = [Some(&**root), path::parent(root)].into_iter().flatten();
            let holders = holders.filter_map(|path| table.containing(path));
            holders.flat_map(|holder| table.propagated_paths(&holder.mount, root))
        };
        self.roots.real.iter().flat_map(of_root).map(|copy| copy.path).collect()
    }

    pub fn check_mount(&self, target: &Text) -> Result<(), Failure> {
        let parent = self.table.containing(target);
        let mut copies =
            parent.into_iter().flat_map(|entry| self.table.propagated_paths(&entry.mount, target));
        let Some(copy) = copies.find(|copy| self.is_outside(&copy.path)) else { return Ok(()) };
        let effect = format!("a mount on {target} would propagate to {}", copy.path);
        Err(self.refusal(effect, MAKE_PRIVATE))
    }

    pub fn check_unmount(&self, going: &[&Mount], how: UnmountMode) -> Result<(), Failure> {
        for mount in going {
            let target = &mount.target;
            if let Some(copy) =
                self.table.copies_of(mount).iter().find(|copy| self.is_outside(&copy.target))
            {
                let effect = format!("unmounting {target} would propagate to {}", copy.target);
                return Err(self.refusal(effect, MAKE_PRIVATE));
            }
            if let Some(other) =
                self.other_mount_outside(mount).filter(|_| how.force && mount.is_remote())
            {
                let effect = format!("forcing {target} would also abort the requests of {other}");
                return Err(
                    self.refusal(effect, "use a lazy unmount, which leaves that mount alone")
                );
            }
        }
        Ok(())
    }

    pub fn check_superblock_change(&self, mount: &Mount) -> Result<(), Failure> {
        let Some(other) = self.other_mount_outside(mount) else { return Ok(()) };
        let effect = format!("a remount of {} would also change {other}", mount.target);
        Err(self.refusal(effect, "use the options remount,bind to change only this mount"))
    }

    /// The device of each btrfs that is mounted outside the allowed directories, with one of the
    /// paths on which it is mounted there.
    pub fn btrfs_outside(&self) -> Vec<(Dev, Text)> {
        let mounts = self.table.select(|mount| mount.is_btrfs() && self.is_outside(&mount.target));
        let by_dev: BTreeMap<Dev, Text> =
            mounts.iter().map(|entry| (entry.mount.dev, entry.mount.target.clone())).collect();
        by_dev.into_iter().collect()
    }

    fn other_mount_outside(&self, mount: &Mount) -> Option<&'a Text> {
        let others = self.table.of_dev(mount.dev).filter_map(|uid| self.table.get(uid));
        others.map(|other| &other.target).find(|target| self.is_outside(target))
    }

    fn refusal(&self, effect: String, remedy: &str) -> Failure {
        let message = format!("{effect}, which is outside {}: {remedy}", self.roots.name());
        Failure::new(FailureKind::Outside, message)
    }
}

const MAKE_PRIVATE: &str =
    "to stop the propagation, run `mount --make-rprivate` on the parent mount";
