//! `shutdown`: shuts an NFS mount down, which frees its waiting processes and drops its unflushed writes.
//!
//! Like an abort, it changes no mount and takes no turn.

use mountscope_model::{
    answers::Finding,
    event::FixKind,
    table::{Dev, Mount},
    units,
};
use mountscope_sys::sysfs;
use mountscope_worker::protocol::ShutDownNfs;

use crate::{
    Fixer, Planned, Scope,
    plan::{Outcome, WORK_TIMEOUT, Work, require_not_slow},
};

impl Fixer {
    pub(crate) async fn plan_shutdown(
        &self,
        finding: &Finding,
        dev: Dev,
        findings: &[Finding],
        scope: &Scope,
    ) -> Planned {
        let message = "shut its NFS filesystem down, which frees every process that waits";
        let (mut action, through) =
            self.on_every_mount(FixKind::Shutdown, finding, dev, message).await;
        let writes = match self.checker.writes.writes_of(dev) {
            Some(writes) if writes.files > 0 => {
                format!("the unflushed writes to {}", units::counted(writes.files as u64, "file"))
            }
            _ => "any writes that its server has not taken".to_owned(),
        };
        let mut loses = format!(
            "{writes}. All the mounts that are listed share one superblock, and fail until they are mounted afresh, \
             even if the server comes back"
        );
        // Version 4 has one client for each server, which some kernels shut down with the first of its filesystems.
        let server = self.checker.writes.server_of(dev);
        let shares_client = |mount: &&Mount| {
            mount.dev != dev
                && *mount.fstype == *b"nfs4"
                && server.is_some()
                && mount.nfs_server() == server
        };
        let others = self.engine.last_table(|home| {
            Vec::from_iter(
                home.remote().filter(shares_client).map(|mount| mount.target.to_string()),
            )
        });
        if !others.is_empty() {
            loses += &format!(
                ". These other mounts of that server may have to be mounted afresh too: {}",
                others.join(", ")
            );
        }
        action.loses = Some(loses);
        let work = require_not_slow(&action.targets, findings).and_then(|()| {
            match sysfs::file(&ShutDownNfs::file_of(dev)) {
                Ok(_) => Ok(Work::Shutdown(ShutDownNfs { dev, through })),
                Err(_) => Err(
                    "only Linux 6.5 and later can shut an NFS mount down. Bring its server back"
                        .to_owned(),
                ),
            }
        });
        Planned::new(
            action,
            self.engine.last_table(|home| scope.names_filesystem(finding, home)),
            work,
        )
    }

    pub(crate) async fn shut_down(&self, job: ShutDownNfs) -> Outcome {
        Outcome::of(
            self.workers.run_for(job, WORK_TIMEOUT).await,
            "it is shut down, and requests to it fail at once",
        )
    }
}
