//! `abort`: ends a hung FUSE connection, which frees its waiting processes.
//!
//! It changes no mount, and takes no turn: the operations that hold its target may be the very ones that it frees.

use mountscope_model::{answers::Finding, event::FixKind, table::Dev};
use mountscope_worker::protocol::AbortConnection;

use crate::{
    Fixer, Planned, Scope,
    plan::{Outcome, WORK_TIMEOUT, Work, require_not_slow},
};

const LOSES: &str = "whatever its server has not stored yet. Every access then fails until it is mounted afresh, and a \
                     process that waits in a page fault dies";

impl Fixer {
    pub(crate) async fn plan_abort(
        &self,
        finding: &Finding,
        dev: Dev,
        findings: &[Finding],
        scope: &Scope,
    ) -> Planned {
        let message = "abort its FUSE connection, which frees every process that waits";
        let (mut action, _) = self.on_every_mount(FixKind::Abort, finding, dev, message).await;
        action.loses = Some(LOSES.to_owned());
        let work = require_not_slow(&action.targets, findings).map(|()| Work::Abort(dev));
        Planned::new(
            action,
            self.engine.last_table(|home| scope.names_filesystem(finding, home)),
            work,
        )
    }

    pub(crate) async fn abort(&self, dev: Dev) -> Outcome {
        let done = "its connection has ended, and nothing waits for it. Restart its server, and then run \
            `mountscope fix` for its containers";
        Outcome::of(self.workers.run_for(AbortConnection(dev), WORK_TIMEOUT).await, done)
    }
}
