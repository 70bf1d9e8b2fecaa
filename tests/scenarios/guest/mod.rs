//! The guest itself, and its NFS server.
