//! `io_errors`, `full` and `read_only`, where programs keep getting errors from a filesystem that shows no fault.

use mountscope_engine::findings::{Draft, Id};
use mountscope_model::{
    event::{Errno, FindingKind},
    fstype::Driver,
    remedy::Remedy,
    table::Dev,
    units,
};

use super::{Evidence, filesystems::of_symptom};
use crate::{
    evidence::{
        filesystems::{Backing, Filesystems},
        symptoms::errors::{OfFilesystem, Run},
    },
    health::CHECK_FUSE_SERVER,
};

/// How many programs the message names.
const MAX_NAMED: usize = 3;

/// Whether a fault of a filesystem accounts for errors of this kind, so that they make no finding of their own.
pub fn is_explained(dev: Dev, kind: FindingKind, filesystems: &Filesystems) -> bool {
    filesystems
        .faults_of(dev)
        .any(|fault| fault.kind() == kind || fault.is_failure() || !fault.allows_lookups())
}

pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    let mut drafts = Vec::new();
    for (dev, errors) in &evidence.symptoms.errors.filesystems {
        for (kind, run) in &errors.runs {
            if run.opened.is_some() && !is_explained(*dev, *kind, evidence.filesystems) {
                drafts.push(finding(*dev, *kind, run, errors, evidence));
            }
        }
    }
    drafts
}

fn finding(
    dev: Dev,
    kind: FindingKind,
    run: &Run,
    errors: &OfFilesystem,
    evidence: &Evidence<'_>,
) -> Draft {
    let calls =
        errors.programs.iter().map(|(call, _, _)| call).filter(|call| call.errno == run.errno);
    let names = calls.map(|call| {
        call.process.as_ref().map_or("the kernel's writeback".to_owned(), ToString::to_string)
    });
    let problem = format!(
        "{} failed with {:?} ({}), most recently for {}",
        units::counted(run.count, "call"),
        run.errno,
        run.errno.desc(),
        Vec::from_iter(names.take(MAX_NAMED)).join(", "),
    );
    let mut draft = of_symptom(evidence, kind, dev, problem, |mount| run.concerns(mount));
    draft.remedies = vec![match (run.errno, evidence.filesystems.backings.get(&dev)) {
        (Errno::EDQUOT, _) => Remedy::advice("delete files from it, or raise its quota"),
        (Errno::ENOSPC, _) => {
            Remedy::advice("delete files from it, or give it or the storage behind it more room")
        }
        (Errno::EROFS, Some(Backing::Server(_))) => {
            Remedy::advice("have its server allow writes, or mount it read-only")
        }
        (Errno::EROFS, _) => {
            Remedy::advice("check whether those files are in a read-only subvolume or snapshot")
        }
        (_, Some(Backing::Server(Driver::Fuse))) => Remedy::advice(CHECK_FUSE_SERVER),
        (_, Some(Backing::Server(_))) => {
            Remedy::command("check its server, the network and the kernel's log", "dmesg")
        }
        _ => Remedy::command("check its disk and the kernel's log", "dmesg"),
    }];
    if kind == FindingKind::ReadOnly {
        draft.alerts[0].subject = Id::of(dev);
    }
    draft.began = run.opened;
    draft.facts.error = Some(run.errno.into());
    draft.facts.count = Some(run.count);
    draft
}
