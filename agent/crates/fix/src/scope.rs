//! What a person has named, and whether that is enough for `--force`. No I/O happens here.

use mountscope_engine::workload::{pod_directory_of, volume_path};
use mountscope_model::{
    answers::Finding,
    event::{ContainerMount, Pod, Text},
    table::{Table, path},
};

pub enum Scope {
    Node,
    /// A path without symlinks. `/proc/PID/root/PATH` is one in a container.
    Path(Text),
    /// A pod as it was written. The findings have been narrowed to that pod, so the name is not ambiguous.
    Pod(Text),
    /// The paths of a claim's mounts.
    Claim(Vec<Text>),
}

fn is_called(pod: &Pod, written: &Text) -> bool {
    [Some(&pod.uid), pod.name.as_ref(), Some(&pod.to_string())]
        .into_iter()
        .flatten()
        .any(|name| name.as_bytes() == &**written)
}

impl Scope {
    /// Whether a path of the home namespace is part of it.
    pub(crate) fn includes(&self, target: &Text, finding: &Finding, home: &Table) -> bool {
        match self {
            Self::Path(named) => {
                path::is_at_or_under(target, named)
                    || self.names(target, finding, home)
                    || is_bind_of(target, named, home)
            }
            Self::Node => true,
            Self::Pod(_) | Self::Claim(_) => self.names(target, finding, home),
        }
    }

    /// Whether it means this very mount, and not merely a directory that has it somewhere inside.
    pub(crate) fn names(&self, target: &Text, finding: &Finding, home: &Table) -> bool {
        let directory = pod_directory_of(target);
        match self {
            Self::Node => false,
            Self::Path(named) => {
                let is_in_it = path::is_at_or_under(named, target)
                    && home
                        .containing(named)
                        .is_none_or(|entry| entry.mount.target.len() <= target.len());
                let is_in_its_pod =
                    directory.is_some_and(|(directory, _)| path::is_at_or_under(named, directory));
                is_in_it
                    || is_in_its_pod
                        && (path::is_at_or_under(target, named) || is_same_volume(target, named))
            }
            Self::Pod(written) => directory.is_some_and(|(_, uid)| {
                finding.pods.iter().any(|pod| pod.uid == uid && is_called(pod, written))
            }),
            Self::Claim(mounts) => mounts.iter().any(|mount| path::is_at_or_under(target, mount)),
        }
    }

    /// Whether it means this mount of a container, whatever that was bound from.
    pub(crate) fn names_in_container(&self, mount: &ContainerMount) -> bool {
        match self {
            Self::Path(named) => path::is_at_or_under(
                named,
                &[format!("/proc/{}/root", mount.pid).as_bytes(), &mount.target].concat(),
            ),
            Self::Pod(written) => mount.pod.as_ref().is_some_and(|pod| is_called(pod, written)),
            Self::Node | Self::Claim(_) => false,
        }
    }

    /// Whether it means the filesystem of a finding, through any of its mounts.
    pub(crate) fn names_filesystem(&self, finding: &Finding, home: &Table) -> bool {
        matches!(self, Self::Pod(_) | Self::Claim(_))
            || finding.targets.iter().any(|target| self.names(target, finding, home))
            || finding.containers.iter().any(|mount| self.names_in_container(mount))
    }

    pub(crate) fn touches(&self, finding: &Finding, home: &Table) -> bool {
        matches!(self, Self::Node)
            || self.names_filesystem(finding, home)
            || finding.targets.iter().any(|target| self.includes(target, finding, home))
    }
}

/// Whether one is kubelet's bind for a subPath of the other.
fn is_same_volume(sub_path: &Text, volume: &Text) -> bool {
    volume_path(volume)
        .is_some_and(|volume| crate::same_volume::is_sub_path_of(sub_path, &volume.root))
}

/// Whether a path lies in a bind of the mount on `origin`, as a pod's volume does in one of its staging mount.
fn is_bind_of(target: &Text, origin: &Text, home: &Table) -> bool {
    let (Some(own), Some(origin)) = (home.containing(target), home.visible_at(origin)) else {
        return false;
    };
    volume_path(&origin.mount.target).is_some_and(|volume| volume.pod.is_none())
        && own.mount.dev == origin.mount.dev
        && path::is_at_or_under(&own.mount.directory(), &origin.mount.directory())
}
