//! The guest itself, and its NFS server.

mod machine;
mod nfs_server;
