//! Refuses work under `--allow-under` that would change something outside it.
//!
//! That can happen in two ways. The kernel repeats a mount or an unmount on every peer and slave of
//! the parent mount, and a superblock is shared by all mounts of its filesystem.
//!
//! Two kinds of place do not count as outside: other namespaces, and *mirrors*, which are other
//! paths at which propagation shows an allowed directory itself. The operator set both up so that
//! our work would appear there.

use std::{cell::OnceCell, collections::BTreeMap};

use super::{Failure, FailureKind, Roots};
use crate::{
    event::Text,
    table::{Dev, Mount, Table, path},
};

pub struct Boundary<'a> {
    roots: &'a Roots,
    table: &'a Table,
    mirrors: OnceCell<Vec<Text>>,
}

impl<'a> Boundary<'a> {
    pub fn new(roots: &'a Roots, table: &'a Table) -> Self {
        Self { roots, table, mirrors: OnceCell::new() }
    }

    pub fn is_outside(&self, path: &[u8]) -> bool {
        let is_under = |tops: &[Text]| tops.iter().any(|top| path::is_at_or_under(path, top));
        !is_under(&self.roots.real) && !is_under(self.mirrors.get_or_init(|| self.find_mirrors()))
    }

    fn find_mirrors(&self) -> Vec<Text> {
        let table = self.table;
        let of_root = |root: &'a Text| {
            // If the directory is a mount point, work on that mount goes through the mount beneath.
            let holders = [Some(&**root), path::parent(root)].into_iter().flatten();
            let holders = holders.filter_map(|path| table.containing(path));
            holders.flat_map(|holder| table.echoes_of(&holder.mount, root))
        };
        self.roots.real.iter().flat_map(of_root).map(|echo| echo.path).collect()
    }

    pub fn check_mount(&self, target: &Text) -> Result<(), Failure> {
        let parent = self.table.containing(target);
        let mut echoes = parent.into_iter().flat_map(|it| self.table.echoes_of(&it.mount, target));
        echoes.find(|echo| self.is_outside(&echo.path)).map_or(Ok(()), |echo| {
            Err(self.refusal(
                format!("a mount on {target} would propagate to {}", echo.path),
                MAKE_PRIVATE,
            ))
        })
    }

    pub fn check_unmount(&self, going: &[&Mount], force: bool) -> Result<(), Failure> {
        for mount in going {
            let target = &mount.target;
            if let Some(copy) =
                self.table.copies_of(mount).iter().find(|it| self.is_outside(&it.target))
            {
                let effect = format!("unmounting {target} would propagate to {}", copy.target);
                return Err(self.refusal(effect, MAKE_PRIVATE));
            }
            if let Some(other) =
                self.other_mount_outside(mount).filter(|_| force && mount.is_served())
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
        self.other_mount_outside(mount).map_or(Ok(()), |other| {
            let effect = format!("a remount of {} would also change {other}", mount.target);
            Err(self.refusal(effect, "use the options remount,bind to change only this mount"))
        })
    }

    /// The device of each btrfs that is mounted outside the allowed directories, with one of the
    /// paths on which it is mounted there.
    pub fn btrfs_outside(&self) -> Vec<(Dev, Text)> {
        let mounts = self.table.select(|it| *it.fstype == *b"btrfs" && self.is_outside(&it.target));
        let by_dev: BTreeMap<Dev, Text> =
            mounts.iter().map(|it| (it.mount.dev, it.mount.target.clone())).collect();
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
