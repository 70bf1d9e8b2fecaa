//! Names the error numbers of the running kernel.

use std::{collections::BTreeMap, sync::LazyLock};

pub use nix::errno::Errno;

use super::CallError;
use crate::event::WireName;

/// Every errno that user space has a name for is below this.
const NUMBERS: i32 = 256;

/// The name of each errno, indexed by its number. nix gives the names only through `Debug`.
static NAMES: LazyLock<Vec<String>> =
    LazyLock::new(|| (0..NUMBERS).map(|number| format!("{:?}", Errno::from_raw(number))).collect());

static BY_NAME: LazyLock<BTreeMap<&str, Errno>> = LazyLock::new(|| {
    let errnos = (0..NUMBERS).map(Errno::from_raw).filter(|errno| *errno != Errno::UnknownErrno);
    errnos.map(|errno| (errno.name(), errno)).collect()
});

impl WireName for Errno {
    fn name(self) -> &'static str {
        NAMES.get(self as usize).map_or("", String::as_str)
    }

    fn from_name(name: &str) -> Option<Self> {
        BY_NAME.get(name).copied()
    }
}

impl CallError {
    /// The error of a syscall that returned `-number`, as a probe sees it inside the kernel.
    pub fn from_kernel(number: i32) -> Self {
        match (number, Errno::from_raw(number)) {
            // These are the kernel's codes for restarting a call that a signal has cut short.
            (512..=516, _) => Errno::EINTR.into(),
            // This one is meant to stay inside the kernel, but some filesystems return it.
            (524, _) => Self::Other("ENOTSUPP".into()),
            (_, Errno::UnknownErrno) => Self::Other(format!("E{number}").into()),
            (_, errno) => errno.into(),
        }
    }
}
