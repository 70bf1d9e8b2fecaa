//! Works out the path of the file that a thread waits for, as that thread sees it.

use mountscope_model::{event::Text, table::path};

use crate::kernel::{
    layout::{Core, Sleeps},
    reading::{Address, Reading},
};

/// How many directories and mounts may lie between a file and the root.
const MAX_DEPTH: usize = 256;

pub struct Paths<'a, 'b> {
    pub task: Address,
    pub core: &'a Core,
    pub layout: &'a Sleeps,
    pub reading: &'a mut Reading<'b>,
}

impl Paths<'_, '_> {
    /// The climb ends at the thread's root, or at the top of a tree of mounts that is detached.
    pub fn of(&mut self, vfsmount: Address, mut dentry: Address) -> Option<Text> {
        let Self { task, core, layout, reading } = self;
        let fs = reading.pointer(task.plus(core.task_fs));
        let root = reading.all([fs.plus(core.fs_root), fs.plus(layout.root_dentry)]);
        let mut mount = vfsmount.container(layout.mount_vfs);
        let mut names = Vec::new();
        for _ in 0..MAX_DEPTH {
            let vfsmount = mount.plus(layout.mount_vfs);
            let [mount_root, parent_mount, point, parent, name] = reading.all([
                vfsmount.plus(core.vfsmount_root),
                mount.plus(layout.mount_parent),
                mount.plus(layout.mount_point),
                dentry.plus(core.dentry_parent),
                dentry.plus(layout.dentry_name),
            ])[..] else {
                return None;
            };
            let is_at_top =
                if dentry.0 == mount_root { parent_mount == mount.0 } else { parent == dentry.0 };
            if is_at_top || root == [vfsmount.0, dentry.0] {
                return Some(path::join(b"/", names.iter().rev().map(Vec::as_slice)));
            } else if dentry.0 == mount_root {
                mount = Address(parent_mount);
                dentry = Address(point);
            } else {
                names.push(reading.string(Address(name)));
                dentry = Address(parent);
            }
        }
        None
    }

    /// The path that a thread is looking up, which has got as far as this dentry.
    pub fn of_lookup(
        &mut self,
        lookup: Address,
        vfsmount: Address,
        dentry: Address,
    ) -> Option<Text> {
        let start = self.reading.follow(lookup, &[self.layout.lookup_name, self.layout.name_text]);
        let written = self.reading.string(start);
        if written.starts_with(b"/") {
            return Some(written.into());
        }
        let reached = self.of(vfsmount, dentry)?;
        let rest = self.reading.long(lookup.plus(self.layout.lookup_rest)).wrapping_sub(start.0);
        let rest =
            usize::try_from(rest).ok().and_then(|rest| written.get(rest..)).unwrap_or_default();
        // When it opens the file, its last name has been looked up already.
        let is_done = path::components(&reached).next_back() == Some(rest);
        let names = path::components(rest).filter(|name| !is_done && *name != b".");
        Some(path::join(&reached, names))
    }
}
