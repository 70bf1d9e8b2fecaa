//! Decodes traced calls.
//!
//! A call's source and options can hold passwords. They are masked or dropped here, so that no
//! other part of the agent ever sees them.

use std::sync::Arc;

use mountscope_abi::{CallRecord, InFlight, PHASES, Phase, RecordKind, ReturnRecord, call_bits};
use mountscope_model::{
    event::{
        Call, CallError, CallId, CurrentPhase, DurationBound, Flag, PhaseTimes, Process, Syscall,
        Text,
    },
    secrets,
    table::{Dev, split_options},
};
use mountscope_sys::clock::Monotonic;

use super::{bases::Base, flags};
use crate::probes::{
    Record,
    shared::{
        bytes::{Reader, until_nul},
        tasks::Processes,
    },
};

/// A call whose syscall has exited, with what the engine needs to know beyond its event.
pub struct TracedCall {
    /// The call's duration here ends at the syscall's exit, and so leaves out any later teardown.
    pub call: Call,
    pub process: Arc<Process>,
    /// Whether the caller must still wait for a mount to be torn down. If so, a `Returned` record
    /// follows when that is over.
    pub deferred: bool,
    /// The id of the mount whose root the target path is relative to. It is `None` if the call has
    /// no target, or if the lookup began at a directory that is not the root of a mount.
    pub anchor: Option<u32>,
    pub reconfigured: Option<Reconfigured>,
    /// How many mounts the caller's namespace has now.
    pub mounts: u64,
    /// Whether the probes took it for routine work, and woke nobody for it.
    pub may_wait: bool,
    /// Whether the call has failed as part of normal work. The tracer decides that.
    pub is_routine: bool,
}

/// What a successful call changed without attaching or detaching anything.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Reconfigured {
    /// The flags or the propagation of the target changed, and if `recursive`, of all below it.
    Mount { recursive: bool },
    /// The target's superblock changed, and so may the flags of the target itself.
    Remount,
    /// The superblock with this device number changed.
    Superblock(Dev),
    /// Any mount may have changed: the call does not say which, or it changed the paths of all.
    Anything,
}

/// A call that has begun, and whose caller is still waiting.
#[derive(Clone)]
pub struct CallInFlight {
    pub id: CallId,
    pub syscall: Syscall,
    pub target: Option<Text>,
    pub process: Arc<Process>,
    pub mnt_ns: u32,
    pub phase: CurrentPhase,
}

/// The end of a call whose syscall had exited earlier. In between, the kernel tore down a mount
/// while the caller waited.
pub struct Returned {
    pub call: CallId,
    pub at: Monotonic,
    pub phases: PhaseTimes,
}

pub fn decode(
    kind: RecordKind,
    mut reader: Reader<'_>,
    tasks: &mut impl Processes,
) -> Option<Record> {
    match kind {
        RecordKind::Call => Some(Record::Call(decode_call(&reader.take()?, reader, tasks)?.into())),
        RecordKind::Base => Some(Record::Base(Base::decode(&reader.take()?, reader)?.into())),
        RecordKind::Return => Some(Record::Return(decode_return(&reader.take()?))),
        _ => None,
    }
}

fn decode_return(record: &ReturnRecord) -> Returned {
    Returned {
        call: CallId { started: Monotonic::from_nanos(record.started), thread: record.global_tid },
        at: Monotonic::from_nanos(record.returned),
        phases: named_phases(record.phases),
    }
}

fn decode_call(
    record: &CallRecord,
    mut strings: Reader<'_>,
    tasks: &mut impl Processes,
) -> Option<TracedCall> {
    let syscall = Syscall::from_code(record.syscall)?;
    let bits = [
        call_bits::SOURCE,
        call_bits::TARGET,
        call_bits::FSTYPE,
        call_bits::OPTIONS,
        call_bits::VALUE,
        call_bits::BOUND_TYPE,
    ];
    let [mut source, target, fstype, options, value, bound_type] =
        bits.map(|bit| (record.bits & bit != 0).then(|| strings.string()).flatten());
    let passes_secrets = until_nul(&record.task.comm) == secrets::NAME_WITH_SECRETS.to_bytes();
    let (options, options_hidden) = match (syscall, options) {
        (_, None) => (Vec::new(), 0),
        (Syscall::Fsconfig, Some(_)) if passes_secrets => (Vec::new(), 1),
        (_, Some(data)) if passes_secrets => (Vec::new(), split_options(data).count() as u32),
        (Syscall::Fsconfig, Some(b"source")) => {
            source = value;
            (Vec::new(), 0)
        }
        (Syscall::Fsconfig, Some(key)) => {
            let option = value.map_or_else(|| key.to_vec(), |value| [key, b"=", value].concat());
            if secrets::is_safe_option(&option) {
                (vec![option.into()], 0)
            } else {
                (Vec::new(), 1)
            }
        }
        (_, Some(data)) => secrets::safe_options(data),
    };
    let takes_fd = matches!(
        syscall,
        Syscall::Fsconfig | Syscall::Fsmount | Syscall::MoveMount | Syscall::MountSetattr
    );
    let gives_fd = matches!(
        syscall,
        Syscall::Fsopen
            | Syscall::Fsmount
            | Syscall::Fspick
            | Syscall::OpenTree
            | Syscall::OpenTreeAttr
    );
    // A 32-bit caller's result is not always sign-extended.
    let result = record.result as i32;
    let call = Call {
        id: CallId {
            started: Monotonic::from_nanos(record.started),
            thread: record.task.global_tid,
        },
        syscall,
        source: source.map(|source| {
            if result >= 0 && takes_path_as_source(syscall, record) {
                return Text::copy(source);
            }
            Text::copy(&secrets::mask_source(source, fstype.unwrap_or_default()))
        }),
        target: target.map(Text::copy),
        resolved_target: None,
        resolved_source: None,
        fstype: bound_type.or(fstype).map(Text::copy),
        flags: flags::of_call(syscall, record),
        options,
        options_hidden,
        error: (result < 0).then(|| CallError::from_kernel(result.saturating_neg())),
        duration_ns: record.exited.saturating_sub(record.started),
        duration_bound: DurationBound::Exact,
        phases: named_phases(record.phases),
        mnt_ns: record.mount_ns,
        fd: Some(record.arguments[0] as i32).filter(|fd| takes_fd && *fd >= 0),
        result_fd: Some(result).filter(|fd| gives_fd && *fd >= 0),
        counted_in: None,
        ns_born: (record.ns_born != 0).then_some(Monotonic::from_nanos(record.ns_born)),
    };
    Some(TracedCall {
        reconfigured: reconfigured(&call, record),
        mounts: record.mounts,
        may_wait: record.bits & call_bits::MAY_WAIT != 0,
        is_routine: false,
        process: tasks.process(&record.task),
        deferred: record.bits & call_bits::DEFERRED != 0,
        anchor: (record.anchor != 0).then_some(record.anchor),
        call,
    })
}

/// Whether the kernel looks the call's source up as a path. If it has found one, that is no secret.
fn takes_path_as_source(syscall: Syscall, record: &CallRecord) -> bool {
    let has = |flags: libc::c_ulong| record.arguments[3] & flags != 0;
    match syscall {
        Syscall::Mount => has(libc::MS_BIND | libc::MS_MOVE) && !has(libc::MS_REMOUNT),
        Syscall::Fsconfig => false,
        _ => true,
    }
}

/// Pairs each time in a record with its phase, and leaves out the phases that took no time.
fn named_phases(times: [u64; PHASES]) -> PhaseTimes {
    let named = times
        .into_iter()
        .enumerate()
        .filter_map(|(index, time)| Some((Phase::from_repr(index)?.into(), time)));
    named.filter(|(_, time)| *time > 0).collect()
}

/// What the call reconfigured, if anything. When mount(2) is given flags for several operations it
/// does only one, so the cases here are in the order in which the kernel tests the flags.
fn reconfigured(call: &Call, record: &CallRecord) -> Option<Reconfigured> {
    let has = |flag| call.has_flag(flag);
    match call.syscall {
        _ if call.error.is_some() => None,
        Syscall::Mount if has(Flag::MS_REMOUNT) && has(Flag::MS_BIND) => {
            Some(Reconfigured::Mount { recursive: false })
        }
        Syscall::Mount if has(Flag::MS_REMOUNT) => Some(Reconfigured::Remount),
        Syscall::Mount if !has(Flag::MS_BIND) && call.has_propagation_flag() => {
            Some(Reconfigured::Mount { recursive: has(Flag::MS_REC) })
        }
        Syscall::MountSetattr => Some(Reconfigured::Mount { recursive: has(Flag::AT_RECURSIVE) }),
        // Unless it is asked to make a copy, this syscall changes the mount that is in the table.
        Syscall::OpenTreeAttr if !has(Flag::OPEN_TREE_CLONE) => Some(Reconfigured::Anything),
        Syscall::MoveMount if has(Flag::MOVE_MOUNT_SET_GROUP) => {
            Some(Reconfigured::Mount { recursive: false })
        }
        Syscall::Fsconfig if has(Flag::FSCONFIG_CMD_RECONFIGURE) => {
            Some(Reconfigured::Superblock(Dev::from_kernel(record.dev)))
        }
        Syscall::PivotRoot => Some(Reconfigured::Anything),
        _ => None,
    }
}

/// Decodes an entry of the map of calls in flight. Gives `None` for one that is not yet complete.
pub fn decode_in_flight(
    thread: u32,
    call: &InFlight,
    tasks: &mut impl Processes,
) -> Option<CallInFlight> {
    // The probe fills in the task a moment after it has stored the call.
    (call.task.global_tid == thread).then_some(CallInFlight {
        id: CallId { started: Monotonic::from_nanos(call.started), thread },
        syscall: Syscall::from_code(call.syscall)?,
        target: Some(until_nul(&call.target))
            .filter(|target| (1..call.target.len() - 1).contains(&target.len()))
            .map(Text::copy),
        process: tasks.process(&call.task),
        mnt_ns: call.mount_ns,
        phase: match Phase::from_repr(call.phase as usize).filter(|_| call.phase_depth > 0) {
            _ if call.exited != 0 => CurrentPhase::In(Phase::Teardown),
            phase => phase.map_or(CurrentPhase::Syscall, CurrentPhase::In),
        },
    })
}
