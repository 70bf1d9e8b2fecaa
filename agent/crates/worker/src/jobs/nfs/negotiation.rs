//! Does for NFS what mount.nfs does: finds the server's addresses, and agrees on a version.
//!
//! The kernel looks up no names and tries only the version that it is given.

use std::{
    net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket},
    time::Duration,
};

use mountscope_model::{
    event::Text, fstype::split_nfs_source, options::value_of, secrets, table::split_option,
};
use rustix::io::Errno;

use super::rpc::{self, Transport, find_mountd};
use crate::{
    protocol::{JobError, Reason},
    spec::{Filesystem, HostNamespaces},
};

const NFS_PORT: u16 = 2049;
/// How long the server of one of kubelet's volumes gets for its first sign of life.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(8);
const NEWEST_MINOR: u8 = 2;
/// The options that are meant for mount.nfs itself. `sloppy` does reach the kernel, but
/// `with_options` moves it to the front.
const NOT_FOR_KERNEL: [&str; 6] = ["sloppy", "bg", "fg", "retry", "nfsprog", "mountprog"];
/// Options of the mount protocol, which version 4 does not have.
const ONLY_BEFORE_4: [&str; 5] = ["mounthost", "mountaddr", "mountvers", "mountport", "mountproto"];

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Version {
    Two,
    Three,
    Four { minor: u8 },
}

/// Which versions a request allows.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Choice {
    Only(Version),
    AnyFour,
    Any,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum IpFamily {
    V4,
    V6,
}

/// Calls `mount` with each set of options that mount.nfs would try, until one works. `of_volume` is given
/// for one of kubelet's volumes.
pub fn negotiate<T>(
    asked: &Filesystem,
    of_volume: Option<&HostNamespaces>,
    mount: impl Fn(&Filesystem) -> Result<T, JobError>,
) -> Result<T, JobError> {
    let choice = choose(asked)?;
    let addresses = server_addresses(asked, of_volume)?;
    let at_any_address = |version: Version| {
        let attempt = |address: &String| {
            let mount_there = || mount(&with_options(asked, version, address, of_volume)?);
            let Some(namespaces) = of_volume else { return mount_there() };
            namespaces.in_network(|| {
                refuse_if_silent(&asked.options, version, address)?;
                mount_there()
            })
        };
        let mut result = attempt(&addresses[0]);
        for address in &addresses[1..] {
            if matches!(&result, Err(error) if is_fault_of_address(error, version)) {
                result = attempt(address);
            }
        }
        result
    };
    match choice {
        Choice::Only(version) => at_any_address(version),
        _ => descend(choice, at_any_address),
    }
}

/// Keeps a mount from a dead server out of the kernel. It would hold its worker there for minutes, and
/// only then could the pod be told why.
fn refuse_if_silent(options: &[Text], version: Version, address: &str) -> Result<(), JobError> {
    let (port, ping) = match (version, port_in(options, "port")) {
        _ if !matches!(transport_in(options), None | Some("tcp" | "tcp6")) => return Ok(()),
        (Version::Four { .. }, port) => (port.unwrap_or(NFS_PORT), rpc::PING_NFS_4),
        (_, Some(port)) => (port, rpc::PING_NFS_3),
        (_, None) => (rpc::PORTMAP_PORT, rpc::PING_PORTMAP),
    };
    match socket_address(address, port) {
        Some(server) if rpc::is_silent(server, ping, FIRST_ANSWER_TIMEOUT) => {
            Err(JobError::Refused {
                reason: Reason::Errno(Errno::TIMEDOUT.raw_os_error()),
                message: format!(
                    "the server has not answered on {server} in {FIRST_ANSWER_TIMEOUT:?}, \
                     so check it and the network"
                ),
            })
        }
        _ => Ok(()),
    }
}

fn text_of<'a>(options: &'a [Text], key: &str) -> Option<&'a str> {
    str::from_utf8(value_of(options, key)?).ok()
}

/// The port that an option names. Zero stands for none.
fn port_in(options: &[Text], key: &str) -> Option<u16> {
    text_of(options, key)?.parse().ok().filter(|port| *port != 0)
}

/// The transport that the options name for NFS itself.
fn transport_in(options: &[Text]) -> Option<&str> {
    text_of(options, "proto").or(["udp", "tcp", "rdma"].into_iter().find(|word| has(options, word)))
}

/// `address` is as the kernel reads it, and so may name the interface of a link-local address.
fn socket_address(address: &str, port: u16) -> Option<SocketAddr> {
    (address, port).to_socket_addrs().ok()?.next()
}

/// Whether another address of the same server might succeed where this error occurred.
fn is_fault_of_address(error: &JobError, version: Version) -> bool {
    match error.errno() {
        Some(Errno::CONNREFUSED | Errno::HOSTUNREACH | Errno::NETUNREACH) => true,
        Some(Errno::TIMEDOUT | Errno::ACCESS) => true,
        // For version 3, these say that the address's portmapper knows no such server.
        Some(Errno::OPNOTSUPP | Errno::PROTONOSUPPORT) => version == Version::Three,
        _ => false,
    }
}

/// Tries the versions from the newest down, for as long as the error suggests that an older one
/// could work.
fn descend<T>(
    choice: Choice,
    attempt: impl Fn(Version) -> Result<T, JobError>,
) -> Result<T, JobError> {
    let may_use_three = choice == Choice::Any;
    let mut minor = NEWEST_MINOR;
    let error = loop {
        let error = match attempt(Version::Four { minor }) {
            Ok(mounted) => return Ok(mounted),
            Err(error) => error,
        };
        match error.errno() {
            Some(Errno::PROTONOSUPPORT | Errno::INVAL | Errno::ACCESS) if minor > 0 => minor -= 1,
            Some(Errno::PROTONOSUPPORT | Errno::INVAL | Errno::ACCESS) if may_use_three => {
                break error;
            }
            // An export may exist only outside version 4's root, or be served on another port.
            Some(Errno::NOENT | Errno::PERM | Errno::CONNREFUSED) if may_use_three => break error,
            _ => return Err(error),
        }
    };
    // Version 4's error usually says more, unless version 3 got through to a server.
    attempt(Version::Three).map_err(|last| match (last.errno(), last) {
        (
            Some(Errno::BUSY | Errno::ACCESS | Errno::TIMEDOUT),
            JobError::Refused { reason, message },
        ) => {
            // A server of version 3 denies access to a directory that does not exist, which would mislead.
            let first = error.errno().filter(|errno| Reason::Errno(errno.raw_os_error()) != reason);
            let first = first.map(|errno| nix::Error::from_raw(errno.raw_os_error()).desc());
            let first = first
                .map(|description| format!("; that is with NFS 3, and NFS 4 gave: {description}"));
            JobError::Refused { reason, message: message + &first.unwrap_or_default() }
        }
        (_, JobError::Refused { reason: Reason::NoStatd, message }) => JobError::Refused {
            reason: error
                .errno()
                .map_or(Reason::NoStatd, |errno| Reason::Errno(errno.raw_os_error())),
            message: format!("NFS 4 gave: {error}; and NFS 3 was not tried. {message}"),
        },
        _ => error,
    })
}

/// Refuses a mount with these options if locking a file in it would hang, as mount.nfs does.
pub fn require_lock_service(options: &[Text]) -> Result<(), JobError> {
    let locking = options.iter().rfind(|option| matches!(&***option, b"lock" | b"nolock"));
    let is_local = locking.is_some_and(|option| **option == *b"nolock")
        || text_of(options, "local_lock") == Some("all");
    let needs_statd = !is_local && matches!(text_of(options, "vers"), Some("2" | "3"));
    let Some(missing) = needs_statd.then(rpc::missing_lock_service).flatten() else {
        return Ok(());
    };
    let message = format!(
        "NFS 3 needs rpc.statd for locking files, and {missing} runs on this node: start what is \
         missing, or add the option nolock to keep locks local"
    );
    Err(JobError::Refused { reason: Reason::NoStatd, message })
}

/// The text of the version that an option names, as `vers=4.1` and `v3` do.
fn version_in(option: &[u8]) -> Option<&[u8]> {
    match split_option(option) {
        (b"vers" | b"nfsvers", value) => Some(value.unwrap_or_default()),
        ([b'v', number @ ..], None) if number.first().is_some_and(u8::is_ascii_digit) => {
            Some(number)
        }
        _ => None,
    }
}

fn has(options: &[Text], key: &str) -> bool {
    options.iter().any(|option| split_option(option).0 == key.as_bytes())
}

fn choose(what: &Filesystem) -> Result<Choice, JobError> {
    let malformed = |message: &str| Err(JobError::Malformed(message.to_owned()));
    let named = what.options.iter().rev().find_map(|option| version_in(option));
    let named = named.or((what.fstype == "nfs4").then_some(b"4"));
    let minor = match (named, value_of(&what.options, "minorversion")) {
        (Some(b"2"), _) => return Ok(Choice::Only(Version::Two)),
        (Some(b"3"), _) => return Ok(Choice::Only(Version::Three)),
        (Some([b'4', b'.', minor @ ..]), _) | (Some(b"4") | None, Some(minor)) => minor,
        (Some(b"4"), None) => return Ok(Choice::AnyFour),
        (None, None) if ONLY_BEFORE_4.iter().any(|key| has(&what.options, key)) => {
            return Ok(Choice::Only(Version::Three));
        }
        (None, None) => return Ok(Choice::Any),
        (Some(_), _) => return malformed("the option vers must be 3, 4, 4.0, 4.1 or 4.2"),
    };
    match minor {
        [digit @ b'0'..=b'9'] => Ok(Choice::Only(Version::Four { minor: digit - b'0' })),
        _ => malformed("the minor version in the option vers or minorversion must be one digit"),
    }
}

pub fn is_for_kernel(option: &[u8]) -> bool {
    !NOT_FOR_KERNEL.iter().any(|key| key.as_bytes() == split_option(option).0)
}

/// A copy of the request, with the options for trying one version at one address.
fn with_options(
    asked: &Filesystem,
    version: Version,
    address: &str,
    of_volume: Option<&HostNamespaces>,
) -> Result<Filesystem, JobError> {
    let is_four = matches!(version, Version::Four { .. });
    let is_kept = |option: &&Text| {
        let is_replaced = matches!(split_option(option).0, b"addr" | b"minorversion");
        version_in(option).is_none() && !is_replaced && is_for_kernel(option)
    };
    // `sloppy` covers only the options that come after it.
    let sloppy = has(&asked.options, "sloppy").then(|| Text::from("sloppy"));
    let mut options: Vec<Text> =
        sloppy.into_iter().chain(asked.options.iter().filter(is_kept).cloned()).collect();
    options.push(match version {
        Version::Two => "vers=2".into(),
        Version::Three => "vers=3".into(),
        Version::Four { minor } => format!("vers=4.{minor}").into(),
    });
    options.push(format!("addr={address}").into());
    if is_four && !has(&options, "clientaddr") {
        options.extend(own_address_towards(address).map(|own| format!("clientaddr={own}").into()));
    }
    if !is_four && !has(&options, "mountaddr") {
        let family = family_of(value_of(&options, "mountproto"));
        let family_of_address = if address.contains(':') { IpFamily::V6 } else { IpFamily::V4 };
        let is_other_family = family.is_some_and(|family| family != family_of_address);
        let named = value_of(&asked.options, "mounthost");
        if named.is_some() || is_other_family {
            let host = named.map_or_else(|| host_of(&asked.source), Ok)?;
            options.push(format!("mountaddr={}", look_up(host, family, of_volume)?[0]).into());
        }
    }
    if version == Version::Three {
        options.extend(way_to_mountd(&options, address).into_iter().flatten());
    }
    Ok(Filesystem { options, ..asked.clone() })
}

/// The options that say where the server's mountd answers. Unless the request names a transport, UDP
/// is tried first. Without an answer, or over IPv6, the kernel looks for mountd by itself.
fn way_to_mountd(options: &[Text], address: &str) -> Option<[Text; 2]> {
    let server = text_of(options, "mountaddr").unwrap_or(address).parse().ok()?;
    let transports: &[Transport] = match text_of(options, "mountproto").or(transport_in(options)) {
        None => &[Transport::Udp, Transport::Tcp],
        Some("udp") => &[Transport::Udp],
        Some("tcp") => &[Transport::Tcp],
        Some(_) => &[],
    };
    let given = port_in(options, "mountport");
    transports.iter().find_map(|transport| {
        let port = find_mountd(server, *transport, given)?;
        Some([format!("mountproto={transport}").into(), format!("mountport={port}").into()])
    })
}

/// The address on which a version 4.0 server can call us back. Connecting sends no packet.
fn own_address_towards(server: &str) -> Option<IpAddr> {
    let server = socket_address(server, NFS_PORT)?;
    let socket = UdpSocket::bind(if server.is_ipv6() { "[::]:0" } else { "0.0.0.0:0" }).ok()?;
    socket.connect(server).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// The family of addresses that a transport asks for, such as IPv6 for `tcp6`.
fn family_of(transport: Option<&[u8]>) -> Option<IpFamily> {
    Some(if transport?.ends_with(b"6") { IpFamily::V6 } else { IpFamily::V4 })
}

fn host_of(source: &[u8]) -> Result<&[u8], JobError> {
    let host = split_nfs_source(source).map(|(host, _)| host).filter(|host| !host.is_empty());
    host.ok_or_else(|| JobError::Malformed("an NFS source is written HOST:/PATH".to_owned()))
}

/// The addresses to try: the one in the option `addr`, or else those of the source's host. The
/// list is never empty.
fn server_addresses(
    what: &Filesystem,
    of_volume: Option<&HostNamespaces>,
) -> Result<Vec<String>, JobError> {
    match value_of(&what.options, "addr") {
        Some(given) => Ok(vec![String::from_utf8_lossy(given).into_owned()]),
        None => {
            look_up(host_of(&what.source)?, family_of(value_of(&what.options, "proto")), of_volume)
        }
    }
}

/// Resolves a host name to addresses in the form that the kernel reads. The list is never empty.
fn look_up(
    host: &[u8],
    family: Option<IpFamily>,
    of_volume: Option<&HostNamespaces>,
) -> Result<Vec<String>, JobError> {
    let unknown = |why: &dyn std::fmt::Display| JobError::Refused {
        reason: Reason::UnknownHost,
        message: format!(
            "cannot find the NFS server {}: {why}",
            Text::copy(secrets::mask_host(host))
        ),
    };
    let name = String::from_utf8_lossy(host).into_owned();
    let found = match of_volume {
        Some(namespaces) => namespaces.resolve(name, NFS_PORT),
        None => (name, NFS_PORT).to_socket_addrs().map(Vec::from_iter),
    };
    let addresses: Vec<String> = found
        .map_err(|error| unknown(&error))?
        .into_iter()
        .filter(|address| match family {
            Some(IpFamily::V4) => address.is_ipv4(),
            Some(IpFamily::V6) => address.is_ipv6(),
            None => true,
        })
        .map(|address| match address {
            SocketAddr::V6(local) if local.scope_id() != 0 => {
                format!("{}%{}", local.ip(), local.scope_id())
            }
            address => address.ip().to_string(),
        })
        .collect();
    if addresses.is_empty() {
        return Err(unknown(&"it has no address of the family that proto or mountproto asks for"));
    }
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::{Errno, Filesystem, Text, negotiate, value_of};
    use crate::jobs::errors::cannot;

    /// The versions that are tried against a server that gives this error for each of them.
    fn versions_tried(options: &[&'static str], errno: Errno) -> String {
        let options = options.iter().copied().map(Text::from).collect();
        let fstype = "nfs".to_owned();
        let source = "[::1]:/a".into();
        let tried = RefCell::new(Vec::new());
        let result = negotiate(
            &Filesystem { fstype, source, options, ..Filesystem::default() },
            None,
            |what| {
                tried
                    .borrow_mut()
                    .push(Text::copy(value_of(&what.options, "vers").unwrap()).to_string());
                Err::<(), _>(cannot("mount")(errno))
            },
        );
        assert_eq!(result.unwrap_err().errno(), Some(errno));
        tried.take().join(" ")
    }

    #[test]
    fn a_refusal_leads_to_the_versions_that_mount_nfs_tries_next() {
        for (options, errno, tried) in [
            (&[][..], Errno::ACCESS, "4.2 4.1 4.0 3"),
            (&[], Errno::INVAL, "4.2 4.1 4.0 3"),
            (&[], Errno::PROTONOSUPPORT, "4.2 4.1 4.0 3"),
            (&[], Errno::CONNREFUSED, "4.2 3"),
            (&[], Errno::NOENT, "4.2 3"),
            (&[], Errno::TIMEDOUT, "4.2"),
            (&["vers=4"], Errno::ACCESS, "4.2 4.1 4.0"),
            (&["vers=4"], Errno::CONNREFUSED, "4.2"),
            (&["nfsvers=4", "minorversion=1"], Errno::ACCESS, "4.1"),
            (&["mountproto=tcp6"], Errno::ACCESS, "3"),
        ] {
            assert_eq!(versions_tried(options, errno), tried, "{options:?} {errno}");
        }
    }
}
