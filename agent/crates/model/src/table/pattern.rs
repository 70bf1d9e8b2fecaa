//! Groups the mounts that one piece of code is likely to have made, by the shape of their targets.

use std::hash::{BuildHasher, Hasher};

use super::{mount::Mount, path};
use crate::{event::Text, fstype::Driver};

/// More mounts of one pattern than this are suspicious.
const MAX_EXPECTED: usize = 128;
/// The same for those of which each pod or container has one. No node runs this many.
const MAX_EXPECTED_OF_WORKLOADS: usize = 1024;

/// A mount's type, and its target without the names that vary: the last, and each that has a digit.
pub struct Pattern<'a>(&'a Mount);

impl<'a> Pattern<'a> {
    pub fn of(mount: &'a Mount) -> Self {
        Self(mount)
    }

    fn names(&self) -> impl Iterator<Item = &'a [u8]> {
        let directory = path::components(path::parent(&self.0.target).unwrap_or_default());
        let general =
            |name: &'a [u8]| if name.iter().any(u8::is_ascii_digit) { &b"*"[..] } else { name };
        directory.map(general).chain([&b"*"[..]])
    }

    /// A hash of the pattern, which costs less than its text.
    pub fn key(&self) -> u64 {
        let mut hasher = foldhash::fast::FixedState::default().build_hasher();
        self.names().chain([&*self.0.fstype]).for_each(|name| hasher.write(name));
        hasher.finish()
    }

    pub fn text(&self) -> Text {
        path::join(b"/", self.names())
    }

    pub fn max_expected(&self) -> usize {
        let is_of_workloads = matches!(self.0.fs_type().driver, Driver::Overlay | Driver::Nsfs)
            || path::components(&self.0.target).any(|name| {
                matches!(
                    name,
                    b"pods" | b"globalmount" | b"sandboxes" | b"containers" | b"overlay-containers"
                )
            });
        if is_of_workloads { MAX_EXPECTED_OF_WORKLOADS } else { MAX_EXPECTED }
    }
}
