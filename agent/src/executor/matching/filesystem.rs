//! Whether a mount shows the filesystem that a request names, and the part of it that it names.

use std::collections::BTreeSet;

use super::{Comparison, Difference, require};
use crate::{
    event::{Text, unescape},
    options::{Flags, Layer, size_in, take_layers, value_of},
    secrets,
    table::{Mount, path, split_nfs_source, split_option, split_options},
    worker::{
        protocol::Found,
        spec::{DETECT_TYPE, Filesystem, Mountable},
    },
};

pub fn compare(comparison: &Comparison<'_>, what: &Filesystem) -> Result<(), Difference> {
    let Comparison { present, seen, record, .. } = *comparison;
    let source =
        present.source.as_ref().map(|source| format!(" from {source}")).unwrap_or_default();
    let is_instead =
        |asked: &dyn std::fmt::Display| format!("is {}{source}, not {asked}", present.fstype);
    if let Some(device) = &seen.device {
        // A FUSE helper may read a device itself, and mount under no device's name.
        let is_unseen = comparison.is_what_our_helper_made() && present.is_served();
        require(device.is_mounted || is_unseen, || {
            is_instead(&format_args!("from {}", device.path))
        })?;
    }
    if comparison.is_what_our_helper_made() {
        return Ok(());
    }
    require(has_type(present, what, seen.device.is_some()), || is_instead(&what.fstype))?;
    let made_for = record.and_then(|record| match &record.spec.what {
        Mountable::Filesystem(earlier) => Some(&**earlier),
        Mountable::Bind { .. } => None,
    });
    // An NFS server may resolve an export to another path, which the kernel then prints.
    let has_same_source = made_for.is_some_and(|earlier| earlier.source == what.source);
    require(seen.device.is_some() || has_same_source || has_source(present, what), || {
        is_instead(&format_args!("from {}", Text::copy(&secrets::mask_source(&what.source))))
    })?;
    require(!present.has_option(b"idmapped"), || {
        "has an id mapping (idmapped), and none was asked for".to_owned()
    })?;
    let printed: Vec<Text> = (present.super_options.iter())
        .flat_map(|options| split_options(options))
        .map(|option| Text::copy(&unescape(option)))
        .collect();
    compare_root(comparison, what, &printed, has_same_source)?;
    compare_options(&what.fstype, &seen.options, &printed)?;
    compare_layers(comparison, what, printed)?;
    let Some((earlier, record)) = made_for.zip(record) else { return Ok(()) };
    let changed = (record.spec.flags.on ^ comparison.spec.flags.on)
        & (Flags::OF_SUPERBLOCK - Flags::READ_ONLY);
    let changed = changed.names().next().map(Text::from).or_else(|| other_option(earlier, what));
    changed.map_or(Ok(()), |key| Err(format!("was made with another setting of the option {key}")))
}

/// Why a new mount for this request would be read-only too, as it would with mount(8).
pub fn excuse_for_read_only(comparison: &Comparison<'_>) -> Option<String> {
    let Comparison { present, seen, table, .. } = *comparison;
    let device = seen.device.as_ref().filter(|_| present.has_option(b"ro"))?;
    let mut older = table.of_dev(present.dev).take_while(|uid| *uid < present.uid);
    let joined_another = present.has_read_only_superblock() == Some(true)
        && older.any(|uid| table.get(uid).is_some_and(|mount| mount.has_option(b"ro")));
    if device.is_write_protected {
        return Some(format!("{} is write-protected", device.path));
    }
    joined_another.then(|| format!("{} was mounted read-only already", device.path))
}

fn has_type(mount: &Mount, what: &Filesystem, is_on_device: bool) -> bool {
    let (asked, shown) = (&*what.fstype, &*mount.fstype);
    let is_fuse_of = |name: &str| {
        // Not every FUSE program names its subtype.
        let subtype = shown.splitn(2, |byte| *byte == b'.').nth(1);
        mount.is_fuse()
            && subtype.map_or(is_on_device || asked.starts_with("fuse"), |it| it == name.as_bytes())
    };
    shown == asked.as_bytes()
        || match asked {
            DETECT_TYPE => is_on_device,
            "nfs" => mount.is_nfs(),
            "fuse" => mount.is_fuse(),
            _ => is_fuse_of(asked.strip_prefix("fuse.").unwrap_or(asked)),
        }
}

fn has_source(mount: &Mount, what: &Filesystem) -> bool {
    let Some(shown) = mount.source.as_deref().map(unescape) else { return false };
    let asked = secrets::mask_source(&what.source);
    if let Some(((host, export), (shown_host, _))) =
        split_nfs_source(&asked).zip(split_nfs_source(&shown)).filter(|_| mount.is_nfs())
    {
        return host == shown_host
            && path::join(b"/", path::components(export)) == mount.directory();
    }
    // In `sshfs#host:/path`, mount.fuse takes the first part for the program to run.
    let without_program = asked.splitn(2, |byte| *byte == b'#').nth(1).filter(|_| mount.is_fuse());
    let mut spellings = [Some(&*asked), without_program].into_iter().flatten();
    spellings.any(|asked| without_last_slash(asked) == without_last_slash(&shown))
}

fn without_last_slash(source: &[u8]) -> &[u8] {
    source.strip_suffix(b"/").unwrap_or(source)
}

/// A bind of one directory of a filesystem has the same type and source as a mount of all of it.
fn compare_root(
    comparison: &Comparison<'_>,
    what: &Filesystem,
    printed: &[Text],
    is_ours: bool,
) -> Result<(), Difference> {
    let root = comparison.present.root.clone().unwrap_or_default();
    let other_subvolume = || format!("shows {root}, which is not the subvolume that was asked for");
    if let Some(is_same) = comparison.seen.device.as_ref().and_then(|it| it.is_same_subvolume) {
        return require(is_same, other_subvolume);
    }
    if let Some(subvolume) =
        value_of(&what.options, "subvol").filter(|_| value_of(printed, "subvol").is_some())
    {
        return require(root == path::join(b"/", path::components(subvolume)), other_subvolume);
    }
    let wanted = what.subdirectory.clone().unwrap_or_else(|| "/".into());
    // Some filesystems take the directory to mount from the source, and some paths hold symlinks.
    let is_as_made = is_ours && !root.ends_with(b"//deleted") && wanted.len() == 1;
    require(root == wanted || is_as_made, || {
        format!("shows only {root} of its filesystem, not {wanted}")
    })
}

/// Most filesystems negotiate, rename or hide their options, so that a difference proves nothing.
/// These are the options that are printed as they were given.
fn compare_options(fstype: &str, asked: &[Text], printed: &[Text]) -> Result<(), Difference> {
    let page = rustix::param::page_size() as u64;
    for key in asked.iter().filter_map(|option| str::from_utf8(split_option(option).0).ok()) {
        let Some(wanted) = value_of(asked, key) else { continue };
        let shown = |key| value_of(printed, key);
        let is_number = |default| size_in(wanted) == size_in(shown(key).unwrap_or(default));
        let agrees = match (fstype, key) {
            ("tmpfs", "size") => {
                tmpfs_pages(wanted, page) == tmpfs_pages(shown(key).unwrap_or(b"50%"), page)
            }
            ("tmpfs", "nr_blocks") => {
                size_in(wanted) == tmpfs_pages(shown("size").unwrap_or(b"50%"), page)
            }
            // A mode reads as a decimal number, which is as good for comparing.
            ("tmpfs", "mode") => is_number(b"1777"),
            ("tmpfs", "uid" | "gid") => is_number(b"0"),
            ("tmpfs", "nr_inodes") => shown(key).is_none() || is_number(b""),
            ("tmpfs", "huge") => shown(key).unwrap_or(b"never") == wanted,
            ("nfs" | "nfs4", "vers" | "nfsvers") => {
                shown("vers").is_none_or(|it| it.starts_with(wanted))
            }
            ("nfs" | "nfs4", "sec") => {
                shown(key).is_none_or(|it| wanted.split(|byte| *byte == b':').any(|one| one == it))
            }
            _ => true,
        };
        require(agrees, || format!("has another value of the option {key}"))?;
    }
    Ok(())
}

/// A size is in bytes, or in percent of the memory.
fn tmpfs_pages(size: &[u8], page: u64) -> Option<u64> {
    let Some(percent) = size.strip_suffix(b"%") else { return Some(size_in(size)?.div_ceil(page)) };
    let memory = nix::sys::sysinfo::sysinfo().ok()?.ram_total();
    Some((memory.checked_mul(size_in(percent)?)? / 100).div_ceil(page))
}

fn compare_layers(
    comparison: &Comparison<'_>,
    what: &Filesystem,
    mut printed: Vec<Text>,
) -> Result<(), Difference> {
    if what.fstype != "overlay" {
        return Ok(());
    }
    let now = &comparison.seen.sources;
    if let Some(record) = comparison.record {
        let id = |found: &Found| if let Found::File { id, .. } = found { Some(*id) } else { None };
        require(record.layers.len() == now.len(), || "has other layers".to_owned())?;
        let mut pairs = what.layers.iter().zip(now.iter().zip(&record.layers));
        return pairs.find(|(_, (now, then))| id(now) != id(then)).map_or(Ok(()), |(layer, _)| {
            Err(format!("has another directory as a layer than {} is now", layer.path))
        });
    }
    if let Some((layer, _)) = what.layers.iter().zip(now).find(|(_, now)| **now == Found::Missing) {
        return Err(format!("does not have the layer {}, which does not exist", layer.path));
    }
    let shown = take_layers(&mut printed);
    // Before Linux 6.13, the layers that we pass by handle are printed as such.
    let is_same = |(shown, asked): (&Layer, &Layer)| {
        let is_same_path = path::components(&shown.path).eq(path::components(&asked.path));
        shown.kind == asked.kind && (is_same_path || shown.path.starts_with(b"self/fd/"))
    };
    let are_same = shown.len() == what.layers.len() && shown.iter().zip(&what.layers).all(is_same);
    require(are_same, || "has other layers".to_owned())
}

/// The key of an option in which two requests differ, and that the kernel's answer has not settled.
fn other_option(first: &Filesystem, second: &Filesystem) -> Option<Text> {
    let unsettled = |what: &Filesystem| -> BTreeSet<Text> {
        let canonical = |option: &Text| match split_option(option) {
            (b"subvol" | b"subvolid", _) => None,
            (key @ (b"size" | b"mode" | b"uid" | b"gid"), _) if what.fstype == "tmpfs" => {
                Some(Text::copy(key))
            }
            _ => Some(option.clone()),
        };
        what.options.iter().filter_map(canonical).collect()
    };
    let (first, second) = (unsettled(first), unsettled(second));
    first.symmetric_difference(&second).next().map(|option| Text::copy(split_option(option).0))
}
