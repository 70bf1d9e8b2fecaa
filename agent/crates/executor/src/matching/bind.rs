//! Whether a mount shows what a bind's source resolves to now.

use foldhash::{HashMap, HashSet};
use mountscope_model::{
    event::Text,
    options::Flags,
    table::{Dev, Mount, Table, path},
};
use mountscope_worker::protocol::Found;

use super::{Comparison, Difference, require};
use crate::removed_mounts;

/// Checks that the mount on the target is a bind of `source`. If so, returns the mount that
/// contains the source.
pub fn compare<'a>(comparison: &Comparison<'a>, source: &Text) -> Result<&'a Mount, Difference> {
    let Comparison { present, seen, table, .. } = *comparison;
    let recursive = comparison.spec.is_rbind();
    if path::below(source, &present.target).is_some_and(|rest| !rest.is_empty()) {
        return compare_hidden(comparison, source);
    }
    let found = seen.sources.first().copied().filter(|found| *found != Found::Missing);
    let origin = table.containing(source).map(|entry| &*entry.mount);
    let Some((found, origin)) = found.zip(origin) else {
        return Err(format!("is not a bind of {source}, which does not exist"));
    };
    let wanted = place_in(origin, source);
    let is_same_file = match (found, seen.target) {
        // A FUSE server may give any numbers to its inodes.
        (Found::File { id: ours, .. }, Found::File { id: theirs, .. }) if !present.is_fuse() => {
            ours == theirs
        }
        _ => wanted == present.directory(),
    };
    require(origin.dev == present.dev && is_same_file, || {
        let shows = data_name(present, &present.directory());
        let is = data_name(origin, &wanted);
        format!("shows {shows}, but the source {source} is now {is}")
    })?;
    let owner = |found| if let Found::File { owner, .. } = found { Some(owner) } else { None };
    let [is_mapped, should_be] = [present, origin].map(|mount| mount.has_option(b"idmapped"));
    require(is_mapped == should_be && (!is_mapped || owner(found) == owner(seen.target)), || {
        format!("has a different id mapping from its source {source} (idmapped)")
    })?;
    if let Some(record) = comparison.record {
        let was_recursive = record.spec.is_rbind();
        let kind = |recursive| if recursive { "an rbind" } else { "a bind" };
        require(was_recursive == recursive, || {
            format!("was made as {}, and {} was asked for", kind(was_recursive), kind(recursive))
        })?;
    }
    if recursive && origin.uid != present.uid {
        compare_trees(comparison, origin, source)?;
    } else if comparison.record.is_none()
        && present.propagation.is_empty()
        && origin.uid != present.uid
    {
        // Nothing propagates into a private mount, so only an rbind has brought its source's mounts along.
        let offered = copyable(origin, source, table);
        let offered: HashSet<Branch> =
            offered.iter().filter_map(|mount| branch(mount, source)).collect();
        let mut shown = removed_mounts::children(present, table)
            .filter_map(|mount| branch(mount, &present.target));
        require(!shown.any(|branch| offered.contains(&branch)), || {
            "has the mounts below its source, as an rbind does, and a bind was asked for".to_owned()
        })?;
    }
    Ok(origin)
}

/// As [`compare`], for a bind onto a directory above its own source. Such a bind hides the source,
/// so the mount is compared with what the source would resolve to without it.
fn compare_hidden<'a>(comparison: &Comparison<'a>, source: &Text) -> Result<&'a Mount, Difference> {
    let Comparison { present, table, .. } = *comparison;
    let next = |mount: &&Mount| {
        let on_the_way = |child: &&Mount| {
            child.uid != present.uid && path::is_at_or_under(source, &child.target)
        };
        removed_mounts::children(mount, table).find(on_the_way)
    };
    let origin = std::iter::successors(table.parent_of(present), next).take(table.len()).last();
    let is_shown = |origin: &&Mount| {
        origin.dev == present.dev && place_in(origin, source) == present.directory()
    };
    origin.filter(is_shown).ok_or_else(|| {
        format!(
            "shows {}, and not {source}, which it hides",
            data_name(present, &present.directory())
        )
    })
}

/// Where `path`, which is in `mount`, lies in that mount's filesystem.
fn place_in(mount: &Mount, path: &[u8]) -> Text {
    path::join(
        &mount.directory(),
        path::components(path::below(path, &mount.target).unwrap_or_default()),
    )
}

/// Names a directory of a mount's filesystem for a message, such as "/data on ext4 /dev/sda1
/// (8:1)".
fn data_name(mount: &Mount, directory: &[u8]) -> String {
    let (name, is_deleted) =
        directory.strip_suffix(b"//deleted").map_or((directory, false), |name| (name, true));
    let source = mount.source.as_ref().map(|source| format!(" {source}")).unwrap_or_default();
    let deleted = if is_deleted { "the deleted or replaced " } else { "" };
    format!("{deleted}{} on {}{source} ({})", Text::copy(name), mount.fstype, mount.dev)
}

/// What is compared of a mount in an rbind's tree: its path below the top of the tree, its device,
/// and the directory that it shows.
type Branch = (Text, Dev, Text);

fn branch(mount: &Mount, top: &[u8]) -> Option<Branch> {
    Some((Text::copy(path::below(&mount.target, top)?), mount.dev, mount.directory()))
}

/// The mounts below `top` that a walk can reach and that an rbind of `origin` would copy.
fn copyable<'a>(origin: &Mount, top: &[u8], table: &'a Table) -> Vec<&'a Mount> {
    let below = removed_mounts::children(origin, table)
        .filter(|child| path::is_at_or_under(&child.target, top));
    let mut pending: Vec<&Mount> = below.collect();
    let mut found: Vec<&Mount> = Vec::new();
    while let Some(mount) = pending.pop().filter(|_| found.len() < table.len()) {
        if !mount.propagation.ends_with(b"unbindable") {
            pending.extend(removed_mounts::children(mount, table));
            found.push(mount);
        }
    }
    found.retain(|mount| {
        table.visible_at(&mount.target).is_some_and(|top| top.mount.uid == mount.uid)
    });
    found
}

/// Checks that an rbind has the same mounts below it as its source has now, with the right flags. A
/// mount that was made inside the target later is not a difference.
fn compare_trees(
    comparison: &Comparison<'_>,
    origin: &Mount,
    source: &Text,
) -> Result<(), Difference> {
    let Comparison { present, spec, record, table, .. } = *comparison;
    let in_target: Vec<&Mount> =
        table.subtree(present.uid).into_iter().skip(1).filter_map(|uid| table.get(uid)).collect();
    let mut in_source = copyable(origin, source, table);
    in_source.retain(|mount| !path::is_at_or_under(&mount.target, &present.target));

    let shown: HashSet<Branch> =
        in_target.iter().filter_map(|mount| branch(mount, &present.target)).collect();
    let is_shown =
        |mount: &&&Mount| branch(mount, source).is_some_and(|branch| shown.contains(&branch));
    if let Some(missing) = in_source.iter().find(|mount| !is_shown(mount)) {
        return Err(format!("lacks the mount that its source has on {}", missing.target));
    }
    let offered: HashMap<Branch, &Mount> =
        in_source.iter().filter_map(|mount| Some((branch(mount, source)?, *mount))).collect();
    let copied: HashSet<_> = record.into_iter().flat_map(|record| &record.copied).collect();
    for mount in in_target {
        let original = branch(mount, &present.target).and_then(|branch| offered.get(&branch));
        let is_visible =
            table.visible_at(&mount.target).is_some_and(|top| top.mount.uid == mount.uid);
        require(original.is_some() || !is_visible || !copied.contains(&mount.uid), || {
            format!("still has a mount on {} that its source no longer has", mount.target)
        })?;
        require(!spec.flags.asks_for_read_only() || mount.has_option(b"ro"), || {
            format!("has a writable mount on {}, and read-only was asked for", mount.target)
        })?;
        let Some(original) = original else { continue };
        let [has, inherited] =
            [mount, original].map(|mount| Flags::of_mount(&mount.options) & Flags::RESTRICTIONS);
        let asked = spec.flags.on & Flags::RESTRICTIONS;
        if let Some(flag) = ((asked - has) | (has - asked - inherited)).names().next() {
            return Err(format!(
                "has a different setting of {flag} on {} than was asked for",
                mount.target
            ));
        }
    }
    Ok(())
}
