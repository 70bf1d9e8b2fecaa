//! Counts the file calls that fail with a storage error, and the writebacks that fail.
//!
//! Equal errors share a count, and only the first of them is described to the agent, so a flood costs little.

mod counting;

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::{Array, ProgramArray},
    programs::RawTracePointContext,
};
use mountscope_abi::{ErrorKey, Field, FileCall, WRITEBACK};

use self::counting::Failure;
use crate::shared::{
    files::{self, AT_FDCWD},
    functions::{Arguments, program},
    kernel::{Address, bits, current, current_tid, entry},
    syscall, task,
};
use crate::steps;

/// The file that a thread is closing: its global id, the `vfsmount` and the dentry. The index is that id, modulo
/// the size. A network filesystem often reports a failed write only then, when the descriptor has gone.
#[map]
static CLOSING: Array<[u64; 3]> = Array::with_max_entries(CLOSING_SLOTS, 0);
const CLOSING_SLOTS: u32 = 1024;

/// The agent puts `handle_error` here.
#[map]
static ERROR_HANDLER: ProgramArray = ProgramArray::with_max_entries(1, 0);

const ENOSPC: u64 = 28;
const EROFS: u64 = 30;
const ENOTCONN: u64 = 107;
const EDQUOT: u64 = 122;
/// EIO, ENOSPC and EROFS; and ENOLINK, ECOMM, EBADMSG, ECONNABORTED, ENOTCONN, ESHUTDOWN, ETIMEDOUT, ECONNREFUSED,
/// EHOSTDOWN, EHOSTUNREACH, ESTALE, EUCLEAN, EREMOTEIO and EDQUOT. Both architectures give them these numbers.
const STORAGE_ERRORS: [u64; 2] = [
    bits(&[5, ENOSPC, EROFS]),
    bits(&[67, 70, 74, 103, ENOTCONN, 108, 110, 111, 112, 113, 116, 117, 121, EDQUOT]),
];

#[inline(always)]
fn is_storage_error(errno: u64) -> bool {
    errno < 128
        && (if errno < 64 { STORAGE_ERRORS[0] } else { STORAGE_ERRORS[1] }) >> (errno % 64) & 1 != 0
}

/// Runs on `sys_exit`, where there is no fexit.
#[raw_tracepoint]
fn error_at_sys_exit(ctx: RawTracePointContext) -> i32 {
    let errno = ctx.arg::<u64>(1).wrapping_neg();
    if is_storage_error(errno) && !syscall::is_compat() {
        note_failed_call(Address(ctx.arg(0)), errno);
    }
    0
}

// Runs on the exit of the function of each file syscall. The kernel verifies a copy for each of those, which would
// take seconds if this program did the work itself.
program!(error_in_call, fexit, _fexit, |call: FExitContext| {
    if is_storage_error(call.typed_argument(1).0.wrapping_neg()) {
        // SAFETY: nothing is left to do or to drop when the call does not return.
        unsafe { ERROR_HANDLER.tail_call(&call, 0) };
    }
});

program!(handle_error, fexit, _fexit, |call: FExitContext| {
    let errno = call.typed_argument(1).0.wrapping_neg();
    if is_storage_error(errno) {
        note_failed_call(call.argument(0), errno);
    }
});

/// Runs on `sys_enter`, where there is no fentry. It serves `steps` too, since each program there slows every syscall.
#[raw_tracepoint]
fn file_call_at_sys_enter(ctx: RawTracePointContext) -> i32 {
    if files::call_numbered(ctx.arg(1)) == FileCall::Close as u8 {
        note_closing(Address(ctx.arg(0)));
    } else {
        steps::at_sys_enter(Address(ctx.arg(0)), ctx.arg(1));
    }
    0
}

program!(close_begins, fentry, _fentry, |call: FEntryContext| note_closing(call.argument(0)));

#[inline(always)]
fn note_closing(registers: Address) {
    let tid = current_tid();
    let file = task::file(syscall::native_argument(registers, 0));
    if let Some(slot) = entry(CLOSING.get_ptr_mut(tid % CLOSING_SLOTS)) {
        *slot = if file.is_null() {
            [0; 3]
        } else {
            [tid.into(), file.read(Field::FileMount), file.read(Field::FileDentry)]
        };
    }
}

#[inline(always)]
fn note_failed_call(registers: Address, errno: u64) {
    let number = syscall::number(registers);
    let call = files::call_numbered(number);
    if call == 0 {
        return;
    }
    let key = ErrorKey { errno: errno as u32, syscall: number, ..ErrorKey::default() };
    let mut failure = Failure { key, dentry: Address::NULL, path: 0 };
    find_file(registers, call, &mut failure);
    if !failure.dentry.is_null() {
        counting::count_call(&mut failure);
    }
}

/// Fills in the file that a call names, or its path with the base of that. The dentry stays null if there is none.
#[inline(never)]
fn find_file(registers: Address, call: u8, failure: &mut Failure) {
    let first = syscall::first_native_argument(registers);
    let second = syscall::native_argument(registers, 1);
    let third = syscall::native_argument(registers, 2);
    let errno = u64::from(failure.key.errno);
    let (descriptor, path) = match FileCall::from_repr(call) {
        Some(FileCall::Descriptor) => (first, 0),
        Some(FileCall::Path) => (AT_FDCWD, first),
        Some(FileCall::PathAt) => (first, second),
        Some(FileCall::SecondPath) => (AT_FDCWD, second),
        Some(FileCall::SecondPathAt) => (second, third),
        Some(FileCall::Send) => (failing_end(second, first, errno), 0),
        Some(FileCall::Copy) => (failing_end(first, third, errno), 0),
        Some(FileCall::Close) => {
            let tid = current_tid();
            if let Some(slot) = entry(CLOSING.get_ptr_mut(tid % CLOSING_SLOTS))
                && slot[0] == tid.into()
            {
                (failure.key.mount, failure.dentry) = (slot[1], Address(slot[2]));
            }
            return;
        }
        _ => return,
    };
    failure.path = path;
    if descriptor as i32 == AT_FDCWD as i32 {
        let fs = current().follow(Field::TaskFs);
        (failure.key.mount, failure.dentry) =
            (fs.read(Field::FsCwdMount), fs.follow(Field::FsCwdDentry));
        return;
    }
    let file = task::file(descriptor);
    if files::is_stored(file) {
        (failure.key.mount, failure.dentry) =
            (file.read(Field::FileMount), file.follow(Field::FileDentry));
    }
}

/// The descriptor that is to blame for the failure of a copy. It is one that no process has if either may be.
#[inline(never)]
fn failing_end(input: u64, output: u64, errno: u64) -> u64 {
    const NEITHER: u64 = u32::MAX as u64;
    let from = task::file(input);
    let to = task::file(output);
    let superblock = |file: Address| file.follow(Field::FileInode).follow(Field::InodeSuper);
    let is_to_file = files::is_stored(to);
    // A socket can give any of the errors but EIO, EBADMSG and EUCLEAN.
    let is_of_file = matches!(errno, 5 | 74 | 117);
    if matches!(errno, ENOSPC | EDQUOT | EROFS) || superblock(from) == superblock(to) {
        output
    } else if !is_of_file || files::is_character_device(from) || files::is_character_device(to) {
        NEITHER
    } else if !is_to_file {
        input
    } else if files::is_stored(from) {
        NEITHER
    } else {
        output
    }
}

/// Runs on `filemap_set_wb_err`, which comes only when a writeback has failed.
#[raw_tracepoint]
fn error_in_writeback(ctx: RawTracePointContext) -> i32 {
    const ERRNO_BITS: u32 = 0xfff;
    let mapping = Address(ctx.arg(0));
    let inode = mapping.follow(Field::MappingInode);
    let errno = mapping.read::<u32>(Field::MappingError) & ERRNO_BITS;
    // A filesystem keeps its own metadata in the pages of its device.
    let dev = match inode.read::<u32>(Field::InodeDevice) {
        0 => inode.follow(Field::InodeSuper).read(Field::SuperDev),
        device => device,
    };
    if is_storage_error(errno.into()) {
        let key = ErrorKey { mount: dev.into(), errno, syscall: WRITEBACK, ..ErrorKey::default() };
        counting::count_writeback(&key);
    }
    0
}
