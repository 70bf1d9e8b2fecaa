//! Lets a worker look up names as the daemon's pod does, and mount from the node's network.
//!
//! A worker is in the host's mount namespace, whose resolver knows no Service of the cluster. And an NFS
//! mount goes on using the network namespace that it was made in, which must outlive the daemon's pod.

use std::{
    fs::File,
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::mpsc,
    thread,
    time::Duration,
};

use mountscope_sys::process;
use nix::sched::{CloneFlags, setns};
use rustix::io::Errno;

use crate::{jobs::errors::cannot, protocol::JobError, spec::HostNamespaces};

/// A resolver that gets no answer goes through all of a pod's search domains, which takes 40 s.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(8);

impl HostNamespaces {
    /// Resolves a host name with the `/etc/resolv.conf` and the `/etc/hosts` of the mount namespace that is named here.
    pub(super) fn resolve(&self, host: String, port: u16) -> io::Result<Vec<SocketAddr>> {
        if let Ok(address) = host.parse() {
            return Ok(vec![SocketAddr::new(address, port)]);
        }
        let namespace = self.names.as_ref().map(File::open).transpose()?;
        let look_up = move || {
            namespace.as_ref().map(process::enter_with_this_thread).transpose()?;
            Ok((host, port).to_socket_addrs()?.collect())
        };
        let (sender, found) = mpsc::channel();
        thread::Builder::new().spawn(move || drop(sender.send(look_up())))?;
        found.recv_timeout(LOOKUP_TIMEOUT).unwrap_or_else(|_| {
            Err(io::Error::other(format!("the name server has not answered in {LOOKUP_TIMEOUT:?}")))
        })
    }

    /// Does `work` in the network namespace that is named here.
    pub(super) fn in_network<T>(
        &self,
        work: impl FnOnce() -> Result<T, JobError>,
    ) -> Result<T, JobError> {
        let Some(network) = &self.network else { return work() };
        let enter = || {
            let own = File::open("thread-self/ns/net")?;
            setns(File::open(network)?, CloneFlags::CLONE_NEWNET)?;
            Ok(own)
        };
        let own = enter()
            .map_err(|error: io::Error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
            .map_err(cannot("enter the node's network namespace"))?;
        let result = work();
        // A worker that stayed would make its next mount in the wrong place. The daemon replaces it.
        if setns(own, CloneFlags::CLONE_NEWNET).is_err() {
            std::process::exit(1);
        }
        result
    }
}
