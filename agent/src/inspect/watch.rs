//! Looks for dead servers that no probe in the kernel would report.

use std::{collections::HashSet, time::Duration};

use super::Inspector;
use crate::{
    detect::fuse::{Connections, Sample},
    engine::one_line,
    sys::{clock::Now, fusectl::FuseControl},
    table::Dev,
    worker::protocol::FindRpcWaiters,
};

impl Inspector {
    /// Feeds the FUSE detector, for ever.
    pub async fn watch_fuse(self) {
        let mut connections = Connections::default();
        let mut control = None;
        loop {
            self.engine.next_check().await;
            let devs: HashSet<Dev> = self
                .engine
                .lock()
                .table()
                .served()
                .filter(|mount| mount.is_fuse())
                .map(|mount| mount.dev)
                .collect();
            // Not before there is a FUSE mount, as this could load the module.
            if control.is_none() && !devs.is_empty() {
                match FuseControl::open() {
                    Ok(opened) => control = Some(opened),
                    Err(error) => {
                        return self.engine.lock().features.off(
                            "fuse",
                            format!("cannot open fusectl: {}", one_line(&error)),
                            "run as root",
                        );
                    }
                }
            }
            let Some(control) = &control else { continue };
            let samples: Vec<Sample> = devs
                .into_iter()
                .filter_map(|dev| {
                    Some(Sample {
                        dev,
                        waiting: control.waiting(dev.major, dev.minor)?,
                        probing_since: self.prober.probing_since(dev),
                    })
                })
                .collect();
            let to_probe = self.engine.lock().check_fuse(&mut connections, &samples, Now::read());
            to_probe.into_iter().for_each(|dev| _ = self.prober.start(dev, None));
        }
    }

    /// An RPC that is older than the probes stays unseen until it times out, minutes later. So
    /// if any thread is waiting for one, each NFS filesystem is asked something new.
    pub async fn expose_old_nfs_outages(self) {
        let devs: HashSet<Dev> = self
            .engine
            .lock()
            .table()
            .served()
            .filter(|mount| mount.is_nfs())
            .map(|mount| mount.dev)
            .collect();
        if !devs.is_empty()
            && matches!(
                self.workers.run_for(FindRpcWaiters, Duration::from_secs(10)).await,
                Ok(true)
            )
        {
            devs.into_iter().for_each(|dev| _ = self.prober.start(dev, None));
        }
    }
}
