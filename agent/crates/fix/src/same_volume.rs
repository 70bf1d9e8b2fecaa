//! Proves which mount of the host is the same volume as a dead one, and says how to bind it. No I/O happens here.
//!
//! Two mounts that merely look alike can be different tenants' data. So the host's path must follow from the
//! container's configuration, from kubelet's directory for its pod, or from the dead mount being a copy of the host's.
//! Only then is the mount on that path compared with the dead one, and any difference is a refusal.

use mountscope_engine::workload::{pod_directory_of, volume_path};
use mountscope_model::{
    event::Text,
    fstype::server_in,
    options::Flags,
    table::{Mount, Table, path, split_option, split_options},
};
use mountscope_worker::{
    findings::{Bind, place_of},
    protocol::{Link, ListedMount, Rebind},
};

/// Options of a filesystem that decide who may do what. The fresh mount must have them as the dead one had.
const GUARDS: [&[u8]; 7] =
    [b"default_permissions", b"user_id", b"sec", b"xprtsec", b"seal", b"username", b"context"];

/// The path of the host that a container's mount is known to come from.
pub struct Origin {
    pub source: Text,
    /// What the container's configuration, or else the host's own mount, forbids.
    pub restrictions: Flags,
    pub is_shared: bool,
}

/// `inside` is the container's table, and `pod` the uid in its cgroup.
pub fn origin_of(
    dead: &Mount,
    inside: &Table,
    binds: Option<&[Bind]>,
    pod: Option<&str>,
    home: &Table,
) -> Option<Origin> {
    let is_on_target =
        |bind: &&Bind| path::normalize(&bind.target).is_ok_and(|target| target == dead.target);
    if let Some(bind) = binds.and_then(|binds| binds.iter().rfind(is_on_target)) {
        return Some(Origin {
            source: path::normalize(&bind.source).ok()?,
            restrictions: bind.restrictions,
            is_shared: bind.is_shared,
        });
    }
    let source = on_same_mount_point(dead, inside, home)
        .or_else(|| in_directory_of_pod(dead, pod?, home))?;
    Some(Origin { source, restrictions: Flags::empty(), is_shared: false })
}

/// A path inside a mount on which the container's configuration puts another. The kernel detaches that one as soon as a
/// lookup of its mount point fails, so mountinfo may no longer have it.
pub fn configured_inside(dead: &Mount, binds: &[Bind]) -> Option<Text> {
    let targets = binds.iter().rev().filter_map(|bind| path::normalize(&bind.target).ok());
    targets
        .take_while(|target| *target != dead.target)
        .find(|target| path::is_at_or_under(target, &dead.target))
}

/// The host's mount on the very directory that the dead one is on, which came along with a bind or a copy of its
/// parent.
fn on_same_mount_point(dead: &Mount, inside: &Table, home: &Table) -> Option<Text> {
    let stack = std::iter::successors(Some(dead), |mount| {
        inside.parent_of(mount).filter(|below| below.target == dead.target)
    });
    let parent = inside.parent_of(stack.take(inside.len()).last()?)?;
    let place = place_of(dead, parent)?;
    home.paths_to(parent.dev, &place)
        .map(|(_, path)| path)
        .find(|path| home.visible_at(path).is_some())
}

/// The one volume in the pod's own directory that still has the dead filesystem, under whatever was mounted over it.
fn in_directory_of_pod(dead: &Mount, pod: &str, home: &Table) -> Option<Text> {
    let directory = dead.former_directory();
    let is_it = |mount: &&Mount| {
        mount.former_directory() == directory
            && volume_path(&mount.target).is_some_and(|volume| {
                volume.root == mount.target && volume.pod.as_deref() == Some(pod)
            })
    };
    let targets: Vec<&Text> = home
        .entries_of_dev(dead.dev)
        .map(|entry| &*entry.mount)
        .filter(is_it)
        .map(|mount| &mount.target)
        .collect();
    // Several containers of a pod can each have a bind of one subPath.
    let volume = |target: &Text| {
        volume_of_sub_path(target, home).map_or(target.clone(), |mount| mount.target.clone())
    };
    let first = targets.first()?;
    targets.iter().all(|other| volume(other) == volume(first)).then(|| (*first).clone())
}

/// Whether a path is `pods/UID/volume-subpaths/NAME/...`, and the other is that pod's volume NAME.
pub fn is_sub_path_of(sub_path: &Text, volume: &Text) -> bool {
    let names = |target| {
        let (directory, _) = pod_directory_of(target)?;
        Some((directory, Vec::from_iter(path::components(path::below(target, directory)?))))
    };
    let Some(((pod, of_bind), (other_pod, of_volume))) = names(sub_path).zip(names(volume)) else {
        return false;
    };
    let ([b"volumes", _, name] | [b"volumes", _, name, b"mount"]) = of_volume[..] else {
        return false;
    };
    pod == other_pod && of_bind.starts_with(&[b"volume-subpaths", name])
}

pub fn volume_of_sub_path<'a>(sub_path: &Text, home: &'a Table) -> Option<&'a Mount> {
    volume_path(sub_path).filter(|volume| volume.is_sub_path)?;
    let is_its_volume = |mount: &&Mount| is_sub_path_of(sub_path, &mount.target);
    let target = &home.remote().find(is_its_volume)?.target;
    Some(&home.visible_at(target)?.mount)
}

/// The mount that now has what `source` stands for. For a subPath that is its volume, since kubelet's bind died with
/// it.
pub fn fresh_mount<'a>(source: &Text, home: &'a Table) -> Option<&'a Mount> {
    match volume_path(source) {
        Some(volume) if volume.is_sub_path => {
            volume_of_sub_path(source, home).or(home.visible_at(source).map(|entry| &*entry.mount))
        }
        _ => home.containing(source).map(|entry| &*entry.mount),
    }
}

/// The job that gives the dead mount's place the same directory of `fresh`, or why that would not be the same volume.
pub fn job_for(dead: &Mount, origin: &Origin, fresh: &Mount) -> Result<Rebind, String> {
    let source = &origin.source;
    let describe = |mount: &Mount| {
        format!("{} from {}", mount.fstype, mount.source.clone().unwrap_or_default())
    };
    if !fresh.is_remote() {
        return Err(format!(
            "the host has nothing mounted for {source}. Mount the volume there again, and then run this again"
        ));
    }
    // The source of an NFS mount ends with its directory, which is compared below.
    let name = |mount: &Mount| {
        mount.source.as_ref().map(|source| {
            Text::copy(server_in(source).filter(|_| mount.is_nfs()).unwrap_or(source))
        })
    };
    if fresh.fs_type().driver != dead.fs_type().driver
        || !dead.is_nfs() && fresh.fstype != dead.fstype
        || name(fresh) != name(dead)
    {
        return Err(format!(
            "the host now has {} for {source}, which is not {}. Restart the container",
            describe(fresh),
            describe(dead)
        ));
    }
    let directory = dead.former_directory();
    let top = fresh.directory();
    let is_as_given = |sub_path: &&[u8]| {
        path::below(source, &fresh.target).is_none_or(|given| given == *sub_path)
    };
    let Some(sub_path) = path::below(&directory, &top).filter(is_as_given) else {
        return Err(format!(
            "the dead mount shows the directory {directory} of its volume, and {source} now shows another. Restart \
             the container"
        ));
    };
    let guard = |mount: &Mount, key: &[u8]| {
        split_options(mount.super_options.as_deref()?)
            .find(|option| split_option(option).0 == key)
            .map(Text::copy)
    };
    if let Some(lost) = GUARDS
        .iter()
        .find_map(|key| guard(dead, key).filter(|had| guard(fresh, key).as_ref() != Some(had)))
    {
        return Err(format!("the host's mount lacks the option {lost}, which the dead one had"));
    }
    if dead.has_option(b"idmapped") || fresh.has_option(b"idmapped") {
        return Err("it has a mapping of ids, which cannot be given again. Restart the container"
            .to_owned());
    }
    let mut flags = Flags::of_mount(&dead.options) & Flags::OF_MOUNT | origin.restrictions;
    flags.set(
        Flags::READ_ONLY,
        flags.contains(Flags::READ_ONLY) || dead.has_read_only_superblock() == Some(true),
    );
    let link = match dead.master_groups().next() {
        _ if origin.is_shared && dead.peer_group().is_some() => Link::Peer,
        Some(_) => Link::Slave,
        None => Link::None,
    };
    Ok(Rebind {
        fresh: ListedMount::of(fresh),
        sub_path: Text::copy(sub_path),
        dead: ListedMount::of(dead),
        container: None,
        flags,
        link,
        is_shared: dead.peer_group().is_some() && link != Link::Peer,
    })
}

#[cfg(test)]
mod tests {
    use mountscope_engine::sources::table_from;

    use super::{Bind, Flags, Table, fresh_mount, job_for, origin_of};

    const POD: &str = "0f3a1b2c-1111-2222-3333-444455556666";

    fn table(lines: &[&str]) -> Table {
        let text = ["1 0 8:1 / / rw - ext4 /dev/sda1 rw"]
            .iter()
            .chain(lines)
            .map(|line| format!("{line}\n"))
            .collect::<String>();
        table_from(expand(&text).as_bytes()).unwrap()
    }

    fn expand(text: &str) -> String {
        text.replace("VOLUME", "POD/volumes/kubernetes.io~csi/pv/mount")
            .replace("SUB", "POD/volume-subpaths/pv/app/0")
            .replace("POD", &format!("/k/pods/{POD}"))
    }

    /// The fresh mount's id, the subPath and the restrictions, or the refusal. The dead mount has the id 9.
    fn plan(host: &[&str], dead: &str, source: Option<&str>) -> String {
        let (home, inside) = (table(host), table(&[dead]));
        let dead = inside.by_id(9).unwrap();
        let binds = source.map(|source| {
            [Bind {
                source: expand(source).into(),
                target: "/data/".into(),
                restrictions: Flags::NOSUID,
                is_shared: false,
            }]
        });
        let Some(origin) =
            origin_of(dead, &inside, binds.as_ref().map(|binds| &binds[..]), Some(POD), &home)
        else {
            return "no proof".to_owned();
        };
        let job = fresh_mount(&origin.source, &home)
            .ok_or("nothing".to_owned())
            .and_then(|fresh| job_for(dead, &origin, fresh));
        job.map_or_else(
            |refusal| refusal,
            |job| {
                format!(
                    "{} `{}` {}",
                    job.fresh.id,
                    job.sub_path,
                    Vec::from_iter((job.flags & Flags::RESTRICTIONS).names()).join(",")
                )
            },
        )
    }

    #[test]
    fn a_rebind_takes_proof_and_gives_the_same_directory_with_no_weaker_flags() {
        const DEAD: &str = "9 1 0:50 / /data rw - fuse.s3 bucket rw";
        const DEAD_SUB: &str = "9 1 0:50 /a/b//deleted /data ro,noexec - fuse.s3 bucket rw";
        const FRESH: &str = "2 1 0:51 / VOLUME rw - fuse.s3 bucket rw";
        const OLD: &str = "3 1 0:50 / VOLUME rw - fuse.s3 bucket rw";
        const OVER_OLD: &str = "2 3 0:51 / VOLUME rw - fuse.s3 bucket rw";
        const OLD_SUB: &str = "4 1 0:50 /a/b SUB rw - fuse.s3 bucket rw";
        #[rustfmt::skip]
        let cases: &[(&[&str], &str, Option<&str>, &str)] = &[
            (&[FRESH], DEAD, Some("VOLUME"), "2 `` nosuid"),
            (&[FRESH], DEAD_SUB, Some("VOLUME/a/b"), "2 `a/b` ro,nosuid,noexec"),
            (&[FRESH, OLD_SUB], DEAD_SUB, Some("SUB"), "2 `a/b` ro,nosuid,noexec"),
            (&[FRESH], "9 1 0:50 / /data rw - fuse.s3 bucket ro", Some("VOLUME"), "2 `` ro,nosuid"),
            (&["2 1 0:50 / VOLUME rw - nfs4 host:/x rw"],
                "9 1 0:50 / /data rw - nfs4 host:/x/sub rw", Some("SUB"), "2 `sub` nosuid"),
            (&[OLD, OVER_OLD], DEAD, None, "2 `` "),
            (&[FRESH, OLD_SUB], DEAD_SUB, None, "2 `a/b` ro,noexec"),
            (&["2 1 0:51 / /data rw - fuse.s3 bucket rw"], DEAD, None, "2 `` "),
            (&[FRESH], DEAD, None, "no proof"),
            (&[], DEAD, Some("VOLUME"), "the host has nothing mounted"),
            (&[FRESH], DEAD_SUB, Some("VOLUME"), "now shows another"),
            (&[FRESH], DEAD_SUB, Some("VOLUME/a"), "now shows another"),
            (&["2 1 0:51 /pvc-2 VOLUME rw - fuse.s3 bucket rw"],
                "9 1 0:50 /pvc-1 /data rw - fuse.s3 bucket rw", Some("SUB"), "now shows another"),
            (&["2 1 0:51 / VOLUME rw - fuse.s3 other rw"], DEAD, Some("VOLUME"), "which is not fuse.s3 from bucket"),
            (&["2 1 0:51 / VOLUME rw - nfs4 other:/x rw"],
                "9 1 0:50 / /data rw - nfs4 host:/x rw", Some("VOLUME"), "which is not nfs4"),
            (&[FRESH],
                "9 1 0:50 / /data rw - fuse.s3 bucket rw,default_permissions", Some("VOLUME"), "lacks the option \
                 default_permissions"),
            (&[FRESH], "9 1 0:50 / /data rw,idmapped - fuse.s3 bucket rw", Some("VOLUME"), "mapping of ids"),
        ];
        for (host, dead, source, expected) in cases {
            let found = plan(host, dead, *source);
            let is_refusal = !expected.starts_with(char::is_numeric);
            assert!(
                found == *expected || is_refusal && found.contains(expected),
                "{dead} from {source:?}: {found}"
            );
        }
    }
}
