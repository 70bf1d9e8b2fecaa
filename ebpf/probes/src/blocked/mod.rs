//! Lists the threads that may be waiting for a filesystem. The agent runs these programs itself.
//!
//! Nearly all of a node's threads are idle, so the iterator turns those away in a few reads. Of each sleep it
//! unwinds the stack once. The agent decides what the thread waits for.

use core::ffi::c_void;

use aya_ebpf::{
    helpers::generated::{bpf_get_task_stack, bpf_seq_write, bpf_snprintf, bpf_task_pt_regs},
    macros::{map, raw_tracepoint},
    maps::{Array, LruHashMap},
    programs::RawTracePointContext,
};
use mountscope_abi::{
    Field, FileCall, STACK_FRAMES, SYMBOL_BYTES, Sleeper, SleeperDetails, task_bits,
};

use crate::shared::{
    files,
    kernel::{Address, entry},
    output::Buffer,
    syscall, task,
};

/// For each thread by its global id, the number of the latest sleep whose details were reported.
#[map]
static REPORTED_SLEEPS: LruHashMap<u32, u64> = LruHashMap::with_max_entries(16_384, 0);

#[map]
static SYMBOL: Array<[u8; SYMBOL_BYTES]> = Array::with_max_entries(1, 0);

const SIGKILL_BIT: u64 = 1 << 8;
const NO_SYSCALL: u32 = u32::MAX;

/// The kernel's `struct bpf_iter__task`. `meta` begins with the pointer to the `seq_file`.
#[repr(C)]
struct Iteration {
    meta: *const *mut c_void,
    task: *mut c_void,
}

#[repr(C)]
struct Report {
    sleeper: Sleeper,
    details: SleeperDetails,
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
fn list_sleepers(iteration: &Iteration) -> i32 {
    // The helpers need the pointer whose type the verifier knows, and the reads need a plain number.
    let typed_task = iteration.task;
    if typed_task.is_null() {
        return 0;
    }
    let task = Address(Address(core::ptr::from_ref(iteration) as u64).plus(8).load());
    let state = task.read::<u32>(Field::TaskState);
    let flags = task.read::<u32>(Field::SleeperFlags);
    if state & (task_bits::INTERRUPTIBLE | task_bits::UNINTERRUPTIBLE) == 0
        || flags & task_bits::KERNEL_THREAD != 0
    {
        return 0;
    }
    // SAFETY: the iterator holds a reference to the task.
    let registers = core::hint::black_box(unsafe { bpf_task_pt_regs(typed_task.cast()) } as u64);
    let registers = Address(Address(core::ptr::from_ref(&registers) as u64).load());
    let number = if syscall::is_compat_in(task) { NO_SYSCALL } else { syscall::number(registers) };
    let call = files::call_numbered(number);
    let is_idle = state & task_bits::UNINTERRUPTIBLE == 0 || state & task_bits::NO_LOAD != 0;
    let has_left_its_call = flags & (task_bits::EXITING | task_bits::IO_WORKER) != 0;
    let mut file = Address::NULL;
    if is_idle && !has_left_its_call && call == 0 && number != NO_SYSCALL {
        return 0;
    }
    if call == FileCall::Descriptor as u8 && !has_left_its_call {
        file = task::file_of(task, syscall::first_native_argument(registers));
        if !files::is_stored(file) {
            if is_idle {
                return 0;
            }
            file = Address::NULL;
        }
    }
    Buffer::with(|buffer| {
        let report = buffer.head::<Report>();
        report.sleeper = Sleeper {
            task: task.0,
            registers: registers.0,
            sleeps: task.read(Field::SleeperSleeps),
            global_tid: task.read(Field::TaskId),
            state,
            flags,
            syscall: number,
            is_killed: (task.read::<u64>(Field::SleeperSignals) & SIGKILL_BIT != 0).into(),
            has_details: 0,
        };
        report.details.file = file.0;
        write(iteration, typed_task, report)
    });
    0
}

#[inline(always)]
fn write(iteration: &Iteration, typed_task: *mut c_void, report: &mut Report) -> bool {
    let Sleeper { global_tid, sleeps, .. } = report.sleeper;
    let send = |report: &Report, bytes: usize| {
        // SAFETY: the kernel has given us `meta`, and `bytes` is within the report.
        unsafe {
            bpf_seq_write(
                (*iteration.meta).cast(),
                core::ptr::from_ref(report).cast(),
                bytes as u32,
            ) == 0
        }
    };
    if entry(REPORTED_SLEEPS.get_ptr_mut(global_tid)).is_some_and(|reported| *reported == sleeps) {
        return send(report, size_of::<Sleeper>());
    }
    let task = Address(report.sleeper.task);
    let details = &mut report.details;
    let file = Address(details.file);
    let lookup = task.follow(Field::SleeperLookup);
    (details.mount, details.dentry) = if !lookup.is_null() {
        (lookup.read(Field::LookupMount), lookup.read(Field::LookupDentry))
    } else if !file.is_null() {
        (file.read(Field::FileMount), file.read(Field::FileDentry))
    } else {
        (0, 0)
    };
    task::describe(task, &mut details.task);
    let frames = details.frames.as_mut_ptr().cast();
    // SAFETY: the helper fills all of `frames`, with zeroes after the last.
    unsafe { bpf_get_task_stack(typed_task.cast(), frames, STACK_FRAMES as u32 * 8, 0) };
    report.sleeper.has_details = 1;
    // If the reader's buffer is full, the kernel runs this program on the same task again.
    send(report, size_of::<Report>()) && REPORTED_SLEEPS.insert(global_tid, sleeps, 0).is_ok()
}

/// Puts the name of the kernel function at an address into `SYMBOL`. The argument is that address.
#[raw_tracepoint]
fn name_function(ctx: RawTracePointContext) -> i32 {
    static FORMAT: [u8; 4] = *b"%ps\0";
    let mut address: u64 = ctx.arg(0);
    if let Some(name) = entry(SYMBOL.get_ptr_mut(0)) {
        // SAFETY: the helper writes no more than `name` holds, and the format takes the one argument.
        unsafe {
            let format = FORMAT.as_ptr().cast();
            bpf_snprintf(name.as_mut_ptr().cast(), SYMBOL_BYTES as u32, format, &raw mut address, 8)
        };
    }
    0
}
