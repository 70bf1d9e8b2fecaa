//! Whether a mount shows the filesystem that a request names, and the part of it that it names.

use mountscope_model::{
    event::{Text, unescape},
    fstype::split_nfs_source,
    options::{Layer, take_layers, value_of},
    secrets,
    table::{Mount, path},
};
use mountscope_worker::{
    protocol::{DeviceComparison, Found},
    spec::{DETECT_TYPE, Filesystem},
};

use super::{
    Comparison, Difference, require,
    settings::{self, Unnamed},
};

/// Checks that the mount on the target shows the data that `what` names, whatever its options are.
pub fn compare_data(comparison: &Comparison<'_>, what: &Filesystem) -> Result<(), Difference> {
    let Comparison { present, seen, record, .. } = *comparison;
    let source =
        present.source.as_ref().map(|source| format!(" from {source}")).unwrap_or_default();
    let is_instead =
        |asked: &dyn std::fmt::Display| format!("is {}{source}, not {asked}", present.fstype);
    if let Some(device) = &seen.device {
        // A FUSE helper may read a device itself, and mount under no device's name.
        let is_unseen = comparison.is_what_our_helper_made() && present.is_remote();
        require(device.is_mounted || is_unseen, || {
            is_instead(&format_args!("what {} leads to now", what.source))
        })?;
    }
    if comparison.is_what_our_helper_made() {
        return Ok(());
    }
    require(has_type(present, what, seen.device.as_ref()), || is_instead(&what.fstype))?;
    let made_for = record.and_then(|record| record.spec.filesystem());
    // An NFS server may resolve an export to another path, which the kernel then prints.
    let has_same_source = seen.is_same_export
        || made_for.is_some_and(|earlier| earlier.source == what.without_secrets().source);
    require(seen.device.is_some() || has_same_source || has_source(present, what), || {
        is_instead(&format_args!(
            "from {}",
            Text::copy(&secrets::mask_source(&what.source, what.fstype.as_bytes()))
        ))
    })?;
    require(!present.has_option(b"idmapped"), || {
        "has an id mapping (idmapped), and none was asked for".to_owned()
    })?;
    let printed = settings::printed_options(present);
    compare_root(comparison, what, &printed, made_for.filter(|_| has_same_source))?;
    compare_layers(comparison, what, made_for)
}

/// Checks that the mount on the target has the options of `what`. If the kernel may have ignored some of
/// them, this returns a warning.
pub fn compare_options(
    comparison: &Comparison<'_>,
    what: &Filesystem,
) -> Result<Option<String>, Difference> {
    let Comparison { present, spec, seen, record, table } = *comparison;

    if comparison.is_what_our_helper_made() {
        return Ok(None);
    }
    let made_for = record.and_then(|record| record.spec.filesystem());
    let printed = settings::printed_options(present);
    let is_ours = made_for.is_some() || spec.publication.is_some();
    let unnamed = if is_ours { Unnamed::MustBeDefault } else { Unnamed::MayBeAnything };
    settings::compare_printed(&what.fstype, &seen.options, &printed, unnamed)?;
    if let Some(record) = record.filter(|_| made_for.is_some()) {
        let asked = what.without_secrets().options;
        settings::compare_unprinted(&what.fstype, &asked, &record.filesystem_options)?;
    }
    let warning = settings::ignored_by_kernel(present, spec.flags, &seen.options, table);
    match settings::unmet_flag(present, spec.flags) {
        Some(flag) if warning.is_none() => Err(format!("does not have the option {flag}")),
        _ => Ok(warning),
    }
}

/// If a new mount for this request would be read-only too, as it would with mount(8), this returns
/// the reason.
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

fn has_type(mount: &Mount, what: &Filesystem, device: Option<&DeviceComparison>) -> bool {
    let is_on_device = device.is_some();
    let asked = &*what.fstype;
    let shown = &*mount.fstype;
    let is_fuse_of = |name: &str| {
        // Not every FUSE program names its subtype.
        let subtype = shown.splitn(2, |byte| *byte == b'.').nth(1);
        mount.is_fuse()
            && subtype.map_or(is_on_device || asked.starts_with("fuse"), |subtype| {
                subtype == name.as_bytes()
            })
    };
    shown == asked.as_bytes()
        || match asked {
            DETECT_TYPE => is_on_device,
            "nfs" => mount.is_nfs(),
            "fuse" => mount.is_fuse(),
            _ => is_fuse_of(asked.strip_prefix("fuse.").unwrap_or(asked)),
        }
}

/// Whether mountinfo prints the source that a request names.
pub fn has_source(mount: &Mount, what: &Filesystem) -> bool {
    let Some(shown) = mount.source.as_deref().map(unescape) else { return false };
    // The table has only the masked form, which other sources share.
    let asked = secrets::mask_source(&what.source, what.fstype.as_bytes());
    if *asked != *what.source {
        return false;
    }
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

/// Checks that the mount shows the right directory or subvolume of its filesystem. The type and the
/// source cannot tell, since a bind of one directory has the same as a mount of the whole.
/// `made_for` is the request for which the executor made this mount, if that had the same source.
fn compare_root(
    comparison: &Comparison<'_>,
    what: &Filesystem,
    printed: &[Text],
    made_for: Option<&Filesystem>,
) -> Result<(), Difference> {
    let root = comparison.present.root.clone().unwrap_or_default();
    let other_subvolume = || format!("shows {root}, which is not the subvolume that was asked for");
    if let Some(is_same) =
        comparison.seen.device.as_ref().and_then(|device| device.is_same_subvolume)
    {
        return require(is_same, other_subvolume);
    }
    if let Some(subvolume) =
        value_of(&what.options, "subvol").filter(|_| value_of(printed, "subvol").is_some())
    {
        return require(root == path::join(b"/", path::components(subvolume)), other_subvolume);
    }
    let wanted = what.subdirectory.clone().unwrap_or_else(|| "/".into());
    let is_as_made = made_for.is_some_and(|earlier| earlier.subdirectory == what.subdirectory);
    // Some filesystems take the directory to mount from the source, and some paths hold symlinks.
    require(root == wanted || is_as_made && !root.ends_with(b"//deleted"), || {
        format!("shows only {root} of its filesystem, not {wanted}")
    })
}

fn compare_layers(
    comparison: &Comparison<'_>,
    what: &Filesystem,
    made_for: Option<&Filesystem>,
) -> Result<(), Difference> {
    let Comparison { present, seen, record, .. } = *comparison;
    // An overlay that is mounted on its own layer hides that layer, so only the path can be compared.
    let is_hidden = |layer: &Layer| path::is_at_or_under(&layer.path, &present.target);
    let other_layers = || "has other layers".to_owned();
    let Some((earlier, record)) = made_for.zip(record) else {
        let mut layers = what.layers.iter().zip(&seen.sources);
        if let Some((layer, _)) =
            layers.find(|(layer, now)| **now == Found::Missing && !is_hidden(layer))
        {
            return Err(format!("does not have the layer {}, which does not exist", layer.path));
        }
        return require(!what.is_overlay() || has_layers(present, &what.layers), other_layers);
    };
    let kinds = |what: &Filesystem| what.layers.iter().map(|layer| layer.kind).collect::<Vec<_>>();
    require(kinds(earlier) == kinds(what), other_layers)?;
    let id = |found: &Found| if let Found::File { id, .. } = found { Some(*id) } else { None };
    let then = earlier.layers.iter().zip(&record.layers);
    let now = what.layers.iter().zip(&seen.sources);
    then.zip(now).try_for_each(|((earlier, then), (layer, now))| {
        require(if is_hidden(layer) { earlier == layer } else { id(now) == id(then) }, || {
            format!("has a layer that is not the directory that is now at {}", layer.path)
        })
    })
}

/// Whether mountinfo prints these layers for an overlay.
pub fn has_layers(overlay: &Mount, layers: &[Layer]) -> bool {
    let shown = take_layers(&mut settings::printed_options(overlay));
    // Before Linux 6.13 we pass each layer as `self/fd/N`. mountinfo then prints that, and the path
    // cannot be compared.
    let is_same = |(shown, asked): (&Layer, &Layer)| {
        let is_same_path = path::components(&shown.path).eq(path::components(&asked.path));
        shown.kind == asked.kind && (is_same_path || shown.path.starts_with(b"self/fd/"))
    };
    shown.len() == layers.len() && shown.iter().zip(layers).all(is_same)
}
