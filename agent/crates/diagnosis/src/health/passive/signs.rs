//! Weighs what one look at a filesystem's disks and at its superblock has found. No I/O happens here.

use std::time::Duration;

use mountscope_bpf::kernel::{SuperblockFault, SuperblockState, Waiter};
use mountscope_model::table::Mount;

use mountscope_sys::clock::Monotonic;

use super::{Condition, UnknownReason, disk::Progress};
use crate::health::Fault;

/// What one look at one of a filesystem's devices has found.
pub struct DiskLook {
    pub progress: Progress,
    /// Since when requests have been waiting in vain.
    pub stuck_since: Option<Monotonic>,
    /// The first request that the device mapper is holding back, if it has suspended the device.
    pub deferred: Option<Waiter>,
}

/// What one look has found, before it is compared with earlier ones.
#[derive(Default)]
pub struct Signs {
    pub fault: Option<Fault>,
    pub waiter: Option<Waiter>,
    pub stuck_since: Option<Monotonic>,
    pub unknown_reason: Option<UnknownReason>,
}

impl Signs {
    pub fn of_disks(looks: impl ExactSizeIterator<Item = DiskLook>, stuck_after: Duration) -> Self {
        let devices = looks.len();
        let mut found = Self::default();
        let mut gone = 0;
        for look in looks {
            match look.progress {
                // Of several devices, a suspended one is reported before one that is merely stuck.
                Progress::Suspended(_) | Progress::NoneFor(_)
                    if matches!(found.fault, Some(Fault::Suspended(_))) => {}
                Progress::Fine => {}
                Progress::Gone => gone += 1,
                Progress::Unknown => found.unknown_reason = Some(UnknownReason::NoSysfs),
                Progress::Suspended(name) => {
                    found.fault = Some(Fault::Suspended(name));
                    found.waiter = look.deferred;
                    found.stuck_since = look.stuck_since;
                }
                Progress::NoneFor(time) if time >= stuck_after => {
                    found.fault = Some(Fault::NoProgress);
                    found.stuck_since = look.stuck_since;
                }
                Progress::NoneFor(_) => found.unknown_reason = Some(UnknownReason::Waiting),
            }
        }
        // A btrfs on several devices can outlive one of them, and shows by itself if it does not.
        if gone > 0 && gone == devices {
            found.fault = Some(Fault::DeviceGone);
        }
        found
    }

    /// Adds what the filesystem itself shows. `state` is `None` where the probes are off. `local` is a mount
    /// of the filesystem, if one is at hand and it is on a disk or is an overlay.
    pub fn with_superblock(
        mut self,
        state: Option<&SuperblockState>,
        local: Option<&Mount>,
    ) -> Self {
        let fault = state.map_or_else(|| local.and_then(fault_in_options), |state| state.fault);
        let own_fault = fault.map(|fault| match fault {
            SuperblockFault::ShutDown => Fault::ShutDown,
            SuperblockFault::ReadOnly => Fault::ReadOnly,
            SuperblockFault::Disconnected => Fault::Disconnected,
            SuperblockFault::Evicted => Fault::Evicted,
        });
        let frozen = state.filter(|state| state.is_frozen);
        self.waiter = self.waiter.or(frozen.and_then(|state| state.waiter));
        let faults = [self.fault.take(), own_fault, frozen.map(|_| Fault::Frozen)];
        // The gravest fault sorts first.
        self.fault = faults.into_iter().flatten().min();
        self.unknown_reason = self.unknown_reason.or_else(|| why_unknown(state, local?));
        self
    }
}

/// The layer of an overlay that has the gravest fault, or else the first whose health is unknown.
pub fn worst_of(layers: impl Iterator<Item = Condition>) -> Option<Condition> {
    layers
        .filter(|layer| layer.fault.is_some() || layer.is_damaged || layer.unknown_reason.is_some())
        .min_by_key(|layer| (layer.fault.is_none(), layer.fault.clone(), !layer.is_damaged))
}

fn why_unknown(state: Option<&SuperblockState>, mount: &Mount) -> Option<UnknownReason> {
    let Some(state) = state else { return Some(UnknownReason::NoProbes) };
    let may_have_failed = mount.fs_type().can_fail_unseen()
        || state.is_read_only && mount.has_option(b"rw") && !mount.is_read_only_by_design();
    (!state.is_understood && may_have_failed).then_some(UnknownReason::NotUnderstood)
}

/// From Linux 6.15, ext4 names its faults among its options. That helps where the probes are off.
fn fault_in_options(mount: &Mount) -> Option<SuperblockFault> {
    let has = |option: &[u8]| mount.has_super_option(option) == Some(true);
    has(b"shutdown")
        .then_some(SuperblockFault::ShutDown)
        .or(has(b"emergency_ro").then_some(SuperblockFault::ReadOnly))
}

#[cfg(test)]
mod tests {
    use mountscope_model::table::{Dev, mountinfo};

    use super::{
        Condition, DiskLook, Duration, Fault, Mount, Progress, Signs, SuperblockFault,
        SuperblockState, UnknownReason, worst_of,
    };

    const STUCK_AFTER: Duration = Duration::from_secs(3);

    fn of_disks(disks: Vec<Progress>) -> Signs {
        let look = |progress| DiskLook { progress, stuck_since: None, deferred: None };
        Signs::of_disks(disks.into_iter().map(look), STUCK_AFTER)
    }

    fn mount(fstype: &str, options: &str, super_options: &str) -> Mount {
        let line = format!("9 1 8:1 / /m {options} - {fstype} /dev/sda1 {super_options}");
        mountinfo::parse_line(line.as_bytes()).unwrap()
    }

    #[test]
    fn the_disks_decide_together() {
        use Progress::{Fine, Gone, NoneFor, Unknown};
        let suspended = |name: &str| Progress::Suspended(name.to_owned());
        let first_suspended = Some(Fault::Suspended("a".to_owned()));
        #[rustfmt::skip]
        let cases = [
            ("no disk", vec![], None, None),
            ("a disk that works", vec![Fine], None, None),
            ("a short wait", vec![NoneFor(STUCK_AFTER / 2)], None, Some(UnknownReason::Waiting)),
            ("a long wait", vec![NoneFor(STUCK_AFTER)], Some(Fault::NoProgress), None),
            ("no sysfs", vec![Unknown], None, Some(UnknownReason::NoSysfs)),
            ("one of two has gone", vec![Gone, Fine], None, None),
            ("both have gone", vec![Gone, Gone], Some(Fault::DeviceGone), None),
            ("stuck, then suspended", vec![NoneFor(STUCK_AFTER), suspended("a")], first_suspended.clone(), None),
            ("suspended, then stuck", vec![suspended("a"), NoneFor(STUCK_AFTER)], first_suspended.clone(), None),
            ("both are suspended", vec![suspended("a"), suspended("b")], first_suspended, None),
        ];
        for (case, disks, fault, unknown_reason) in cases {
            let found = of_disks(disks);
            assert_eq!(found.fault, fault, "{case}");
            assert_eq!(found.unknown_reason, unknown_reason, "{case}");
        }
    }

    #[test]
    fn the_gravest_fault_of_the_disk_and_the_superblock_is_reported() {
        let well = SuperblockState::default;
        let failed = |fault| SuperblockState { fault: Some(fault), ..well() };
        let frozen = |state| SuperblockState { is_frozen: true, ..state };
        let stuck = || Progress::NoneFor(STUCK_AFTER);
        let cases = [
            (Progress::Fine, well(), None),
            (Progress::Fine, frozen(well()), Some(Fault::Frozen)),
            (Progress::Fine, failed(SuperblockFault::Disconnected), Some(Fault::Disconnected)),
            (Progress::Fine, frozen(failed(SuperblockFault::ReadOnly)), Some(Fault::ReadOnly)),
            (stuck(), frozen(well()), Some(Fault::NoProgress)),
            (stuck(), failed(SuperblockFault::ShutDown), Some(Fault::ShutDown)),
            (Progress::Gone, failed(SuperblockFault::ShutDown), Some(Fault::DeviceGone)),
        ];
        for (disk, state, fault) in cases {
            let case = format!("{disk:?} and {state:?}");
            assert_eq!(
                of_disks(vec![disk]).with_superblock(Some(&state), None).fault,
                fault,
                "{case}"
            );
        }
    }

    #[test]
    fn without_the_probes_only_the_options_can_show_a_fault() {
        for (super_options, fault) in [
            ("rw", None),
            ("rw,emergency_ro", Some(Fault::ReadOnly)),
            ("rw,emergency_ro,shutdown", Some(Fault::ShutDown)),
        ] {
            let found =
                Signs::default().with_superblock(None, Some(&mount("ext4", "rw", super_options)));
            assert_eq!(found.fault, fault, "{super_options}");
            assert_eq!(found.unknown_reason, Some(UnknownReason::NoProbes));
        }
    }

    #[test]
    fn health_is_unknown_if_a_filesystem_that_we_cannot_read_may_have_failed() {
        let understood = SuperblockState { is_understood: true, ..SuperblockState::default() };
        let writable = SuperblockState::default();
        let read_only = SuperblockState { is_read_only: true, ..SuperblockState::default() };
        let unknown = Some(UnknownReason::NotUnderstood);
        for (fstype, options, state, expected) in [
            ("xfs", "rw", &understood, None),
            ("xfs", "rw", &writable, unknown),
            ("vfat", "rw", &writable, None),
            ("vfat", "rw", &read_only, unknown),
            ("vfat", "ro", &read_only, None),
            ("squashfs", "rw", &read_only, None),
        ] {
            let found =
                Signs::default().with_superblock(Some(state), Some(&mount(fstype, options, "rw")));
            assert_eq!(found.unknown_reason, expected, "{fstype} {options} {state:?}");
        }
    }

    #[test]
    fn an_overlay_takes_after_its_worst_layer() {
        let well = Condition::default;
        let unknown = || Condition { unknown_reason: Some(UnknownReason::Waiting), ..well() };
        let with = |fault| Condition { fault: Some(fault), ..well() };
        for (layers, worst) in [
            ([well(), well()], None),
            ([well(), unknown()], Some(1)),
            ([unknown(), with(Fault::Frozen)], Some(1)),
            ([with(Fault::Frozen), with(Fault::ShutDown)], Some(1)),
            ([with(Fault::ShutDown), with(Fault::Frozen)], Some(0)),
        ] {
            let case = format!("{layers:?}");
            let numbered = (0..)
                .zip(layers)
                .map(|(minor, layer)| Condition { dev: Dev { major: 8, minor }, ..layer });
            assert_eq!(worst_of(numbered).map(|layer| layer.dev.minor), worst, "{case}");
        }
    }
}
