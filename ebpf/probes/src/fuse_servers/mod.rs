//! Finds the processes that serve FUSE connections, and sees how they end.
//!
//! The agent runs the iterator when a FUSE filesystem appears, and asks for the exits of the processes that it finds.
//! A server can die before that, so a process that fails is also searched for a connection as it exits.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::BPF_F_MMAPABLE,
    helpers::generated::bpf_seq_write,
    macros::{map, raw_tracepoint},
    maps::{Array, LruHashMap},
    programs::RawTracePointContext,
};
use mountscope_abi::{FUSE_SERVER_STATE_SLOTS, Field, FuseServer, FuseServerState, Task};

use crate::shared::{
    files,
    kernel::{Address, current, current_pid, entry, has},
    loops::global,
    task,
};

/// The kernel's number for /dev/fuse.
const FUSE_DEVICE: u32 = 10 << 20 | 229;
/// How many of a failing process's descriptors are searched.
const SEARCHED_DESCRIPTORS: u64 = 32;

#[map]
static FUSE_SERVER_STATE: Array<u64> =
    Array::with_max_entries(FUSE_SERVER_STATE_SLOTS, BPF_F_MMAPABLE);

/// The global pids of the processes whose exits are wanted.
#[map]
static FUSE_SERVERS: LruHashMap<u32, u8> = LruHashMap::with_max_entries(4096, 0);

#[map]
static FUSE_EXITS: LruHashMap<u32, FuseServer> = LruHashMap::with_max_entries(1024, 0);

/// The kernel's `struct bpf_iter__task_file`. `meta` begins with the pointer to the `seq_file`.
#[repr(C)]
struct Iteration {
    meta: *const *mut c_void,
    task: u64,
    descriptor: u64,
    file: u64,
}

#[inline(always)]
fn state(which: FuseServerState) -> u64 {
    FUSE_SERVER_STATE.get(which as u32).map_or(0, |value| *value)
}

/// The device number of the connection that a `struct file` serves, or zero.
#[inline(never)]
fn connection_of(file: Address) -> u32 {
    if file.is_null()
        || file.follow(Field::FileInode).read::<u32>(Field::InodeDevice) != FUSE_DEVICE
        || !files::is_character_device(file)
        || state(FuseServerState::HasOffsets) == 0
    {
        return 0;
    }
    // The kernel keeps flags in the low bits.
    let device = Address(file.read::<u64>(Field::FilePrivate) & !7);
    let mut connection = Address(device.plus(state(FuseServerState::DeviceOwner)).load());
    if state(FuseServerState::OwnerConnection) != u64::MAX {
        connection = Address(connection.plus(state(FuseServerState::OwnerConnection)).load());
    }
    connection.plus(state(FuseServerState::ConnectionDev)).load()
}

#[inline(always)]
fn describe(thread: Address, dev: u32) -> FuseServer {
    let mut server = FuseServer { task: Task::default(), dev, status: 0, is_oom_victim: 0 };
    task::describe(thread.follow(Field::TaskLeader), &mut server.task);
    server
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task_file")]
fn list_fuse_servers(iteration: &Iteration) -> i32 {
    // These are read as plain numbers, which the verifier does not check.
    let member = |offset: usize| {
        Address(Address(core::ptr::from_ref(iteration) as u64).plus(offset as u64).load())
    };
    let dev = connection_of(member(core::mem::offset_of!(Iteration, file)));
    if dev != 0 {
        let server = describe(member(core::mem::offset_of!(Iteration, task)), dev);
        // SAFETY: the kernel has given us `meta`, and the length is that of the struct.
        unsafe {
            bpf_seq_write(
                (*iteration.meta).cast(),
                core::ptr::from_ref(&server).cast(),
                size_of::<FuseServer>() as u32,
            )
        };
    }
    0
}

global! {
    fn serves_fuse(descriptor) -> bool {
        connection_of(task::file(descriptor)) != 0
    }
}

/// Runs on `sched_process_exit`, which comes before the process's files are closed.
#[raw_tracepoint]
fn fuse_server_exit(_: RawTracePointContext) -> i32 {
    if state(FuseServerState::HasOffsets) == 0 || !task::is_last_thread() {
        return 0;
    }
    let status = task::exit_status();
    let mut dev = 0;
    if FUSE_SERVERS.get_ptr(current_pid()).is_some() {
        let _ = FUSE_SERVERS.remove(current_pid());
    } else if status != 0
        && let Some(descriptor) =
            (0..SEARCHED_DESCRIPTORS).find(|descriptor| serves_fuse(*descriptor))
    {
        dev = connection_of(task::file(descriptor));
    } else {
        return 0;
    }
    let signals = current().follow(Field::TaskSignals);
    let is_oom_victim =
        has(Field::SignalsOomMemory) && !signals.follow(Field::SignalsOomMemory).is_null();
    let server =
        FuseServer { status, is_oom_victim: is_oom_victim.into(), ..describe(current(), dev) };
    let _ = FUSE_EXITS.insert(current_pid(), server, 0);
    if let Some(has_news) = entry(FUSE_SERVER_STATE.get_ptr_mut(FuseServerState::HasNews as u32)) {
        *has_news = 1;
    }
    0
}
