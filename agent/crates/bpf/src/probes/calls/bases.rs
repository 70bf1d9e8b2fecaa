//! Decodes the base of a path: the descriptor or the working directory at which its lookup began.

use mountscope_abi::{BaseRecord, call_bits};
use mountscope_model::{
    event::{CallId, Text},
    table::path,
};
use mountscope_sys::clock::Monotonic;

use crate::probes::shared::bytes::Reader;

/// One of the two paths that a call can be given.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum PathArgument {
    Source,
    Target,
}

pub struct Base {
    pub call: CallId,
    pub argument: PathArgument,
    /// The id of the mount whose root is the caller's root, if there is one.
    pub anchor: Option<u32>,
    /// The base's own path, from the caller's root.
    path: Text,
    fstype: Text,
    /// How many bytes at the start of the caller's path name the base, as `/proc/self/fd/7` does.
    named_by: usize,
}

impl Base {
    pub(super) fn decode(record: &BaseRecord, mut strings: Reader<'_>) -> Option<Self> {
        let fstype = Text::copy(strings.string()?);
        let names: Vec<&[u8]> = std::iter::from_fn(|| strings.string()).collect();
        Some(Self {
            call: CallId {
                started: Monotonic::from_nanos(record.started),
                thread: record.global_tid,
            },
            argument: match record.path {
                call_bits::TARGET => PathArgument::Target,
                _ => PathArgument::Source,
            },
            anchor: u32::try_from(record.anchor).ok().filter(|id| *id != 0),
            path: path::join(b"/", names.into_iter().rev()),
            fstype,
            named_by: record.named_by as usize,
        })
    }

    /// The absolute form of the path that the caller wrote, and its filesystem's type if it is the base
    /// itself. This is `None` for a path with `..`, which may lead anywhere after a symlink.
    pub fn resolve(&self, written: &[u8]) -> Option<(Text, Option<Text>)> {
        let rest = written.get(self.named_by..)?;
        let fstype = path::components(rest).next().is_none().then(|| self.fstype.clone());
        path::components(rest)
            .all(|name| name != b"..")
            .then(|| (path::join(&self.path, path::components(rest)), fstype))
    }
}
