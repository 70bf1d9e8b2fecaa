//! Says of each finding what `mountscope fix` can do about it. `orphaned` makes its own offer.

use mountscope_engine::{
    findings::{Draft, Offer},
    workload::volume_path,
};
use mountscope_model::{
    event::{FindingKind, FixKind},
    fstype::Driver,
    remedy::Remedy,
};

use super::Evidence;
use crate::evidence::filesystems::Backing;

pub fn add(evidence: &Evidence<'_>, drafts: &mut [Draft]) {
    for draft in drafts.iter_mut().filter(|draft| !draft.is_from_below) {
        let Some(dev) = draft.affected.filesystem else { continue };
        let is_nfs = evidence.filesystems.backings.get(&dev) == Some(&Backing::Server(Driver::Nfs));
        let can_be_aborted = |remedy: &Remedy| match remedy {
            Remedy::AbortConnection { dev: own, .. } => *own == dev,
            _ => false,
        };
        let is_dead = matches!(draft.kind, FindingKind::Disconnected | FindingKind::Stale)
            || draft.kind == FindingKind::Failed && is_nfs;
        let has_sub_path = || {
            draft.affected.targets.iter().filter_map(volume_path).any(|volume| volume.is_sub_path)
        };
        let action = if is_dead && (!draft.affected.containers.is_empty() || has_sub_path()) {
            FixKind::Rebind
        } else if draft.remedies.iter().any(can_be_aborted) {
            FixKind::Abort
        } else if is_nfs && draft.kind == FindingKind::Unresponsive {
            FixKind::Shutdown
        } else {
            continue;
        };
        draft.fix = Some(Offer { action, needs_force: action != FixKind::Rebind });
    }
}
