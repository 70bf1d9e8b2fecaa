//! What only NFS needs: finding its server, agreeing on a version, and seeing whether the server answers.

mod namespaces;
pub mod negotiation;
pub mod rpc;
pub mod sockets;
