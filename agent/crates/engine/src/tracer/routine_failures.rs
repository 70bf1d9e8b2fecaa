//! Recognises the failures that are part of normal work, so that a healthy node logs no warning.
//!
//! Programs often try a call instead of asking first, since the answer could be out of date by the time
//! that they act on it. Each pattern here goes by what the call does. Only our own health checks are known by
//! who makes them.

use std::{hash::BuildHasher, time::Duration};

use foldhash::{HashMap, fast::RandomState};
use mountscope_bpf::probes::calls::TracedCall;
use mountscope_model::{
    event::{Call, Flag, Monotonic, Syscall, Text, WORKER_NAME},
    table::path,
};
use nix::errno::Errno;

/// For this long after an unmount, another one of the same path is only making sure.
const MAKING_SURE: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 4096;

#[derive(Default)]
pub struct RoutineFailures {
    /// When each place was last unmounted, and each namespace last got a new root, by a hash of the namespace and the
    /// place. The newer of the two maps replaces the older when it is full.
    latest: [HashMap<u64, Monotonic>; 2],
    hasher: RandomState,
}

impl RoutineFailures {
    /// Whether the call has failed as part of normal work. It must be shown every call, in order.
    pub fn judge(&mut self, call: &Call) -> bool {
        let key = |syscall| {
            let place = call.place().filter(|_| syscall == Syscall::Umount2);
            self.hasher.hash_one((call.mnt_ns, call.ns_born, syscall, place))
        };
        let Some(error) = &call.error else {
            let syscall = if call.gives_new_root() { Syscall::PivotRoot } else { call.syscall };
            if matches!(syscall, Syscall::Umount2 | Syscall::PivotRoot) {
                let key = key(syscall);
                let [newer, older] = &mut self.latest;
                if newer.len() >= MAX_REMEMBERED {
                    std::mem::swap(newer, older);
                    newer.clear();
                }
                newer.insert(key, call.id.started);
            }
            return false;
        };
        let follows = |syscall, within| {
            let time = self.latest.iter().find_map(|map| map.get(&key(syscall)));
            time.is_some_and(|time| call.id.started - *time < within)
        };
        let was_just_unmounted = || follows(Syscall::Umount2, MAKING_SURE);
        let has_new_root = || follows(Syscall::PivotRoot, Call::START_LASTS);
        match (call.syscall, error.known()) {
            (_, None) => false,
            // Cleanup code unmounts until that fails, because mounts can be stacked.
            (Syscall::Umount2, Some(Errno::EINVAL | Errno::ENOENT)) => {
                let is_a_precaution =
                    call.has_flag(Flag::MNT_DETACH) || call.has_flag(Flag::UMOUNT_NOFOLLOW);
                was_just_unmounted()
                    || is_a_precaution && call.is_part_of_a_start()
                    || tests_umount(call)
            }
            // The first such call only marks the mount as expired.
            (Syscall::Umount2, Some(Errno::EAGAIN)) => call.has_flag(Flag::MNT_EXPIRE),
            (Syscall::Mount, Some(errno)) => {
                // On a busy node, a runtime can take long to get as far as the new root, after which it masks paths.
                masks_a_path(call, errno) && (call.is_part_of_a_start() || has_new_root())
                    || looks_for_a_mount(call, errno)
                        && call.is_part_of_a_start()
                        && !has_new_root()
            }
            (Syscall::Umount2 | Syscall::PivotRoot, _) => false,
            (_, Some(errno)) => tests_the_kernel(call, errno),
        }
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
    use super::{Duration, Flag, MAKING_SURE, Monotonic, RoutineFailures};
    use mountscope_model::event::CallFlag;
    use mountscope_testing::call;

    #[test]
    fn an_unmount_of_nothing_is_routine_only_soon_after_a_real_one() {
        let mut routine = RoutineFailures::default();
        let mut unmount = |target, error, seconds| {
            routine.judge(&call("umount2", target, error, Duration::from_secs(seconds)))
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
    fn masking_is_routine_just_after_a_new_root_however_long_the_start_has_taken() {
        let mut routine = RoutineFailures::default();
        let mut mask = call("mount", "/proc/kcore", Some("ENOENT"), Duration::from_secs(61));
        mask.source = Some("/dev/null".into());
        mask.flags = vec![CallFlag::Set(Flag::MS_BIND.into())];
        assert!(!routine.judge(&mask));
        routine.judge(&call("pivot_root", ".", None, Duration::from_secs(60)));
        assert!(routine.judge(&mask));
        mask.id.started = mask.id.started + Duration::from_secs(5);
        assert!(!routine.judge(&mask));
    }

    #[test]
    fn a_change_of_propagation_is_a_real_failure_once_the_root_has_been_moved_into_place() {
        let mut routine = RoutineFailures::default();
        let mut judge = |target, flag: Flag, error| {
            let mut mount = call("mount", target, error, Duration::from_secs(1));
            mount.ns_born = Some(Monotonic::ZERO);
            mount.flags = vec![CallFlag::Set(flag.into())];
            routine.judge(&mount)
        };
        assert!(judge("/rootfs", Flag::MS_PRIVATE, Some("EINVAL")));
        judge("/", Flag::MS_MOVE, None);
        assert!(!judge("/mnt", Flag::MS_SHARED, Some("EINVAL")));
    }

    #[test]
    fn masking_a_missing_path_is_routine_only_while_a_container_starts() {
        let judge = |source: &str, error, ns_born| {
            let mut bind = call("mount", "/proc/kcore", Some(error), Duration::from_secs(6));
            bind.source = Some(source.into());
            bind.ns_born = ns_born;
            bind.flags =
                [Flag::MS_BIND, Flag::MS_REC].map(|flag| CallFlag::Set(flag.into())).into();
            RoutineFailures::default().judge(&bind)
        };
        let new = Some(Monotonic::ZERO + Duration::from_secs(5));
        let old = Some(Monotonic::from_nanos(1));
        assert!(judge("/dev/null", "ENOENT", new) && judge("/proc/kcore", "ENOENT", new));
        assert!(!judge("/dev/null", "ENOENT", old) && !judge("/dev/null", "ENOENT", None));
        assert!(!judge("/dev/null", "EPERM", new) && !judge("/data", "ENOENT", new));
    }
}
