//! Finds data that TCP has yet to deliver. When a soft NFS mount gives a write up, the request stays in its
//! socket, and still reaches the server if that comes back before TCP gives up too.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
};

use rustix::io::Errno;

use crate::{
    jobs::errors::cannot,
    protocol::{IsSendingTo, JobError},
};

pub fn is_sending_to(job: &IsSendingTo) -> Result<bool, JobError> {
    let file = if job.server.is_ipv4() { "thread-self/net/tcp" } else { "thread-self/net/tcp6" };
    job.namespaces.in_network(|| {
        let sockets = fs::read_to_string(file)
            .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
            .map_err(cannot("list the node's TCP sockets"))?;
        Ok(has_queued_data(&sockets, job.server))
    })
}

/// `sockets` is in the format of /proc/net/tcp.
fn has_queued_data(sockets: &str, server: SocketAddr) -> bool {
    let octets = match server.ip() {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let words =
        octets.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
    let remote = format!("{}:{:04X}", words.collect::<String>(), server.port());
    sockets.lines().any(|line| {
        let fields: Vec<&str> = line.split_whitespace().take(5).collect();
        let [_, _, peer, _, queues] = fields[..] else { return false };
        let unsent = queues.split(':').next().and_then(|count| u32::from_str_radix(count, 16).ok());
        // A SYN or a FIN counts as one byte.
        peer == remote && unsent.is_some_and(|bytes| bytes > 1)
    })
}

#[cfg(test)]
mod tests {
    use super::has_queued_data;

    #[test]
    fn only_unacknowledged_data_for_that_server_counts() {
        let server = "127.0.0.3:2049".parse().unwrap();
        for (socket, is_sending) in [
            ("0300007F:0801 04 00002239:00000000", true),
            ("0300007F:0801 02 00000001:00000000", false),
            ("0300007F:0801 01 00000000:00000400", false),
            ("0200007F:0801 01 00002239:00000000", false),
        ] {
            let line = format!("   0: 0100007F:0352 {socket} 01:00000014 00000000 0 0 0");
            assert_eq!(has_queued_data(&line, server), is_sending, "{socket}");
        }
    }
}
