//! Builds a mount from the kernel's raw values, spelled as mountinfo would spell them.

use mountscope_abi::mount_bits;
use mountscope_bpf::probes::MountState;
use mountscope_model::{
    event::Text,
    secrets,
    table::{Dev, Mount, Table, Uid, mountinfo, path},
};
use mountscope_sys::statmount::Status;
use smallvec::SmallVec;

/// The per-mount options that mountinfo prints after `ro` or `rw`, with their bits in `mnt_flags`.
const OPTIONS: &[(u32, &str)] = &[
    (0x1, ",nosuid"),
    (0x2, ",nodev"),
    (0x4, ",noexec"),
    (0x8, ",noatime"),
    (0x10, ",nodiratime"),
    (0x20, ",relatime"),
    (0x80, ",nosymfollow"),
];
const MNT_READONLY: u32 = 0x40;
/// Pairs each `MOUNT_ATTR_*` bit that statmount reports with the matching bit in `mnt_flags`.
const ATTRIBUTES: &[(u64, u32)] = &[
    (0x1, MNT_READONLY),
    (0x2, 0x1),
    (0x4, 0x2),
    (0x8, 0x4),
    (0x10, 0x8),
    (0x80, 0x10),
    (0x20_0000, 0x80),
];
const ATTR_ATIME: u64 = 0x70;
const ATTR_IDMAP: u64 = 0x10_0000;
const MNT_RELATIME: u32 = 0x20;
const SUPER_OPTIONS: &[(u32, &str)] =
    &[(1 << 4, ",sync"), (1 << 7, ",dirsync"), (1 << 6, ",mand"), (1 << 25, ",lazytime")];

fn flag_names(read_only: bool, flags: u32, names: &[(u32, &str)]) -> SmallVec<[u8; 64]> {
    let mut text = SmallVec::from_slice(if read_only { b"ro" } else { b"rw" });
    for (_, name) in names.iter().filter(|(bit, _)| flags & bit != 0) {
        text.extend_from_slice(name.as_bytes());
    }
    text
}

pub fn options(flags: u32, idmapped: bool) -> Text {
    let mut text = flag_names(flags & MNT_READONLY != 0, flags, OPTIONS);
    if idmapped {
        text.extend_from_slice(b",idmapped");
    }
    Text::copy(&text)
}

/// Prints mountinfo's propagation fields, such as `shared:1 master:2`. Each number is the id of a
/// peer group, or zero if there is no such group.
fn propagation(peers: u32, master: u32, from: u32, unbindable: bool) -> Text {
    if (peers, master, unbindable) == (0, 0, false) {
        return Text::default();
    }
    let groups = [
        ("shared", peers),
        ("master", master),
        ("propagate_from", if from == master { 0 } else { from }),
    ];
    let groups = groups
        .into_iter()
        .filter(|(_, group)| *group != 0)
        .map(|(tag, group)| format!("{tag}:{group}"));
    groups.chain(unbindable.then(|| "unbindable".to_owned())).collect::<Vec<_>>().join(" ").into()
}

/// Prints the propagation fields of a mount from its chain of `masters`, the nearest first. As in
/// the kernel, `propagate_from` names the nearest of those groups with a member in the namespace.
pub fn propagation_of(
    peers: u32,
    masters: &[u32],
    unbindable: bool,
    has_peers_in: impl Fn(u32) -> bool,
) -> Text {
    let from =
        masters.iter().copied().take_while(|group| *group != 0).find(|group| has_peers_in(*group));
    propagation(peers, masters.first().copied().unwrap_or(0), from.unwrap_or(0), unbindable)
}

fn fstype(name: &[u8], subtype: &[u8]) -> Text {
    if subtype.is_empty() {
        mountinfo::printed_name(name)
    } else {
        mountinfo::printed_name(&[name, b".", subtype].concat())
    }
}

pub fn from_statmount(uid: Uid, status: &Status<'_>) -> Mount {
    let fields = &status.fields;
    let relatime = if fields.mnt_attr & ATTR_ATIME == 0 { MNT_RELATIME } else { 0 };
    let flags = ATTRIBUTES
        .iter()
        .filter(|(attribute, _)| fields.mnt_attr & attribute != 0)
        .fold(relatime, |flags, (_, flag)| flags | flag);
    let mut super_options = flag_names(fields.sb_flags & 1 != 0, fields.sb_flags, SUPER_OPTIONS);
    if !status.options.is_empty() {
        super_options.push(b',');
        super_options.extend_from_slice(status.options);
    }
    let unbindable = fields.mnt_propagation & libc::MS_UNBINDABLE != 0;
    secrets::mask_mount(Mount {
        uid,
        id: fields.mnt_id_old,
        parent: fields.mnt_parent_id_old,
        dev: Dev { major: fields.sb_dev_major, minor: fields.sb_dev_minor },
        root: Some(Text::copy(status.root)),
        target: Text::copy(status.target),
        options: options(flags, fields.mnt_attr & ATTR_IDMAP != 0),
        propagation: propagation(
            fields.mnt_peer_group as u32,
            fields.mnt_master as u32,
            fields.propagate_from as u32,
            unbindable,
        ),
        fstype: fstype(status.fstype, status.subtype),
        source: Some(mountinfo::printed_name(status.source)),
        super_options: Some(Text::copy(&super_options)),
    })
}

/// Builds a mount from a probe's record. `parent_target` is the path on which its parent is
/// mounted. The fields that only the filesystem can print are left as `None`.
pub fn from_probe(
    uid: Uid,
    state: &MountState,
    parent_target: &[u8],
    table: &Table,
) -> Option<Mount> {
    let fields = &state.fields;
    let names = state.names()?;
    let root = || {
        let root = path::join(b"/", names.root.iter().map(|(_, name)| *name));
        if state.has(mount_bits::ROOT_DELETED) {
            [&root, &b"//deleted"[..]].concat().into()
        } else {
            root
        }
    };
    Some(Mount {
        uid,
        id: fields.id,
        parent: fields.parent,
        dev: Dev::from_kernel(fields.dev),
        root: (!state.has(mount_bits::OWN_ROOT)).then(root),
        target: path::join(parent_target, names.mountpoint.iter().map(|(_, name)| *name)),
        options: options(fields.flags, state.has(mount_bits::IDMAPPED)),
        propagation: propagation_of(
            fields.group,
            &fields.masters,
            state.has(mount_bits::UNBINDABLE),
            |group| table.has_peers_in(group),
        ),
        fstype: fstype(names.fstype, names.subtype),
        source: (!state.has(mount_bits::OWN_SOURCE)).then(|| {
            mountinfo::printed_name(&secrets::mask_source(
                names.source,
                &[names.fstype, names.subtype].join(&b'.'),
            ))
        }),
        super_options: None,
    })
}

/// Fills in the fields that `mount` lacks, which are those that only the filesystem can print.
/// `from` is another description of the same mount.
pub fn complete(mount: &mut Mount, from: &Mount) {
    mount.root = mount.root.take().or_else(|| from.root.clone());
    mount.source = mount.source.take().or_else(|| from.source.clone());
    mount.super_options = mount.super_options.take().or_else(|| from.super_options.clone());
}

/// Returns the superblock's options from a *twin*: another mount of the same filesystem that is in
/// the table already. This saves asking the kernel for them.
pub fn options_of_twin(mount: &Mount, table: &Table) -> Option<Text> {
    let twin = table.get(table.of_dev(mount.dev).next()?)?;
    // btrfs prints each mount's subvolume among these options, so its twin must have the same root.
    twin.super_options.clone().filter(|_| !mount.is_btrfs() || twin.root == mount.root)
}
