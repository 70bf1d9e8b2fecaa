//! Measures the volumes and lists the blocked threads over and over, so that the screen never waits for that.

use anyhow::Result;
use mountscope_diagnosis::Measuring;
use mountscope_model::{
    answers::symptoms::{Blocked, BlockedTask, DEFAULT_LONGER, DEFAULT_PERIOD, VolumeUse, Volumes},
    requests::Subject,
};
use mountscope_terminal::output;
use tokio::{sync::watch, time::sleep};

use crate::cli::backend::Backend;

/// The servers are asked for their space only in one measurement of so many.
const ASK_EVERY: u32 = 30;

#[derive(Clone, Default)]
pub struct Symptoms {
    pub volumes: Vec<VolumeUse>,
    pub blocked: Vec<BlockedTask>,
    /// Why those may be missing.
    pub unseen: Option<String>,
}

impl Symptoms {
    /// Gives the latest, for as long as the receiver is kept.
    pub fn follow(backend: Backend) -> watch::Receiver<Self> {
        let unseen = |reason: String| Self { unseen: Some(reason), ..Self::default() };
        let (sender, receiver) =
            watch::channel(unseen("the volumes are being measured".to_owned()));
        tokio::spawn(async move {
            for round in 0.. {
                let latest = Self::measure(&backend, round % ASK_EVERY == 1).await;
                let has_failed = latest.is_err();
                let failed = |error| unseen(format!("the volumes cannot be measured: {error:#}"));
                if sender.send(latest.unwrap_or_else(failed)).is_err() {
                    return;
                }
                if has_failed {
                    sleep(DEFAULT_PERIOD).await;
                }
            }
        });
        receiver
    }

    async fn measure(backend: &Backend, may_ask: bool) -> Result<Self> {
        let node = Subject::default();
        let how = Measuring { period: DEFAULT_PERIOD, with_all: false, may_ask };
        let Volumes { volumes, .. } = output::parse(&backend.volumes(&node, how).await?)?;
        let Blocked { tasks, unchecked, .. } =
            output::parse(&backend.blocked(&node, DEFAULT_LONGER).await?)?;
        Ok(Self {
            volumes,
            blocked: tasks,
            unseen: unchecked.into_iter().next().map(|unchecked| unchecked.reason),
        })
    }
}
