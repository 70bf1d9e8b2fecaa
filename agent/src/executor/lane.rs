//! What an operation would hang on, if it hung. Each such thing gets only a few workers.

use super::{Action, Request};
use crate::{
    event::Text,
    table::{Dev, Mount, Table, path},
    worker::protocol::Mountable,
};

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Lane {
    /// A mounted filesystem that depends on a server or a process.
    Served(Dev),
    /// An NFS server; or the server, the device or the helper of a new mount.
    Source(Text),
    /// Any other filesystem. One can be frozen, or on a dead disk.
    Local(Dev),
}

impl Lane {
    pub fn width(&self) -> usize {
        if self.is_local() { 8 } else { 4 }
    }

    pub fn is_local(&self) -> bool {
        matches!(self, Self::Local(_))
    }

    /// All of an NFS server's exports hang together, though each has a device of its own.
    fn of_mount(mount: &Mount) -> Self {
        match &mount.source {
            Some(source) if mount.is_nfs() => Self::of_source("nfs", source),
            _ if mount.is_served() => Self::Served(mount.dev),
            _ => Self::Local(mount.dev),
        }
    }

    fn of_source(fstype: &str, source: &[u8]) -> Self {
        let family = if fstype == "nfs4" { "nfs" } else { fstype };
        Self::Source([family.as_bytes(), b" ", server(source)].concat().into())
    }

    pub fn of(request: &Request, table: &Table) -> Self {
        let on_the_way = |path: &[u8]| {
            path::ancestors(path)
                .filter_map(|step| table.visible_at(step))
                .find(|entry| entry.mount.is_served())
                .map(|entry| Self::of_mount(&entry.mount))
        };
        let parent = path::parent(&request.target).unwrap_or(b"/");
        let own = match &request.action {
            Action::Mount(spec) => match &spec.what {
                Mountable::Bind { source, .. } => on_the_way(source),
                Mountable::Filesystem(what) if what.fstype == "tmpfs" => None,
                Mountable::Filesystem(what) if what.fstype == "overlay" => what
                    .options
                    .iter()
                    .flat_map(|option| option.split(|byte| b"=:".contains(byte)))
                    .find_map(on_the_way),
                Mountable::Filesystem(what) => Some(Self::of_source(&what.fstype, &what.source)),
            },
            // A lazy or forced unmount is the cure, and must not queue behind the sick.
            Action::Unmount(spec) if spec.how.lazy || spec.how.force => None,
            Action::Unmount(_) => {
                table.visible_at(&request.target).map(|entry| Self::of_mount(&entry.mount))
            }
        };
        let local = || {
            Self::Local(table.containing(parent).map(|entry| entry.mount.dev).unwrap_or_default())
        };
        on_the_way(parent).or(own).unwrap_or_else(local)
    }
}

/// The host of `host:/path` or `//host/share`, or else the whole source.
fn server(source: &[u8]) -> &[u8] {
    match source.strip_prefix(b"//") {
        Some(rest) => rest.split(|byte| *byte == b'/').next().unwrap_or(rest),
        None => {
            source.windows(2).position(|pair| pair == b":/").map_or(source, |end| &source[..end])
        }
    }
}
