//! Whether a mount in the table is what a request asks for.
//!
//! The daemon keeps no file, so after a restart this is all that makes a repeated request safe.

use std::collections::BTreeSet;

use super::options::SWITCHES;
use crate::{
    event::{Text, unescape},
    secrets,
    table::{Mount, Table, split_option, split_options},
    worker::protocol::{Filesystem, MountSpec, Mountable},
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
    has_right_flags
        && match &spec.what {
            Mountable::Bind { source, .. } => table
                .data_at(source)
                .is_some_and(|(dev, root)| dev == mount.dev && Some(root) == mount.root),
            Mountable::Filesystem(what) => is_of(mount, what),
        }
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
        b"size" if !shown.is_empty() => same_number(&shown, rustix::param::page_size() as u64),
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
