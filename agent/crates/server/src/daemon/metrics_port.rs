//! Opens the TCP port of `--metrics`.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
};

use anyhow::{Context, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

const BACKLOG: i32 = 128;

/// An address with only a port, such as `:9470`, means every address of the host.
pub fn listen(address: &str) -> Result<TcpListener> {
    let listener = match address.strip_prefix(':').and_then(|port| port.parse().ok()) {
        // A kernel can be built or booted without IPv6, and a sandbox can forbid it.
        Some(port) => {
            on_both_families(port).or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))
        }
        None => TcpListener::bind(address),
    };
    listener
        .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        .with_context(|| format!("cannot serve metrics on {address}"))
}

/// The standard library would leave it to net.ipv6.bindv6only whether this takes IPv4, which the chart's probes use.
fn on_both_families(port: u16) -> io::Result<TcpListener> {
    let socket =
        net::socket_with(AddressFamily::INET6, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_ipv6_v6only(&socket, false)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}
