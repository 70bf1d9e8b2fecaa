//! Stands in for Linux's error numbers on other systems, where events are only read.

/// The errors that have a hint. Any other keeps its name, as an error that a later release adds would.
#[derive(Clone, Copy, Debug, Eq, PartialEq, strum::EnumString, strum::IntoStaticStr)]
pub enum Errno {
    EACCES,
    EBUSY,
    EINVAL,
    ENODEV,
    ENOENT,
    ENOSPC,
    EPERM,
}

crate::wire_name_from_strum!(Errno);
