//! A real NFS server on the loopback of a guest, and its outages.
