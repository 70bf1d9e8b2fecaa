//! Reads whether a filesystem has writes that its server has not taken yet, and which server that is.
//!
//! The kernel keeps each inode that has dirty pages on a list of its `bdi_writeback`, and each that has
//! pages under writeback on a list of its superblock. Only those inodes are looked at, so the cost does
//! not grow with the number of cached files.

use std::net::{IpAddr, SocketAddr};

use foldhash::HashSet;

use super::{
    layout::{Layouts, Nfs, Writeback},
    reading::{Address, Reading},
};

/// The value of `s_magic` for every version of NFS.
pub const NFS: u64 = 0x6969;
/// A list with more inodes or requests than this is not read.
const MAX_LISTED: usize = 32_768;
/// The lowest bits of an xarray's flags say how it is locked, and the marks of its entries come after the
/// allocation flags. The page cache has marks only for pages that are dirty or are being written.
const FIRST_MARK_BIT: u32 = 16;

/// The writes of one filesystem that have not safely reached its server.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Writes {
    /// How many files have pages that are dirty, under writeback, or not yet committed.
    pub files: usize,
    /// Whether the kernel has begun to send some. It lets dirty pages wait for about 30 s.
    pub are_in_flight: bool,
    /// Whether a writeback has failed since the filesystem was mounted, so that data was lost.
    pub has_lost_some: bool,
}

impl Writes {
    /// A direct write has no page in the cache, and goes on after its process has been killed.
    pub fn are_unflushed(self) -> bool {
        self.files > 0 || self.are_in_flight
    }
}

/// The client's connection to the server of an NFS filesystem.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct NfsTransport {
    pub server: SocketAddr,
    /// How many replies it has received.
    pub replies: u64,
}

pub fn read(superblock: Address, layouts: &Layouts, reading: &mut Reading<'_>) -> Option<Writes> {
    let core = &layouts.core;
    let layout = layouts.writeback.get()?;
    let is_nfs = reading.long(superblock.plus(core.super_magic)) == NFS;
    let nfs = if is_nfs { Some(layouts.nfs.get()?) } else { None };

    let in_writeback = reading.short_list(
        superblock.plus(layout.in_writeback),
        layout.writeback_link,
        MAX_LISTED,
    )?;
    let mut inodes = dirty_inodes(superblock, layout, reading)?;
    inodes.extend(&in_writeback);
    let owners = reading.each(&inodes, layout.inode_super);
    let states = match nfs {
        // NFS counts a request for each page until the server has committed it.
        Some(nfs) => reading.each(&inodes, nfs.requests.wrapping_sub(nfs.wrapped_inode)),
        None => {
            let flags = reading.each(&inodes, layout.page_flags);
            flags.into_iter().map(|flags| u64::from(flags as u32 >> FIRST_MARK_BIT)).collect()
        }
    };
    let unflushed: HashSet<u64> = (0..inodes.len())
        .filter(|index| owners[*index] == superblock.0 && states[*index] != 0)
        .map(|index| inodes[index].0)
        .collect();
    let has_requests = match nfs {
        Some(nfs) => has_write_requests(rpc_client(superblock, layouts, reading)?, nfs, reading)?,
        None => false,
    };
    Some(Writes {
        files: unflushed.len(),
        are_in_flight: has_requests || !in_writeback.is_empty(),
        has_lost_some: reading.int(superblock.plus(layout.error)) != 0,
    })
}

/// An inode stays on these lists for a while after its pages have been written.
fn dirty_inodes(
    superblock: Address,
    layout: &Writeback,
    reading: &mut Reading<'_>,
) -> Option<Vec<Address>> {
    let device = reading.pointer(superblock.plus(layout.backing_device));
    let mut inodes = Vec::new();
    for list in [layout.dirty, layout.queued, layout.requeued] {
        inodes.extend(reading.short_list(device.plus(list), layout.dirty_link, MAX_LISTED)?);
    }
    Some(inodes)
}

pub fn rpc_client(
    superblock: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<Address> {
    Some(
        reading.follow(superblock, &[layouts.core.super_private, layouts.nfs_client.get()?.client]),
    )
}

fn has_write_requests(client: Address, nfs: &Nfs, reading: &mut Reading<'_>) -> Option<bool> {
    let tasks = reading.short_list(client.plus(nfs.tasks), nfs.task_link, MAX_LISTED)?;
    let procedures: HashSet<u64> = reading.each(&tasks, nfs.task_procedure).into_iter().collect();
    Some(procedures.into_iter().any(|procedure| {
        let name = reading.pointer(Address(procedure).plus(nfs.procedure_name));
        let name: [u8; 7] = reading.bytes(name);
        name.starts_with(b"WRITE\0") || name == *b"COMMIT\0"
    }))
}

pub fn nfs_transport(
    superblock: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<NfsTransport> {
    if reading.long(superblock.plus(layouts.core.super_magic)) != NFS {
        return None;
    }
    let nfs = layouts.nfs_client.get()?;
    let client = rpc_client(superblock, layouts, reading)?;
    let transport = reading.pointer(client.plus(nfs.transport));
    // This is a `sockaddr_in` or a `sockaddr_in6`. Both have the family first, and then the port.
    let socket_address = transport.plus(nfs.address);
    let address = match i32::from(reading.short(socket_address)) {
        libc::AF_INET => IpAddr::from(reading.bytes::<4>(socket_address.plus(4))),
        libc::AF_INET6 => IpAddr::from(reading.bytes::<16>(socket_address.plus(8))),
        _ => return None,
    };
    let port = u16::from_be_bytes(reading.bytes(socket_address.plus(2)));
    Some(NfsTransport {
        server: SocketAddr::new(address, port),
        replies: reading.long(transport.plus(nfs.replies)),
    })
}
