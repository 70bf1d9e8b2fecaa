//! The RPC calls that a worker makes to an NFS server itself, before the kernel makes any.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket},
    time::Duration,
};

/// If a server is slower than this, the search is left to the kernel.
const TIMEOUT: Duration = Duration::from_secs(2);
pub const PORTMAP_PORT: u16 = 111;
/// The program, version and procedure of each call that is made.
const GET_PORT: [u32; 3] = [100_000, 2, 3];
const PING_MOUNTD: [u32; 3] = [100_005, 3, 0];
const PING_STATD: [u32; 3] = [100_024, 1, 0];
pub const PING_PORTMAP: [u32; 3] = [100_000, 2, 0];
pub const PING_NFS_3: [u32; 3] = [100_003, 3, 0];
pub const PING_NFS_4: [u32; 3] = [100_003, 4, 0];
/// On TCP, each message follows a word that has its length and this bit.
const LAST_FRAGMENT: u32 = 1 << 31;

/// A transport for RPC calls. Each value is its IP protocol number, as the portmapper expects it.
#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Transport {
    Tcp = 6,
    Udp = 17,
}

/// The port on which mountd answers over this transport. `given` is the one that the request names.
///
/// This asks the portmapper (RFC 1833), as mount.nfs does. The kernel can do that too, but it tries only
/// the transport that NFS itself uses.
pub fn find_mountd(server: Ipv4Addr, transport: Transport, given: Option<u16>) -> Option<u16> {
    let ask_portmapper = || {
        let wanted = [PING_MOUNTD[0], PING_MOUNTD[1], transport as u32, 0];
        let results = call((server, PORTMAP_PORT).into(), transport, GET_PORT, &wanted)?;
        u16::try_from(*results.first()?).ok()
    };
    let port = given.or_else(ask_portmapper).filter(|port| *port != 0)?;
    // Check that mountd answers there, since a firewall may let only the portmapper through.
    call((server, port).into(), transport, PING_MOUNTD, &[]).map(|_| port)
}

/// The program that this machine lacks for locking files over NFS 3, if it lacks one.
pub fn missing_lock_service() -> Option<&'static str> {
    let local = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let wanted = [PING_STATD[0], PING_STATD[1], Transport::Tcp as u32, 0];
    let Some(ports) = call(local(PORTMAP_PORT), Transport::Tcp, GET_PORT, &wanted) else {
        return Some("neither rpcbind nor rpc.statd");
    };
    // An rpc.statd that was killed stays registered.
    let port = ports.first().and_then(|port| u16::try_from(*port).ok()).filter(|port| *port != 0);
    let answer = port.and_then(|port| call(local(port), Transport::Tcp, PING_STATD, &[]));
    answer.is_none().then_some("no rpc.statd")
}

/// Whether an NFS server replies at all. One that lacks version 4 says so, which is a reply too.
pub fn answers(server: SocketAddr, timeout: Duration) -> bool {
    exchange(server, Transport::Tcp, &message(0, PING_NFS_4, &[]), timeout).is_ok()
}

/// Whether a call over TCP gets nothing back in this time. A refusal or an error is something.
pub fn is_silent(server: SocketAddr, ping: [u32; 3], timeout: Duration) -> bool {
    let outcome = exchange(server, Transport::Tcp, &message(0, ping, &[]), timeout);
    outcome.is_err_and(|error| {
        matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock)
    })
}

/// A call without credentials (RFC 5531).
fn message(id: u32, procedure: [u32; 3], arguments: &[u32]) -> Vec<u8> {
    // The zeros say that this is a call, and that it has neither credentials nor a verifier.
    let words = [&[id, 0, 2][..], &procedure, &[0; 4], arguments].concat();
    words.into_iter().flat_map(u32::to_be_bytes).collect()
}

/// Makes a call, and gives its results if it succeeds.
fn call(
    server: SocketAddr,
    transport: Transport,
    procedure: [u32; 3],
    arguments: &[u32],
) -> Option<Vec<u32>> {
    let id = fastrand::u32(..);
    let reply = exchange(server, transport, &message(id, procedure, arguments), TIMEOUT).ok()?;
    let words: Vec<u32> = reply.as_chunks().0.iter().copied().map(u32::from_be_bytes).collect();
    // A reply to our call, which was accepted, has no verifier, and succeeded.
    words.strip_prefix(&[id, 1, 0, 0, 0, 0]).map(<[u32]>::to_vec)
}

fn exchange(
    server: SocketAddr,
    transport: Transport,
    message: &[u8],
    timeout: Duration,
) -> io::Result<Vec<u8>> {
    let mut reply = [0; 128];
    let length = match transport {
        Transport::Udp => {
            let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
            socket.set_read_timeout(Some(timeout))?;
            socket.connect(server)?;
            socket.send(message)?;
            socket.recv(&mut reply)?
        }
        Transport::Tcp => {
            let mut stream = TcpStream::connect_timeout(&server, timeout)?;
            stream.set_read_timeout(Some(timeout))?;
            let mut mark = (LAST_FRAGMENT | message.len() as u32).to_be_bytes();
            stream.write_all(&[&mark, message].concat())?;
            stream.read_exact(&mut mark)?;
            let length = reply.len().min((u32::from_be_bytes(mark) & !LAST_FRAGMENT) as usize);
            stream.read_exact(&mut reply[..length]).map(|()| length)?
        }
    };
    Ok(reply[..length].to_vec())
}
