//! What the NFS probes keep and report.

use bytemuck::{Pod, Zeroable};

use crate::Task;

/// Bucket `n` counts latencies below 2^n microseconds. The last one has no upper end.
pub const LATENCY_BUCKETS: usize = 28;

/// Behind TLS tunnels every server is 127.0.0.1, so the port and the network namespace count too.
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

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ServerState {
    pub pending: u64,
    /// Since when it has been asked without ever replying.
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
    /// Zeroes if a kernel thread runs it.
    pub task: Task,
    /// The global pid of the process that it is for.
    pub owner: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LatencyKey {
    pub server: Server,
    pub procedure: [u8; 24],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Latency {
    pub total_ns: u64,
    pub buckets: [u64; LATENCY_BUCKETS],
}

#[derive(Clone, Copy, strum::FromRepr)]
#[repr(u32)]
pub enum Stage {
    Minor,
    Major,
    GaveUp,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct TimeoutRecord {
    pub kind: u32,
    pub stage: u32,
    pub key: LatencyKey,
}
