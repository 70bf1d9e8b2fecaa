//! The `hooks` source: reports changes from inside the kernel's own mount code.
//!
//! The hooks on the tree of mounts run under the global namespace lock. That puts their records
//! in order, and guards [`STATE`].

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use mountscope_abi::{Counter, Field, MountRecord, RecordKind};

use crate::shared::{
    functions::{Arguments, Outcome, on_entry, on_exit},
    kernel::{Address, current_tid, fresh},
    loops::{global, repeat},
    mounts::{self, WATCHED},
    output::{Buffer, REPLIES, count},
    task,
};

const MS_SHARED: u32 = 1 << 20;
const SEQ_SKIP: i32 = 1;
const MOVING: u64 = 1;
/// A walk takes at most this many batches of this many steps, and two steps for each mount. That is enough
/// for 131,072 mounts, where the kernel's default limit is 100,000.
const WALK_BATCH: u32 = 512;

struct State {
    /// The namespace that is followed.
    home: Address,
    /// How many mounts that namespace should have, going by the changes that were reported.
    mounts: u32,
    /// The agent's thread that is taking a snapshot, or zero. While that thread reads mountinfo,
    /// each mount that it is shown is also reported as a record.
    reader: u32,
    /// An existing mount under which the kernel is tucking a new tree. It has just been moved on
    /// top of that tree, so the walk of the tree will meet it, and must not count it as new.
    tucked: Address,
    /// The mount at which the current walk of a tree began.
    top: Address,
    /// The list entry of the next mount that the walk will visit.
    link: Address,
    /// The mount in whose list of children `link` is.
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
    // SAFETY: the namespace lock guards the state, as the module's comment says. Outside that lock,
    // only single words are read or written.
    unsafe { &mut *core::hint::black_box(&raw mut STATE) }
}

#[inline(always)]
fn is_home(mount: Address) -> bool {
    let home = state().home;
    !home.is_null() && mount.follow(Field::MountNs) == home
}

#[inline(always)]
fn report(kind: RecordKind, mount: Address) {
    mounts::report(kind, |buffer| mounts::describe(buffer, mount));
}

#[inline(always)]
fn report_only(kind: RecordKind, fill: impl FnOnce(&mut MountRecord)) {
    mounts::report(kind, |buffer| fill(buffer.head()));
}

/// Compares the kernel's count of mounts with the count that the reports add up to. If they differ,
/// a hook has missed a change, which is counted as lost.
#[inline(always)]
fn check_count() {
    let actual = state().home.read(Field::MountNsCount);
    if state().mounts != actual {
        state().mounts = actual;
        count(Counter::LostChanges);
    }
}

/// The agent runs this to make the hooks follow its thread's mount namespace. A non-zero argument
/// starts a snapshot by that thread, and zero ends it.
#[raw_tracepoint]
fn set_snapshot(ctx: RawTracePointContext) -> i32 {
    let ns = task::mount_ns();
    if state().home != ns {
        // The namespace lock is not held here, so this count may be out of date at once.
        // `show_mountinfo` sets it again, under the lock, at the snapshot's first line.
        state().mounts = ns.read(Field::MountNsCount);
        state().home = ns;
    }
    state().reader = if ctx.arg::<u64>(0) == 0 { 0 } else { current_tid() };
    0
}

/// The agent runs this to make the hooks forget the namespace that they follow.
#[raw_tracepoint]
fn stop_following(_: RawTracePointContext) -> i32 {
    state().home = Address::NULL;
    0
}

/// Describes each mount that a snapshot reads from mountinfo. The kernel also calls this function
/// for mounts outside the reader's root. It returns `SEQ_SKIP` for those, and they are left out.
#[inline(always)]
fn show_mountinfo(function: &(impl Arguments + Outcome)) {
    if state().reader == current_tid() && function.result(2) as i32 != SEQ_SKIP {
        state().mounts = state().home.read(Field::MountNsCount);
        report(RecordKind::Described, function.argument(1).container(Field::MountVfs));
    }
}
on_exit!(show_mountinfo, arguments or LostChanges);

/// The agent runs this to look for missed changes. It replies only if the kernel's count of mounts
/// differs from the count that the reports add up to.
#[raw_tracepoint]
fn is_miscounted(_: RawTracePointContext) -> i32 {
    if state().mounts != state().home.read::<u32>(Field::MountNsCount) {
        let _ = REPLIES.output::<u64>(&0, 0);
    }
    0
}

/// The agent runs this to get the present state of the mount at an address. That mount may have
/// been freed, so there is a reply only if the memory still looks like a mount in the home
/// namespace.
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

/// Reports a new tree of mounts, or a propagated copy of one, that has joined the namespace.
#[inline(always)]
fn commit_tree(function: &impl Arguments) {
    let top = function.argument(0);
    if is_home(top) {
        walk(top, Tree::New);
    }
    state().tucked = Address::NULL;
}
on_exit!(commit_tree, arguments or LostChanges);

/// Reports a tree of mounts that was moved. New trees are reported by [`commit_tree`].
#[inline(always)]
fn attach_recursive_mnt(function: &impl Arguments) {
    let top = function.argument(0);
    if function.argument(3).0 & MOVING != 0 && is_home(top) {
        walk(top, Tree::Moved);
    }
    // The count is checked here and not in `commit_tree`, because the kernel adds all of the
    // propagated copies to its count as soon as it commits the first.
    if !state().home.is_null() {
        check_count();
    }
}
on_exit!(attach_recursive_mnt, arguments or LostChanges);

#[inline(always)]
fn mnt_change_mountpoint(function: &impl Arguments) {
    let parent = function.argument(0);
    let mount = function.argument(2);
    if is_home(parent) {
        report(RecordKind::Reparented, mount);
    } else if is_home(mount) {
        state().tucked = mount;
    }
}
on_exit!(mnt_change_mountpoint, arguments or LostChanges);

/// Reports that a peer group with slaves is about to lose its last member. It runs on the entry of
/// `change_mnt_propagation`, for every namespace, because the slaves may be in the home namespace
/// even if the group is not.
#[inline(always)]
fn leave_group(function: &impl Arguments) {
    let mount = function.argument(0);
    let is_empty = |list| mount.follow(list) == mount.member(list);
    if function.argument(1).0 as u32 != MS_SHARED
        && !is_empty(Field::MountSlaves)
        && is_empty(Field::MountPeers)
    {
        report_only(RecordKind::GroupEnded, |record| record.group = mount.read(Field::MountGroup));
    }
}
on_entry!(leave_group);

/// Reports a change of propagation, or an unmount, for which the kernel calls this function too. An
/// unmounted mount no longer points to its namespace. It is known to be from the home namespace
/// because that namespace's count of mounts has just changed.
#[inline(always)]
fn change_mnt_propagation(function: &impl Arguments) {
    let mount = function.argument(0);
    let home = state().home;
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
}
on_exit!(change_mnt_propagation, arguments or LostChanges);

/// Reports a `pivot_root`, which is the only caller of this kernel function.
#[inline(always)]
fn chroot_fs_refs(_: &impl Outcome) {
    if task::mount_ns() == state().home {
        report_only(RecordKind::Pivoted, |_| {});
    }
}
on_exit!(chroot_fs_refs);

#[inline(always)]
fn reconfigure_super(function: &impl Arguments) {
    let superblock = function.argument(0).follow(Field::ContextRoot).follow(Field::DentrySuper);
    report_only(RecordKind::Reconfigured, |record| record.dev = superblock.read(Field::SuperDev));
}
on_exit!(reconfigure_super, arguments or LostChanges);

/// Reports a rename, on the exit of `__d_move`. Both dentries are checked, because the one that the
/// rename replaces may be the root of a bind mount.
///
/// This program and [`dentry_deleted`] run for ordinary file operations all over the host. So they
/// read their arguments in the faster way.
#[inline(always)]
fn dentry_moved(function: &impl Arguments) {
    report_if_watched(function.typed_argument(0));
    report_if_watched(function.typed_argument(1));
}
on_exit!(dentry_moved, arguments or LostChanges);

/// Reports a deletion, on the exit of `d_delete`. That function unhashes a dentry only if something
/// else, such as a mount, still holds it, so a dentry that is still hashed is of no interest.
#[inline(always)]
fn dentry_deleted(function: &impl Arguments) {
    let dentry = function.typed_argument(0);
    if dentry.follow(Field::DentryHashed).is_null() {
        report_if_watched(dentry);
    }
}
on_exit!(dentry_deleted, arguments or LostChanges);

#[inline(never)]
fn report_if_watched(dentry: Address) {
    if WATCHED.get_ptr(dentry.0).is_some() {
        report_only(RecordKind::DentryChanged, |record| record.address = dentry.0);
    }
}

/// What has happened to a tree of mounts.
enum Tree {
    /// It has just joined the namespace.
    New,
    /// It has only moved within the namespace.
    Moved,
}

/// Reports `top` and every mount below it, each before its children.
#[inline(always)]
fn walk(top: Address, tree: Tree) {
    let is_new = matches!(tree, Tree::New);
    state().top = top;
    state().parent = Address::NULL;
    if repeat(WALK_BATCH, || walk_batch(is_new.into())) {
        report_only(RecordKind::TreeTooLarge, |_| {});
    }
}

global! {
    fn walk_batch(is_new) -> bool {
        repeat(WALK_BATCH, || walk_step(is_new))
    }
}

global! {
    fn walk_step(is_new) -> bool {
        visit_next(is_new != 0)
    }
}

/// One step of a depth-first walk of a tree of mounts. The walk keeps its position in [`STATE`], where
/// `parent` is null until the first step.
#[inline(always)]
fn visit_next(is_new: bool) -> bool {
    let state = state();
    let parent = fresh(&state.parent);
    let link = fresh(&state.link);
    let mount = if parent.is_null() { state.top } else { link.container(Field::MountSibling) };
    if !parent.is_null() && (link == parent.member(Field::MountChildren) || link.is_null()) {
        let is_done = parent == state.top || link.is_null();
        state.link = parent.follow(Field::MountSibling);
        state.parent = if is_done { Address::NULL } else { parent.follow(Field::MountParent) };
        return !is_done;
    }
    // The walk does not descend into the `tucked` mount. The mounts on top of it have not
    // changed, and there may be a stack of thousands.
    let is_old = is_new && mount == state.tucked;
    if is_old {
        state.link = mount.follow(Field::MountSibling);
    } else {
        state.mounts = state.mounts.wrapping_add(is_new.into());
        state.link = mount.follow(Field::MountChildren);
        state.parent = mount;
    }
    report(if is_new && !is_old { RecordKind::Attached } else { RecordKind::Changed }, mount);
    true
}
