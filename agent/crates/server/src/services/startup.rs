//! How far the daemon has come in starting. Loading the table can take seconds, as with a stack of
//! mounts, and a front end must be able to say so meanwhile.

use std::{sync::Arc, time::Duration};

use mountscope_model::answers::Status;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::Services;

/// Most starts are over within this time. Until then every request waits, and gets the full answer.
const USUAL_START: Duration = Duration::from_millis(500);
/// A start that takes longer than this is taken to be stuck.
const START_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub enum Stage {
    AttachingProbes,
    LoadingTable(Arc<Status>),
    Running(Box<Services>),
}

#[derive(Clone)]
pub struct Startup {
    stage: watch::Receiver<Stage>,
    began: Instant,
}

impl Startup {
    /// The daemon reports its progress through the sender.
    pub fn begin() -> (watch::Sender<Stage>, Self) {
        let (sender, stage) = watch::channel(Stage::AttachingProbes);
        (sender, Self { stage, began: Instant::now() })
    }

    /// Waits until the daemon runs.
    pub async fn services(&self) -> Services {
        self.wait_for(|stage| match stage {
            Stage::Running(services) => Some(Services::clone(services)),
            _ => None,
        })
        .await
    }

    /// Resolves only if the start is slow, with what is known so far.
    pub async fn early_status(&self) -> Arc<Status> {
        sleep_until(self.began + USUAL_START).await;
        self.wait_for(|stage| match stage {
            Stage::LoadingTable(status) => Some(status.clone()),
            _ => None,
        })
        .await
    }

    /// Resolves only if the start is slow, with whether it can still be expected to end.
    pub async fn early_health(&self) -> bool {
        sleep_until(self.began + USUAL_START).await;
        self.began.elapsed() < START_TIMEOUT
    }

    async fn wait_for<T>(&self, pick: impl Fn(&Stage) -> Option<T>) -> T {
        let mut stage = self.stage.clone();
        let found =
            stage.wait_for(|stage| pick(stage).is_some()).await.ok().and_then(|stage| pick(&stage));
        match found {
            Some(found) => found,
            // That stage is past, or the start has failed and the process is about to end.
            None => std::future::pending().await,
        }
    }
}
