//! Whether a mount in the table is what a request asks for.
//!
//! The daemon keeps no file, so after a restart this is all that makes a repeated request safe.

use std::collections::BTreeSet;

use rustix::mount::MountAttrFlags as Attribute;

use super::options::SWITCHES;
use crate::{
    event::{Text, unescape},
    secrets,
    table::{Mount, Table, path, split_option, split_options},
    worker::protocol::{Filesystem, MountSpec, Mountable, Propagation},
};

/// A bind's source must be free of symlinks.
pub fn satisfies(mount: &Mount, spec: &MountSpec, table: &Table) -> bool {
    // A bind has its source's restrictions besides its own.
    let inherited = if let Mountable::Bind { source, .. } = &spec.what {
        table.containing(source)
    } else {
        None
    };
    let has_right_flags = SWITCHES.iter().all(|(attribute, name, _)| {
        let (wanted, present) =
            (spec.attributes & attribute.bits() != 0, mount.has_option(name.as_bytes()));
        // FUSE adds these two by itself.
        let is_implied = mount.is_fuse() && matches!(*name, "nosuid" | "nodev")
            || inherited.is_some_and(|source| source.mount.has_option(name.as_bytes()));
        present == wanted || present && is_implied
    });
    let has_right_atime = !spec.sets_atime
        || [
            (Attribute::MOUNT_ATTR_NOATIME, "noatime"),
            (Attribute::MOUNT_ATTR_RELATIME, "relatime"),
        ]
        .iter()
        .all(|(kind, name)| (atime(spec) == kind.bits()) == mount.has_option(name.as_bytes()));
    has_right_flags
        && has_right_atime
        && match &spec.what {
            Mountable::Bind { source, recursive } => {
                let is_read_only = spec.attributes & Attribute::MOUNT_ATTR_RDONLY.bits() != 0;
                is_bind_of(mount, source, table)
                    && !(*recursive && is_read_only && has_writable_below(mount, table))
            }
            Mountable::Filesystem(what) => is_of(mount, what),
        }
}

/// How a mount's propagation compares with a request's.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Spread {
    Right,
    /// As a worker leaves it that is killed between attaching a mount and narrowing it.
    Unfinished,
    Wrong,
}

pub fn spread(mount: &Mount, spec: &MountSpec, table: &Table) -> Spread {
    let group = mount.peer_group();
    let is_right = match spec.propagation {
        // What these come to depends on the source and the parent.
        None | Some(Propagation::Slave) => true,
        Some(Propagation::Shared) => group.is_some(),
        Some(Propagation::Private) => mount.propagation.is_empty(),
        Some(Propagation::Unbindable) => *mount.propagation == *b"unbindable",
    };
    let is_peer_of_source = matches!(&spec.what, Mountable::Bind { source, .. }
        if table.containing(source).is_some_and(|source| source.mount.uid != mount.uid && source.mount.peer_group() == group));
    let is_as_attached =
        if table.parent_of(mount).is_some_and(|parent| parent.peer_group().is_some()) {
            group.is_some() && !is_peer_of_source && mount.followed_groups().next().is_none()
        } else {
            mount.propagation.is_empty()
        };
    if is_right {
        Spread::Right
    } else if is_as_attached && spec.propagation != Some(Propagation::Shared) {
        Spread::Unfinished
    } else {
        Spread::Wrong
    }
}

fn atime(spec: &MountSpec) -> u32 {
    spec.attributes & Attribute::MOUNT_ATTR__ATIME.bits()
}

fn is_bind_of(mount: &Mount, source: &[u8], table: &Table) -> bool {
    if !mount.is_nfs() {
        return table
            .data_at(source)
            .is_some_and(|(dev, root)| dev == mount.dev && Some(root) == mount.root);
    }
    // NFS prints every root as `/`, and the directory as a part of the source.
    let export = |mount: &Mount, rest: &[u8]| {
        Some(path::join(
            without_last_slash(&unescape(mount.source.as_ref()?)),
            path::components(rest),
        ))
    };
    table.containing(source).is_some_and(|origin| {
        let wanted =
            path::below(source, &origin.mount.target).and_then(|rest| export(&origin.mount, rest));
        origin.mount.dev == mount.dev && wanted.is_some() && wanted == export(mount, b"")
    })
}

fn has_writable_below(mount: &Mount, table: &Table) -> bool {
    let mut pending: Vec<_> = table.children_of(mount.id).collect();
    while let Some(child) = pending.pop().and_then(|uid| table.get(uid)) {
        if !child.has_option(b"ro") {
            return true;
        }
        pending.extend(table.children_of(child.id));
    }
    false
}

/// Whether two requests differ in a way that the table might not show.
pub fn differ(first: &MountSpec, second: &MountSpec) -> bool {
    let keys = |what: &Filesystem| {
        what.options.iter().map(|option| split_option(option).0.to_vec()).collect::<BTreeSet<_>>()
    };
    // The table does show whether `size=1m` is `size=1024k`.
    let options = |what: &Filesystem| {
        what.options
            .iter()
            .filter(|option| !option.starts_with(b"size="))
            .cloned()
            .collect::<BTreeSet<_>>()
    };
    first.propagation != second.propagation
        || atime(first) != atime(second)
        || match (&first.what, &second.what) {
            (
                Mountable::Bind { recursive: first, .. },
                Mountable::Bind { recursive: second, .. },
            ) => first != second,
            (Mountable::Filesystem(first), Mountable::Filesystem(second)) => {
                keys(first) != keys(second) || options(first) != options(second)
            }
            _ => true,
        }
}

fn is_of(mount: &Mount, what: &Filesystem) -> bool {
    let same_type = *mount.fstype == *what.fstype.as_bytes()
        || mount.is_nfs() && what.fstype == "nfs"
        || mount.is_fuse()
            && (what.fstype == "fuse"
                || mount.fstype.ends_with(format!(".{}", what.fstype).as_bytes()));
    let same_source = mount.source.as_ref().is_some_and(|source| {
        without_last_slash(&unescape(source))
            == without_last_slash(&secrets::mask_source(&what.source))
    });
    // Other filesystems negotiate, rename or hide their options, so a difference proves nothing.
    let comparable =
        mount.super_options.as_ref().filter(|_| matches!(&*what.fstype, "tmpfs" | "overlay"));
    same_type
        && same_source
        && comparable
            .is_none_or(|printed| what.options.iter().all(|option| agrees(option, printed)))
}

fn without_last_slash(source: &[u8]) -> &[u8] {
    source.strip_suffix(b"/").unwrap_or(source)
}

fn agrees(option: &[u8], printed: &Text) -> bool {
    let (key, Some(wanted)) = split_option(option) else { return true };
    let values = split_options(printed)
        .map(split_option)
        .filter(|(name, _)| name.strip_suffix(b"+").unwrap_or(name) == key)
        .filter_map(|(_, value)| value.map(unescape));
    let shown = values.collect::<Vec<_>>().join(&b':');
    let or_default = |default: &'static [u8]| if shown.is_empty() { default } else { &shown };
    let same_number = |shown: &[u8], unit: u64| {
        number(wanted).is_none_or(|wanted| {
            number(shown).map(|shown| shown.div_ceil(unit)) == Some(wanted.div_ceil(unit))
        })
    };
    match key {
        // The default, half of the memory, is not printed.
        b"size" => same_number(&shown, rustix::param::page_size() as u64),
        b"mode" => same_number(or_default(b"1777"), 1),
        b"uid" | b"gid" => same_number(or_default(b"0"), 1),
        b"lowerdir" | b"upperdir" | b"workdir" => {
            let layers = |list: &[u8]| {
                list.split(|byte| *byte == b':')
                    .map(|layer| without_last_slash(layer).to_vec())
                    .collect::<Vec<_>>()
            };
            shown.starts_with(b"self/fd/") || layers(&shown) == layers(wanted)
        }
        _ => true,
    }
}

/// With the kernel's suffixes. A mode reads as decimal, which is as good for comparing.
fn number(text: &[u8]) -> Option<u64> {
    let unit = b"kmgt"
        .iter()
        .position(|unit| text.last().is_some_and(|last| last.eq_ignore_ascii_case(unit)));
    let digits = &text[..text.len() - usize::from(unit.is_some())];
    str::from_utf8(digits)
        .ok()?
        .parse::<u64>()
        .ok()?
        .checked_mul(1 << unit.map_or(0, |unit| 10 * (unit + 1)))
}
