//! Recognises the failures that are part of normal work, so that a healthy node logs no warning.
//!
//! Programs often try a call instead of asking first, since the answer could be out of date by the time
//! that they act on it. Each pattern here goes by what the call does, and by what its caller has done before. Only our
//! own health checks are known by who makes them.

use std::{hash::BuildHasher, time::Duration};

use foldhash::{HashMap, fast::RandomState};
use mountscope_bpf::probes::calls::TracedCall;
use mountscope_model::{
    event::{Call, Flag, Monotonic, Process, Syscall, Text, WORKER_NAME},
    table::path,
};
use nix::errno::Errno;

/// For this long after an unmount, another one of the same path is only making sure.
const MAKING_SURE: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 4096;

/// A success in some namespace, after which certain failures there are expected.
#[derive(Hash)]
enum Precedent<'a> {
    Unmount(Option<&'a Text>),
    /// A runtime begins by changing the propagation of the mounts that its new namespace has inherited.
    Isolation(Program<'a>),
    NewRoot(Program<'a>),
}

/// A thread and its name. A container's own program takes over the runtime's thread, but not its name.
type Program<'a> = (u32, Option<&'a Text>);

#[derive(Default)]
pub struct RoutineFailures {
    /// When each precedent last happened, by a hash of it and its namespace. The newer of the two maps replaces the
    /// older when it is full.
    latest: [HashMap<u64, Monotonic>; 2],
    hasher: RandomState,
}

impl RoutineFailures {
    /// Whether the call has failed as part of normal work. It must be shown every call, in order.
    pub fn judge(&mut self, call: &Call, process: &Process) -> bool {
        let program = (call.id.thread, process.comm.as_ref());
        let Some(error) = &call.error else {
            if call.syscall == Syscall::Umount2 {
                self.remember(call, Precedent::Unmount(call.place()));
            } else if call.gives_new_root() {
                self.remember(call, Precedent::NewRoot(program));
            } else if call.is_part_of_a_start() && call.has_propagation_flag() {
                self.remember(call, Precedent::Isolation(program));
            } else if matches!(call.syscall, Syscall::Mount | Syscall::MoveMount) {
                // There is something to unmount again, which a later call can miss if it has been covered.
                let key = self.key(call, Precedent::Unmount(call.place()));
                self.latest.iter_mut().for_each(|map| _ = map.remove(&key));
            }
            return false;
        };
        let follows = |precedent, within| {
            let key = self.key(call, precedent);
            let time = self.latest.iter().find_map(|map| map.get(&key));
            time.is_some_and(|time| call.id.started - *time < within)
        };
        let has_isolated = || follows(Precedent::Isolation(program), Call::START_LASTS);
        // A slow hook or a busy node can keep a runtime from getting as far as the new root for long.
        let has_new_root = || follows(Precedent::NewRoot(program), Call::START_LASTS);
        let is_runtime = || has_isolated() || has_new_root();
        match (call.syscall, error.known()) {
            (_, None) => false,
            // Cleanup code unmounts until that fails, because mounts can be stacked.
            (Syscall::Umount2, Some(Errno::EINVAL | Errno::ENOENT)) => {
                let is_a_precaution =
                    call.has_flag(Flag::MNT_DETACH) || call.has_flag(Flag::UMOUNT_NOFOLLOW);
                follows(Precedent::Unmount(call.place()), MAKING_SURE)
                    || is_a_precaution && is_runtime()
                    || tests_umount(call)
            }
            // The first such call only marks the mount as expired.
            (Syscall::Umount2, Some(Errno::EAGAIN)) => call.has_flag(Flag::MNT_EXPIRE),
            (Syscall::Mount, Some(errno)) => {
                masks_a_path(call, errno) && is_runtime()
                    || looks_for_a_mount(call, errno) && has_isolated() && !has_new_root()
            }
            (Syscall::Umount2 | Syscall::PivotRoot, _) => false,
            (_, Some(errno)) => tests_the_kernel(call, errno),
        }
    }

    fn key(&self, call: &Call, precedent: Precedent<'_>) -> u64 {
        self.hasher.hash_one((call.mnt_ns, call.ns_born, precedent))
    }

    fn remember(&mut self, call: &Call, precedent: Precedent<'_>) {
        let key = self.key(call, precedent);
        let [newer, older] = &mut self.latest;
        if newer.len() >= MAX_REMEMBERED {
            std::mem::swap(newer, older);
            newer.clear();
        }
        newer.insert(key, call.id.started);
    }
}

/// Kubernetes' mount library, which kubelet and most CSI drivers use, begins by unmounting a new temporary directory.
/// That shows it what umount(8) says of a path that is not mounted.
fn tests_umount(call: &Call) -> bool {
    let name = call.target.as_ref().and_then(|target| path::components(target).last());
    name.is_some_and(|name| name.starts_with(b"kubelet-detect-safe-umount"))
}

/// A worker clones a mount before it asks it anything, and that mount may have gone or may be unbindable. The
/// executor's own clones are of descriptors in the home namespace.
pub fn is_failed_health_check(
    TracedCall { call, process, .. }: &TracedCall,
    is_at_home: bool,
) -> bool {
    call.error.is_some()
        && call.syscall == Syscall::OpenTree
        && process.comm.as_deref() == Some(WORKER_NAME.to_bytes())
        && (!is_at_home || call.source.as_ref().is_some_and(|path| path.starts_with(b"/")))
}

/// A runtime finds the mount around a container's root by trying that directory and each one above it.
fn looks_for_a_mount(call: &Call, errno: Errno) -> bool {
    errno == Errno::EINVAL
        && call.has_propagation_flag()
        && !call.has_flag(Flag::MS_BIND)
        && !call.has_flag(Flag::MS_REMOUNT)
}

/// Whether this is one of the tries with which a runtime masks a container's paths, or makes them read-only.
fn masks_a_path(call: &Call, errno: Errno) -> bool {
    // A volume's target is given as a descriptor, and has been resolved. Its failure is a real one.
    let is_plain = call.has_flag(Flag::MS_BIND)
        && call.resolved_target.is_none()
        && !call.has_flag(Flag::MS_REMOUNT);
    let masks = call.source.as_deref() == Some(b"/dev/null");
    let protects = call.source == call.target && call.has_flag(Flag::MS_REC);
    // The lists of paths to mask and to make read-only are the same for every kernel, so some of those
    // paths do not exist. One that turns out to be a directory is masked with a tmpfs instead.
    is_plain && (errno == Errno::ENOENT && (masks || protects) || errno == Errno::ENOTDIR && masks)
}

/// Whether a call of the new mount API was made only to see whether the kernel has some feature.
fn tests_the_kernel(call: &Call, errno: Errno) -> bool {
    let is_given = |text: &Option<Text>| text.as_ref().is_some_and(|text| !text.is_empty());
    let names_nothing =
        call.fd.is_none() && ![&call.source, &call.target, &call.fstype].into_iter().any(is_given);
    // Giving an option a descriptor as its value shows whether a filesystem knows that option.
    let tests_an_option =
        call.has_flag(Flag::FSCONFIG_SET_FD) && matches!(errno, Errno::EINVAL | Errno::EOPNOTSUPP);
    errno == Errno::ENOSYS || names_nothing || tests_an_option
}

#[cfg(test)]
mod tests {
    use super::{Call, Duration, Flag, MAKING_SURE, Monotonic, Process, RoutineFailures};
    use mountscope_model::event::CallFlag;
    use mountscope_testing::call;

    #[test]
    fn an_unmount_of_nothing_is_routine_only_soon_after_a_real_one() {
        let mut routine = RoutineFailures::default();
        let mut unmount = |target, error, seconds| {
            routine.judge(
                &call("umount2", target, error, Duration::from_secs(seconds)),
                &Process::default(),
            )
        };
        assert!(!unmount("/a", Some("EINVAL"), 1));
        unmount("/a", None, 2);
        assert!(unmount("/a", Some("EINVAL"), 3));
        assert!(!unmount("/a", Some("EBUSY"), 4));
        assert!(unmount("/tmp/kubelet-detect-safe-umount2585758152", Some("EINVAL"), 4));
        assert!(!unmount("/b", Some("EINVAL"), 5));
        assert!(!unmount("/a", Some("EINVAL"), 2 + MAKING_SURE.as_secs()));
    }

    #[test]
    fn an_unmount_that_misses_a_newer_mount_is_a_real_failure() {
        let mut routine = RoutineFailures::default();
        let mut judge = |syscall, error| {
            routine.judge(&call(syscall, "/a", error, Duration::from_secs(1)), &Process::default())
        };
        judge("umount2", None);
        judge("mount", None);
        assert!(!judge("umount2", Some("EINVAL")));
    }

    fn named(comm: &str) -> Process {
        Process { comm: Some(comm.into()), ..Process::default() }
    }

    /// A call in a namespace that was created at boot.
    fn with_flag(
        syscall: &str,
        target: &str,
        flag: Flag,
        error: Option<&str>,
        second: u64,
    ) -> Call {
        Call {
            ns_born: Some(Monotonic::ZERO),
            flags: vec![CallFlag::Set(flag.into())],
            ..call(syscall, target, error, Duration::from_secs(second))
        }
    }

    fn mask(source: &str, error: &str, second: u64) -> Call {
        let bind = with_flag("mount", "/proc/kcore", Flag::MS_BIND, Some(error), second);
        Call { source: Some(source.into()), ..bind }
    }

    #[test]
    fn a_runtimes_failures_are_routine_just_after_its_new_root_however_long_the_start_has_taken() {
        let (mut routine, runtime) = (RoutineFailures::default(), named("crun"));
        let unmount = |second| with_flag("umount2", ".", Flag::MNT_DETACH, Some("EINVAL"), second);
        let failures = |second| [mask("/dev/null", "ENOENT", second), unmount(second)];
        assert_eq!(failures(59).map(|call| routine.judge(&call, &runtime)), [false; 2]);
        routine.judge(&with_flag("mount", "/", Flag::MS_MOVE, None, 60), &runtime);
        assert_eq!(failures(61).map(|call| routine.judge(&call, &runtime)), [true; 2]);
        assert_eq!(failures(61).map(|call| routine.judge(&call, &named("app"))), [false; 2]);
        assert_eq!(failures(65).map(|call| routine.judge(&call, &runtime)), [false; 2]);
    }

    #[test]
    fn looking_for_a_mount_is_routine_only_between_isolating_a_namespace_and_its_new_root() {
        let mut routine = RoutineFailures::default();
        let mut judge = |comm, target, flag, error| {
            routine.judge(&with_flag("mount", target, flag, error, 1), &named(comm))
        };
        assert!(!judge("runc", "/", Flag::MS_SLAVE, Some("EINVAL")));
        judge("runc", "/", Flag::MS_SLAVE, None);
        assert!(judge("runc", "/rootfs", Flag::MS_PRIVATE, Some("EINVAL")));
        assert!(!judge("mount", "/rootfs", Flag::MS_PRIVATE, Some("EINVAL")));
        judge("runc", "/", Flag::MS_MOVE, None);
        assert!(!judge("runc", "/mnt", Flag::MS_SHARED, Some("EINVAL")));
    }

    #[test]
    fn only_a_missing_path_or_a_directory_excuses_a_mask() {
        let (mut routine, runtime) = (RoutineFailures::default(), named("runc"));
        routine.judge(&with_flag("mount", "/", Flag::MS_SLAVE, None, 1), &runtime);
        let mut judge = |source, error| routine.judge(&mask(source, error, 2), &runtime);
        assert!(judge("/dev/null", "ENOENT") && judge("/dev/null", "ENOTDIR"));
        assert!(!judge("/dev/null", "EPERM") && !judge("/data", "ENOENT"));
    }
}
