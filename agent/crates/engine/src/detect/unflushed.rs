//! `writes_unflushed`: an NFS server has not taken the writes of a volume that is to go or has gone.
//!
//! The alert lasts until they are written. For writes that are lost it is brief, and its main use is the
//! Kubernetes Event on the volume's claim.

use std::net::SocketAddr;

use mountscope_model::{
    event::{AlertKind, Facts, Level, Text},
    table::Dev,
};

use super::{
    detector::{BRIEF_ALERT_LASTS, Context, Detector, Observation},
    open_alerts::{Alerts, NewAlert, OpenAlerts},
};

/// Writes that wait for a server.
pub struct UnflushedWrites {
    pub dev: Dev,
    pub server: Option<SocketAddr>,
    /// Where the filesystem is or was mounted, if that is known.
    pub target: Option<Text>,
}

pub struct WritesAtRisk {
    waiting: Alerts<(Dev, Option<Text>)>,
    lost: Alerts<Text>,
}

impl WritesAtRisk {
    pub fn new() -> Self {
        Self {
            waiting: Alerts::new(AlertKind::WritesUnflushed, Level::Warn),
            lost: Alerts::new(AlertKind::WritesUnflushed, Level::Warn),
        }
    }
}

impl Detector for WritesAtRisk {
    fn observe(
        &mut self,
        seen: &Observation<'_>,
        context: &Context<'_>,
        open_alerts: &mut OpenAlerts,
    ) {
        let now = context.now.monotonic;
        match seen {
            Observation::Unflushed(all) => {
                for writes in *all {
                    let subject = (writes.dev, writes.target.clone());
                    self.waiting.raise(subject, now, open_alerts, || describe(writes));
                }
                let why = "the kernel no longer holds those writes";
                self.waiting.clear_if(now, open_alerts, why, |(dev, target), _| {
                    !all.iter().any(|writes| writes.dev == *dev && writes.target == *target)
                });
            }
            Observation::WritesLost { target, warning } => {
                self.lost.raise((*target).clone(), now, open_alerts, || NewAlert {
                    facts: Facts { target: Some((*target).clone()), ..Facts::default() },
                    process: None,
                    message: format!(
                        "the pod's volume was detached so that the pod can go, and {warning}. Check \
                         the files that it wrote last"
                    ),
                });
            }
            Observation::Check(_) => {
                let why = "it happened once, ten seconds ago";
                self.lost.clear_if(now, open_alerts, why, |_, age| age >= BRIEF_ALERT_LASTS);
            }
            _ => {}
        }
    }
}

fn describe(UnflushedWrites { server, target, .. }: &UnflushedWrites) -> NewAlert {
    let whom =
        server.map_or("its NFS server".to_owned(), |at| format!("the NFS server {}", at.ip()));
    let what =
        if target.is_some() { "the volume" } else { "a filesystem that is not mounted here" };
    let message = format!(
        "writes to {what} may be unflushed, because {whom} has not taken them. The kernel sends them \
         when that server is back, over anything that was written elsewhere meanwhile. Bring the server \
         back, and until then do not restart this node or force the deletion of a pod that has the volume"
    );
    let facts = Facts {
        target: target.clone(),
        server: server.map(|at| at.ip().to_string()),
        port: server.map(|at| at.port()),
        ..Facts::default()
    };
    NewAlert { facts, process: None, message }
}
