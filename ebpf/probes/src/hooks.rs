//! The `hooks` source: reports changes from inside the kernel's own mount code.
//!
//! The hooks on the tree of mounts run under the global namespace lock. That puts their records
//! in order, and guards [`STATE`].

use aya_ebpf::{
    macros::{fentry, fexit, map, raw_tracepoint},
    maps::RingBuf,
    programs::{FEntryContext, FExitContext, RawTracePointContext},
};
use mountscope_abi::{Counter, Field, MountRecord, RecordKind};

use crate::{
    kernel::{Address, Walk, argument, current_tid, fresh},
    mounts::{self, WATCHED},
    output::{Buffer, count},
    task,
};

const MS_SHARED: u32 = 1 << 20;
const SEQ_SKIP: i32 = 1;
const MOVING: u64 = 1;
/// As far as `bpf_loop` goes. A mount takes two steps.
const WALK_STEPS: u32 = 1 << 23;

/// The answers of the programs that the agent runs.
#[map]
static REPLIES: RingBuf = RingBuf::with_byte_size(1 << 16, 0);

struct State {
    /// The namespace that is followed.
    home: Address,
    /// How many mounts it has, going by the changes that were reported.
    mounts: u32,
    /// The thread whose read of mountinfo is a snapshot.
    reader: u32,
    /// A mount that was just put on top of a tree which is about to be attached.
    tucked: Address,
    top: Address,
    /// The link to the next mount of a walk, and the mount in whose list of children it is.
    link: Address,
    parent: Address,
}

static mut STATE: State = State {
    home: Address::NULL,
    mounts: 0,
    reader: 0,
    tucked: Address::NULL,
    top: Address::NULL,
    link: Address::NULL,
    parent: Address::NULL,
};

#[inline(always)]
fn state() -> &'static mut State {
    // SAFETY: see the module's comment. Outside that lock, only single words are read.
    unsafe { &mut *core::hint::black_box(&raw mut STATE) }
}

#[inline(always)]
fn is_home(mount: Address) -> bool {
    let home = state().home;
    !home.is_null() && mount.follow(Field::MountNs) == home
}

#[inline(never)]
fn report(kind: RecordKind, mount: Address) {
    mounts::report(kind, |buffer| mounts::describe(buffer, mount));
}

#[inline(always)]
fn report_only(kind: RecordKind, fill: impl FnOnce(&mut MountRecord)) {
    mounts::report(kind, |buffer| fill(buffer.head()));
}

/// A count that the reports do not explain means that a hook has missed something.
#[inline(always)]
fn check_count() {
    let actual = state().home.read(Field::MountNsCount);
    if state().mounts != actual {
        state().mounts = actual;
        count(Counter::LostChanges);
    }
}

/// Run by the agent: follow the caller's namespace, and say whether its next read is a snapshot.
#[raw_tracepoint]
fn set_snapshot(ctx: RawTracePointContext) -> i32 {
    let ns = task::mount_ns();
    if state().home != ns {
        // Not under the lock, but the snapshot's first line puts that right.
        state().mounts = ns.read(Field::MountNsCount);
        state().home = ns;
    }
    state().reader = if ctx.arg::<u64>(0) == 0 { 0 } else { current_tid() };
    0
}

/// Run by the agent.
#[raw_tracepoint]
fn stop_following(_: RawTracePointContext) -> i32 {
    state().home = Address::NULL;
    0
}

/// It is called for mounts outside the reader's root too, and then asks for its line to be dropped.
#[fexit]
fn show_mountinfo(ctx: FExitContext) -> i32 {
    if state().reader == current_tid() && argument(&ctx, 2).0 as i32 != SEQ_SKIP {
        state().mounts = state().home.read(Field::MountNsCount);
        report(RecordKind::Described, argument(&ctx, 1).container(Field::MountVfs));
    }
    0
}

/// Run by the agent: replies if the namespace has another number of mounts than was reported.
#[raw_tracepoint]
fn is_miscounted(_: RawTracePointContext) -> i32 {
    if state().mounts != state().home.read::<u32>(Field::MountNsCount) {
        let _ = REPLIES.output::<u64>(&0, 0);
    }
    0
}

/// Run by the agent: describes the mount at an address, which may have been freed meanwhile.
#[raw_tracepoint]
fn poll_mount(ctx: RawTracePointContext) -> i32 {
    let mount = Address(ctx.arg(0));
    Buffer::with(|buffer| {
        buffer.start::<MountRecord>().kind = RecordKind::Described as u32;
        mounts::describe(buffer, mount);
        is_home(mount) && buffer.send_to(&REPLIES, 0)
    });
    0
}

/// A new tree, or a propagated copy of one, has joined a namespace.
#[fexit]
fn commit_tree(ctx: FExitContext) -> i32 {
    let top = argument(&ctx, 0);
    if is_home(top) {
        walk::<true>(top);
    }
    state().tucked = Address::NULL;
    0
}

#[fexit]
fn attach_recursive_mnt(ctx: FExitContext) -> i32 {
    let top = argument(&ctx, 0);
    if argument(&ctx, 3).0 & MOVING != 0 && is_home(top) {
        walk::<false>(top);
    }
    // Not before: the kernel counts all propagated copies when it commits the first.
    if !state().home.is_null() {
        check_count();
    }
    0
}

#[fexit]
fn mnt_change_mountpoint(ctx: FExitContext) -> i32 {
    let (parent, mount) = (argument(&ctx, 0), argument(&ctx, 2));
    if is_home(parent) {
        report(RecordKind::Reparented, mount);
    } else if is_home(mount) {
        state().tucked = mount;
    }
    0
}

/// On `change_mnt_propagation`, in any namespace: the slaves of a group may be ours.
#[fentry]
fn leave_group(ctx: FEntryContext) -> i32 {
    let mount = argument(&ctx, 0);
    let is_empty = |list| mount.follow(list) == mount.member(list);
    if argument(&ctx, 1).0 as u32 != MS_SHARED
        && !is_empty(Field::MountSlaves)
        && is_empty(Field::MountPeers)
    {
        report_only(RecordKind::GroupEnded, |record| record.group = mount.read(Field::MountGroup));
    }
    0
}

/// Every unmount comes by here too. Its namespace is forgotten by then, but has just shrunk.
#[fexit]
fn change_mnt_propagation(ctx: FExitContext) -> i32 {
    let (mount, home) = (argument(&ctx, 0), state().home);
    if is_home(mount) {
        report(RecordKind::Changed, mount);
    } else if !home.is_null()
        && mount.follow(Field::MountNs).is_null()
        && home.read::<u32>(Field::MountNsCount) != state().mounts
    {
        report_only(RecordKind::Detached, |record| record.address = mount.0);
        state().mounts = state().mounts.wrapping_sub(1);
        check_count();
    }
    0
}

#[fexit]
fn chroot_fs_refs(_: FExitContext) -> i32 {
    if task::mount_ns() == state().home {
        report_only(RecordKind::Pivoted, |_| {});
    }
    0
}

#[fexit]
fn reconfigure_super(ctx: FExitContext) -> i32 {
    let superblock = argument(&ctx, 0).follow(Field::ContextRoot).follow(Field::DentrySuper);
    report_only(RecordKind::Reconfigured, |record| record.dev = superblock.read(Field::SuperDev));
    0
}

/// On `__d_move`. What the rename replaces may be the root of a bind.
///
/// This and the next run in ordinary file work, so they take their arguments the quick way.
#[fexit]
fn dentry_moved(ctx: FExitContext) -> i32 {
    report_if_watched(Address(ctx.arg(0)));
    report_if_watched(Address(ctx.arg(1)));
    0
}

/// On `d_delete`, which unhashes only a dentry that something else still holds.
#[fexit]
fn dentry_deleted(ctx: FExitContext) -> i32 {
    let dentry = Address(ctx.arg(0));
    if dentry.follow(Field::DentryHashed).is_null() {
        report_if_watched(dentry);
    }
    0
}

#[inline(never)]
fn report_if_watched(dentry: Address) {
    if WATCHED.get_ptr(dentry.0).is_some() {
        report_only(RecordKind::DentryChanged, |record| record.address = dentry.0);
    }
}

/// Reports `top` and all below it, each before its children.
#[inline(always)]
fn walk<const NEW: bool>(top: Address) {
    state().top = top;
    state().parent = Address::NULL;
    Subtree::<NEW>(0).run(WALK_STEPS);
}

/// Its state is in [`STATE`]. `parent` is null before the walk begins.
struct Subtree<const NEW: bool>(#[expect(dead_code, reason = "bpf_loop wants stack memory")] u64);

impl<const NEW: bool> Walk for Subtree<NEW> {
    #[inline(always)]
    fn step(&mut self) -> bool {
        let state = state();
        let (parent, link) = (fresh(&state.parent), fresh(&state.link));
        let mount = if parent.is_null() { state.top } else { link.container(Field::MountSibling) };
        if !parent.is_null() && (link == parent.member(Field::MountChildren) || link.is_null()) {
            let is_done = parent == state.top || link.is_null();
            state.link = parent.follow(Field::MountSibling);
            state.parent = if is_done { Address::NULL } else { parent.follow(Field::MountParent) };
            return !is_done;
        }
        // What stands on a tucked mount is unchanged, and may be a stack of thousands.
        let is_old = NEW && mount == state.tucked;
        if is_old {
            state.link = mount.follow(Field::MountSibling);
        } else {
            state.mounts = state.mounts.wrapping_add(NEW.into());
            state.link = mount.follow(Field::MountChildren);
            state.parent = mount;
        }
        report(if NEW && !is_old { RecordKind::Attached } else { RecordKind::Changed }, mount);
        true
    }
}
