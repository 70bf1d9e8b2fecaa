//! Reads which of a Ceph cluster's daemons a client waits for. debugfs shows the same, but is often not mounted, and
//! takes the client's locks.

use mountscope_sys::clock::Monotonic;

use super::{
    layout::{CephClient, Layouts},
    reading::{Address, Reading},
};

pub const CEPH: u64 = 0x00c3_6400;
/// No more of a tree's nodes than this are looked at.
const MAX_NODES: usize = 4096;
/// `CEPH_MDS_OP_SETFILELOCK`, which may wait for another client for ever.
const SET_LOCK: u32 = 0x1109;
/// `CEPH_MDS_R_GOT_UNSAFE`: the server has answered, and the request only waits for its journal.
const IS_ANSWERED: u64 = 1 << 4;

pub struct CephState {
    pub cluster: [u8; 16],
    /// When the oldest request to a metadata server was made.
    pub waits_for_mds: Option<Monotonic>,
    /// The same for the OSDs, with the number of that request's OSD unless none is up for it.
    pub waits_for_osd: Option<(Monotonic, Option<u32>)>,
}

pub fn of_filesystem(
    superblock: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<CephState> {
    if reading.long(superblock.plus(layouts.core.super_magic)) != CEPH {
        return None;
    }
    let layout = layouts.ceph_fs.get()?;
    let common = layouts.ceph_client.get()?;
    let own = reading.pointer(superblock.plus(layouts.core.super_private));
    let root = reading.follow(own, &[layout.metadata_client, layout.requests]);
    let requests: Vec<Address> = nodes(root, common, reading)
        .into_iter()
        .map(|node| node.container(layout.request_node))
        .collect();
    let operations = reading.each(&requests, layout.request_operation);
    let flags = reading.each(&requests, layout.request_flags);
    let starts = reading.each(&requests, layout.request_started);
    let waiting = (0..requests.len()).filter(|index| {
        operations[*index] as u32 != SET_LOCK
            && flags[*index] & IS_ANSWERED == 0
            && starts[*index] != 0
    });
    let waits_for_mds = waiting.map(|index| Monotonic::from_nanos(starts[index])).min();
    Some(CephState {
        waits_for_mds,
        ..of_client(reading.pointer(own.plus(layout.client)), common, reading)
    })
}

/// `device` must be an RBD image.
pub fn of_image(
    device: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<CephState> {
    let devices = layouts.devices.get()?;
    let rbd = layouts.rbd.get()?;
    let client =
        reading.follow(device, &[devices.disk, devices.disk_private, rbd.wrapper, rbd.client]);
    Some(of_client(client, layouts.ceph_client.get()?, reading))
}

fn of_client(client: Address, layout: &CephClient, reading: &mut Reading<'_>) -> CephState {
    let root = reading.pointer(client.plus(layout.osds));
    let osds = nodes(root, layout, reading).into_iter().map(|node| node.container(layout.osd_node));
    let osds: Vec<Address> = osds.chain([client.plus(layout.homeless)]).collect();
    let trees = reading.pointers(&osds, layout.osd_requests);
    let oldest = |(osd, tree): (Address, Address)| {
        let requests = nodes(tree, layout, reading);
        let starts =
            reading.each(&requests, layout.request_started.wrapping_sub(layout.request_node));
        let started = starts.into_iter().filter(|started| *started != 0).min()?;
        let number = reading.int(osd.plus(layout.osd_number));
        Some((Monotonic::from_nanos(started), (number.cast_signed() >= 0).then_some(number)))
    };
    let waits_for_osd = osds.into_iter().zip(trees).filter_map(oldest).min();
    CephState {
        cluster: reading.bytes(client.plus(layout.cluster)),
        waits_for_mds: None,
        waits_for_osd,
    }
}

/// The nodes of a red-black tree, a level at a time.
fn nodes(root: Address, layout: &CephClient, reading: &mut Reading<'_>) -> Vec<Address> {
    let mut all = Vec::new();
    let mut level = Vec::from_iter(Some(root).filter(|root| !root.is_null()));
    while !level.is_empty() && all.len() < MAX_NODES {
        let mut children =
            [layout.left, layout.right].map(|side| reading.pointers(&level, side)).concat();
        children.retain(|child| !child.is_null());
        all.extend(std::mem::replace(&mut level, children));
    }
    all
}
