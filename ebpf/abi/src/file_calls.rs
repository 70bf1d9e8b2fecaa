//! How a syscall names the file that it works on. The probes on waits and on errors both go by this.

#[derive(Clone, Copy, Debug, Eq, PartialEq, strum::FromRepr)]
#[repr(u8)]
pub enum FileCall {
    /// Its first argument is a descriptor.
    Descriptor = 1,
    /// The same, and that descriptor has gone by the time that the call waits or fails.
    Close,
    /// Its first argument is a path.
    Path,
    /// Its first two arguments are the descriptor of a directory, and a path.
    PathAt,
    /// As `Path` and `PathAt`, one argument later. The first is the text of a new symlink.
    SecondPath,
    SecondPathAt,
    /// It writes to the descriptor in its first argument, and reads from that in its second.
    Send,
    /// It reads from the descriptor in its first argument, and writes to that in its third.
    Copy,
    /// It flushes files that its arguments do not name.
    Flush,
    /// It may wait for a filesystem, but mostly waits for other things.
    Incidental,
}
