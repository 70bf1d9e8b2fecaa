//! Reads what shows of health in a superblock, and in the private structs of the common filesystems.

use std::time::{Duration, SystemTime};

use mountscope_model::{fstype::FsType, space::Space, table::Dev};

use super::{
    ceph::CEPH,
    devices,
    layout::{Btrfs, Core, Ext4, Fuse, Layouts, Overlay, Smb},
    mounts, projects,
    reading::{Address, Reading, Watch},
    space::{Counters, Precision},
};

// The values of `s_magic`.
pub const BTRFS: u64 = 0x9123_683e;
pub const OVERLAY: u64 = 0x794c_7630;
pub const TMPFS: u64 = 0x0102_1994;
pub const EXT4: u64 = 0xef53;
pub const XFS: u64 = 0x5846_5342;
const FUSE: u64 = 0x6573_5546;
pub const CIFS: u64 = 0xff53_4d42;
pub const SMB2: u64 = 0xfe53_4d42;

const SB_RDONLY: u64 = 1;
const SB_BORN: u64 = 1 << 29;
/// A freeze stops writes, page faults and the filesystem's own work, each with a semaphore.
const FREEZE_LEVELS: u64 = 3;
/// `OVL_MAX_STACK` lower layers, and the upper one.
const MAX_LAYERS: u32 = 501;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum SuperblockFault {
    /// It refuses reads as well as writes.
    ShutDown,
    /// The kernel has stopped it from writing, after an error.
    ReadOnly,
    /// Its FUSE server has gone.
    Disconnected,
    /// Ceph has put its client on the blocklist.
    Evicted,
}

/// Identifies one wait. If two looks find the same, that wait has lasted from one to the other.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Waiter {
    address: u64,
    sleeps: u64,
}

impl Waiter {
    /// `address` is that of the task or the request that waits. `sleeps` is how often that task has gone to
    /// sleep, which tells one of its waits from the next.
    pub fn new(address: u64, sleeps: u64) -> Self {
        Self { address, sleeps }
    }
}

/// The state of the connection to an SMB server.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct SmbConnection {
    pub is_up: bool,
    /// How many requests await their replies.
    pub in_flight: u32,
    /// Changes whenever the server sends something, and when the connection is given up.
    pub last_reply: u64,
}

#[derive(Clone, Debug, Default)]
pub struct SuperblockState {
    /// Whether we know this kind of filesystem, so that `fault` would show a fault.
    pub is_understood: bool,
    /// Its type, if that is one of those that have a reader here.
    pub fs_type: Option<FsType>,
    pub fault: Option<SuperblockFault>,
    /// Whether it is marked as needing a check, after an error in this mount or in an earlier one.
    pub has_errors: bool,
    /// Whether it has met such an error since it was mounted.
    pub has_new_errors: bool,
    /// What `statfs` would say, if that shows in its counters. The figures are exact once little is left.
    pub space: Option<Space>,
    /// Whether it enforces quotas on projects, so that one of its directories can be full.
    pub has_project_quotas: bool,
    pub is_read_only: bool,
    pub is_frozen: bool,
    /// The writer that has waited longest for it to be thawed.
    pub waiter: Option<Waiter>,
    /// Whether it was mounted in a user namespace.
    pub is_unprivileged: bool,
    /// For btrfs, the devices that it is on.
    pub devices: Vec<Dev>,
    /// For an overlay, the filesystems that its layers are on.
    pub upper_layer: Option<Dev>,
    pub lower_layers: Vec<Dev>,
    /// For an overlay, whether its upper or work directory has been deleted, and whether a lower one has.
    pub has_lost_upper_layer: bool,
    pub has_lost_lower_layer: bool,
    /// For FUSE, how many requests wait for the server.
    pub waiting_requests: Option<u32>,
    pub connection: Option<SmbConnection>,
    /// Tells when any of this may have changed, apart from `waiter`.
    pub watch: Watch,
}

pub fn read(
    superblock: Address,
    layouts: &Layouts,
    cpu_offsets: &[u64],
    precision: Precision,
    reading: &mut Reading<'_>,
) -> Option<SuperblockState> {
    let core = &layouts.core;
    let identity = [core.super_root, core.super_private, core.super_flags]
        .map(|member| superblock.plus(member));
    let before = reading.all(identity);
    // ext4 has a root before it has counted its free blocks.
    if before[0] == 0 || before[2] & SB_BORN == 0 {
        return None;
    }
    let magic = reading.long(superblock.plus(core.super_magic));
    let own = reading.pointer(superblock.plus(core.super_private));
    let mut state =
        SuperblockState { fs_type: name_of(magic).map(FsType::named), ..Default::default() };
    // A node can have thousands of tmpfs, which can only be full, so nothing else of them is watched.
    if magic != TMPFS {
        state.is_read_only = reading.watched(superblock.plus(core.super_flags)) & SB_RDONLY != 0;
        state.is_frozen = reading.watched(superblock.plus(core.super_frozen)) as u16 != 0;
        state.waiter = state.is_frozen.then(|| first_waiter(superblock, core, reading)).flatten();
        state.is_unprivileged =
            !reading.follow(superblock, &[core.super_user_ns, core.user_ns_parent]).is_null();
        state.has_project_quotas = projects::are_enforced(superblock, magic, layouts, reading);
        devices::watch(reading.pointer(superblock.plus(core.super_device)), layouts, reading);
    }
    let into = &mut state;
    let mut members = Vec::new();
    let understood = match magic {
        EXT4 => layouts.ext4.get().map(|layout| ext4(own, layout, reading, into)),
        XFS => layouts.xfs.get().map(|layout| xfs(own.plus(layout.state), reading, into)),
        BTRFS => layouts.btrfs.get().and_then(|layout| {
            btrfs(own, layout, layouts, reading, into).map(|found| members = found)
        }),
        OVERLAY => layouts.overlay.get().map(|layout| overlay(own, layout, core, reading, into)),
        FUSE => layouts.fuse.get().map(|layout| fuse(own, layout, reading, into)),
        CIFS | SMB2 => layouts.smb.get().map(|layout| smb(own, layout, reading, into)),
        CEPH => layouts.ceph_fs.get().map(|layout| {
            let is_blocklisted = reading.watched(own.plus(layout.is_blocklisted)) as u8 != 0;
            into.fault = is_blocklisted.then_some(SuperblockFault::Evicted);
        }),
        _ => None,
    };
    state.is_understood = understood.is_some();
    let block_bytes = reading.long(superblock.plus(core.super_block_bytes));
    state.space = Counters { layouts, cpu_offsets, reading, block_bytes, precision }
        .space(magic, own, &members);
    state.watch = reading.take_watch();
    // If it was unmounted meanwhile, all of that may have been read from freed memory.
    let after = reading.all(identity);
    (after[..2] == before[..2] && after[2] & SB_BORN != 0).then_some(state)
}

fn name_of(magic: u64) -> Option<&'static str> {
    Some(match magic {
        BTRFS => "btrfs",
        CIFS | SMB2 => "cifs",
        EXT4 => "ext4",
        FUSE => "fuse",
        OVERLAY => "overlay",
        TMPFS => "tmpfs",
        XFS => "xfs",
        _ => return None,
    })
}

fn first_waiter(superblock: Address, core: &Core, reading: &mut Reading<'_>) -> Option<Waiter> {
    (0..FREEZE_LEVELS).find_map(|level| {
        let semaphore = superblock.plus(core.super_semaphores + level * core.semaphore_size);
        let head = semaphore.plus(core.semaphore_waiters);
        let first = Some(reading.pointer(head)).filter(|first| *first != head)?;
        let task = reading.pointer(first.container(core.waiter_link).plus(core.waiter_task));
        Some(Waiter::new(task.0, reading.long(task.plus(core.task_sleeps))))
    })
}

/// Linux has marked an ext4 that an error has stopped in three ways. Until 6.5 it is `ABORTED`. From
/// then it has the same flag as after the shutdown ioctl, and from 6.15 it is `EMERGENCY_RO`.
fn ext4(
    info: Address,
    layout: &Ext4,
    reading: &mut Reading<'_>,
    superblock_state: &mut SuperblockState,
) {
    const SHUTDOWN: u64 = 1 << 1;
    const EMERGENCY_RO: u64 = 1 << 3;
    const EXT4_ERROR_FS: u16 = 2;
    const JBD2_ABORT: u64 = 2;

    let flags = reading.watched(info.plus(layout.flags));
    let mount_flags = reading.watched(info.plus(layout.mount_flags));
    superblock_state.has_errors =
        reading.watched(info.plus(layout.state)) as u16 & EXT4_ERROR_FS != 0;
    superblock_state.has_new_errors =
        layout.last_error_time.is_some_and(|at| reading.watched(info.plus(at)) != 0);
    let journal = reading.pointer(info.plus(layout.journal));
    // The ioctl aborts the journal with ESHUTDOWN or not at all, and an error aborts it otherwise.
    let has_journal_failed = !journal.is_null()
        && reading.watched(journal.plus(layout.journal_flags)) & JBD2_ABORT != 0
        && reading.int(journal.plus(layout.journal_errno)).cast_signed() != -libc::ESHUTDOWN;
    superblock_state.fault = if flags & SHUTDOWN != 0 {
        let is_by_error = superblock_state.has_errors
            && flags & EMERGENCY_RO == 0
            && (has_journal_failed || journal.is_null());
        Some(if is_by_error { SuperblockFault::ReadOnly } else { SuperblockFault::ShutDown })
    } else {
        let is_aborted = layout.aborted_bit.is_some_and(|bit| mount_flags >> bit & 1 != 0);
        (flags & EMERGENCY_RO != 0 || is_aborted || has_journal_failed)
            .then_some(SuperblockFault::ReadOnly)
    };
}

fn xfs(state: Address, reading: &mut Reading<'_>, superblock_state: &mut SuperblockState) {
    const XFS_OPSTATE_SHUTDOWN: u64 = 1 << 2;
    superblock_state.fault =
        (reading.watched(state) & XFS_OPSTATE_SHUTDOWN != 0).then_some(SuperblockFault::ShutDown);
}

/// Gives the address of each of its devices.
fn btrfs(
    info: Address,
    layout: &Btrfs,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
    superblock_state: &mut SuperblockState,
) -> Option<Vec<Address>> {
    let state = reading.watched(info.plus(layout.state));
    // Before `fs_error`, the first bit of the state said that there had been an error.
    let has_failed =
        layout.error.map_or(state & 1 != 0, |at| reading.watched(info.plus(at)) as u32 != 0);
    let is_shut_down = layout.shutdown_bit.is_some_and(|bit| state >> bit & 1 != 0);
    superblock_state.fault = is_shut_down
        .then_some(SuperblockFault::ShutDown)
        .or(has_failed.then_some(SuperblockFault::ReadOnly));
    let head = reading.pointer(info.plus(layout.members)).plus(layout.member_list);
    let members = reading.list(head, layout.member_link)?;
    for member in &members {
        let device = reading.pointer(member.plus(layout.member_device));
        if !device.is_null() {
            superblock_state.devices.push(reading.dev(device.plus(layout.device_number)));
            devices::watch(device, layouts, reading);
        }
    }
    Some(members)
}

fn overlay(
    fs: Address,
    layout: &Overlay,
    core: &Core,
    reading: &mut Reading<'_>,
    superblock_state: &mut SuperblockState,
) {
    let count = reading.int(fs.plus(layout.count));
    let layers = reading.pointer(fs.plus(layout.layers));
    let layer = |index: u32| layers.plus(u64::from(index) * layout.layer_size);
    let layers: Vec<Address> = (0..count.min(MAX_LAYERS)).map(layer).collect();
    let mounts = reading.pointers(&layers, layout.layer_mount);
    let superblocks = reading.pointers(&mounts, core.vfsmount_super);
    let chain = reading.pointers(&superblocks, core.super_dev);
    let roots = reading.pointers(&mounts, core.vfsmount_root);
    let are_deleted = mounts::are_deleted(&roots, core, reading);
    let work = reading.pointer(fs.plus(layout.work_directory));
    superblock_state.has_lost_upper_layer =
        are_deleted.first() == Some(&true) || mounts::are_deleted(&[work], core, reading)[0];
    superblock_state.has_lost_lower_layer =
        are_deleted.iter().skip(1).any(|is_deleted| *is_deleted);
    // The first layer is the upper one. If there is none, it has no mount, and reads as zero.
    let dev = |value: &Address| (value.0 as u32 != 0).then(|| Dev::from_kernel(value.0 as u32));
    superblock_state.upper_layer = chain.first().and_then(dev);
    superblock_state.lower_layers = chain.iter().skip(1).filter_map(dev).collect();
    superblock_state.lower_layers.sort();
    superblock_state.lower_layers.dedup();
}

fn fuse(
    mount: Address,
    layout: &Fuse,
    reading: &mut Reading<'_>,
    superblock_state: &mut SuperblockState,
) {
    let connection = reading.pointer(mount.plus(layout.connection));
    let channel = layout.channel.map_or(connection, |at| reading.pointer(connection.plus(at)));
    let is_connected = reading.watched(channel.plus(layout.connected)) as u32 != 0;
    superblock_state.waiting_requests = Some(reading.watched(channel.plus(layout.waiting)) as u32);
    superblock_state.fault = (!is_connected).then_some(SuperblockFault::Disconnected);
}

fn smb(
    info: Address,
    layout: &Smb,
    reading: &mut Reading<'_>,
    superblock_state: &mut SuperblockState,
) {
    let server = reading.follow(info, &[layout.link, layout.tree, layout.session, layout.server]);
    superblock_state.connection = Some(SmbConnection {
        is_up: u64::from(reading.watched(server.plus(layout.status)) as u32) == layout.good,
        in_flight: reading.watched(server.plus(layout.in_flight)) as u32,
        last_reply: reading.long(server.plus(layout.last_reply)),
    });
}

/// When a tmpfs was made, by the kernel's coarse clock. Linux knows that from 5.18 on.
pub fn tmpfs_birth(
    superblock: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<SystemTime> {
    let core = &layouts.core;
    let layout =
        layouts.tmpfs.get().filter(|_| reading.long(superblock.plus(core.super_magic)) == TMPFS)?;
    let root = reading.follow(superblock, &[core.super_root, core.dentry_inode]);
    let created = root.container(layout.wrapped_inode).plus(layout.created?);
    let seconds = Duration::from_secs(reading.long(created));
    let nanoseconds = Duration::from_nanos(reading.long(created.plus(8)));
    SystemTime::UNIX_EPOCH.checked_add(seconds.checked_add(nanoseconds)?)
}
