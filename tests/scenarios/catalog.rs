//! Where each scenario runs.
//!
//! A plain `#[test]` runs on the host, and in any guest that `cargo xtask vm` starts. A scenario for
//! which there is more to say has `#[scenario(...)]` instead, with a list of [`Property`] values:
//!
//! ```text
//! #[scenario(GuestOnly, Needs(NoMountEvents), Ci(Linux6_12), Matrix)]
//! ```
//!
//! xtask chooses scenarios by these properties alone, so renaming or moving one changes nothing.

use serde_json::{Value, json};

/// The names that the arguments of `#[scenario]` may use.
pub mod prelude {
    pub use super::{CiGuest::*, Need::*, Property::*};
}

#[derive(Clone, Copy, PartialEq)]
pub enum Property {
    /// It never runs on the host, because it needs a guest's servers or kernel, or would harm the host.
    GuestOnly,
    /// It is left out of each guest whose kernel does not meet this need. The host is taken to be recent.
    Needs(Need),
    /// CI runs it in this guest. All of CI's guests together should take no more than 1,000 seconds.
    Ci(CiGuest),
    /// `cargo xtask matrix` runs it on every kernel that meets its needs.
    Matrix,
    /// `cargo xtask matrix` runs it first, with as many rounds as `--operations` says.
    MatrixLongRun,
}

/// What a scenario can need of the kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// BTF for modules, with which the daemon reads the state of ext4, XFS, overlays, FUSE and loop devices.
    ModuleTypes,
    /// The system calls with which the executor and the CSI plugin work.
    Executor,
    /// What `why` needs in order to say that nothing holds a mount.
    AllClear,
    /// The task iterator, with what it needs in order to say who is blocked.
    Symptoms,
    /// A Ceph cluster. xtask downloads it for such a scenario, which it runs only on this machine's architecture.
    Ceph,
    /// An SMB server that works. That of Debian's 6.1 crashes.
    SmbServer,
    /// fanotify's mount events.
    MountEvents,
    /// A kernel without those events, on which the daemon chooses the `hooks` source.
    NoMountEvents,
    /// The system calls and the behaviour of filesystems that Linux 6.15 has.
    RecentKernel,
}

impl Need {
    /// The versions of Linux that meet it: from the first, up to but not including the second.
    fn versions(self) -> [[u32; 2]; 2] {
        let since = |version| [version, [u32::MAX, 0]];
        match self {
            Self::ModuleTypes => since([5, 11]),
            Self::Executor => since([5, 12]),
            Self::Symptoms | Self::Ceph => since([5, 15]),
            Self::AllClear => since([5, 19]),
            Self::SmbServer => since([6, 2]),
            Self::MountEvents | Self::RecentKernel => since([6, 15]),
            Self::NoMountEvents => [[0, 0], [6, 15]],
        }
    }
}

/// The guests that CI boots.
#[derive(Clone, Copy, PartialEq)]
pub enum CiGuest {
    Linux5_10,
    Linux6_1,
    Linux6_12,
    Linux6_12TwoCpus,
    Linux6_18,
}

impl CiGuest {
    /// The kernel, as `cargo xtask vm` names it, and the number of CPUs.
    fn machine(self) -> (&'static str, u8) {
        match self {
            Self::Linux5_10 => ("5.10", 1),
            Self::Linux6_1 => ("6.1", 1),
            Self::Linux6_12 => ("6.12", 1),
            Self::Linux6_12TwoCpus => ("6.12", 2),
            Self::Linux6_18 => ("6.18", 1),
        }
    }
}

/// What one `#[scenario]` attribute says.
pub struct Declaration {
    /// The path of the function, beginning with the name of this crate.
    pub path: &'static str,
    pub properties: &'static [Property],
}

inventory::collect!(Declaration);

impl Declaration {
    fn to_json(&self) -> Value {
        let mut versions = Vec::new();
        let mut ci = Vec::new();
        for property in self.properties {
            match property {
                Property::Needs(need) => versions.push(need.versions()),
                Property::Ci(guest) => ci.push(guest.machine()),
                Property::GuestOnly | Property::Matrix | Property::MatrixLongRun => {}
            }
        }
        json!({
            "name": self.path.split_once("::").unwrap().1,
            "versions": versions,
            "ci": ci,
            "matrix": self.properties.contains(&Property::Matrix),
            "ceph": self.properties.contains(&Property::Needs(Need::Ceph)),
            "long_run": self.properties.contains(&Property::MatrixLongRun),
        })
    }
}

/// xtask runs this to learn the declarations, in `xtask/src/vm/catalog.rs`.
#[test]
fn print() {
    for declaration in inventory::iter::<Declaration> {
        println!("declaration: {}", declaration.to_json());
    }
}
