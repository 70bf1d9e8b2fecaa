//! Seeded random mount operations of every kind, all below one directory.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::{
    fs::CWD,
    mount::{
        self as api, FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MoveMountFlags,
        OpenTreeFlags,
    },
};

use crate::{mounts, sys};

const NAMES: [&[u8]; 4] = [b"a", b"b", b"c d", b"\xe9\n\\"];
/// With more mounts than this, only unmounts are made. Recursive binds of shared trees would
/// otherwise grow exponentially.
const MAX_MOUNTS: usize = 80;
/// The operations that make and break trees of peers and slaves, by their numbers in `attempt`. One
/// that is listed twice is chosen twice as often.
const TANGLING_KINDS: [u8; 14] = [0, 0, 1, 3, 3, 5, 6, 6, 7, 7, 8, 11, 12, 16];
/// How many attempts one list of mount points serves, when in a hurry.
const MAX_STALENESS: u32 = 12;
const NONE: Option<&str> = None;
const MOVE_MOUNT_SET_GROUP: u32 = 0x100;
const MOVE_MOUNT_BENEATH: u32 = 0x200;

pub struct Churn {
    root: PathBuf,
    random: fastrand::Rng,
    /// The mount points as they were last read, and a measure of how much has happened since.
    mounted: Vec<PathBuf>,
    staleness: u32,
    /// Mounts of other filesystems, to make binds of.
    pub sources: Vec<PathBuf>,
    /// Whether to rename and delete directories too. No event shows that, so some table sources
    /// notice it only when they next check the whole table.
    pub renames: bool,
    /// Whether to use only [`TANGLING_KINDS`] and two directory names, so that mounts land on each
    /// other far more often.
    pub tangles: bool,
    /// Whether to use one list of mount points for several steps. That is faster, and lets the number of
    /// mounts overshoot by thousands.
    pub hurries: bool,
}

impl Churn {
    pub fn new(root: impl Into<PathBuf>, seed: u64) -> Self {
        Self {
            root: root.into(),
            random: fastrand::Rng::with_seed(seed),
            mounted: Vec::new(),
            staleness: MAX_STALENESS,
            sources: Vec::new(),
            renames: false,
            tangles: false,
            hurries: false,
        }
    }

    /// Tries operations until the kernel accepts one, and describes that.
    pub fn step(&mut self) -> String {
        loop {
            if !self.hurries || self.staleness >= MAX_STALENESS {
                (self.mounted, self.staleness) = (self.mount_points(), 0);
            }
            let mounted = &self.mounted;
            let kind = if mounted.len() > MAX_MOUNTS {
                0
            } else if self.tangles {
                TANGLING_KINDS[self.random.usize(..TANGLING_KINDS.len())]
            } else {
                self.random.u8(0..if self.renames { 24 } else { 20 })
            };
            let fresh = self.directory();
            let old = self.pick();
            let other = self.pick();
            self.staleness += 1;
            if let Some(name) = self.attempt(kind, &fresh, &old, &other) {
                // These can copy a whole tree, and so overstep the limit on mounts.
                self.staleness += if matches!(kind, 6 | 7 | 16) { MAX_STALENESS } else { 1 };
                return format!("{name} with fresh={fresh:?} old={old:?} other={other:?}");
            }
        }
    }

    fn attempt(
        &mut self,
        kind: u8,
        fresh: &Path,
        old: &Path,
        other: &Path,
    ) -> Option<&'static str> {
        let change = |target: &Path, flags| mount(NONE, target, NONE, flags, NONE).is_ok();
        let from = |source: &Path, target: &Path, flags| {
            mount(Some(source), target, NONE, flags, NONE).is_ok()
        };
        let recursive = self.random.bool();
        let tree = if recursive { MsFlags::MS_REC } else { MsFlags::empty() };
        let (name, worked) = match kind {
            0 => ("lazy unmount", umount2(old, MntFlags::MNT_DETACH).is_ok()),
            1 | 2 => ("unmount", umount2(old, MntFlags::empty()).is_ok()),
            3 | 4 => {
                let source = ["", "x", "a b#c"][self.random.usize(0..3)];
                (
                    "tmpfs",
                    mount(
                        Some(source),
                        fresh,
                        Some("tmpfs"),
                        self.flags() - MsFlags::MS_RDONLY,
                        Some("size=1m"),
                    )
                    .is_ok(),
                )
            }
            5 => ("bind", from(&self.directory(), fresh, MsFlags::MS_BIND)),
            6 => ("bind of a mount", from(old, fresh, MsFlags::MS_BIND | tree)),
            7 => ("bind onto a mount", from(old, other, MsFlags::MS_BIND | tree)),
            8 => ("move", from(old, fresh, MsFlags::MS_MOVE)),
            9 => (
                "bind remount",
                change(&self.respell(old), MsFlags::MS_REMOUNT | MsFlags::MS_BIND | self.flags()),
            ),
            10 => {
                let size = format!("size={}m", self.random.u8(1..9));
                (
                    "remount",
                    mount(
                        NONE,
                        &self.respell(old),
                        NONE,
                        MsFlags::MS_REMOUNT | (self.flags() - MsFlags::MS_RDONLY),
                        Some(&*size),
                    )
                    .is_ok(),
                )
            }
            11 => ("share", change(old, MsFlags::MS_SHARED | tree)),
            12 | 13 => ("propagation", change(&self.respell(old), self.propagation() | tree)),
            14 => {
                let propagation = if self.random.bool() { self.propagation().bits() } else { 0 };
                let attributes =
                    [self.random.u64(0..16) & !1, self.random.u64(0..16), propagation, 0];
                (
                    "mount_setattr",
                    sys::mount_setattr(
                        CWD,
                        &self.respell(old),
                        if recursive { libc::AT_RECURSIVE } else { 0 },
                        attributes,
                    )
                    .is_ok(),
                )
            }
            15 => ("fsmount", self.new_api_tmpfs(fresh).is_ok()),
            16 => {
                let flags = OpenTreeFlags::OPEN_TREE_CLONE
                    | OpenTreeFlags::OPEN_TREE_CLOEXEC
                    | if recursive { OpenTreeFlags::AT_RECURSIVE } else { OpenTreeFlags::empty() };
                let (target, place) =
                    if self.random.bool() { (other, MOVE_MOUNT_BENEATH) } else { (fresh, 0) };
                let how = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH
                    | MoveMountFlags::from_bits_retain(place);
                (
                    "open_tree",
                    api::open_tree(CWD, old, flags)
                        .and_then(|tree| api::move_mount(tree, "", CWD, target, how))
                        .is_ok(),
                )
            }
            17 => (
                "set group",
                api::move_mount(
                    CWD,
                    old,
                    CWD,
                    other,
                    MoveMountFlags::from_bits_retain(MOVE_MOUNT_SET_GROUP),
                )
                .is_ok(),
            ),
            18 => ("fspick", self.reconfigure(old).is_ok()),
            19 => (
                "bind of another filesystem",
                from(self.random.choice(&self.sources)?, fresh, MsFlags::MS_BIND),
            ),
            20 | 21 => ("rename", fs::rename(fresh, self.directory()).is_ok()),
            _ => ("rmdir", fs::remove_dir(fresh).is_ok()),
        };
        worked.then_some(name)
    }

    /// Makes two tmpfs mounts with the new mount API, and attaches the younger first. That tests
    /// the table's order, since mountinfo may list mounts by creation or by attachment.
    fn new_api_tmpfs(&mut self, target: &Path) -> rustix::io::Result<()> {
        let make = || {
            let context = api::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            api::fsconfig_create(&context)?;
            api::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_NODEV)
        };
        let older = make()?;
        let younger = make()?;
        api::move_mount(younger, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        let _ = api::move_mount(
            older,
            "",
            CWD,
            self.directory(),
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
        );
        Ok(())
    }

    fn reconfigure(&mut self, target: &Path) -> rustix::io::Result<()> {
        let context = api::fspick(CWD, target, FsPickFlags::FSPICK_CLOEXEC)?;
        api::fsconfig_set_string(&context, "size", format!("{}m", self.random.u8(1..9)))?;
        api::fsconfig_reconfigure(&context)
    }

    fn flags(&mut self) -> MsFlags {
        let all = [
            MsFlags::MS_RDONLY,
            MsFlags::MS_NOSUID,
            MsFlags::MS_NODEV,
            MsFlags::MS_NOEXEC,
            MsFlags::MS_NOATIME,
            MsFlags::MS_NODIRATIME,
            MsFlags::MS_STRICTATIME,
            MsFlags::MS_SYNCHRONOUS,
            MsFlags::MS_LAZYTIME,
        ];
        all.into_iter().filter(|_| self.random.u8(0..4) == 0).collect()
    }

    fn propagation(&mut self) -> MsFlags {
        [
            MsFlags::MS_SHARED,
            MsFlags::MS_SLAVE,
            MsFlags::MS_SLAVE,
            MsFlags::MS_PRIVATE,
            MsFlags::MS_UNBINDABLE,
        ][self.random.usize(0..5)]
    }

    /// Returns `path`, or now and then another path to the same place that goes through a symlink.
    fn respell(&mut self, path: &Path) -> PathBuf {
        let link = self.root.join("link");
        let _ = symlink(".", &link);
        if self.random.u8(0..8) == 0 {
            link.join(path.strip_prefix(&self.root).unwrap())
        } else {
            path.to_owned()
        }
    }

    fn directory(&mut self) -> PathBuf {
        let names = if self.tangles { 2 } else { NAMES.len() };
        let path = (0..self.random.u8(1..4)).fold(self.root.clone(), |path, _| {
            path.join(OsStr::from_bytes(NAMES[self.random.usize(0..names)]))
        });
        let _ = fs::create_dir_all(&path);
        path
    }

    fn pick(&mut self) -> PathBuf {
        self.random.choice(&self.mounted).cloned().unwrap_or_else(|| self.directory())
    }

    fn mount_points(&self) -> Vec<PathBuf> {
        let unescape = |field: &[u8]| {
            let mut parts = field.split(|byte| *byte == b'\\');
            let first = parts.next().unwrap_or_default().to_vec();
            let path = parts.fold(first, |path, part| {
                [
                    &path,
                    &[part[..3].iter().fold(0, |byte, digit| byte * 8 + (digit - b'0'))][..],
                    &part[3..],
                ]
                .concat()
            });
            PathBuf::from(OsStr::from_bytes(&path))
        };
        let mountinfo = mounts::mountinfo();
        let targets = mountinfo
            .split(|byte| *byte == b'\n')
            .filter_map(|line| line.split(|byte| *byte == b' ').nth(4))
            .map(unescape);
        targets.filter(|target| target.starts_with(&self.root) && *target != self.root).collect()
    }
}
