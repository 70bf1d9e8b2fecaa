//! The keys and values of the NFS probes' maps, and the record that reports a timeout.

use bytemuck::{Pod, Zeroable};

use crate::Task;

/// Bucket `n` counts latencies below 2^n microseconds. The last one has no upper end.
pub const LATENCY_BUCKETS: usize = 28;

/// Identifies an NFS server. The port and the network namespace are part of its identity, because
/// every server that is reached through a local TLS tunnel has the address 127.0.0.1.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Server {
    /// An IPv4 address takes the first four bytes.
    pub address: [u8; 16],
    pub net_ns: u32,
    /// In network byte order.
    pub port: u16,
    pub family: u16,
}

/// What the agent needs in order to tell whether a server has stopped answering.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ServerState {
    /// How many RPCs to the server are in flight.
    pub pending: u64,
    /// When the server's current silence began. It has had requests since then, and answered none.
    pub silent_since: u64,
    pub last_reply: u64,
    /// When an RPC last ended, answered or not.
    pub last_end: u64,
}

/// An RPC in flight, keyed by its `rpc_task`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rpc {
    pub server: Server,
    pub started: u64,
    /// The thread in which the probes first saw the RPC, or zeroes if that was a kernel thread.
    pub task: Task,
    /// The global pid of the process on whose behalf the RPC was made.
    pub owner: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LatencyKey {
    pub server: Server,
    pub procedure: [u8; 24],
}

/// A histogram of how long one server took to answer one NFS procedure.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Latency {
    pub total_ns: u64,
    pub buckets: [u64; LATENCY_BUCKETS],
}

/// How far an RPC has got in timing out.
#[derive(Clone, Copy, strum::FromRepr)]
#[repr(u32)]
pub enum Stage {
    /// One wait for a reply has expired.
    Minor,
    /// The RPC has used up a whole round of retries.
    Major,
    /// The RPC has failed with `ETIMEDOUT`.
    GaveUp,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct TimeoutRecord {
    pub kind: u32,
    pub stage: u32,
    pub key: LatencyKey,
}
