//! Reads what the probes need to know about a task: its pids as the agent sees them, its mount
//! namespace, its descriptors and its cgroup.

use aya_ebpf::{
    macros::map,
    maps::{Array, HashMap, LruHashMap},
};
use mountscope_abi::{CGROUP_PATH_BYTES, CgroupPath, Field, Task};

use super::{
    kernel::{Address, current, entry, has, offset, setting},
    output::{Buffer, NAME_BYTES},
};

/// The path of each cgroup in which a task was seen, saved the first time. The agent cannot get it
/// from /proc, because a short-lived caller is gone by then.
#[map]
static CGROUP_PATHS: LruHashMap<u64, CgroupPath> = LruHashMap::with_max_entries(1024, 0);

/// How deeply the agent's pid namespace is nested. A task's pid in it is at that index of its `struct pid`.
#[map]
static AGENT_PID_LEVEL: Array<u32> = Array::with_max_entries(1, 0);

/// The agent and its descendants, by global pid. The probes in `descendants` fill this in, and the agent
/// sets its size.
#[map]
pub static DESCENDANTS: HashMap<u32, u8> = HashMap::with_max_entries(1, 0);

const INITIAL_PID_NS: u32 = 0xEFFF_FFFC;
pub const CLONE_NEWNS: u64 = 0x2_0000;
const CGROUP_LEVELS: usize = 16;

#[inline(always)]
pub fn mount_ns() -> Address {
    mount_ns_of(current())
}

#[inline(always)]
pub fn mount_ns_of(task: Address) -> Address {
    task.follow(Field::TaskNsproxy).follow(Field::NsproxyMountNs)
}

#[inline(always)]
pub fn is_home(mount_ns: Address) -> bool {
    !mount_ns.is_null()
        && mount_ns.read::<u32>(Field::MountNsInode) == setting(|settings| &settings.home_ns)
}

#[inline(always)]
pub fn is_descendant(task: Address) -> bool {
    setting(|settings| &settings.mark_descendants) != 0
        && DESCENDANTS.get_ptr(task.read::<u32>(Field::TaskGroupId)).is_some()
}

/// Whether the exiting thread is the last of its process.
#[inline(always)]
pub fn is_last_thread() -> bool {
    current().follow(Field::TaskSignals).read::<u32>(Field::SignalsLive) == 0
}

/// The status of the exiting process, as `wait4` will return it.
#[inline(always)]
pub fn exit_status() -> u32 {
    const SIGNAL_GROUP_EXIT: u32 = 4;
    let signals = current().follow(Field::TaskSignals);
    if signals.read::<u32>(Field::SignalsFlags) & SIGNAL_GROUP_EXIT != 0 {
        signals.read(Field::SignalsExitCode)
    } else {
        current().follow(Field::TaskLeader).read(Field::TaskExitCode)
    }
}

/// Whether the first eight bytes of a program's name begin with the first `length` of `prefix`.
#[inline(always)]
pub fn name_starts_with(comm: u64, prefix: &[u8; 8], length: u32) -> bool {
    (comm ^ u64::from_le_bytes(*prefix)) << (64 - 8 * length) == 0
}

/// The `struct file` behind one of the caller's descriptors, or null.
#[inline(always)]
pub fn file(descriptor: u64) -> Address {
    file_of(current(), descriptor)
}

#[inline(never)]
pub fn file_of(task: Address, descriptor: u64) -> Address {
    let index = descriptor as u32;
    let table = task.follow(Field::TaskFiles).follow(Field::FilesTable);
    if index >= table.read::<u32>(Field::FdtableSize) {
        return Address::NULL;
    }
    Address(table.follow(Field::FdtableFiles).plus(u64::from(index) * 8).load())
}

#[inline(always)]
pub fn describe_current(out: &mut Task) {
    describe(current(), out);
}

#[inline(never)]
pub fn describe(task: Address, out: &mut Task) {
    out.global_tid = task.read(Field::TaskId);
    out.uid = task.follow(Field::TaskCredentials).read(Field::CredentialsUid);
    out.is_descendant = is_descendant(task).into();
    out.tid = number(task.follow(Field::TaskPid));
    out.pid = number(task.follow(Field::TaskLeader).follow(Field::TaskPid));
    task.member(Field::TaskComm).copy_string(&mut out.comm);
    let parent = task.follow(Field::TaskParent).follow(Field::TaskLeader);
    out.parent_pid = number(parent.follow(Field::TaskPid));
    parent.member(Field::TaskComm).copy_string(&mut out.parent_comm);
    out.cgroup = cgroup(task);
}

/// A `struct pid`'s number in the agent's namespace, or zero.
#[inline(never)]
fn number(pid: Address) -> u32 {
    let wanted = setting(|settings| &settings.pid_ns);
    let numbers = pid.member(Field::PidNumbers);
    if wanted == INITIAL_PID_NS {
        return numbers.read(Field::UpidNumber);
    }
    // A search through the levels would multiply the paths that the verifier has to follow, in each
    // program that describes a task.
    let Some(&level) = AGENT_PID_LEVEL.get(0) else { return 0 };
    let upid = numbers.plus(u64::from(level) * offset(Field::UpidSize));
    let is_inside = pid.read::<u32>(Field::PidLevel) >= level
        && upid.follow(Field::UpidNs).read::<u32>(Field::PidNsInode) == wanted;
    if is_inside { upid.read(Field::UpidNumber) } else { 0 }
}

/// Notes how deeply the current task's pid namespace is nested. The agent must be that task.
#[inline(always)]
pub fn note_agents_pid_level() {
    if let Some(level) = entry(AGENT_PID_LEVEL.get_ptr_mut(0)) {
        *level = current().follow(Field::TaskPid).read(Field::PidLevel);
    }
}

/// The task's key in `CGROUP_PATHS`, which is filled in if need be.
#[inline(never)]
fn cgroup(task: Address) -> u64 {
    if !has(Field::TaskCgroups) || !has(Field::KernfsParent) {
        return 0;
    }
    let set = task.follow(Field::TaskCgroups);
    let mut cgroup = set.follow(Field::CgroupsUnified);
    let mut hierarchy = 0;
    // On a cgroup v1 node, pods are only to be found in the controllers' own hierarchies.
    if cgroup.read::<u32>(Field::CgroupLevel) == 0 && has(Field::MemoryController) {
        let controller =
            set.member(Field::CgroupsControllers).plus(offset(Field::MemoryController) * 8);
        cgroup = Address(controller.load()).follow(Field::ControllerCgroup);
        hierarchy = 1;
    }
    let node = cgroup.follow(Field::CgroupNode);
    let key = node.read::<u64>(Field::KernfsId) << 1 | hierarchy;
    if CGROUP_PATHS.get_ptr(key).is_none() {
        Buffer::with(|buffer| save_path(buffer, key, node));
    }
    key
}

#[inline(always)]
fn save_path(buffer: &mut Buffer, key: u64, mut node: Address) -> bool {
    buffer.clear();
    for _ in 0..CGROUP_LEVELS {
        let parent = node.follow(Field::KernfsParent);
        if parent.is_null() {
            buffer.push_word(0);
            return buffer.length() <= CGROUP_PATH_BYTES
                && CGROUP_PATHS.insert(key, &*buffer.head::<CgroupPath>(), 0).is_ok();
        }
        let name = node.follow(Field::KernfsName);
        buffer.push::<NAME_BYTES>(|room| name.copy_string(room));
        node = parent;
    }
    false
}
