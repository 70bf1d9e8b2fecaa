//! The syscalls that are traced.
//!
//! Syscall numbers differ between architectures, so the probes and the agent name a syscall by a
//! code of their own, which is its discriminant in [`Syscall`]. Events name it in snake case.

/// A syscall that mounts, unmounts or changes a mount, or prepares to.
#[derive(
    Clone,
    Copy,
    Debug,
    Eq,
    Hash,
    Ord,
    PartialEq,
    PartialOrd,
    strum::Display,
    strum::FromRepr,
    strum::IntoStaticStr,
)]
#[cfg_attr(feature = "wire", derive(serde::Serialize, serde::Deserialize, strum::VariantArray))]
#[cfg_attr(feature = "wire", serde(rename_all = "snake_case"))]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub enum Syscall {
    // The code zero stands for a syscall that is not traced.
    Mount = 1,
    Umount2,
    // The code 3 is `OLD_UMOUNT`.
    Fsopen = 4,
    Fsconfig,
    Fsmount,
    Fspick,
    MoveMount,
    OpenTree,
    OpenTreeAttr,
    MountSetattr,
    PivotRoot,
    /// A syscall in a stream that a later version wrote. The probes never report this.
    #[cfg_attr(feature = "wire", serde(other))]
    Unknown,
}

impl Syscall {
    /// The code of the `umount` of 32-bit x86. It is reported as `umount2`, but needs a code of its
    /// own because it takes no flags, so the register of its second argument may hold anything.
    pub const OLD_UMOUNT: u8 = 3;
    /// The code of `unshare`. It is never reported, and is followed only to learn when a mount
    /// namespace was created.
    pub const UNSHARE: u8 = 255;

    /// The syscall that a record names, or `None` if the probes never use this code.
    pub fn from_code(code: u32) -> Option<Self> {
        match code.try_into().ok()? {
            Self::OLD_UMOUNT => Some(Self::Umount2),
            code => Self::from_repr(code).filter(|syscall| *syscall != Self::Unknown),
        }
    }
}

#[cfg(feature = "wire")]
mod schema {
    extern crate alloc;

    use alloc::{borrow::Cow, vec::Vec};

    use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
    use strum::VariantArray;

    use super::Syscall;

    /// The schema describes what the daemon writes, so it leaves `Unknown` out. Deriving it with
    /// that variant skipped would wrap the list in a `oneOf`, and change the published schema.
    impl JsonSchema for Syscall {
        fn schema_name() -> Cow<'static, str> {
            "Syscall".into()
        }

        fn json_schema(_: &mut SchemaGenerator) -> Schema {
            let traced = Self::VARIANTS.iter().filter(|syscall| **syscall != Self::Unknown);
            json_schema!({"type": "string", "enum": traced.map(Into::into).collect::<Vec<&str>>()})
        }
    }
}
