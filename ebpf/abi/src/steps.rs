//! What the probes keep of the work that sets a volume up: tools such as fsck, and walks that change every file.

use bytemuck::{Pod, Zeroable};

use crate::Task;

pub const TOOL_ARGUMENT_BYTES: usize = 768;
pub const WALK_PATH_BYTES: usize = 320;

/// The value of the `TOOLS` map, whose key is a global pid.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RunningTool {
    pub started: u64,
    pub task: Task,
    pub mount_ns: u32,
    pub padding: u32,
    /// The end of its command line, so the first argument here may lack its start. Each argument ends in a NUL.
    pub arguments: [u8; TOOL_ARGUMENT_BYTES],
}

/// A tool has exited.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ToolRecord {
    pub kind: u32,
    /// As `wait4` would return it.
    pub status: u32,
    pub exited: u64,
    pub tool: RunningTool,
}

/// The syscalls that change a file's owner, mode or label, and `ioctl`, by which a filesystem is frozen.
#[derive(Clone, Copy, Debug, Eq, PartialEq, strum::FromRepr)]
#[repr(u8)]
pub enum ChangeCall {
    Chown = 1,
    ChownAt,
    Chmod,
    ChmodAt,
    SetAttribute,
    Ioctl,
}

/// The key of the `WALKS` map.
#[derive(Clone, Copy, Eq, Hash, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct WalkKey {
    /// A hash of the part of a path that names a pod's volume, the mount of a relative path, or else zero.
    pub place: u64,
    /// The walker's global pid.
    pub process: u32,
    pub is_relabel: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Walk {
    pub first: u64,
    pub last: u64,
    /// The calls that have set an owner or a label, and those that have set a mode.
    pub calls: [u64; 2],
    /// How many of those came after a write by the same thread, as they do when an archive is unpacked.
    pub after_writes: u64,
    /// The thread of the latest call, and how many writes it had made by then.
    pub thread: u64,
    pub writes: u64,
    /// When the rest was last filled in.
    pub described: u64,
    pub task: Task,
    pub mount_ns: u32,
    /// For a relative path, the id and the device number of the mount in which it starts. Otherwise zero.
    pub mount: u32,
    pub dev: u64,
    /// The start of an absolute path.
    pub path: [u8; WALK_PATH_BYTES],
}
