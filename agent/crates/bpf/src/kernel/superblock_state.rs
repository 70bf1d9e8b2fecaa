//! Reads what shows of health in a superblock, and in the private structs of the common filesystems.

use mountscope_model::table::Dev;

use super::{
    layout::{Btrfs, Core, Ext4, Fuse, Layouts, Overlay, Smb},
    reading::{Address, Reading},
};

// The values of `s_magic`.
pub const BTRFS: u64 = 0x9123_683e;
pub const OVERLAY: u64 = 0x794c_7630;
const EXT4: u64 = 0xef53;
const XFS: u64 = 0x5846_5342;
const FUSE: u64 = 0x6573_5546;
const CIFS: u64 = 0xff53_4d42;
const SMB2: u64 = 0xfe53_4d42;

const SB_RDONLY: u64 = 1;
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
    /// Changes whenever the server sends something.
    pub last_reply: u64,
}

#[derive(Clone, Debug, Default)]
pub struct SuperblockState {
    /// Whether we know this kind of filesystem, so that `fault` would show a fault.
    pub is_understood: bool,
    pub fault: Option<SuperblockFault>,
    /// Whether it has met an error, and was told to carry on.
    pub has_errors: bool,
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
    pub connection: Option<SmbConnection>,
}

pub fn read(
    superblock: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<SuperblockState> {
    let core = &layouts.core;
    let is_frozen = reading.short(superblock.plus(core.super_frozen)) != 0;
    let mut superblock_state = SuperblockState {
        is_read_only: reading.long(superblock.plus(core.super_flags)) & SB_RDONLY != 0,
        is_frozen,
        waiter: is_frozen.then(|| first_waiter(superblock, core, reading)).flatten(),
        is_unprivileged: !reading
            .follow(superblock, &[core.super_user_ns, core.user_ns_parent])
            .is_null(),
        ..SuperblockState::default()
    };
    let own = reading.pointer(superblock.plus(core.super_private));
    let into = &mut superblock_state;
    let understood = match reading.long(superblock.plus(core.super_magic)) {
        EXT4 => layouts.ext4.get().map(|layout| ext4(own, layout, reading, into)),
        XFS => layouts.xfs.get().map(|layout| xfs(own.plus(layout.state), reading, into)),
        BTRFS => layouts.btrfs.get().and_then(|layout| btrfs(own, layout, reading, into)),
        OVERLAY => layouts.overlay.get().map(|layout| overlay(own, layout, core, reading, into)),
        FUSE => layouts.fuse.get().map(|layout| fuse(own, layout, reading, into)),
        CIFS | SMB2 => layouts.smb.get().map(|layout| smb(own, layout, reading, into)),
        _ => None,
    };
    superblock_state.is_understood = understood.is_some();
    // If it was unmounted meanwhile, all of that may have been read from freed memory.
    let root = reading.all([superblock.plus(core.super_root)]);
    (root[0] != 0).then_some(superblock_state)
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

    let flags = reading.long(info.plus(layout.flags));
    let mount_flags = reading.long(info.plus(layout.mount_flags));
    superblock_state.has_errors = reading.short(info.plus(layout.state)) & EXT4_ERROR_FS != 0;
    let journal = reading.pointer(info.plus(layout.journal));
    // The ioctl aborts the journal with ESHUTDOWN or not at all, and an error aborts it otherwise.
    let has_journal_failed = !journal.is_null()
        && reading.long(journal.plus(layout.journal_flags)) & JBD2_ABORT != 0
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
        (reading.long(state) & XFS_OPSTATE_SHUTDOWN != 0).then_some(SuperblockFault::ShutDown);
}

fn btrfs(
    info: Address,
    layout: &Btrfs,
    reading: &mut Reading<'_>,
    superblock_state: &mut SuperblockState,
) -> Option<()> {
    let state = reading.long(info.plus(layout.state));
    // Before `fs_error`, the first bit of the state said that there had been an error.
    let has_failed = layout.error.map_or(state & 1 != 0, |at| reading.int(info.plus(at)) != 0);
    let is_shut_down = layout.shutdown_bit.is_some_and(|bit| state >> bit & 1 != 0);
    superblock_state.fault = is_shut_down
        .then_some(SuperblockFault::ShutDown)
        .or(has_failed.then_some(SuperblockFault::ReadOnly));
    let head = reading.pointer(info.plus(layout.members)).plus(layout.member_list);
    for member in reading.list(head, layout.member_link)? {
        let device = reading.pointer(member.plus(layout.member_device));
        if !device.is_null() {
            superblock_state.devices.push(reading.dev(device.plus(layout.device_number)));
        }
    }
    Some(())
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
    let mut chain: Vec<Address> = (0..count.min(MAX_LAYERS)).map(layer).collect();
    for offset in [layout.layer_mount, core.vfsmount_super, core.super_dev] {
        chain = reading.each(&chain, offset).into_iter().map(Address).collect();
    }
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
    let is_connected = reading.int(channel.plus(layout.connected)) != 0;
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
        is_up: u64::from(reading.int(server.plus(layout.status))) == layout.good,
        in_flight: reading.int(server.plus(layout.in_flight)),
        last_reply: reading.long(server.plus(layout.last_reply)),
    });
}

/// The count of a tmpfs's blocks is spread over the CPUs, and only its common part is read. So this
/// says no for one that is nearly full, which must then be asked with `statfs`.
pub fn tmpfs_has_room(
    superblock: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<bool> {
    /// What one file takes of `free_ispace`. Older kernels count it as one.
    const INODE_SPACE: u64 = 1024;

    let layout = layouts.tmpfs.get()?;
    let info = reading.pointer(superblock.plus(layouts.core.super_private));
    let members = [layout.max_blocks, layout.used_blocks, layout.max_inodes, layout.free_inodes];
    let [max_blocks, used_blocks, max_inodes, free_inodes] =
        reading.all(members.map(|member| info.plus(member))).try_into().ok()?;
    // Each CPU keeps up to `percpu_counter_batch` to itself.
    let cpus = mountscope_sys::cpus_online();
    let uncounted = cpus * (2 * cpus).max(32);
    let has_blocks = max_blocks == 0 || used_blocks.wrapping_add(uncounted) < max_blocks;
    Some(!info.is_null() && has_blocks && (max_inodes == 0 || free_inodes >= INODE_SPACE))
}
